"""Loops that are host ops, whose iterations run natively in chunks."""

import signal

import numpy as np
import pytest
from testing_utils import assert_close, run, trace

import shoal as sh
from shoal import ops
from shoal.backends.cpu import CpuBackend
from shoal.ops import loop_op
from shoal.runtime.graph_segments import Body


def counting_to(start, limit):
    return ops.while_loop(lambda n: n != limit, lambda n: n + 1, start)


@pytest.fixture(autouse=True)
def on_the_host(monkeypatch):
    monkeypatch.setattr(CpuBackend, "lower_host_ops", lambda self, graph: graph)


@pytest.fixture
def calls(monkeypatch):
    """A list that gains an item for each loop iteration that is run from Python."""
    calls, once = [], Body.run
    monkeypatch.setattr(Body, "run", lambda *arguments: calls.append(0) or once(*arguments))
    return calls


@pytest.mark.parametrize("length", [0, 1, 2, 3, 4, 9000])
def test_a_long_scan_returns_to_python_only_now_and_then(length, calls):
    def sums(start, columns, step):
        return loop_op.scan(lambda i, x, row: [x + row * step.T, x - i], [start], [columns.swapaxes(0, 2)])

    start, step = np.arange(6).reshape(2, 3), np.arange(6).reshape(3, 2)
    columns = np.random.default_rng(0).integers(-9, 9, (3, 2, length))
    totals = np.cumsum([start, *(columns.T * step.T)], 0)
    assert_close(
        run(sums, start, columns, step), [totals[-1], totals[:-1] - np.arange(length)[:, None, None]]
    )
    assert len(calls) <= 3


@pytest.mark.parametrize("limit", [0, 1, 2, 7, 4097, 4098, 5000])
def test_a_flag_ends_the_loop_at_once(limit, calls):
    assert run(counting_to, np.int64(0), np.int64(limit)) == limit
    assert len(calls) <= 2


def test_a_bad_index_in_a_late_iteration_is_named():
    graph, inputs = trace(
        lambda table, indices: loop_op.scan(
            lambda _, x, i: [x + ops.take(table, i, 0)], [table[0]], [indices]
        ),
        np.ones((4, 3), "f"),
        np.array([0, 1, 2, 3, 1, 17, 2]),
    )
    program = sh.Session("cpu").compile(graph)
    with pytest.raises(sh.ShoalError, match="17"):
        program.run(inputs)
    assert_close(program.run(inputs | {"x1": inputs["x1"] % 4}), [np.full(3, 8, "f")])


def test_a_signal_stops_an_endless_loop():
    def stop(*_):
        raise InterruptedError

    graph, inputs = trace(counting_to, np.int64(0), np.int64(-1))
    program, before = sh.Session("cpu").compile(graph), signal.signal(signal.SIGVTALRM, stop)
    try:
        with pytest.raises(InterruptedError):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            program.run(inputs)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert program.run(inputs | {"x1": np.int64(9)}) == [9]
