"""Tensor parallelism on a mesh, through shared memory and through messages, and carrying on after a loss."""

import dataclasses
import functools
import gc
import json
import os
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import language_models as tiny
import meshes
import numpy as np
import pytest
from support import assert_close

import shoal as sh
from shoal import llm, mesh, ops
from shoal.backends.cpu.all_reduce import MAILBOX_BYTES, Mailbox
from shoal.formats.weight_conversion import Weight
from shoal.ir import apply
from shoal.mesh.collectives.all_reduce import MessageAllReduce, SharedMemoryAllReduce, time_joins
from shoal.mesh.collectives.all_to_all import LoneGroup
from shoal.mesh.diagnostics import all_reduce_bench
from shoal.mesh.parallel.shard_runner import compile_shard
from shoal.ops.all_reduce import AllReduce
from shoal.plan.cost import calibration_cache
from shoal.plan.placement import RankGroup
from shoal.system.shared_memory import SharedMemory

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = tiny.token_ids(9)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Six heads share two key heads, so in a team of three one rank has none."""
    module = tiny.make_module(
        hidden_size=192, num_attention_heads=6, num_hidden_layers=3, tie_word_embeddings=True
    )
    return tiny.save_gguf(module, tmp_path_factory.mktemp("model") / "model.gguf")


@pytest.fixture(params=["shared memory", "messages"])
def through(request, three, monkeypatch):
    if request.param == "messages":
        for node in three.nodes:
            monkeypatch.setattr(node, "figures", dataclasses.replace(node.figures, host=""))
    return request.param


def generated(model, count=12):
    return model.generate_ids(PROMPT, max_tokens=count, ignore_eos=True)


def network():
    """The bad index is met after a join, and only by the ranks that have a part of the last product."""
    rng, graph = np.random.default_rng(0), sh.Graph()
    x = graph.input("x", ("batch", 64))
    for layer, shape in enumerate([(64, 96), (96, 64), (64, 16), (16, 64)]):
        x = ops.tanh(x @ graph.param(f"w{layer}", shape, value=rng.normal(0, 0.2, shape)))
        if layer == 1:
            x = ops.take(ops.rms_norm(x), graph.input("rows", "batch", "int64"), 0)
    graph.set_outputs(y=x)
    return graph


def feed(batch, row=0):
    return {"x": np.random.default_rng(batch).normal(size=(batch, 64)), "rows": [row] * batch}


def test_a_language_model_gives_one_machines_tokens(three, through, path):
    alone, spread = llm.load(path), llm.load(path, mesh=three, placement="0:1+1:1+2:1")
    assert_close(spread.logits(PROMPT), alone.logits(PROMPT))
    assert list(generated(spread)) == list(generated(alone))
    assert max(each.weight_bytes for each in spread.program.placement) < 0.45 * alone.bytes_per_token


def test_a_team_of_workers_runs_a_stage_of_quantised_products(three, through):
    rng, graph = np.random.default_rng(0), sh.Graph()
    x = graph.input("x", (1, 64))
    for layer in range(6):
        weight = Weight(np.float32(rng.normal(0, 0.2, (64, 64)))).converted("Q8_0")
        x = ops.relu(x @ weight.elements(weight.declare(graph, f"w{layer}")).T)
    graph.set_outputs(x)
    mixed, inputs = three.compile(graph, placement="0,2:1+1:1"), {"x": feed(1)["x"]}
    assert [each.rank for each in mixed.placement] == [0, 2, 1]
    assert_close(mixed.run(inputs), sh.Session().compile(graph).run(inputs), 1e-2)


def test_streams_long_rows_and_errors(three, through):
    team, whole = three.compile(network(), placement="0:0.001+1:1+2:1"), sh.Session().compile(network())
    feeds = [feed(batch) for batch in (1, 0, 3000, 2, 5, 1)]
    for inputs, outputs in zip(feeds, team.stream(feeds), strict=True):
        assert_close(outputs, whole.run(inputs))
    for _ in range(2):
        with pytest.raises(sh.ShoalError, match=r"^rank 1 \(local-1\): gather: index 7"):
            team.run(feed(2, row=7))
        assert_close(team.run(feed(3)), whole.run(feed(3)))


def test_a_shard_on_the_cpu_is_one_native_segment(three):
    program = three.compile(network(), placement="0+1")._hop.program._program
    names = [kernel.name.partition("_")[0] for kernel in program._executable.kernels({"batch": 1})]
    assert names.count("join") == 2


def test_a_device_without_native_joins_takes_part(three):
    stage, team = mesh.Stage(network(), device="reference"), RankGroup((0, 1, 2), (1, 1, 1))
    outputs = mesh.Pipeline(three.crew, [stage], None, [team]).run(feed(3))
    assert_close(outputs, sh.Session().compile(network()).run(feed(3)))


def test_ranks_that_are_bound_to_different_cores_do_not_crowd_each_other(three, monkeypatch):
    for node, core in zip(three.nodes, (4, 5, 5)):
        monkeypatch.setattr(node, "affinity", (core,))
        monkeypatch.setattr(node, "figures", dataclasses.replace(node.figures, cores=1))
    assert [three.crew.form_team(ranks).crowded for ranks in ([0, 1], [1, 2])] == [False, True]


def test_the_bench_finds_exact_sums(three, through):
    found = all_reduce_bench.bench_all_reduce(three, 1001, 3)
    assert (found.passed, found.through) == (True, through) and all_reduce_bench.check_matmul(three).passed


def test_a_join_over_messages_allocates_no_rows(three, monkeypatch):
    for node in three.nodes:
        monkeypatch.setattr(node, "figures", dataclasses.replace(node.figures, host=""))
    joined, width, rows_allocated = MessageAllReduce._join, 100_000, []

    def join(self, source, target):
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        joined(self, source, target)
        rows_allocated.append((tracemalloc.get_traced_memory()[1] - before) // (2 * width))

    monkeypatch.setattr(MessageAllReduce, "_join", join)
    tracemalloc.start()
    try:
        assert all_reduce_bench.bench_all_reduce(three, width, 20).passed
    finally:
        tracemalloc.stop()
    # The stagings are made once, and so is room for the two rows that each other rank can be ahead.
    assert len(rows_allocated) == 44 and 1 <= np.count_nonzero(rows_allocated) <= 4


def test_the_bench_tells_wrong_answers():
    """Its turns go through the caches, through memory, and the better way."""
    rows, product = all_reduce_bench.rows_for(3, 64), all_reduce_bench.ShardedMatmul(2)
    memory = SharedMemory.create(SharedMemoryAllReduce.memory_for(3, 256))
    with ThreadPoolExecutor(3) as threads:
        times = list(threads.map(lambda x: time_joins(lone_join(x, 3, memory), rows[x], 20), range(3)))
    assert all_reduce_bench.judge_join(rows, times, "").passed
    assert all_reduce_bench.judge_join(rows[::-1], times, "").wrong_ranks == [0, 1, 2]
    results = np.float32([product._matrix.astype(float) @ product.inputs["x"].astype(float)] * 2)
    assert product.judge(results).passed and not product.judge(results * 1.001).within_tolerance
    results[1, 0] = np.nextafter(results[1, 0], np.float32(9))
    assert not product.judge(results).ranks_identical


def lone_join(rank, world, memory, **options):
    with LoneGroup(0, ["here"]) as group:
        pass
    group.rank, group.names = rank, ["here"] * world
    return SharedMemoryAllReduce(group, range(world), memory, crowded=True, **options)


@pytest.mark.parametrize("operand", ["input", "param", "constant"])
def test_shards_reach_their_control_blocks_without_a_param(operand):
    """The ranks compile equal graphs, and each must all-reduce even what it knows ahead of the run."""
    graph, row = sh.Graph(), np.float32([1, 2, 3])
    sources = {
        "input": graph.input("x", (3,)),
        "param": graph.param("w", (3,), value=row),
        "constant": graph.constant(row),
    }
    graph.outputs["y"] = apply(AllReduce(1), apply(AllReduce(0), sources[operand]))
    memory = SharedMemory.create(SharedMemoryAllReduce.memory_for(2))
    joins = [lone_join(rank, 2, memory) for rank in range(2)]
    programs = [compile_shard(sh.Session("cpu", 1), graph, join) for join in joins]

    def run(program, join):
        with join.running(2):
            return program.run({"x": row})[0].tolist()

    assert [list(program._executable.graph.params) for program in programs] == [["w"]] * 2
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, programs, joins)) == [[4, 8, 12]] * 2


def test_a_rank_that_listens_is_cued_through_memory_and_any_other_needs_a_message(monkeypatch):
    monkeypatch.setattr("shoal.mesh.collectives.all_reduce._LISTENING_NANOSECONDS", 60 * 10**9)
    memory = SharedMemory.create(SharedMemoryAllReduce.memory_for(3))
    leader, listener, _ = (lone_join(rank, 3, memory) for rank in range(3))
    with ThreadPoolExecutor(1) as thread:
        for last, cue, deaf in ((2, b"run", [2]), (4, bytes(MAILBOX_BYTES), [1, 2])):
            with listener.running(last), leader.running(last + 2):
                heard = thread.submit(listener.listen)
                while leader._desks[1, Mailbox.DOORBELL] != last:
                    os.sched_yield()
                assert leader.ring_bells(last, cue) == deaf
                assert heard.result() == (None if 1 in deaf else cue)
    with listener.running(6), leader.running(8):
        assert leader.ring_bells(6, b"early") == [1, 2] and listener.listen() is None


def test_a_join_that_nobody_comes_to_ends_at_its_deadline():
    join = lone_join(0, 2, SharedMemory.create(SharedMemoryAllReduce.memory_for(2)), deadline=0.05)
    with pytest.raises(sh.ShoalError, match=r"rank 1 \(here\) did not come"), join.running(2):
        join(np.ones(3, np.float32))


def test_a_handle_opens_only_a_meshs_memory(tmp_path):
    with (tmp_path / "precious").open("w") as file, pytest.raises(sh.ShoalError, match="not of a mesh"):
        SharedMemory.attach(os.getpid(), file.fileno(), "")


def test_a_killed_rank_gives_an_error_and_leaves_no_shared_memory():
    with mesh.connect(2, local=True, threads=1) as ranks:
        team = ranks.compile(network(), placement="0+1")
        team.run(feed(1))
        name = ranks.crew.memory.secret
        assert f"/memfd:shoal-mesh-{name} (deleted)" in maps_of("self")  # so it is in no folder
        (holder,) = (x for x in children() if name in maps_of(x))
        os.kill(holder, signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(sh.ShoalError, match=r"rank 1 \(local-1\) is lost"):
                team.run(feed(1))
        assert_close(ranks.compile(network()).run(feed(1)), sh.Session().compile(network()).run(feed(1)))
    del ranks, team
    gc.collect()
    assert name not in maps_of("self") + "".join(map(os.path.realpath, Path("/proc/self/fd").iterdir()))


def children():
    return [int(x) for path in Path("/proc/self/task").glob("*/children") for x in path.read_text().split()]


def maps_of(process):
    return Path(f"/proc/{process}/maps").read_text()


@pytest.mark.parametrize("placement", ["tensor", "pipeline"])
def test_generation_carries_on_without_a_node_while_the_rest_hold_the_model(node, path, placement):
    nodes = [node(f"n{rank}", f"--rank={rank}", "--device=reference") for rank in (1, 2)]
    expected, said = list(generated(llm.load(path, "reference"))), []
    with node.connect(3, device="reference", say=said.append) as ranks:
        for each in ranks.nodes:  # so that nothing is timed
            figures = dataclasses.replace(each.figures.device, calibration="measured")
            each.figures = dataclasses.replace(each.figures, device=figures)
        model = llm.load(path, mesh=ranks, placement=placement)
        tokens = generated(model)
        found = [next(tokens) for _ in range(4)]
        nodes[0].child.kill()
        nodes[0].child.wait()
        assert found + list(tokens) == expected and "rank 1 (n1) is lost" in said[-1]
        assert [each.rank for each in model.program.placement] == [0, 2]

        ranks.nodes[0].figures = dataclasses.replace(ranks.nodes[0].figures, memory=1000)
        nodes[1].child.kill()
        with pytest.raises(sh.ShoalError, match=r"rank 2 \(n2\) is lost.* cannot carry on: .*fit"):
            list(generated(model))


def test_the_planner_gets_each_nodes_figures_and_link(node, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "a"))
    node("a")
    with node.connect(2) as ranks:
        assert [each.figures.device.calibration for each in ranks.nodes] == ["default"] * 2
        saved = dataclasses.replace(ranks.nodes[1].figures.device, calibration="measured", gflops=12.5)
        machine = dataclasses.replace(ranks.nodes[1].figures, device=saved)
        calibration_cache.save(
            ranks.session.backend.device(), machine
        )  # calibrating finds it, and times nothing
        pipeline = ranks.compile(network(), {"batch": 1}, placement="auto")
        assert [machine.device for machine in pipeline.plan.cluster.machines] == [saved] * 2
        assert pipeline.plan.cluster.link(0, 1).calibration == "measured"
        assert [each.rank for each in pipeline.placement] == [0]
        ranks.nodes[0].figures = dataclasses.replace(ranks.nodes[0].figures, memory=1000)
        moved = ranks.compile(network(), {"batch": 1}, placement="auto")
        assert [each.rank for each in moved.placement if each.weight_bytes] == [1]
        assert_close(moved.run(feed(1)), sh.Session().compile(network()).run(feed(1)))


def generate(start, model, world, engine, count):
    """What `shoal generate --json` reports of a team with equal shares."""
    command = [*meshes.SHOAL, "generate", model, "the quick brown", f"-n{count}", "--ignore-eos", "--json"]
    command += ["--threads=1", f"--world={world}", "--placement=" + "+".join(f"{x}:1" for x in range(world))]
    if engine == "mpi":
        return json.loads(start(*meshes.under_mpi(world, command)).finish())
    joining = [f"--peers={meshes.free_addresses(1)[0]}", f"--token={meshes.TOKEN}"]
    for _ in range(1, world):
        start([*meshes.SHOAL, "node", "--once", "--threads=1", *joining])
    return json.loads(start([*command, *joining]).finish())


def test_the_command_runs_a_team_under_mpi(start, path):
    report = generate(start, path, 3, "mpi", 12)
    assert report["text"] == "".join(
        llm.load(path).generate("the quick brown", max_tokens=12, ignore_eos=True)
    )
    assert (report["plan"]["placement"]["strategy"], len(report["stages"])) == ("tensor", 3)


@functools.cache
def smollm_alone():
    return "".join(llm.load(SMOLLM).generate("the quick brown", max_tokens=64, ignore_eos=True))


@pytest.mark.real_model
@pytest.mark.parametrize("engine", ["zmq", "mpi"])
@pytest.mark.parametrize("world", [2, 3, 4])
def test_smollm_gives_one_machines_greedy_tokens(start, world, engine):
    expected, report = smollm_alone(), generate(start, SMOLLM, world, engine, 64)
    assert (report["text"], len(report["stages"])) == (expected, world)
    assert sum(stage["weight_bytes"] for stage in report["stages"]) < 270e6
