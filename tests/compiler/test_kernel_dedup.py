"""Kernels that differ only in an offset are compiled once."""

import numpy as np
import pytest
from testing_utils import assert_close, random_array, trace

import shoal as sh
from shoal import ops
from shoal.backends.cpu import capabilities
from shoal.compiler.pipeline import make_launch_plan
from shoal.kernels.lang.target import AVX2

PIECES = 12
WEIGHTS = random_array(np.random.default_rng(1), (8, 8))
CASES = {
    "concat": lambda o, *xs: [o.concatenate(xs, 1)],
    "concat along a dynamic axis": lambda o, *xs: [o.concatenate(xs)],
    "stack": lambda o, *xs: [o.stack([o.tanh(x) for x in xs])],
    "stack last": lambda o, *xs: [o.stack(xs, -1)],
    "split": lambda o, *xs: o.split(o.concatenate(xs, 1), 2 * PIECES, 1),
    "reversed pieces": lambda o, *xs: [o.concatenate(o.split(o.concatenate(xs), PIECES)[::-1], 1)],
    "matmul of each piece": lambda o, *xs: [o.stack([x @ WEIGHTS for x in o.split(o.stack(xs), PIECES)])],
}


@pytest.mark.every_device(but=["reference"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_pieces_share_a_kernel(function, dynamic, device):
    arrays = random_array(np.random.default_rng(0), (PIECES, 5, 8))
    graph = sh.Graph()
    inputs = {f"x{index}": array for index, array in enumerate(arrays)}
    graph.set_outputs(*function(ops, *(graph.input(name, ("n" if dynamic else 5, 8)) for name in inputs)))
    assert_close(sh.Session(device).compile(graph).run(inputs), list(function(np, *arrays)))
    assert (
        len({repr(launch.template) for launch in make_launch_plan(graph, capabilities(AVX2)).launches}) <= 4
    )


def test_a_few_pieces_keep_constant_offsets():
    graph, _ = trace(lambda *xs: ops.concatenate(xs, 1), *np.ones((3, 5, 8), "f"))
    assert make_launch_plan(graph, capabilities(AVX2)).weights == []
