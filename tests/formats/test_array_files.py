"""Tests of reading and writing arrays as .npy, .npz, .safetensors and JSON."""

import contextlib

import numpy as np
import pytest
from safetensors.numpy import load_file
from testing_utils import assert_close, random_array

import shoal as sh
from shoal.formats.array_files import read_arrays, write_arrays
from shoal.ir import DType

ARRAYS = {dtype.value: random_array(np.random.default_rng(0), (2, 3), dtype).T for dtype in DType}
ARRAYS |= {"file": np.array(1.5), "a/b:0": np.array([np.inf, np.nan])}


@pytest.mark.parametrize(("suffix", "oracle"), [(".npz", np.load), (".safetensors", load_file)])
def test_named_arrays_round_trip(tmp_path, suffix, oracle):
    path = tmp_path / f"arrays{suffix}"
    write_arrays(path, ARRAYS)
    expected = ARRAYS | ({"bfloat16": ARRAYS["bfloat16"].astype(np.float32)} if suffix == ".npz" else {})
    for actual in (dict(oracle(path)), read_arrays(path.rename(tmp_path / "no suffix"))):
        assert actual.keys() == expected.keys()
        assert_close([actual[name] for name in expected], list(expected.values()), 0)


def test_one_array_round_trips(tmp_path):
    write_arrays(tmp_path / "x.npy", {"x": np.arange(3, dtype=">i4")})
    assert_close(read_arrays(tmp_path / "x.npy"), np.arange(3, dtype=np.int32))


def test_json_round_trips(tmp_path):
    write_arrays(tmp_path / "x.json", ARRAYS)
    for name, actual in read_arrays(tmp_path / "x.json").items():
        assert_close(np.array(actual, ARRAYS[name].dtype), ARRAYS[name], 0)


def test_whole_floats_in_json_are_read_as_integers(tmp_path):
    (tmp_path / "x").write_text("[3.0, 0.0, 1e3, 2.5, -0.0, 1e30]")
    assert repr(read_arrays(tmp_path / "x")) == "[3, 0, 1000, 2.5, -0.0, 1e+30]"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_in_any_encoding(tmp_path, encoding):
    for text, expected in [('\r\n{"é": [[1, 2]],\r\n\r\n"n": 0.1}', {"é": [[1, 2]], "n": 0.1}), ("[1]", [1])]:
        (tmp_path / "x").write_bytes(text.encode(encoding))
        assert read_arrays(tmp_path / "x") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"x": [1,', "valid JSON.*line 1"),
        ('{"x": [[1], [2, 3]]}', "'x' is not an array"),
        ('{"x": ["a"]}', "'x' must hold real numbers"),
        ("null", "must hold real numbers"),
        pytest.param("[" * 100_000, "valid JSON", id="deep"),
        ("", "empty"),
    ],
)
def test_bad_json(tmp_path, text, message):
    (tmp_path / "x.json").write_text(text)
    with pytest.raises(sh.ShoalError, match=message):
        read_arrays(tmp_path / "x.json")


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_pickles_are_refused(tmp_path, name, save):
    save(tmp_path / name, np.array([{}]))
    with pytest.raises(sh.ShoalError, match="pickled"):
        read_arrays(tmp_path / name)


@pytest.mark.parametrize(("name", "message"), [("x.npy", "one array"), ("x.txt", "must end in")])
def test_a_refused_write_keeps_the_old_file(tmp_path, name, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(sh.ShoalError, match=message):
        write_arrays(tmp_path / name, ARRAYS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors", "x.json"])
def test_damage_raises_only_shoal_errors(tmp_path, damaged_copies, name):
    write_arrays(tmp_path / name, {"x": ARRAYS["float32"]})
    for copy in damaged_copies((tmp_path / name).read_bytes(), 200):
        with contextlib.suppress(sh.ShoalError):
            read_arrays(copy)
