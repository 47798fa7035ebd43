"""A Program's memory is freed with its last reference, and running out of memory raises a ShoalError."""

import gc
import subprocess
import sys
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


def live_owners():
    """Weak references to every Program and executable, and to their attributes that own memory."""
    roots = [x for x in gc.get_objects() if issubclass(type(x), sh.Program | Executable)]
    names = ("_frame", "_memory", "_weights")
    return [weakref.ref(x) for x in roots + [vars(x)[n] for x in roots for n in names if n in vars(x)]]


def owners_created_by(make):
    before = {id(owner()) for owner in live_owners()}
    result = make()
    return result, [owner for owner in live_owners() if id(owner()) not in before]


@pytest.mark.every_device
@pytest.mark.parametrize("name", MODELS)
def test_a_dropped_program_frees_its_memory_at_once(name, device, collector_off):
    graph = model(MODELS[name])
    program, owners = owners_created_by(lambda: sh.Session(device).compile(graph))
    owners.append(weakref.ref(graph.arrays.pop("w")))
    for _ in range(3):
        program.run({"x": X})
    with pytest.raises(sh.ShoalError):
        program.run({})
    del program
    assert len(owners) > 2 and not [owner() for owner in owners if owner() is not None]


def test_a_dropped_function_or_trainer_frees_its_programs_at_once(device, collector_off):
    def make():
        function = sh.jit(lambda x: x @ x.T, device=device)
        trainer = train.Trainer(model(MODELS["plain"]), train.AdamW(0.1), session=sh.Session(device))
        function(X), trainer.step({"x": X}), trainer.step({"x": X}, {"x": X})
        return function, trainer

    result, owners = owners_created_by(make)
    del result
    assert len(owners) >= 8 and not [owner() for owner in owners if owner() is not None]


UNDER_A_LIMIT = """
import resource, sys
import numpy as np, shoal as sh
from shoal import ops, train

N, session = 2**27, sh.Session(sys.argv[1], 1)
many = np.broadcast_to(np.float64(1), N)

def graph_of(function):
    graph = sh.Graph()
    graph.set_outputs(function(graph, graph.input("x", ("n",))))
    return graph

def outer(x):
    return x[:, None] * x

doubled = session.compile(graph_of(lambda g, x: x * 2))
output = session.compile(graph_of(lambda g, x: outer(x)))
arena = session.compile(graph_of(lambda g, x: (outer(x) @ outer(x))[0]))
state = graph_of(lambda g, x: g.state("s", N) * x.sum())
weights = graph_of(lambda g, x: g.param("w", N) * x.sum())
doubled.run({"x": [1]})
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 3 * N,) * 2)
for name, work in {
    "input": lambda: doubled.run({"x": many}),
    "output": lambda: output.run({"x": np.ones(2**14, "f")}),
    "arena": lambda: arena.run({"x": np.ones(2**14, "f")}),
    "state": lambda: session.compile(state),
    "weights": lambda: session.compile(weights).set_param("w", many),
}.items():
    try:
        work()
    except sh.ShoalError as error:
        print(name if "memory" in str(error) or "allocate" in str(error) else error)
print(doubled.run({"x": [3]})[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.every_device(but=("webgpu", "cuda", "rocm"))
def test_memory_that_the_system_refuses_is_a_shoal_error(device):
    child = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT, device], capture_output=True, text=True)
    assert child.stdout.split() == ["input", "output", "arena", "state", "weights", "[6.]"], child.stderr
