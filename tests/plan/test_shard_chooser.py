"""Tests of the shard chooser's decision for one matmul or convolution."""

import pytest
from planner_fixtures import DIAL_UP, ETHERNET, FAST, MIB, device

import shoal as sh
from shoal import ops
from shoal.ops.experts import grouped_matmul
from shoal.plan.cost.cost_model import CostModel
from shoal.plan.partition.shard_chooser import ShardWorker, choose_sharding


def worker(gflops=100.0, link=FAST, memory=1 << 40, calibration="measured", **fields):
    return ShardWorker(device(gflops, gflops / 5, calibration), memory, link, **fields)


LOCAL = ShardWorker(device(), 1 << 40)


def choice(x, w, *workers, local=LOCAL, build=ops.matmul, sizes=None):
    graph = sh.Graph()
    result = build(graph.input("x", x), graph.param("w", w))
    return choose_sharding(result.node, CostModel(graph, sizes or {}), [local, *workers])


@pytest.mark.parametrize(
    ("x", "w", "build", "factor"),
    [
        ((65536, 512), (512, 512), ops.matmul, "rows"),
        ((1, 4096), (4096, 32768), ops.matmul, "columns"),
        ((1, 65536), (65536, 512), ops.matmul, "k"),
        ((64, 64, 56, 56), (64, 64, 3, 3), ops.conv, "batch"),
        ((1, 512, 14, 14), (1024, 512, 3, 3), ops.conv, "channels"),
    ],
)
def test_each_factor_wins_where_it_moves_least(x, w, build, factor):
    decision = choice(x, w, worker(), build=build)
    assert decision.sharding.factor.name == factor and [x.worker for x in decision.sharding.shards] == [0, 1]
    assert 0.5 < decision.seconds / decision.local_seconds < 0.75 and factor in decision.reason


def test_shards_are_sized_by_speed_and_cover_the_op():
    shards = choice((1, 4096), (4096, 65536), worker(300), worker(400)).sharding.shards
    assert [shard.units for shard in shards] == pytest.approx([8192, 24576, 32768], rel=0.02)
    assert sum(shard.units for shard in shards) == 65536


def test_an_axis_of_any_length_can_be_sharded():
    local, other, rows = LOCAL._replace(memory=1 << 62), worker(memory=1 << 62), (1 << 44) + 1
    shards = choice(("rows", 512), (512, 512), other, local=local, sizes={"rows": rows}).sharding.shards
    assert len(shards) == 2 and sum(shard.units for shard in shards) == rows


def test_a_small_op_or_a_slow_link_keeps_it_local():
    for x, w, other in [((4, 8), (8, 8), worker()), ((512, 512), (512, 512), worker(1e4, DIAL_UP))]:
        decision = choice(x, w, other)
        assert (decision.sharding, decision.reason) == (None, "It is not sharded: no split is faster.")
        assert decision.seconds == decision.local_seconds and list(decision.left_out) == [1]


def test_weights_that_must_first_be_sent_count():
    shapes = (1, 8192), (8192, 32768)
    assert choice(*shapes, worker(link=ETHERNET)).seconds < 0.035
    absent = choice(*shapes, worker(link=ETHERNET, holds_weights=False))
    assert absent.seconds > 0.98 * absent.local_seconds > 0.05


def test_workers_that_are_left_out_have_their_reasons():
    others = worker(1e6, calibration="uncalibrated"), worker(float("nan")), worker(link=DIAL_UP), worker()
    decision = choice((1, 4096), (4096, 32768), *others)
    assert [shard.worker for shard in decision.sharding.shards] == [0, 4]
    assert decision.left_out == {
        1: "its device is uncalibrated",
        2: "its device has a rate of nan, which is not finite and positive",
        3: "the others finish before its shard would",
    }


def test_an_op_is_sharded_to_fit_even_where_that_is_slower():
    local, shapes = LOCAL._replace(memory=300 * MIB), ((1, 4096), (4096, 32768))
    decision = choice(*shapes, worker(1, ETHERNET, 300 * MIB), local=local)
    assert decision.seconds > decision.local_seconds and "it needs 512.1 MiB" in decision.reason
    units = {"columns": 32768, "k": 4096}[decision.sharding.factor.name]
    assert all(x.units / units * 512 <= 300 for x in decision.sharding.shards)
    assert "no split fits either" in choice(*shapes, worker(memory=100 * MIB), local=local).reason


def test_nothing_is_guessed():
    shapes = ("rows", 4096), (4096, 4096)
    unhinted = choice(*shapes, worker())
    assert unhinted.reason == "It is not sharded: the dynamic size 'rows' has no hint."
    assert choice(*shapes, worker(), sizes={"rows": 4096}).sharding
    assert "add is not a matmul" in choice((4,), (4,), worker(), build=ops.add).reason
    decision = choice((4096, 4096), (4096, 4096), worker(1e4), local=worker(calibration="uncalibrated"))
    assert decision.sharding is None and "nothing to compare with" in decision.reason


def test_all_experts_must_fit_though_a_token_reads_two():
    def route(x, w):
        return grouped_matmul(x, w, [[0, 1]])

    shapes, memory = ((1, 1, 1024), (64, 1024, 1024)), 160 * MIB
    decision = choice(*shapes, worker(memory=memory), local=LOCAL._replace(memory=memory), build=route)
    assert len(decision.sharding.shards) == 2 and "it needs 256" in decision.reason
    assert decision.seconds < 2 * decision.local_seconds
