"""Tests of the GGUF reader against the `gguf` package's reader, and on corrupt files."""

import contextlib
import struct

import gguf
import numpy as np
import pytest
import tiny_language_models as tiny

import shoal as sh
from shoal import llm
from shoal.formats.gguf import read

QUANT_TYPES = [kind for kind in gguf.GGMLQuantizationType if gguf.GGML_QUANT_SIZES[kind][0] > 1]
PLAIN = ["float32", "float16", "float64", "int8", "int16", "int32", "int64"]


def random_blocks(kind):
    return np.random.default_rng(0).integers(0, 256, (3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def encode_string(string):
    return struct.pack("<Q", len(string)) + string


def test_everything_reads_as_in_the_gguf_package(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "test")
    writer.add_custom_alignment(128)
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = {"STRING": "naïve 🐟", "BOOL": True, "FLOAT32": 0.5}.get(kind.name, 100)
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    for dtype in PLAIN:
        writer.add_tensor(dtype, np.arange(30).reshape(2, 3, 5).astype(dtype))
    for kind in QUANT_TYPES:
        writer.add_tensor(kind.name, random_blocks(kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    metadata, tensors = read(memoryview((tmp_path / "m.gguf").read_bytes()))
    oracle = gguf.GGUFReader(tmp_path / "m.gguf")
    expected = {key: field.contents() for key, field in oracle.fields.items() if not key.startswith("GGUF.")}
    assert {key: np.asarray(value).tolist() for key, value in metadata.items()} == expected
    assert len(tensors) == len(oracle.tensors)
    for tensor in oracle.tensors:
        weight = tensors[tensor.name]
        assert weight.shape == tuple(tensor.shape[::-1])
        assert weight.format == (None if tensor.name in PLAIN else tensor.tensor_type.name)
        np.testing.assert_array_equal(weight.array, tensor.data, strict=True)


@pytest.mark.parametrize("kind", QUANT_TYPES, ids=lambda kind: kind.name)
def test_every_type_dequantises_as_in_the_gguf_package(kind, tmp_path):
    path = tiny.write_gguf(tmp_path / "m.gguf", {}, {"w": (random_blocks(kind), kind.name)})
    weight = read(memoryview(path.read_bytes())).tensors["w"]
    try:
        with np.errstate(all="ignore"):
            expected = gguf.dequantize(random_blocks(kind), kind)
    except NotImplementedError:
        with pytest.raises(sh.ShoalError, match=f"{kind.name} weights are not supported"):
            weight.converted(None)
    else:
        np.testing.assert_array_equal(weight.converted(None).array, expected, strict=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"GGML" + bytes(20), "not a GGUF file"),
        (header(version=1), "version 1 GGUF is not supported"),
        (header(version=3 << 24), "big-endian GGUF"),
        (header(tensors=2**60), "it claims 1152921504606846976 tensors"),
        (header(keys=1) + struct.pack("<Q", 2**63), "it claims a string of"),
        (
            header(keys=1) + encode_string(b"k") + struct.pack("<IIQ", 9, 8, 2**40),
            "it claims 1099511627776 strings",
        ),
        (header(keys=1) + encode_string(b"k") + struct.pack("<IIQ", 9, 6, 2**62), "cut short"),
        (header(keys=1) + encode_string(b"k") + struct.pack("<IIQ", 9, 9, 1), "a value of type 9"),
        (header(keys=2) + (encode_string(b"k") + bytes(5)) * 2, "appears twice"),
        (
            header(keys=1) + encode_string(b"general.alignment") + struct.pack("<II", 4, 0),
            "not a power of two",
        ),
        (header(tensors=1) + encode_string(b"w") + struct.pack("<I", 99), "it claims 99 axes"),
        (header(tensors=1) + encode_string(b"w") + struct.pack("<IQQIQ", 2, 2**63, 2**63, 0, 0), "too large"),
        (
            header(tensors=1) + encode_string(b"w") + struct.pack("<IQIQ", 1, 33, 8, 0),
            "not whole blocks of Q8_0",
        ),
        (
            header(tensors=1) + encode_string(b"w") + struct.pack("<IQIQ", 1, 32, 999, 0),
            "its type, 999, is unknown",
        ),
        (header(tensors=1) + encode_string(b"w") + struct.pack("<IQIQ", 1, 1, 0, 4), "not aligned"),
    ],
)
def test_a_hostile_header_is_refused(data, message):
    with pytest.raises(sh.ShoalError, match=message):
        read(memoryview(data))


@pytest.fixture(scope="module")
def model_bytes(tmp_path_factory):
    """The bytes of a tiny GGUF model, and the size of its header."""
    path = tiny.save_gguf(tiny.make_module(num_hidden_layers=1), tmp_path_factory.mktemp("gguf") / "m.gguf")
    return path.read_bytes(), gguf.GGUFReader(path).data_offset


def test_truncation_at_any_offset_is_reported(model_bytes):
    data, header_size = model_bytes
    rng = np.random.default_rng(0)
    for size in [
        *rng.integers(4, header_size, 300),
        *rng.integers(header_size, len(data), 30),
        len(data) - 1,
    ]:
        with pytest.raises(sh.ShoalError, match="cut short"):
            read(memoryview(data)[:size])


def test_a_flipped_bit_in_the_header_gives_text_or_an_error(model_bytes, tmp_path):
    data, header_size = model_bytes
    rng = np.random.default_rng(0)
    for trial in range(300):
        damaged, path = bytearray(data), tmp_path / f"{trial}.gguf"
        # Most of a header is its vocabulary, so half of the flips target the metadata before it.
        damaged[rng.integers(header_size if trial % 2 else 600)] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        with contextlib.suppress(sh.ShoalError):
            list(llm.load(path, "reference").chat([{"role": "user", "content": "the"}], max_tokens=1))
        path.unlink()
