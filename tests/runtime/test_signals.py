"""Signals during a run: the run stops promptly, state updates are atomic, and a handler may read state."""

import ctypes
import signal

import numpy as np
import pytest
from signal_injection import handling, interrupt

import shoal as sh
from shoal import ops
from shoal.backends.signal_deferral import current_interpreter, with_signals_deferred

ONE = {"x": np.ones((), "f")}


@pytest.fixture(autouse=True)
def default_frame_evaluator():
    """Remove the frame evaluator that PyTorch leaves installed after an earlier test's failed compilation."""
    ctypes.pythonapi._PyInterpreterState_SetEvalFrameFunc(
        ctypes.c_void_p(current_interpreter()), ctypes.pythonapi._PyEval_EvalFrameDefault
    )


def counter(device, host_op=False):
    graph = sh.Graph()
    x, a, b = graph.input("x", ()), graph.state("a", 50_000), graph.state("b", 7)
    graph.update(a, a + x)
    graph.update(b, b + x)
    graph.set_outputs(ops.cond(x > 0, lambda: x, lambda: -x) if host_op else x * 2)
    program = sh.Session(device).compile(graph)
    program.run(ONE)
    return program


def counts(program):
    return set(np.unique(program.get_state("a"))) | set(program.get_state("b"))


@pytest.mark.every_device
@pytest.mark.parametrize("host_op", [False, True])
@pytest.mark.parametrize("inputs", [ONE, {"x": 1}])
def test_a_run_that_raises_has_changed_no_state(device, host_op, inputs):
    program, returned = counter(device, host_op), 1
    for _ in range(10):
        with pytest.raises(InterruptedError), handling(interrupt):
            while True:
                program.run(inputs)
                returned += 1
        assert counts(program) == {returned}


@pytest.mark.every_device
def test_a_handler_reads_consistent_state(device):
    program, seen = counter(device), []
    for trial in range(10):
        with handling(lambda *_: seen.append(counts(program))):
            while len(seen) == trial:
                program.run(ONE)
    assert set(map(len, seen)) == {1}


def long_sum(x):
    return ops.sin(ops.broadcast_to(x[0, 0, 0, :1], (x.shape[3] * 2**36,))).sum()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "function",
    [
        long_sum,
        lambda x: ops.broadcast_to(x[0, 0, :2, :1], (2, 2**44)).max(1),
        lambda x: ops.max_pool(x, (1000, 1000), stride=1),
    ],
)
def test_a_signal_stops_a_kernel_that_would_take_hours(function, threads):
    graph = sh.Graph()
    graph.set_outputs(function(graph.input("x", ("n", "c", "h", "w"))))
    program, x = sh.Session("cpu", threads).compile(graph), np.zeros((1, 1, 2000, 2000), "f")
    with pytest.raises(InterruptedError), handling(interrupt, after=0.05):
        program.run({"x": x})


def test_a_handler_cannot_change_the_program_that_it_interrupts():
    graph = sh.Graph()
    x, total = graph.input("x", ("n",)), graph.state("total", (), value=5)
    graph.update(total, total + 1)
    graph.set_outputs(total + ops.sin(x[:, None] * x).sum(1))
    program = sh.Session("cpu", 1).compile(graph)
    for handler in (lambda *_: program.run({"x": [0]}), lambda *_: program.set_state("total", 0)):
        with pytest.raises(sh.ShoalError, match="cannot run or change it"), handling(handler, after=0.05):
            program.run({"x": np.ones(4_000_000, "f")})
    assert program.run({"x": [0]})[0] == 5


def test_deferred_signals_reach_their_own_handlers_afterwards():
    events = []

    def work():
        signal.raise_signal(signal.SIGVTALRM)
        events.append("work")

    def handler(*_):
        events.append("handler")

    with handling(handler, after=0):
        with_signals_deferred(work)
        assert signal.getsignal(signal.SIGVTALRM) is handler
    assert events == ["work", "handler"]
