"""Tests of weight URIs: each scheme, slices, and the errors for bad URIs."""

import json
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import tiny_language_models as tiny
from safetensors.numpy import load_file, save_file
from testing_utils import assert_close

import shoal as sh
from shoal.formats.array_files import read_arrays
from shoal.formats.weight_uri import resolve

W = np.random.default_rng(0).standard_normal((6, 64), np.float32)
QUANT_TYPES = {name: gguf.GGMLQuantizationType[name] for name in ("Q8_0", "Q4_1")}
PACKED = {name: gguf.quantize(W, kind) for name, kind in QUANT_TYPES.items()}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"layer.w": W, "half": W.astype(np.float16)}, "w.safetensors")
    save_file({"w[0]": W}, "a #1 é.safetensors")
    (tmp_path / "w.index.json").write_text(
        json.dumps({"weight_map": {"layer.w": "w.safetensors", "b": "no"}})
    )
    tiny.write_gguf(tmp_path / "w.gguf", {}, {"w": W} | {name: (x, name) for name, x in PACKED.items()})
    np.save("w.npy", W)
    np.save("columns.npy", np.asfortranarray(W))
    np.save("big.npy", W.astype(">f4"))
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "w.npy").read_bytes()[:40])
    (tmp_path / "w.bin").write_bytes(b"abc" + W.tobytes())


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("safetensors://w.safetensors#layer.w", W),
        ("safetensors://w.safetensors#half[2:5]", W[2:5].astype(np.float16)),
        ("safetensors://a %231 é.safetensors#w%5B0%5D[:, 7:]", W[:, 7:]),
        ("safetensors://w.index.json#layer.w", W),
        ("gguf://w.gguf#w[:2,3:9]", W[:2, 3:9]),
        ("gguf://w.gguf#Q8_0", gguf.dequantize(PACKED["Q8_0"], QUANT_TYPES["Q8_0"])),
        ("gguf://w.gguf#Q8_0[1:4,32:]", gguf.dequantize(PACKED["Q8_0"], QUANT_TYPES["Q8_0"])[1:4, 32:]),
        ("gguf://w.gguf#Q4_1[:,:32]", gguf.dequantize(PACKED["Q4_1"], QUANT_TYPES["Q4_1"])[:, :32]),
        ("file://w.gguf#w[3:3]", W[3:3]),
        ("file://w.npy", W),
        ("file://columns.npy#[1:]", W[1:]),
        ("file://w.bin?dtype=float32&shape=5,64&offset=3#[4:]", W[4:5]),
        ("file://w.bin?offset=3", W.ravel()),
    ],
)
def test_a_uri_gives_a_param(uri, expected, device):
    graph = sh.Graph()
    graph.set_outputs(sh.load_param(graph, "w", uri) * 2)
    assert_close(sh.Session(device).compile(graph).run()[0], expected * 2, 0)


@pytest.mark.parametrize("file", ["w.safetensors", "w.index.json"])
def test_an_unsupported_dtype_fails_only_for_its_own_tensor(file):
    save_file({"layer.w": W, "small": W.astype(ml_dtypes.float8_e4m3fn)}, "w.safetensors")
    np.testing.assert_array_equal(resolve(f"safetensors://{file}#layer.w").array, W)
    np.testing.assert_array_equal(read_arrays("w.safetensors", "layer.w")["layer.w"], W)
    with pytest.raises(sh.ShoalError, match="tensor 'small': the dtype F8_E4M3 is not supported"):
        resolve("safetensors://w.safetensors#small")


@pytest.mark.parametrize("space", [b" ", b"\r\n\t "])
def test_a_safetensors_header_may_begin_with_white_space(space):
    data = Path("w.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little") + len(space)
    Path("w.safetensors").write_bytes(length.to_bytes(8, "little") + space + data[8:])
    expected = load_file("w.safetensors")["layer.w"]
    np.testing.assert_array_equal(resolve("file://w.safetensors#layer.w").array, expected)


def test_a_slice_is_a_view_of_the_file_in_its_stored_type(tmp_path):
    graph = sh.Graph()
    sh.load_param(graph, "w", f"gguf://{tmp_path}/w.gguf#Q8_0[2:,32:]")
    array = graph.arrays["w"]
    assert (array.shape, array.strides, array.dtype) == ((4, 34), (68, 1), np.uint8)
    assert not array.flags.writeable
    assert not array.flags.owndata


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("w.npy", "is not a weight URI"),
        ("ftp://w.npy", "is not a weight URI"),
        (None, "is not a weight URI"),
        ("file://absent.npy", "no such file"),
        ("safetensors://w.safetensors", "name a tensor after a #"),
        ("safetensors://w.safetensors#layer.v", "no tensor 'layer.v'. It has 2, such as layer.w"),
        ("safetensors://w.index.json#b", "the shard no, which the index lists, is missing"),
        ("safetensors://w.gguf#w", "not a safetensors file"),
        ("gguf://w.npy#w", "not a GGUF file"),
        ("gguf://w.gguf?shape=3#w", "only a raw file takes a query"),
        ("gguf://w.gguf#Q8_0[:,8:40]", "only at multiples of 32"),
        ("file://w.npy#[0:7]", r"0:7 is not within axis 0 of a tensor of shape \(6, 64\)"),
        ("file://w.npy#[:,:,:]", "3 ranges"),
        ("file://w.npy#[-1:]", "is not a range"),
        ("file://w.npy#w", "one unnamed array"),
        ("file://big.npy", "big-endian"),
        ("file://objects.npy", "unsupported dtype"),
        ("file://cut.npy", "cut short or corrupt"),
        ("file://w.bin", r"For raw data, add \?dtype"),
        ("file://w.bin?shape=7,64", "takes 1792 bytes, and the file has 1539"),
        ("file://w.bin?shape=-1", "describe raw data as in"),
        ("file://w.bin?dtype=complex64", "unsupported dtype"),
    ],
)
def test_a_wrong_uri_is_refused(uri, message):
    with pytest.raises(sh.ShoalError, match=message):
        resolve(uri)
