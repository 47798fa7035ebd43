"""Tests of decoding ONNX files: every tensor encoding, external data, and corrupt or foreign files."""

import contextlib
import itertools
import mmap
import os
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from testing_utils import random_array

import shoal as sh
from shoal.formats.onnx import protobuf, schema
from shoal.formats.onnx.tensors import TensorReader
from shoal.ir import DType

SUM = "g (float[2, 3] x) => (y) { a = Add(x, v)  y = Add(a, w) }"
WEIGHTS = {"v": np.arange(3, dtype=np.float32), "w": np.arange(6, dtype=np.float32).reshape(2, 3)}


def read_tensor(data):
    return TensorReader(None).read(protobuf.decode(schema.TensorProto, memoryview(data)))


def mapping_of(array):
    while isinstance(array, np.ndarray):
        array = array.base
    assert isinstance(array.obj, mmap.mmap)
    return array.obj


def assert_has_the_weights(graph):
    for name, array in WEIGHTS.items():
        np.testing.assert_array_equal(graph.arrays[name], array)
        assert not graph.arrays[name].flags.writeable
    assert mapping_of(graph.arrays["v"]) is mapping_of(graph.arrays["w"])


@pytest.fixture
def external(onnx_file, monkeypatch):
    """A model whose weights are in `weights.bin`, which is memory-mapped even though it is small."""
    monkeypatch.setattr("shoal.system.mapped_files.MAX_COPIED_BYTES", 0)
    path = onnx_file(SUM, **WEIGHTS)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 7)])
def test_tensors_in_raw_and_typed_fields(dtype, shape):
    limits = dtype.limits if dtype.kind in "iu" else (-3, 3)
    array = random_array(np.random.default_rng(0), shape, dtype, *limits)
    raw = numpy_helper.from_array(array)
    for tensor in (raw, helper.make_tensor("t", raw.data_type, shape, array.ravel())):
        actual = read_tensor(tensor.SerializeToString())
        assert (actual.dtype, actual.shape, actual.tobytes()) == (array.dtype, shape, array.tobytes())


def test_repeated_fields_may_be_packed_or_not():
    packed_dims = b"\x0a\x02\x01\x03"
    floats = packed_dims + b"\x10\x01\x25" + struct.pack("<f", 1) + b"\x22\x08" + struct.pack("<2f", 2, 3)
    integers = packed_dims + b"\x10\x07\x38\x05\x38" + b"\xff" * 9 + b"\x01\x3a\x02\xac\x02"
    for data in (floats, integers):
        expected = numpy_helper.to_array(onnx.TensorProto.FromString(data))
        np.testing.assert_array_equal(read_tensor(data), expected, strict=True)


def embedded(number, *parts):
    """Encodes a protobuf field that holds a message of under 128 bytes, given as `parts` to concatenate."""
    data = b"".join(part if isinstance(part, bytes) else part.SerializeToString() for part in parts)
    assert len(data) < 128
    return bytes([number << 3 | 2, len(data)]) + data


def test_a_graph_in_two_parts_is_merged(onnx_file, matches_onnxruntime):
    path = onnx_file(SUM, **WEIGHTS)
    first, second = onnx.load(path), onnx.ModelProto()
    second.graph.name = "second"
    for name in ("node", "initializer", "output"):
        getattr(second.graph, name).append(getattr(first.graph, name).pop())
    path.write_bytes(first.SerializeToString() + second.SerializeToString())
    graph = matches_onnxruntime(path, {"x": WEIGHTS["w"]})
    assert graph.name == "second"
    assert graph.arrays.keys() == WEIGHTS.keys()


def test_a_tensor_in_two_parts_is_merged():
    first = onnx.TensorProto(dims=[2], data_type=onnx.TensorProto.INT32, int64_data=[1, 2, 3])
    second = onnx.TensorProto(dims=[2], data_type=onnx.TensorProto.INT64, int64_data=[-4])
    data = embedded(5, first) + embedded(5, second)
    actual = TensorReader(None).read(protobuf.decode(schema.AttributeProto, memoryview(data)).t)
    expected = numpy_helper.to_array(onnx.AttributeProto.FromString(data).t)
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_the_last_member_of_a_oneof_wins():
    fixed, named = (onnx.TensorShapeProto.Dimension(**x) for x in ({"dim_value": 3}, {"dim_param": "n"}))
    tensor = embedded(1, b"\x08\x01", embedded(2, embedded(1, fixed, named), embedded(1, named, fixed)))
    sequence, mapping = embedded(4, embedded(1, tensor)), embedded(5)
    for data in map(b"".join, itertools.product([tensor, sequence, mapping], repeat=3)):
        actual, expected = (
            protobuf.decode(schema.TypeProto, memoryview(data)),
            onnx.TypeProto.FromString(data),
        )
        assert bool(actual.tensor_type) == expected.HasField("tensor_type")
        assert bool(actual.sequence_type) == expected.HasField("sequence_type")
        dims = (
            [x.dim_param or x.dim_value for x in actual.tensor_type.shape.dim] if actual.tensor_type else []
        )
        assert dims == [x.dim_param or x.dim_value for x in expected.tensor_type.shape.dim]


def test_weights_are_views_of_the_file(onnx_file, tmp_path, monkeypatch):
    monkeypatch.setattr("shoal.system.mapped_files.MAX_COPIED_BYTES", 0)
    assert_has_the_weights(sh.load(onnx_file(SUM, path=tmp_path / "modèle sans suffixe", **WEIGHTS)))


def test_loading_imports_nothing_heavy(external):
    script = """import sys, shoal
assert "shoal.formats.onnx" not in sys.modules
shoal.load(sys.argv[1])
assert not {"onnx", "google", "ml_dtypes", "huggingface_hub", "safetensors"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script, external], check=True)


def test_external_data_in_a_hub_cache(external, tmp_path, monkeypatch):
    for folder in ("blobs", "snapshot", "elsewhere"):
        (tmp_path / folder).mkdir()
    for blob, name in enumerate(["model.onnx", "weights.bin"]):
        (tmp_path / name).rename(tmp_path / f"blobs/{blob}")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert_has_the_weights(sh.load("../snapshot/model.onnx"))


def test_external_data_beside_the_target_of_a_link(external, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/model.onnx").symlink_to(external)
    assert_has_the_weights(sh.load(tmp_path / "links/model.onnx"))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../weights.bin", "has '..'"),
        ("location", "a\\..\\..\\weights.bin", "has '..'"),
        ("location", "{folder}/weights.bin", "absolute"),
        ("location", "other.bin", "'other.bin': no such file"),
        ("location", "a\0b", "null"),
        ("location", "", "folder"),
        ("offset", "30", "too short"),
        ("offset", "-4", "must be a number"),
        ("length", "8", "takes 12 bytes"),
    ],
)
def test_bad_external_data(external, key, value, message):
    model = onnx.load(external, load_external_data=False)
    entry = next(entry for entry in model.graph.initializer[0].external_data if entry.key == key)
    entry.value = value.format(folder=external.parent)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(sh.ShoalError, match=message):
        sh.load(external)


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin"])
@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda path, data: None, "no such file"),
        (lambda path, data: path.mkdir(), "folder"),
        (lambda path, data: os.mkfifo(path), "not a regular file"),
        (lambda path, data: path.touch(), "empty"),
        (lambda path, data: path.write_bytes(data[: len(data) // 2]), "short"),
        (lambda path, data: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    ],
)
def test_unusable_files(external, name, replace, message):
    path = external.with_name(name)
    data = path.read_bytes()
    path.unlink()
    replace(path, data)
    with pytest.raises(sh.ShoalError, match=f"{name}.*: .*{message}"):
        sh.load(external)


@pytest.mark.parametrize(
    ("data", "message"), [(b"PK\x03\x04...", "zip"), (b"<html>", "web page"), (b"words", "not an ONNX")]
)
def test_foreign_files(tmp_path, data, message):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(sh.ShoalError, match=message):
        sh.load(tmp_path / "model.onnx")


def test_only_paths_load():
    with pytest.raises(sh.ShoalError, match="path of a file, and got int"):
        sh.load(0)


def test_nesting_and_field_limits(tmp_path, monkeypatch):
    model = onnx.ModelProto()
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add().attribute.add().g
    graph.name = "innermost"
    (tmp_path / "deep").write_bytes(model.SerializeToString())
    with pytest.raises(sh.ShoalError, match="nest more than 100"):
        sh.load(tmp_path / "deep")
    monkeypatch.setattr(protobuf, "MAX_FIELDS", 50)
    with pytest.raises(sh.ShoalError, match="more than 50 fields"):
        sh.load(tmp_path / "deep")


def test_damage_raises_only_shoal_errors(onnx_file, damaged_copies):
    text = """g (float[n, 2, 4, 4] x, bool flag) => (y) <int64[1] one = {1}, int64[2] rest = {2, -1}> {
        c = Conv<pads=[1, 1, 0, 0], strides=[1, 1]>(x, w)  p = MaxPool<kernel_shape=[2, 2]>(c)
        s = Shape<end=1>(p)  t = Concat<axis=0>(s, rest)  r = Reshape(p, t)  q = Slice(r, one, t0, one)
        t0 = Add(one, one)  u = local.F<k=2>(q)
        y = If(flag) <then_branch = a () => (b) { b = Neg(u) }, else_branch = d () => (e) { e = Gelu(u) }> }
        <domain: "local"> F <k> (x) => (y) { y = Softmax<axis: int = @k>(x) }"""
    path = onnx_file(text, w=np.ones((2, 2, 2, 2), np.float32))
    sh.load(path)
    for copy in damaged_copies(path.read_bytes(), 1000):
        with contextlib.suppress(sh.ShoalError):
            sh.load(copy)
