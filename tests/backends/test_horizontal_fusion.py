"""Matmuls that share a left operand run as one launch, unless one needs another's result."""

import numpy as np
import pytest
from testing_utils import assert_close, random_array, trace

import shoal as sh
from shoal import ops
from shoal.backends.cpu import capabilities
from shoal.backends.cpu.call_frame import CallFrame, PlanSizes
from shoal.backends.cpu.horizontal_fusion import fusable_groups
from shoal.compiler.pipeline import make_launch_plan
from shoal.kernels.lang.target import AVX2
from shoal.runtime import profiling


def projections(x, q, k, v):
    return ops.attention(*((x @ w + 1).reshape(-1, 2, 32).swapaxes(0, 1) for w in (q, k, v)))


def gated(x, gate, up, down):
    return (ops.silu(x @ gate) * (x @ up)) @ down


@pytest.mark.parametrize(("function", "groups"), [(projections, [[0, 1, 2]]), (gated, [])])
@pytest.mark.parametrize("rows", [2, 70])
def test_only_independent_matmuls_are_fused(function, groups, rows):
    rng = np.random.default_rng(0)
    weights = [random_array(rng, (64, 64), "float32", -0.2, 0.2) for _ in range(3)]
    graph, inputs = trace(lambda x: function(x, *weights), random_array(rng, (rows, 64)))
    plan = make_launch_plan(graph, capabilities(AVX2))
    assert fusable_groups(plan.launches, CallFrame(plan, 1, PlanSizes(plan, [], AVX2)).indices) == groups
    one, three = (sh.Session("cpu", threads).compile(graph) for threads in (1, 3))
    assert len(profiling.time_kernels(three, inputs, 1)) == three.stats.kernels
    assert_close(three.run(inputs), sh.Session("reference").compile(graph).run(inputs))
    np.testing.assert_array_equal(one.run(inputs), three.run(inputs))
