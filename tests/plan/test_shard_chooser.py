import pytest
from plans import DIAL_UP, ETHERNET, FAST, MIB, device

import shoal as sh
from shoal import ops
from shoal.plan.cost.cost_model import CostModel
from shoal.plan.partition.shard_chooser import ShardWorker, choose


def worker(gflops=100.0, link=FAST, memory=1 << 40, calibration="measured", **fields):
    return ShardWorker(device(gflops, gflops / 5, calibration), memory, link, **fields)


HOME = ShardWorker(device(), 1 << 40)


def choice(x, w, *workers, build=ops.matmul, sizes=None):
    graph = sh.Graph()
    result = build(graph.input("x", x), graph.param("w", w))
    return choose(result.node, CostModel(graph, sizes or {}), workers)


@pytest.mark.parametrize(
    ("x", "w", "build", "way"),
    [
        ((65536, 512), (512, 512), ops.matmul, "rows"),
        ((1, 4096), (4096, 32768), ops.matmul, "columns"),
        ((1, 65536), (65536, 512), ops.matmul, "k"),
        ((64, 64, 56, 56), (64, 64, 3, 3), ops.conv, "batch"),
        ((1, 512, 14, 14), (1024, 512, 3, 3), ops.conv, "channels"),
    ],
)
def test_each_way_wins_where_it_moves_least(x, w, build, way):
    found = choice(x, w, HOME, worker(), build=build)
    assert found.sharding.split.way == way and [x.worker for x in found.sharding.pieces] == [0, 1]
    assert 0.5 < found.seconds / found.home_seconds < 0.75 and way in found.reason


def test_pieces_are_sized_by_speed_and_cover_the_op():
    pieces = choice((1, 4096), (4096, 65536), HOME, worker(300), worker(400)).sharding.pieces
    assert [piece.units for piece in pieces] == pytest.approx([8192, 24576, 32768], rel=0.02)
    assert sum(piece.units for piece in pieces) == 65536


def test_an_axis_of_any_length_is_dealt_out():
    roomy = [each._replace(memory=1 << 62) for each in (HOME, worker())]
    pieces = choice(("rows", 512), (512, 512), *roomy, sizes={"rows": (1 << 44) + 1}).sharding.pieces
    assert len(pieces) == 2 and sum(piece.units for piece in pieces) == (1 << 44) + 1


def test_a_small_op_or_a_slow_link_keeps_it_local():
    for found in (
        choice((4, 8), (8, 8), HOME, worker()),
        choice((512, 512), (512, 512), HOME, worker(1e4, DIAL_UP)),
    ):
        assert (found.sharding, found.reason) == (None, "It stays local: no split is faster.")
        assert found.seconds == found.home_seconds and list(found.left_out) == [1]


def test_weights_that_must_first_be_sent_count():
    shapes = (1, 8192), (8192, 32768)
    assert choice(*shapes, HOME, worker(link=ETHERNET)).seconds < 0.035
    absent = choice(*shapes, HOME, worker(link=ETHERNET, holds_weights=False))
    assert absent.seconds > 0.98 * absent.home_seconds > 0.05


def test_workers_that_are_left_out_have_their_reasons():
    others = worker(1e6, calibration="uncalibrated"), worker(float("nan")), worker(link=DIAL_UP), worker()
    found = choice((1, 4096), (4096, 32768), HOME, *others)
    assert [piece.worker for piece in found.sharding.pieces] == [0, 4]
    assert found.left_out == {
        1: "its device is uncalibrated",
        2: "its device has a rate of nan, which is not finite and positive",
        3: "the others finish before its piece would",
    }


def test_it_splits_to_fit_even_where_that_is_slower():
    home, shapes = HOME._replace(memory=300 * MIB), ((1, 4096), (4096, 32768))
    found = choice(*shapes, home, worker(1, ETHERNET, 300 * MIB))
    assert found.seconds > found.home_seconds and "it needs 512.1 MiB" in found.reason
    assert all(x.units / found.sharding.split.units * 512 <= 300 for x in found.sharding.pieces)
    assert "no split fits either" in choice(*shapes, home, worker(memory=100 * MIB)).reason


def test_nothing_is_guessed():
    shapes = ("rows", 4096), (4096, 4096)
    assert choice(*shapes, HOME, worker()).reason == "It stays local: the dynamic size 'rows' has no hint."
    assert choice(*shapes, HOME, worker(), sizes={"rows": 4096}).sharding
    assert "add is not a matmul" in choice((4,), (4,), HOME, worker(), build=ops.add).reason
    found = choice((4096, 4096), (4096, 4096), worker(calibration="uncalibrated"), worker(1e4))
    assert found.sharding is None and "nothing can be ranked" in found.reason
