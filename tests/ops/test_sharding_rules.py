"""Every op's sharding rule, against the unsharded reference. A rule is tested on its op's samples."""

import math

import numpy as np
import pytest
from testing_utils import assert_close, random_array, trace

import shoal as sh
from shoal.ir import REGISTRY, Op, ShardSpec
from shoal.ops.numpy_interpreter import evaluate_values

SHARDABLE = [
    name
    for name, op in REGISTRY.items()
    if op.sharding is not Op.sharding or op.operand_specs is not Op.operand_specs
]


def sample_nodes(op):
    """Each node of this op in its samples, with the arrays of its operands and of its results."""
    rng = np.random.default_rng(0)
    for sample in op.samples:
        dtype = "float64" if "float64" in sample.dtypes else sample.dtypes[0]
        arrays = [random_array(rng, shape, dtype, sample.low, sample.high) for shape in sample.shapes]
        graph, _ = trace(sample.build, *arrays)
        known = dict(zip(graph.inputs.values(), arrays))
        for node in (node for node in graph.nodes if type(node.op) is op):
            yield node, *(evaluate_values(graph.nodes, x, known, {}) for x in (node.inputs, node.outputs))


def shard_of(array, spec, units, start, stop):
    """Takes one shard of an array: the units from `start` to `stop` of each segment of the sharded axis."""
    if spec is None:
        return array
    indices = np.arange(array.shape[spec.axis]).reshape(spec.runs, units, -1)
    return array.take(indices[:, start:stop].ravel(), spec.axis)


def count_units(factor, runs, arrays, specs):
    """The largest number of equal shards that each segment splits into, or 0 if the segments do not divide
    the axis."""
    lengths = [divmod(array.shape[spec.axis], spec.runs) for array, spec in zip(arrays, specs) if spec]
    lengths += [divmod(factor.size, runs)] if factor and factor.size else []
    return 0 if any(rest for _, rest in lengths) else math.gcd(*(length for length, _ in lengths))


def compute_shard(op, operands, specs, *bounds):
    shards = [shard_of(array, spec, *bounds) for array, spec in zip(operands, specs, strict=True)]
    graph, inputs = trace(lambda *xs: xs[0].graph.apply(op, *xs), *shards)
    return sh.Session("reference").compile(graph).run(inputs)


def check_result_shards(node, operands, results, spec):
    """Whether the rule allows this sharding of the first result."""
    if results[0].shape[spec.axis] % spec.runs or (specs := node.op.operand_specs(node, spec)) is None:
        return False
    factor = node.op.factor_along(node, spec.axis)
    result_specs = [spec, *(ShardSpec(axis, spec.runs) for axis in (factor.other_results if factor else ()))]
    units = count_units(factor, spec.runs, [*results, *operands], [*result_specs, *specs])
    for bounds in [(units, 0, 1), (units, 1, units)] if units > 1 else []:
        expected = [shard_of(*pair, *bounds) for pair in zip(results, result_specs, strict=True)]
        op = node.op.for_shard(node, spec.axis, expected[0].shape[spec.axis])
        assert_close(compute_shard(op, operands, specs, *bounds), expected)
    return units > 1


def check_partial_sums(node, operands, results, factor):
    specs = factor.operand_specs()
    if (units := count_units(factor, 1, operands, specs)) > 1:
        first, rest = (compute_shard(node.op, operands, specs, units, *x) for x in [(0, 1), (1, units)])
        assert_close([first[0] + rest[0]], results)
    return units > 1


@pytest.mark.parametrize("name", SHARDABLE)
def test_shards_equal_the_unsharded_result(name):
    checked = 0
    for node, operands, results in sample_nodes(REGISTRY[name]):
        for spec in (ShardSpec(axis, runs) for axis in range(results[0].ndim) for runs in (1, 2, 3)):
            checked += check_result_shards(node, operands, results, spec)
        for factor in (factor for factor in node.op.sharding(node) if factor.result is None):
            checked += check_partial_sums(node, operands, results, factor)
    assert checked, "the op needs a sample that its rule can shard"
