"""Tests of the whole-model planner's choice of placement, on simulated clusters."""

import itertools
import json

import numpy as np
import pytest
from llama_configs import llama_config
from planner_fixtures import DIAL_UP, ETHERNET, FAST, MIB, blocks, check_stages, cluster, identical, machine
from random_graphs import RandomGraph

import shoal as sh
from shoal import ops
from shoal.formats.weight_conversion import Weight
from shoal.nn.cache import step_sizes
from shoal.ops.data_dependent import nonzero
from shoal.plan.cost.hardware import Cluster, LinkProfile
from shoal.plan.graph_costs import GraphProfile
from shoal.plan.partition.pipeline_stages import raise_composites
from shoal.plan.placement import RankGroup
from shoal.plan.placement_cost import PlacementCostModel
from shoal.plan.planner import plan

ONE, MANY = {"batch": 1}, {"batch": 512}


def params_per_stage(result):
    return [len(graph.params) for graph in result.graphs()]


def test_one_device_is_compute_bound_or_memory_bound():
    graph, alone = blocks(4), cluster(machine(100))
    batched, chosen = (plan(graph, alone, sizes).chosen for sizes in (MANY, ONE))
    assert batched.latency_seconds == pytest.approx(8 * 2 * 512 * MIB / 100e9, rel=0.02)
    assert chosen.latency_seconds == pytest.approx(32 * MIB / 20e9, rel=0.02)
    assert chosen.stages[0].memory_bytes[0] == pytest.approx(32 * MIB, rel=0.001)


@pytest.mark.parametrize(
    ("link", "objective", "strategy"),
    [
        (FAST, "latency", "tensor"),
        (ETHERNET, "latency", "single"),
        (ETHERNET, "throughput", "pipeline"),
        (DIAL_UP, "throughput", "single"),
    ],
)
def test_the_link_and_the_objective_decide_the_strategy(link, objective, strategy):
    result = plan(blocks(8), identical(2, link), {"batch": 16}, objective)
    assert (result.chosen.strategy, result.chosen.ranks[0]) == (strategy, 0)
    assert {x.strategy for x, _ in result.alternatives} | {strategy} == {"single", "pipeline", "tensor"}
    assert list(result.left_out) == [1] * (strategy == "single")
    assert json.loads(json.dumps(result.report()))["placement"]["strategy"] == strategy


def test_stages_and_shares_follow_speed():
    unequal = cluster(machine(100), machine(300))
    assert params_per_stage(plan(blocks(8), unequal, MANY, "throughput", "pipeline")) == [4, 12]
    assert plan(blocks(8), unequal, MANY).chosen.stages[0].shares == pytest.approx((0.25, 0.75))


def test_a_much_faster_machine_takes_it_all_and_a_much_slower_one_nothing():
    result = plan(blocks(4), cluster(machine(10), machine(1000), machine(1), link=ETHERNET), MANY)
    assert (result.chosen.layout, list(result.left_out)) == ("1", [0, 2])


def test_memory_overrules_speed():
    tight = cluster(machine(100, 60 * MIB), machine(300, 18 * MIB), link=ETHERNET)
    result = plan(blocks(8), tight, ONE, strategies=["pipeline"])
    assert params_per_stage(result) == [12, 4] and "No one device can hold the model" in result.reason
    assert "rank 0 would need 64.0 MiB, and has 60.0 MiB" in [why for _, why in result.alternatives]
    (stage,) = plan(blocks(8), tight, ONE, placement="tensor").chosen.stages
    assert 13 * MIB < stage.memory_bytes[1] <= 18 * MIB
    with pytest.raises(sh.ShoalError, match=r"needs 128\.0 MiB of memory, and the machines have 78\.0 MiB"):
        plan(blocks(16), tight, ONE)


def test_a_matmul_too_large_for_any_machine_is_sharded(graph, rng):
    weights = graph.param("w", (512, 1024), value=rng.random((512, 1024)) / 99)
    graph.set_outputs(ops.tanh(graph.input("x", (1, 512)) @ weights))
    result = plan(graph, identical(3, memory=MIB, teams=False), {})
    assert result.chosen.layout == "0,1,2" and "To fit, 1 of its matmuls" in result.reason
    assert all(sum(x.nbytes for x in stage.arrays.values()) < MIB for stage in result.graphs())
    check_stages(graph, result.graphs(), {"x": rng.normal(size=(1, 512))})


def test_tensor_parallel_groups_on_two_hosts_make_a_mix():
    hosts = [machine(memory=20 * MIB, host=name, cores=2) for name in "aabb"]
    result = plan(blocks(8), cluster(*hosts, link=LinkProfile(1e-4, 0.11, "measured")), {"batch": 16})
    assert (result.chosen.strategy, result.chosen.layout, params_per_stage(result)) == (
        "mix",
        "0+1,2+3",
        [8, 8],
    )


def test_ranks_that_would_share_one_core_gain_nothing():
    crowded = identical(2, host="a", cores=1)
    assert [plan(blocks(4), crowded, MANY, x).chosen.layout for x in ("latency", "throughput")] == ["0", "0"]


def test_many_machines():
    machines = [machine(100 + rank % 3, 40 * MIB) for rank in range(40)]
    result = plan(blocks(80), cluster(*machines, link=ETHERNET), MANY, "throughput", strategies=["pipeline"])
    assert len(result.chosen.ranks) > 30 and sum(params_per_stage(result)) == 160


@pytest.mark.parametrize("objective", ["latency", "throughput"])
@pytest.mark.parametrize("seed", range(6))
def test_no_cuts_in_any_order_beat_the_plan(seed, objective):
    rng, graph, sizes = np.random.default_rng(seed), blocks(3), {"batch": 64}
    machines = [machine(rng.uniform(20, 200), int(rng.uniform(10, 30) * MIB)) for _ in range(3)]
    trio = cluster(*machines, link=LinkProfile(1e-4, 10 ** rng.uniform(-2, 1), "measured"))
    model = PlacementCostModel(GraphProfile(raise_composites(graph), sizes), trio)
    tried = [
        model.predict([RankGroup((rank,), (1.0,)) for rank in order], cuts)
        for count in (1, 2, 3)
        for order in itertools.permutations(range(3), count)
        if 0 not in order[1:]
        for cuts in itertools.combinations(range(1, model.profile.num_segments), count - 1)
    ]
    best = min(each.seconds(objective) for each in tried if each.fits)
    chosen = plan(graph, trio, sizes, objective, strategies=["pipeline"]).chosen
    assert chosen.seconds(objective) <= best * 1.06


def test_a_guess_is_shown_and_never_ranked_however_good():
    result = plan(blocks(4), cluster(machine(), machine(1e6, calibration="uncalibrated")), MANY)
    ((guess, why),) = result.alternatives
    assert result.chosen.layout == "0" and guess.latency_seconds < result.chosen.latency_seconds / 100
    assert "uncalibrated" in why and result.left_out == {1: "its device is uncalibrated"}


@pytest.mark.parametrize("bad", [0.0, -5.0, float("nan"), float("inf")])
def test_a_node_with_an_invalid_profile_is_left_out_unless_it_is_requested(bad):
    for pair in (cluster(machine(), machine(bad)), identical(2, LinkProfile(0, bad, "measured"))):
        result = plan(blocks(2), pair, MANY)
        assert result.chosen.layout == "0" and "not finite and positive" in result.left_out[1]
        forced = plan(blocks(2), pair, MANY, placement="pipeline").chosen
        assert (forced.layout, forced.latency_seconds) == ("0,1", None)


def test_when_nothing_can_be_ranked_the_work_stays_local_and_the_report_says_so():
    loop = sh.Graph()
    loop.set_outputs(ops.while_loop(lambda x: x.sum() < 9, lambda x: x @ x, loop.input("x", (512, 512))))
    pair, guesses = cluster(machine(), machine(1e4)), identical(2, calibration="uncalibrated")
    cases = [(blocks(2), pair, {}, "'batch' has no hint"), (loop, pair, {}, "is a host op")]
    for graph, machines, sizes, why in [*cases, (blocks(2), guesses, MANY, "uncalibrated")]:
        result = plan(graph, machines, sizes)
        assert result.chosen.layout == "0" and result.graphs() == [graph]
        assert result.reason.startswith("No placements can be compared, so the model runs locally")
        assert why in result.reason
    small = identical(3, memory=10 * MIB, teams=False)
    assert plan(blocks(2), small).chosen.layout == "0,1"


@pytest.mark.parametrize(
    ("placement", "layout"),
    [
        ("single", "0"),
        ("pipeline", "0,1,2"),
        ("tensor", "0+1+2"),
        ("mix", "0+1,2"),
        ("2", "2"),
        (" 2+1 ", "2+1"),
    ],
)
def test_the_user_can_override_the_placement(placement, layout):
    assert plan(blocks(6), identical(3, DIAL_UP), MANY, placement=placement).chosen.layout == layout


def test_a_pipeline_that_is_asked_for_gives_every_rank_real_work():
    assert params_per_stage(plan(blocks(2, 8), Cluster((machine(), machine())), placement="pipeline")) == [
        2,
        2,
    ]
    assert params_per_stage(
        plan(blocks(2), cluster(machine(), machine(0.01)), MANY, placement="pipeline")
    ) == [3, 1]


def test_an_override_can_set_the_shares():
    stages = plan(blocks(6), identical(3), MANY, placement="0:3+2:1,1").chosen.stages
    assert [(x.ranks, x.shares) for x in stages] == [((0, 2), (0.75, 0.25)), ((1,), (1.0,))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"placement": "fastest"}, "must be auto, single"),
        ({"placement": "0,"}, "must be auto, single"),
        ({"placement": 3}, "must be auto, single"),
        ({"placement": "0+0"}, "names a rank twice"),
        ({"placement": "1,0"}, "rank 0 must come first"),
        ({"placement": "0,7"}, "names rank 7, and the last is 1"),
        ({"placement": "0:1+1"}, "a share above 0, or none"),
        ({"placement": "tensor"}, "rank 1 cannot take part"),
        ({"placement": "mix"}, "three ranks or more"),
        ({"objective": "speed"}, "latency or throughput"),
        ({"sizes": {"batch": -1}}, "'batch' must be a whole number"),
        ({"sizes": [1]}, "must be a dict"),
    ],
)
def test_a_bad_request_is_refused(options, message):
    with pytest.raises(sh.ShoalError, match=message):
        plan(blocks(1), cluster(machine(), machine(teams=False)), **options)


@pytest.mark.parametrize("seed", range(20))
def test_any_graph_can_be_planned_and_its_stages_compute_it(seed):
    case, machines = RandomGraph(seed), cluster(machine(), machine(300), machine(30))
    sizes = sh.runtime.inputs.check_inputs(case.graph, case.inputs)[1]
    assert 0 < plan(case.graph, machines, sizes).chosen.latency_seconds < 0.01
    stages = plan(case.graph, machines, sizes, placement="pipeline").graphs()
    check_stages(case.graph, stages, case.inputs, 1e-4)


def test_a_graph_with_nothing_to_do_can_be_planned(graph):
    graph.set_outputs(graph.input("x", 3))
    for placement in ("auto", "pipeline"):
        assert plan(graph, identical(2), placement=placement).chosen.layout == "0"


def test_a_data_dependent_size_stays_in_its_stage(graph):
    graph.set_outputs(ops.exp(nonzero(ops.floor(graph.input("x", 5) * 2), "count").astype("float32")) + 1)
    machines, inputs = identical(5), {"x": [0, 1, 0.2, 3, 4]}
    assert "cost is unknown" in plan(graph, machines).reason
    stages = plan(graph, machines, placement="pipeline").graphs()
    assert len(stages) > 1 and any(node.op.defined_dims for node in stages[-1].nodes)
    check_stages(graph, stages, inputs)


def test_predicted_memory_is_what_a_language_model_holds():
    model = llama_config(4096, 128, 256, 4, 4, 2, 32, tie_word_embeddings=True)
    weights = {name: Weight(np.zeros(shape, np.float32)) for name, shape in model.shapes().items()}
    whole, decode = model.graph(weights, 64), step_sizes(seq=1, past=9)
    result = plan(whole, identical(2), decode, placement="pipeline")
    for stage, graph in zip(result.chosen.stages, result.graphs(), strict=True):
        actual = sh.Session("cpu").compile(graph).stats.weight_bytes
        assert stage.memory_bytes[0] == pytest.approx(actual, rel=0.05)
    slow = plan(whole, cluster(machine(), machine(0.1)), placement="pipeline")
    assert [len(graph.states) for graph in slow.graphs()] == [6, 2], "even a slow rank gets a layer"
