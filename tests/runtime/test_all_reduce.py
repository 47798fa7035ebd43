"""A tensor-parallel shard whose all-reduces run as host ops, between compiled segments."""

import numpy as np
import pytest

import shoal as sh
from shoal.ir import apply
from shoal.ops.all_reduce import AllReduce


@pytest.mark.parametrize("also_read_later", [False, True])
def test_a_state_stays_in_the_one_segment_that_touches_it(also_read_later):
    graph = sh.Graph()
    total = graph.state("total", 2, value=[10, 20])
    graph.update(total, new := total + apply(AllReduce(0), graph.input("x", 2) * 2))
    graph.set_outputs(apply(AllReduce(1), new * 3) + (total if also_read_later else 1))
    program, reference = (sh.Session(device).compile(graph) for device in ("cpu", "reference"))
    for step in range(3):
        np.testing.assert_array_equal(program.run({"x": [1, step]}), reference.run({"x": [1, step]}))
    assert program.get_state("total").tolist() == [16, 26]
    assert any(part.executable.graph.states for part in program._executable._parts()) != also_read_later
