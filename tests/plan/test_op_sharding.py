"""Tests that a matmul or convolution computed in shards equals the unsharded op."""

import itertools

import numpy as np
import pytest
from testing_utils import assert_close, random_array

import shoal as sh
from shoal import ops
from shoal.formats.weight_conversion import Weight
from shoal.ir import verify
from shoal.ir.sizes import evaluate
from shoal.ops.experts import grouped_matmul
from shoal.plan.multi_device_executable import MultiDeviceExecutable, sharded_steps
from shoal.plan.partition.op_sharding import OpShard, OpSharding, shard_ops, shardable_factors, unit_count
from shoal.runtime import profiling


def random_matmul(rng, graph):
    m, k, n = rng.integers(1, 20, 3).tolist()
    dtype = str(rng.choice(["float32", "float32", "float64", "float16", "int32"]))
    left, right = [((), ()), ((3,), ()), ((2, 1), (3,))][rng.integers(3)]
    x = graph.input("x", (*left, "m" if rng.random() < 0.5 else m, k), dtype)
    transposed = rng.random() < 0.5
    shape = (*right, n, k) if transposed else (*right, k, n)
    w = graph.param("w", shape, dtype, random_array(rng, shape, dtype))
    return x @ (w.swapaxes(-1, -2) if transposed else w), {"m": m}


def random_conv(rng, graph):
    axes, (groups, channels, filters, batch) = rng.integers(2, 4), rng.integers(1, 5, 4).tolist()
    x = graph.input("x", ("m" if rng.random() < 0.5 else batch, groups * channels, *[6] * axes))
    shape = (groups * filters, channels, *rng.integers(1, 4, axes).tolist())
    stride, padding, dilation = rng.integers([1, 0, 1], 3).tolist()
    w = graph.param("w", shape, value=random_array(rng, shape))
    return ops.conv(x, w, stride=stride, padding=padding, dilation=dilation, groups=groups), {"m": batch}


def random_experts(rng, graph):
    m, active, experts, n, blocks = rng.integers(1, 5, 5).tolist()
    x = graph.input("x", ("m", active if rng.random() < 0.5 else 1, 32 * blocks))
    weight = Weight(random_array(rng, (experts, n, 32 * blocks), "bfloat16"))
    ids = ops.broadcast_to(ops.argmax(x[:, :, :experts], -1), (x.shape[0], active))
    return grouped_matmul(x, weight.elements(weight.declare(graph, "w")), ids), {"m": m}


def random_sharding(rng, factor, units):
    bounds = [0, *sorted(set(rng.integers(1, units + 1, 3).tolist()) | {units})]
    return OpSharding(factor, tuple(OpShard(n % 2, int(count)) for n, count in enumerate(np.diff(bounds))))


def on_two_devices(graph, shardings, device):
    workers = [sh.Session(device, 1).backend for _ in range(2)]
    return sh.Program(graph, MultiDeviceExecutable(graph, sharded_steps(graph, shardings, workers)))


@pytest.mark.parametrize(
    ("build", "seed"),
    [*itertools.product([random_matmul, random_conv], range(40)), (random_experts, 0), (random_experts, 1)],
)
def test_sharded_ops_equal_the_unsharded_ones(graph, build, seed):
    rng, reference = np.random.default_rng(seed), sh.Session("reference")
    result, sizes = build(rng, graph)
    graph.set_outputs(result)
    whole, x = reference.compile(graph), graph.inputs["x"]
    for factor in shardable_factors(result.node):
        shardings = {
            result.node: random_sharding(rng, factor, evaluate(unit_count(result.node, factor), sizes))
        }
        sharded, (workers,) = shard_ops(graph, shardings, split_params=seed % 2 == 0)
        verify(sharded)
        assert list(workers.values()) == [shard.worker for shard in shardings[result.node].shards]
        parallel = on_two_devices(graph, shardings, "cpu" if seed == 1 else "reference")
        programs = reference.compile(sharded), parallel
        for m in (sizes["m"], 1, 23):
            inputs = {"x": random_array(rng, x.type.shape_at({"m": m}), x.dtype)}
            for program in programs:
                assert_close(program.run(inputs), whole.run(inputs))


@pytest.mark.parametrize("name", ["columns", "k"])
def test_quantised_weights_are_split_between_blocks_and_stay_quantised(graph, rng, name):
    weight = Weight(random_array(rng, (48, 96))).converted("Q8_0")
    y = graph.input("x", (2, 96)) @ weight.elements(weight.declare(graph, "w")).T
    graph.set_outputs(y)
    (factor,) = (each for each in shardable_factors(y.node) if each.name == name)
    assert unit_count(y.node, factor) == {"columns": 48, "k": 3}[name]
    sharding = OpSharding(factor, (OpShard(0, 1), OpShard(1, 2)))
    sharded, _ = shard_ops(graph, {y.node: sharding}, split_params=True)
    assert [x.nbytes for x in sharded.arrays.values()] == [16 * 102, 32 * 102]
    program, inputs = sh.Session("cpu").compile(sharded), {"x": random_array(rng, (2, 96))}
    assert_close(program.run(inputs), sh.Session("cpu").compile(graph).run(inputs))
    assert sum(x.name.startswith("quantised") for x in profiling.kernels(program, {})) == 2


def test_params_and_state_of_a_multi_device_graph_are_set_and_read_by_their_own_names(graph):
    total, y = graph.state("total", (2, 4)), graph.input("x", (2, 3)) @ graph.param("w", (3, 4))
    graph.update(total, total + y)
    graph.set_outputs(y=y, again=y)
    sharding = OpSharding(shardable_factors(y.node)[1], (OpShard(0, 1), OpShard(1, 3)))
    program = on_two_devices(graph, {y.node: sharding}, "reference")
    for scale in (1, 10):
        program.set_param("w", np.full((3, 4), scale))
        first, second = program.run({"x": np.ones((2, 3))})
        assert (first == 3 * scale).all() and not np.shares_memory(first, second)
    assert (program.get_state("total") == 33).all()
