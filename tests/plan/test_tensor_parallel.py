"""The shards of a graph, run side by side in NumPy, against the whole."""

import random

import numpy as np
import pytest
from random_graphs import RandomGraph
from support import assert_close, random_array

import shoal as sh
from shoal import ops
from shoal.formats.weight_conversion import Weight
from shoal.ir import Factor, Op, verify
from shoal.models import DiT
from shoal.models.llama import Llama
from shoal.ops.all_reduce import AllReduce
from shoal.ops.evaluate import evaluate_node
from shoal.plan.partition.tensor_parallel import deal, regions, shards
from shoal.runtime.inputs import check_inputs


class Lockstep:
    """Every rank runs up to its next join, and then all get the sum."""

    def __init__(self, graph, shares):
        self.shards = shards(graph, shares)
        self.held = []
        for shard in self.shards:
            verify(shard)
            zeros = {name: np.zeros(x.shape, x.dtype.numpy) for name, x in shard.states.items()}
            self.held.append(zeros | shard.arrays)

    def run(self, inputs):
        ranks = [self.steps(shard, held, inputs) for shard, held in zip(self.shards, self.held)]
        steps = [next(rank) for rank in ranks]
        while steps[0][0] is not None:
            assert len({op for op, _ in steps}) == 1
            total = sum((term for _, term in steps[1:]), steps[0][1])
            steps = [rank.send(total) for rank in ranks]
        assert all(op is None for op, _ in steps)
        return steps[0][1]

    def steps(self, shard, held, inputs):
        given, sizes = check_inputs(shard, inputs)
        named = held | dict(zip(shard.inputs, given))
        arrays = {value: named[name] for name, value in shard.sources.items()}
        for node in shard.nodes:
            results = evaluate_node(node, [arrays[x] for x in node.inputs], sizes)
            if isinstance(node.op, AllReduce):
                results = [(yield node.op, results[0])]
            arrays.update(zip(node.outputs, results))
        held.update({name: arrays[value] for name, value in shard.updates.items()})
        yield None, [arrays[value] for value in shard.outputs.values()]


def agree(graph, shares, *feeds, tolerance=None):
    team, whole = Lockstep(graph, shares), sh.Session("reference").compile(graph)
    for inputs in feeds:
        assert_close(team.run(inputs), whole.run(inputs), tolerance)
    return team.shards


def held_bytes(graph):
    return sum(x.type.nbytes for x in (graph.params | graph.states).values())


def llama(heads=9, kv_heads=3, format=None, **settings):
    frequencies = tuple(0.7**n for n in range(16))
    model = Llama(320, 96, 256, 2, heads, kv_heads, 32, 1e-5, 64, frequencies, **settings)
    rng = np.random.default_rng(0)
    weights = {name: Weight(random_array(rng, shape, low=-0.3, high=0.3)) for name, shape in model.shapes()}
    weights = {name: x.converted(format if x.array.ndim == 2 else None) for name, x in weights.items()}
    return model.graph(weights, 16)


def turn(tokens, past):
    return {"tokens": np.int32(tokens), "past": np.empty((past, 0)), "keep": np.empty((len(tokens), 0))}


TURNS = turn([5, 319, 0, 170, -1], 0), turn([44], 5)


@pytest.mark.parametrize("shares", [[1], [1, 1], [1, 1, 1], [1, 1, 1, 1], [0.1, 3, 1], [0, 1, 1], [1] * 11])
@pytest.mark.parametrize(
    "settings",
    [
        {"tied": True},
        {"tied": True, "format": "Q4_0", "interleaved": True},
        {"heads": 4, "kv_heads": 1, "biased": frozenset({"attn_q", "attn_output"}), "head_norms": True},
        {"heads": 4, "kv_heads": 4, "format": "Q8_0", "window": 3, "windowed_layers": frozenset({0})},
    ],
)
def test_a_language_model_gives_the_same_logits_from_any_shares(settings, shares):
    agree(llama(**settings), shares, *TURNS)


@pytest.mark.parametrize("format", [None, "Q8_0"])
def test_a_layer_has_two_joins_and_each_rank_holds_only_its_slices(format):
    graph = llama(tied=True, format=format)
    mlp = 8 if format else 256
    assert [region.units for region in regions(graph)] == [320, 3, mlp, 3, mlp, 320]
    parts = shards(graph, [1] * 4)
    norms = sum(x.type.nbytes for x in graph.params.values() if x.ndim == 1)
    assert 2 * norms < sum(map(held_bytes, parts)) - held_bytes(graph) <= 3 * norms
    assert [sorted({x.shape[0] for x in part.states.values()}) for part in parts] == [[1], [1], [1], []]
    divided = {x for region in regions(graph) for x in region.held}
    assert divided == {x for x in (graph.params | graph.states).values() if x.ndim > 1}
    for name, array in parts[1].arrays.items():
        assert np.shares_memory(array, graph.arrays[name.partition("[")[0]])


def test_a_bad_index_into_a_divided_table_is_still_an_error():
    with pytest.raises(sh.ShoalError, match="index 320 is out of range for an axis of size 320"):
        Lockstep(llama(), [1, 1]).run(turn([320], 0))


def test_fused_queries_keys_and_values_are_divided_by_heads():
    model, graph, rng = DiT(8, 1, 10, 2, 24, 2, 3), sh.Graph(), np.random.default_rng(0)
    params = {
        name: graph.param(name, x.shape, value=rng.normal(0, 0.2, x.shape))
        for name, x in model.init().items()
    }
    feed = {"images": rng.normal(size=(2, 1, 8, 8)), "times": [0.1, 0.7], "labels": [3, 9]}
    images, times = graph.input("images", ("batch", 1, 8, 8)), graph.input("times", "batch")
    graph.set_outputs(model(params, images, times, graph.input("labels", "batch", "int64")))
    first, _ = agree(graph, [2, 1], feed)
    assert first.params["blocks.0.qkv.weight[:,:,0:16]"].shape == (24, 3, 16)


def test_convolutions_are_divided_by_channels():
    graph, rng = sh.Graph(), np.random.default_rng(0)

    def weights(*shape):
        return graph.param(f"w{len(graph.params)}", shape, value=rng.normal(0, 0.2, shape))

    x = ops.relu(ops.conv(graph.input("x", ("n", 3, 8, 8)), weights(10, 3, 3, 3), weights(10), padding=1))
    x = ops.conv(ops.max_pool(x, 2), weights(6, 10, 3, 3), padding=1)
    x = ops.conv(x, weights(14, 6, 1, 1))
    graph.set_outputs(x.reshape(x.shape[0], -1) @ weights(14 * 16, 5))
    agree(graph, [1, 2, 1], {"x": rng.normal(size=(2, 3, 8, 8))})
    assert [region.units for region in regions(graph)] == [10, 14]


@pytest.mark.parametrize("groups", [12, 3])
def test_a_grouped_convolution_is_sharded_between_its_groups(groups):
    graph, rng = sh.Graph(), np.random.default_rng(0)
    up, grouped, down = (
        graph.param(name, shape, value=rng.normal(0, 0.2, shape))
        for name, shape in {"a": (12, 4, 1, 1), "b": (24, 12 // groups, 3, 3), "c": (4, 24, 1, 1)}.items()
    )
    x = ops.conv(ops.conv(graph.input("x", (2, 4, 5, 5)), up), grouped, groups=groups)
    graph.set_outputs(ops.conv(x, down))
    agree(graph, [1, 2], {"x": rng.normal(size=(2, 4, 5, 5))})
    assert [region.units for region in regions(graph)] == [groups]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_floats_are_summed_before_they_are_rounded(dtype):
    graph, rng = sh.Graph(), np.random.default_rng(0)
    up, down = (graph.param(name, (48, 48), dtype, random_array(rng, (48, 48), dtype)) for name in "ab")
    graph.set_outputs(down @ (up @ graph.input("x", (48, 2), dtype)))
    agree(graph, [1, 1, 1], {"x": random_array(rng, (48, 2), dtype, -1, 1)}, tolerance=1e-12)
    assert len(regions(graph)) == 1


def test_a_state_stays_whole_if_its_new_value_is_also_wanted_whole():
    graph, rng = sh.Graph(), np.random.default_rng(0)
    up, down = (graph.param(name, (8, 8), value=rng.normal(size=(8, 8))) for name in "ab")
    first, second = (graph.state(name, (2, 8), value=rng.normal(size=(2, 8))) for name in "st")
    hidden = ops.tanh(graph.input("x", (2, 8)) @ up + first)
    graph.update(first, second)
    graph.update(second, hidden)
    graph.set_outputs(hidden @ down, second.sum())
    agree(graph, [1, 1], *({"x": rng.normal(size=(2, 8))} for _ in range(4)))


class Decay(Op):
    """A step of a recurrence: the output [batch, features], and the new state [features, batch]."""

    def infer(self, check, x, state):
        return x, state

    def reference(self, x, state):
        return x * state.T, 0.5 * state + x.T

    def sharding(self, node):
        return [Factor(1, (1, 0), other_results=[0])]


@pytest.mark.parametrize("state_is_output", [False, True])
def test_an_op_with_several_results_is_sharded_if_all_of_them_can_be(state_is_output):
    graph, rng = sh.Graph(), np.random.default_rng(0)
    up, down = (graph.param(name, (8, 8), value=rng.normal(size=(8, 8))) for name in "ab")
    state = graph.state("state", (8, 2), value=rng.normal(size=(8, 2)))
    hidden, new = graph.apply(Decay(), graph.input("x", (2, 8)) @ up, state)
    graph.update(state, new)
    graph.set_outputs(hidden @ down, *[new] * state_is_output)
    first, _ = agree(graph, [1, 1], *({"x": rng.normal(size=(2, 8))} for _ in range(3)))
    assert first.states["state"].shape == (8 if state_is_output else 4, 2)


class Weighty(RandomGraph):
    def move_linear(self, x):
        if not isinstance(depth := x.shape[-1], int):
            return None
        return x @ self.source([depth, self.pick.choice([6, 12, 24, 48])], "param") / depth**0.5

    move_linear_again = move_linear_once_more = move_linear_too = move_linear


@pytest.mark.parametrize("seed", range(80))
def test_random_graphs(seed):
    made, pick = Weighty(seed, steps=20), random.Random(seed)
    shares = [pick.choice([1, 1, 2, 0.2]) for _ in range(pick.randint(2, 5))]
    agree(made.graph, shares, made.inputs, made.inputs, tolerance=2e-4)


def test_units_are_dealt_so_that_the_last_rank_finishes_soonest():
    assert deal(3, [1, 1]) == [2, 1] and deal(3, [1, 1, 1, 1]) == [1, 1, 1, 0]
    assert deal(3, [1, 4]) == [0, 3] and deal(1536, [3, 1]) == [1152, 384]
    assert deal(50257, [1, 1, 0]) == [25120, 25137, 0]
    for shares in ([], [0, 0], [1, -1], [1, np.nan], [np.inf, 1]):
        with pytest.raises(sh.ShoalError, match="shares must be"):
            deal(8, shares)
