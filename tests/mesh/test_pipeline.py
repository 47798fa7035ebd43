"""Tests of pipeline parallelism, and of the weight cache that its nodes use."""

import itertools
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny_language_models as tiny
from mesh_processes import assert_matches_local
from testing_utils import assert_close

import shoal as sh
from shoal import llm, mesh, ops
from shoal.backends.base import Device
from shoal.mesh.control import weight_cache
from shoal.mesh.control.weight_cache import WeightCache, sha256_of
from shoal.mesh.transport import messages


def network(seed=0):
    """Return an MLP in which several tensors cross each stage boundary, and one skips the middle stage."""
    rng, graph = np.random.default_rng(seed), sh.Graph()
    x = first = graph.input("x", ("batch", 128))
    for layer in range(6):
        x = ops.tanh(x @ graph.param(f"w{layer}", (128, 128), value=rng.normal(0, 0.1, (128, 128))))
    graph.set_outputs(y=x + first, picked=ops.take(x, graph.input("row", (), "int64"), 0))
    return graph


def feed(batch, row=0):
    return {"x": np.random.default_rng(batch).standard_normal((batch, 128), np.float32), "row": row}


def test_a_stream_gives_one_programs_outputs_in_order_with_several_in_flight(mesh3):
    pipeline, program, taken = mesh3.compile(network()), sh.Session().compile(network()), []
    assert [stage.rank for stage in pipeline.placement] == [0, 1, 2]
    stream = pipeline.stream(taken.append(batch) or feed(batch) for batch in range(1, 20))
    for batch, outputs in enumerate(stream, 1):
        assert len(taken) == min(batch + 5, 19)
        assert_close(outputs, program.run(feed(batch)))
    with ThreadPoolExecutor(4) as threads:
        for batch, outputs in enumerate(threads.map(pipeline.run, map(feed, range(1, 20))), 1):
            assert_close(outputs, program.run(feed(batch)))


def test_devices_are_listed_only_on_demand(node, monkeypatch):
    calls, devices = [], (Device("abacus", ""), Device("cpu", ""))
    monkeypatch.setattr("shoal.backends.devices", lambda: calls.append(1) or devices)
    remote = node("a")
    with node.connect(2) as ranks:
        ranks.compile(network()).run(feed(1))
        maps = Path(f"/proc/{remote.child.pid}/maps").read_text()
        assert not calls and "wgpu" not in maps and "mlx" not in maps
        assert ranks.nodes[0].devices == ("abacus", "cpu") and "reference" in ranks.nodes[1].devices
    assert len(calls) == 1


def test_local_nodes_have_this_machines_devices(mesh3):
    assert {node.devices for node in mesh3.nodes} == {tuple(x.name for x in sh.devices() if x.available)}


def test_errors_and_abandoned_streams_leave_it_working(mesh3):
    pipeline = mesh3.compile(network())
    expected = pipeline.run(feed(2))
    with pytest.raises(sh.ShoalError, match="missing input: 'row'"):
        pipeline.run({"x": feed(2)["x"]})
    with pytest.raises(sh.ShoalError, match=r"rank 2 \(local-2\): gather: .*7"):
        pipeline.run(feed(2, row=7))
    next(stream := pipeline.stream(map(feed, itertools.count(3))))
    assert_close(pipeline.run(feed(2)), expected, 0)
    with pytest.raises(sh.ShoalError, match="another call took"):
        next(stream)
    mesh3.compile(network())
    with pytest.raises(sh.ShoalError, match="a later pipeline"):
        pipeline.run(feed(2))


def test_weights_are_pushed_once_and_again_only_if_their_file_is_damaged(node, tmp_path):
    def pushed():
        with node.connect(2) as ranks:
            pipeline = ranks.compile(network())
            assert_matches_local(pipeline, network(), feed(3))
            return pipeline.placement[1].pushed_bytes

    node("a", own_cache=True)
    assert (pushed(), pushed()) == (3 * 128 * 128 * 4, 0)
    next((tmp_path / "a" / "weights").iterdir()).write_bytes(bytes(128 * 128 * 4))
    assert pushed() == 128 * 128 * 4


def fill_cache(cache, tensors):
    """Offer tensors to a weight cache and push those that it lacks. Return how many were pushed."""
    tensors = {sha256_of(x): x for x in tensors}
    missing = cache.prepare(
        messages.TensorDigest(name, sh.ir.DType.uint8, x.shape) for name, x in tensors.items()
    )
    for digest in missing:
        cache.put(digest, tensors[digest])
    return len(missing)


def test_the_least_recently_used_weights_are_evicted(tmp_path, monkeypatch):
    def cached():
        return {path.read_bytes()[0] for path in tmp_path.glob("weights/*")}

    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(weight_cache, "MAX_CACHE_BYTES", 300)
    tensors = [np.full(100, number, np.uint8) for number in range(8)]
    fill_cache(WeightCache(), tensors[:3])
    for number in range(3):
        os.utime(tmp_path / "weights" / sha256_of(tensors[number]), (number, number))
    cache = WeightCache()
    assert fill_cache(cache, tensors[:1]) == 0
    assert fill_cache(cache, tensors[3:4]) == 1 and cached() == {0, 2, 3}
    assert fill_cache(cache, tensors[3:]) == 4 and cached() == {
        3,
        4,
        5,
        6,
        7,
    }  # tensors in use are never evicted
    with pytest.raises(sh.ShoalError, match="not asked for"):
        cache.put(sha256_of(tensors[0]), tensors[0])


def test_a_stage_may_have_more_tensors_than_a_process_may_usually_open(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))
    limits, tensors = resource.getrlimit(resource.RLIMIT_NOFILE), [np.full(2, x, np.uint8) for x in range(99)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, limits[1]))
    try:
        fill_cache(WeightCache(), tensors)
        assert fill_cache(WeightCache(), tensors) == 0
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_result_that_cannot_be_sent_is_an_error_and_no_endless_wait(mesh3):
    graph = sh.Graph()
    graph.set_outputs(__metadata__=graph.input("x", 2) + 1)
    with pytest.raises(sh.ShoalError, match=r"rank 1 .* cannot be named"):
        mesh3.pipeline([mesh.Stage(graph)]).run({"x": [1, 2]})


def test_a_language_model_gives_the_same_logits(mesh3, tmp_path):
    path = tiny.save_gguf(tiny.make_module(num_hidden_layers=3), tmp_path / "model.gguf")
    alone, distributed = llm.load(path, quantize="Q8_0"), llm.load(path, quantize="Q8_0", mesh=mesh3)
    assert len(distributed.program.placement) == 3
    tokens = tiny.token_ids(9)
    assert_close(distributed.logits(tokens), alone.logits(tokens))
    ours, theirs = (
        list(x.generate_ids(tokens, max_tokens=20, ignore_eos=True)) for x in (distributed, alone)
    )
    assert ours == theirs


def test_bad_arguments_raise_clear_errors(mesh3):
    unset = sh.Graph()
    unset.set_outputs(unset.input("x", 2) * unset.param("w", 2))
    for stages, message in (
        ([], "list of 1 to 3"),
        (mesh.Stage(unset), "list of 1 to 3"),
        ([mesh.Stage("model.onnx")], "takes a Graph"),
        ([mesh.Stage(unset, ["file://w.npy"])], "URIs by name"),
        ([mesh.Stage(unset, {"w": np.ones(2)})], "URIs by name"),
        ([mesh.Stage(network(), device=0)], "device"),
        ([mesh.Stage(unset)], "param 'w' has no value"),
        ([mesh.Stage(unset, {"v": "file://v.npy"})], "unknown param 'v'"),
        ([mesh.Stage(network(), device="abacus")], r"rank 1 \(local-1\) refuses: device 'abacus'"),
    ):
        with pytest.raises(sh.ShoalError, match=message):
            mesh3.pipeline(stages)
    for call, message in (
        (lambda: mesh3.compile(network(), {"batch": "many"}), "whole number"),
        (lambda: mesh3.compile("model.onnx"), "takes a Graph"),
        (lambda: mesh3.pipeline([mesh.Stage(network())], "picked"), "list of names"),
        (lambda: list(mesh3.compile(network()).stream(5)), "iterable"),
        (lambda: mesh.connect(2, local=True, wait="long"), "wait"),
    ):
        with pytest.raises(sh.ShoalError, match=message):
            call()
    assert len(mesh3.compile(network()).run(feed(1))) == 2
