"""Calls on one Program from several threads: they run concurrently without state, and serially with it."""

import contextlib
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from signal_injection import handling
from testing_utils import assert_close

import shoal as sh
from shoal import ops
from shoal.runtime import program as program_module

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(64, 64)).astype("f") / 8, RNG.normal(size=(300, 64)).astype("f")
TIMEOUT = 60
MODELS = {
    "plain": lambda x, w: ops.tanh(x @ w) @ w.T,
    "branch": lambda x, w: ops.cond(abs(x).sum() > 0, lambda: ops.tanh(x @ w) @ w.T, lambda: x),
    "loop": lambda x, w: ops.while_loop(
        lambda i, _: i < 4, lambda i, y: (i + 1, ops.tanh(x @ w) @ w.T), 0, x
    )[1],
}


def compiled(name="plain", device="cpu", weights=W):
    graph = sh.Graph()
    graph.set_outputs(MODELS[name](graph.input("x", ("n", 64)), graph.param("w", W.shape, value=weights)))
    return sh.Session(device, 2).compile(graph)


@contextlib.contextmanager
def blocked_call(program):
    """Start a run on another thread, and block it in its input conversion until this block ends."""
    entered, released = threading.Event(), threading.Event()

    class SlowInput:
        def __array__(self, dtype=None, copy=None):
            entered.set()
            assert released.wait(TIMEOUT)
            return X

    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(program.run, {"x": SlowInput()})
        try:
            assert entered.wait(TIMEOUT)
            yield call
        finally:
            released.set()
        call.result()


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("name", MODELS)
def test_a_call_finishes_while_another_is_blocked(name, device):
    program = compiled(name, device)
    with blocked_call(program) as blocked:
        small, large = program.run({"x": X[:3]}), program.run({"x": X})
        with pytest.raises(sh.ShoalError, match="'x'"):
            program.run({"x": X.T})
        assert not blocked.done()
    assert_close(small, [np.tanh(X[:3] @ W) @ W.T], 1e-4)
    assert np.array_equal(large[0], blocked.result()[0])


def test_a_call_finishes_while_another_has_the_thread_pool():
    graph = sh.Graph()
    x = graph.input("x", ("n",))
    graph.set_outputs(ops.sin(x[:, None] * x).sum(1))
    program, results = sh.Session("cpu", 2).compile(graph), []
    expected = program.run({"x": X.ravel()[:2000]})

    def call_from_another_thread(*_):
        with ThreadPoolExecutor(1) as thread:
            results.extend(thread.submit(program.run, {"x": X.ravel()[:2000]}).result(TIMEOUT))
        program.run({"x": [0]})

    with pytest.raises(sh.ShoalError, match="cannot run or change"), handling(call_from_another_thread, 0.05):
        program.run({"x": np.ones(4_000_000, "f")})
    assert np.array_equal(results, expected)


def test_calls_on_a_program_with_state_are_serialised():
    graph = sh.Graph()
    x, count = graph.input("x", ("n", 64)), graph.state("count", ())
    graph.update(count, count + 1)
    graph.set_outputs(count, x.sum())
    program = sh.Session("cpu", 2).compile(graph)
    with ThreadPoolExecutor(1) as thread, blocked_call(program) as first:
        second = thread.submit(program.run, {"x": X})
        with pytest.raises(TimeoutError):
            second.result(0.05)
    assert (first.result()[0], second.result()[0]) == (0, 1)


@pytest.mark.parametrize("name", ["plain", "branch"])
def test_a_run_sees_each_set_param_atomically(name):
    program, versions = compiled(name), [W, W[::-1]]
    answers = [compiled(name, weights=w).run({"x": X})[0].tobytes() for w in versions]
    with ThreadPoolExecutor(3) as threads:
        for step in range(1, 30):
            calls = [threads.submit(program.run, {"x": X}) for _ in range(6)]
            program.set_param("w", versions[step % 2])
            assert program.run({"x": X})[0].tobytes() == answers[step % 2]
            assert all(call.result()[0].tobytes() in answers for call in calls)


def test_an_overlapping_call_needs_its_params_too():
    program = compiled(weights=None)
    with pytest.raises(sh.ShoalError, match="param not set"):
        program._run_on_replica({"x": X})
    program.set_param("w", W)
    with blocked_call(program):
        assert_close(program.run({"x": X}), [np.tanh(X @ W) @ W.T], 1e-4)


def test_the_arenas_of_overlapping_calls_are_reused_and_then_freed(monkeypatch):
    monkeypatch.setattr(program_module, "_REPLICA_SECONDS", TIMEOUT)
    program = compiled()
    with blocked_call(program):
        program.run({"x": X}), program.run({"x": X})
    (arena,) = (weakref.ref(replica._executable._frame.arena) for replica in program._replicas)
    timer = program._expiry
    timer.cancel()
    timer.function(*timer.args)
    assert arena() is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_overlapping_calls_can_run():
    program = compiled()
    with blocked_call(program):
        expected = program.run({"x": X})
        child = multiprocessing.get_context("fork").Process(
            target=lambda: np.testing.assert_array_equal(program.run({"x": X}), expected), daemon=True
        )
        child.start()
        child.join(TIMEOUT)
    assert child.exitcode == 0
