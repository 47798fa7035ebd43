"""`while_loop` and `scan`, which both build the one loop op."""

import numpy as np
import pytest
from testing_utils import assert_close, run, trace

import shoal as sh
from shoal import ops
from shoal.compiler.passes.inline_loops import inline_loops
from shoal.ir import Graph
from shoal.ops.loop_op import Loop, scan


def halved(x):
    return ops.while_loop(lambda a: a > 1, lambda a: a / 2, x)


def test_a_while_loop_is_a_loop():
    graph, _ = trace(halved, np.float32(9))
    assert isinstance(graph.results[0].op, Loop)


@pytest.mark.parametrize(
    "condition, body, problem",
    [
        (lambda a: a > 1, lambda a: a, "the condition must be a bool scalar"),
        (lambda a: a.sum(), lambda a: a, "the condition must be a bool scalar"),
        (lambda a: a.sum() > 1, lambda a: a[1:], r"types to float32\[2\], from float32\[3\]"),
        (lambda a: a.sum() > 1, lambda a: a.astype("int32"), r"types to int32\[3\]"),
        (lambda a: a.sum() > 1, lambda a: (a, a), "the body takes 1 values and returns 2"),
    ],
)
def test_a_mistake_is_named_while_tracing(condition, body, problem):
    with pytest.raises(sh.ShoalError, match=f"while_loop: .*{problem}.*test_loops.py"):
        ops.while_loop(condition, body, Graph().input("x", 3))


def test_a_condition_that_is_always_true_is_not_compiled_as_a_counted_loop():
    graph = Graph()
    graph.set_outputs(ops.while_loop(lambda a: a.graph.constant(True), ops.tanh, graph.input("x", 3)))
    assert inline_loops(graph).results[0].op.name == "loop"


@pytest.mark.parametrize("examples", [0, 3])
@pytest.mark.parametrize("stacks", [False, True])
def test_a_batched_scan_and_its_gradient_match_numpy(examples, stacks, device):
    def product(rows):
        return scan(lambda _, x, row: [x * row] * (1 + stacks), [ops.ones_like(rows[0])], [rows])

    def results(xs):
        return [*sh.vmap(product)(xs), sh.grad(lambda xs: sh.vmap(product)(xs)[0].sum())(xs)]

    xs = np.random.default_rng(0).uniform(1, 2, (examples, 4, 2)).astype("f")
    expected = [xs.prod(1), *[xs.cumprod(1)] * stacks, xs.prod(1, keepdims=True) / xs]
    assert_close(run(results, xs, device=device), expected)


def test_batching_refuses_a_loop_whose_results_depend_on_its_trip_count():
    with pytest.raises(sh.ShoalError, match="loop has no batching rule"):
        trace(sh.vmap(sh.grad(halved)), np.float32([3, 9]))
