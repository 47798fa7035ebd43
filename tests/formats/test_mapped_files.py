"""Tests of weight files that change on disk after they have been memory-mapped."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import tiny_language_models as tiny
from onnx import numpy_helper
from safetensors.numpy import save_file

import shoal as sh
from shoal import ops, train
from shoal.formats import gguf
from shoal.formats.array_files import read_arrays
from shoal.system.mapped_files import MAX_COPIED_BYTES

W = np.arange(1, MAX_COPIED_BYTES // 4 + 2, dtype=np.float32)
CHANGED = "weights was changed in place"
X = {"x": np.float32(1)}


def with_weight(declare):
    graph = sh.Graph()
    graph.set_outputs((graph.input("x", ()) * declare(graph)).max())
    return graph


def from_uri(uri):
    return with_weight(lambda graph: sh.load_param(graph, "w", uri))


def from_npy():
    with open("weights", "wb") as file:
        np.save(file, W)
    return from_uri("file://weights")


def from_raw():
    W.tofile("weights")
    return from_uri("file://weights?dtype=float32")


def from_safetensors():
    save_file({"w": W}, "weights")
    return from_uri("safetensors://weights#w")


def from_shard():
    save_file({"w": W}, "weights")
    Path("w.index.json").write_text(json.dumps({"weight_map": {"w": "weights"}}))
    return from_uri("safetensors://w.index.json#w")


def from_gguf():
    tiny.write_gguf(Path("weights"), {}, {"w": W})
    return from_uri("gguf://weights#w")


def from_shoal():
    sh.save(with_weight(lambda graph: graph.param("w", W.shape, value=W)), "weights")
    return sh.load("weights")


def onnx_model():
    text = "g (float x) => (y) { p = Mul(x, w) y = ReduceMax <keepdims = 0> (p) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    return model


def from_onnx():
    Path("weights").write_bytes(onnx_model().SerializeToString())
    return sh.load("weights")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["overwritten", "truncated"])
def damage(request):
    def change():
        status = os.stat("weights")
        Path("weights").write_bytes(bytes(status.st_size if request.param == "overwritten" else 0))
        os.utime("weights", (0, status.st_mtime + 1))  # some file systems keep only whole seconds

    return change


@pytest.mark.parametrize(
    "load", [from_npy, from_raw, from_safetensors, from_shard, from_gguf, from_shoal, from_onnx]
)
def test_a_graph_whose_file_has_changed_is_refused(load, damage):
    graph = load()
    damage()
    for use in (
        sh.Session("reference").compile,
        lambda graph: sh.save(graph, "copy.shoal"),
        lambda graph: train.Trainer(graph, train.SGD(0.1)),
    ):
        with pytest.raises(sh.ShoalError, match=CHANGED):
            use(graph)


def test_a_program_keeps_its_answer_or_refuses(damage, device):
    program = sh.Session(device).compile(from_npy())
    damage()
    with pytest.raises(sh.ShoalError, match=CHANGED) if device == "reference" else contextlib.nullcontext():
        assert program.run(X)[0] == W.max()


def test_repacking_weights_does_not_read_a_changed_file(damage):
    from_npy()
    graph = with_weight(
        lambda g: ops.concatenate([sh.load_param(g, "w", "file://weights"), g.param("b", (1,), value=[0])])
    )
    program = sh.Session("cpu").compile(graph)
    damage()
    with contextlib.suppress(sh.ShoalError):
        program.set_param("b", [1])
    assert program.run(X)[0] == W.max()


def test_a_file_may_be_replaced_renamed_or_deleted():
    graph = from_shoal()
    os.link("weights", "link")
    sh.save(with_weight(lambda graph: graph.param("w", (), value=0)), "weights")
    os.rename("link", "moved")
    os.remove("moved")
    assert sh.Session("reference").compile(graph).run(X)[0] == W.max()


def test_a_file_that_is_loaded_again_gives_its_new_values():
    old = from_raw()
    np.append(W, W * 2).tofile("weights")
    assert sh.Session("reference").compile(from_uri("file://weights?dtype=float32")).run(X)[0] == 2 * W.max()
    assert old.arrays["w"].shape == W.shape


def test_a_small_file_keeps_its_values_whatever_its_mtime(damage):
    programs = []
    for value in (1, 5):
        np.full(999, value, np.float32).tofile("weights")
        os.utime("weights", (1, 1))
        programs.append(sh.Session("reference").compile(from_uri("file://weights?dtype=float32")))
    damage()
    assert [(x.run(X)[0], x.get_param("w").min()) for x in programs] == [(1, 1), (5, 5)]


def test_constants_and_states_do_not_depend_on_the_file(damage):
    sh.save(with_weight(lambda graph: graph.constant(W) + graph.state("s", W.shape, value=W)), "weights")
    graph = sh.load("weights")
    damage()
    assert sh.Session("reference").compile(graph).run(X)[0] == 2 * W.max()


def test_inputs_do_not_depend_on_the_file(damage):
    save_file({"x": W}, "weights")
    arrays = read_arrays("weights")
    damage()
    np.testing.assert_array_equal(arrays["x"], W)


def test_gguf_metadata_does_not_depend_on_the_file(damage):
    tiny.write_gguf(Path("weights"), {"scores": [1.0, 2.0]}, {"w": W})
    metadata = gguf.read_shards("weights").metadata
    damage()
    np.testing.assert_array_equal(metadata["scores"], [1, 2])


def test_the_params_of_one_file_share_its_descriptors():
    graph, before = from_safetensors(), len(os.listdir("/dev/fd"))
    for number in range(20):
        sh.load_param(graph, f"w{number}", "safetensors://weights#w")
    assert len(os.listdir("/dev/fd")) <= before
