"""A Program's memory: it goes back with the last reference, and running out of it is a ShoalError."""

import gc
import weakref

import numpy as np
import pytest

import shoal as sh
from shoal import ops, train
from shoal.backends.base import Executable

X = np.ones((2, 4), "f")
MODELS = {
    "plain": lambda x, w: ops.tanh(x @ w),
    "branch": lambda x, w: ops.cond(x.sum() > 0, lambda: x @ w, lambda: x),
    "loop": lambda x, w: ops.while_loop(lambda i, _: i < 5, lambda i, y: (i + 1, y @ w), 0, x)[1],
}


@pytest.fixture
def collector_off():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def model(function):
    graph = sh.Graph()
    y = function(graph.input("x", ("n", 4)), graph.param("w", (4, 4), value=np.eye(4)))
    total = graph.state("total", ())
    graph.update(total, total + 1)
    graph.set_outputs(loss=y.sum())
    return graph


def live_parts():
    """Weak references to every Program and executable, and to the objects of theirs that own memory."""
    owners = [x for x in gc.get_objects() if issubclass(type(x), sh.Program | Executable)]
    names = ("_frame", "_memory", "_weights")
    return [weakref.ref(x) for x in owners + [vars(x)[n] for x in owners for n in names if n in vars(x)]]


def parts_made_by(make):
    before = {id(part()) for part in live_parts()}
    made = make()
    return made, [part for part in live_parts() if id(part()) not in before]


@pytest.mark.every_device
@pytest.mark.parametrize("name", MODELS)
def test_a_dropped_program_frees_its_memory_at_once(name, device, collector_off):
    graph = model(MODELS[name])
    program, parts = parts_made_by(lambda: sh.Session(device).compile(graph))
    parts.append(weakref.ref(graph.arrays.pop("w")))
    for _ in range(3):
        program.run({"x": X})
    with pytest.raises(sh.ShoalError):
        program.run({})
    del program
    assert len(parts) > 2 and not [part() for part in parts if part() is not None]


def test_a_dropped_function_or_trainer_frees_its_programs_at_once(device, collector_off):
    def make():
        function = sh.jit(lambda x: x @ x.T, device=device)
        trainer = train.Trainer(model(MODELS["plain"]), train.AdamW(0.1), session=sh.Session(device))
        function(X), trainer.step({"x": X}), trainer.step({"x": X}, {"x": X})
        return function, trainer

    made, parts = parts_made_by(make)
    del made
    assert len(parts) >= 8 and not [part() for part in parts if part() is not None]
