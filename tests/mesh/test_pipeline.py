import itertools
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import language_models as tiny
import numpy as np
import pytest
from support import assert_close

import shoal as sh
from shoal import llm, mesh, ops
from shoal.backends.base import Device
from shoal.mesh.control import weight_cache
from shoal.mesh.transport import messages


def network(seed=0):
    """Several tensors cross each cut, and one of them skips the middle stage."""
    rng, graph = np.random.default_rng(seed), sh.Graph()
    x = first = graph.input("x", ("batch", 128))
    for layer in range(6):
        x = ops.tanh(x @ graph.param(f"w{layer}", (128, 128), value=rng.normal(0, 0.1, (128, 128))))
    graph.set_outputs(y=x + first, picked=ops.take(x, graph.input("row", (), "int64"), 0))
    return graph


def feed(batch, row=0):
    return {"x": np.random.default_rng(batch).standard_normal((batch, 128), np.float32), "row": row}


def test_a_stream_gives_one_programs_outputs_in_order_with_several_in_flight(three):
    pipeline, program, taken = three.compile(network()), sh.Session().compile(network()), []
    assert [stage.rank for stage in pipeline.placement] == [0, 1, 2]
    stream = pipeline.stream(taken.append(batch) or feed(batch) for batch in range(1, 20))
    for batch, outputs in enumerate(stream, 1):
        assert len(taken) == min(batch + 5, 19)
        assert_close(outputs, program.run(feed(batch)))
    with ThreadPoolExecutor(4) as threads:
        for batch, outputs in enumerate(threads.map(pipeline.run, map(feed, range(1, 20))), 1):
            assert_close(outputs, program.run(feed(batch)))


def test_nobody_looks_for_devices_until_they_are_wanted(node, monkeypatch):
    looks, devices = [], (Device("abacus", ""), Device("cpu", ""))
    monkeypatch.setattr("shoal.backends.devices", lambda: looks.append(1) or devices)
    remote = node("a")
    with node.connect(2) as ranks:
        ranks.compile(network()).run(feed(1))
        maps = Path(f"/proc/{remote.child.pid}/maps").read_text()
        assert not looks and "wgpu" not in maps and "mlx" not in maps
        assert ranks.nodes[0].devices == ("abacus", "cpu") and "reference" in ranks.nodes[1].devices
    assert len(looks) == 1


def test_local_nodes_have_this_machines_devices(three):
    assert {node.devices for node in three.nodes} == {tuple(x.name for x in sh.devices() if x.available)}


def test_errors_and_abandoned_streams_leave_it_working(three):
    pipeline = three.compile(network())
    expected = pipeline.run(feed(2))
    with pytest.raises(sh.ShoalError, match="missing input: 'row'"):
        pipeline.run({"x": feed(2)["x"]})
    with pytest.raises(sh.ShoalError, match=r"rank 2 \(local-2\): gather: .*7"):
        pipeline.run(feed(2, row=7))
    next(stream := pipeline.stream(map(feed, itertools.count(3))))
    assert_close(pipeline.run(feed(2)), expected, 0)
    with pytest.raises(sh.ShoalError, match="another call took"):
        next(stream)
    three.compile(network())
    with pytest.raises(sh.ShoalError, match="a later pipeline"):
        pipeline.run(feed(2))


def test_weights_are_pushed_once_and_again_only_if_their_file_is_damaged(node, tmp_path):
    def pushed():
        with node.connect(2) as ranks:
            pipeline = ranks.compile(network())
            assert_close(pipeline.run(feed(3)), sh.Session().compile(network()).run(feed(3)))
            return pipeline.placement[1].pushed_bytes

    node("a", apart=True)
    assert (pushed(), pushed()) == (3 * 128 * 128 * 4, 0)
    next((tmp_path / "a" / "weights").iterdir()).write_bytes(bytes(128 * 128 * 4))
    assert pushed() == 128 * 128 * 4


def stock(shelf, tensors):
    """Offer and push these, and return how many had to be pushed."""
    tensors = {weight_cache.digest_of(x): x for x in tensors}
    missing = shelf.prepare(messages.Content(name, sh.ir.DType.uint8, x.shape) for name, x in tensors.items())
    for digest in missing:
        shelf.put(digest, tensors[digest])
    return len(missing)


def test_the_weights_that_were_used_longest_ago_make_room(tmp_path, monkeypatch):
    def kept():
        return {path.read_bytes()[0] for path in tmp_path.glob("weights/*")}

    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(weight_cache, "MOST_BYTES", 300)
    tensors = [np.full(100, number, np.uint8) for number in range(8)]
    stock(weight_cache.WeightCache(), tensors[:3])
    for number in range(3):
        os.utime(tmp_path / "weights" / weight_cache.digest_of(tensors[number]), (number, number))
    shelf = weight_cache.WeightCache()
    assert stock(shelf, tensors[:1]) == 0
    assert stock(shelf, tensors[3:4]) == 1 and kept() == {0, 2, 3}
    assert stock(shelf, tensors[3:]) == 4 and kept() == {3, 4, 5, 6, 7}  # what is in use always stays
    with pytest.raises(sh.ShoalError, match="not asked for"):
        shelf.put(weight_cache.digest_of(tensors[0]), tensors[0])


def test_a_stage_may_have_more_tensors_than_a_process_may_usually_open(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path))
    limits, tensors = resource.getrlimit(resource.RLIMIT_NOFILE), [np.full(2, x, np.uint8) for x in range(99)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, limits[1]))
    try:
        stock(weight_cache.WeightCache(), tensors)
        assert stock(weight_cache.WeightCache(), tensors) == 0
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_result_that_cannot_be_sent_is_an_error_and_no_endless_wait(three):
    graph = sh.Graph()
    graph.set_outputs(__metadata__=graph.input("x", 2) + 1)
    with pytest.raises(sh.ShoalError, match=r"rank 1 .* cannot be named"):
        three.pipeline([mesh.Stage(graph)]).run({"x": [1, 2]})


def test_a_language_model_gives_the_same_logits(three, tmp_path):
    path = tiny.save_gguf(tiny.make_module(num_hidden_layers=3), tmp_path / "model.gguf")
    alone, spread = llm.load(path, quantize="Q8_0"), llm.load(path, quantize="Q8_0", mesh=three)
    assert len(spread.program.placement) == 3
    tokens = tiny.token_ids(9)
    assert_close(spread.logits(tokens), alone.logits(tokens))
    ours, theirs = (list(x.generate_ids(tokens, max_tokens=20, ignore_eos=True)) for x in (spread, alone))
    assert ours == theirs


def test_mistakes_are_named(three):
    unset = sh.Graph()
    unset.set_outputs(unset.input("x", 2) * unset.param("w", 2))
    for stages, complaint in (
        ([], "from 1 to 3"),
        (mesh.Stage(unset), "from 1 to 3"),
        ([mesh.Stage("model.onnx")], "takes a Graph"),
        ([mesh.Stage(unset, ["file://w.npy"])], "URIs by name"),
        ([mesh.Stage(unset, {"w": np.ones(2)})], "URIs by name"),
        ([mesh.Stage(network(), device=0)], "device"),
        ([mesh.Stage(unset)], "param 'w' has no value"),
        ([mesh.Stage(unset, {"v": "file://v.npy"})], "unknown param 'v'"),
        ([mesh.Stage(network(), device="abacus")], r"rank 1 \(local-1\) refuses: device 'abacus'"),
    ):
        with pytest.raises(sh.ShoalError, match=complaint):
            three.pipeline(stages)
    for call, complaint in (
        (lambda: three.compile(network(), {"batch": "many"}), "whole number"),
        (lambda: three.compile("model.onnx"), "takes a Graph"),
        (lambda: three.pipeline([mesh.Stage(network())], "picked"), "list of names"),
        (lambda: list(three.compile(network()).stream(5)), "iterable"),
        (lambda: mesh.connect(2, local=True, wait="long"), "wait"),
    ):
        with pytest.raises(sh.ShoalError, match=complaint):
            call()
    assert len(three.compile(network()).run(feed(1))) == 2
