"""Tests of the cache that keeps the weights which a load has quantised."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

import shoal as sh
from shoal.formats import gguf_writer, weight_uri
from shoal.formats.weight_conversion import Weight
from shoal.llm import quantized_cache

ROWS = np.random.default_rng(0).normal(0, 1, (1100, 256)).astype(np.float32)
"""Enough data that its file is mapped, and so is known by its metadata."""


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache" / "quantized").iterdir())


@pytest.fixture
def source(tmp_path):
    save_file({"w": ROWS}, tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors"


def check(source, rows=ROWS, format="Q8_0", threads=1):
    """Convert a file's tensor, or else an array, through the cache, and compare with a direct conversion."""
    weight = weight_uri.resolve(f"safetensors://{source}#w") if source else Weight(rows)
    result = quantized_cache.converted({"w": weight}, {"w": format}, threads)["w"]
    np.testing.assert_array_equal(result.array, Weight(rows).converted(format).array, strict=True)


def test_a_second_load_converts_nothing(source, entries, monkeypatch):
    check(source, threads=3)
    check(source, format="Q4_0")
    monkeypatch.delattr(gguf_writer, "write")
    check(source)
    assert len(entries()) == 2


def test_a_source_that_changed_in_place_is_converted_again(source):
    check(source)
    before = source.stat()
    with source.open("r+b") as file:
        file.seek(-ROWS.nbytes, os.SEEK_END)
        file.write((-ROWS).tobytes())
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    check(source, -ROWS)
    for rows in (ROWS[:2], ROWS[2:4]):
        check(None, rows)


@pytest.mark.parametrize("length", [0, 20, 5000])
def test_a_cut_entry_is_written_again(source, entries, length):
    check(source)
    os.truncate(entries()[0], length)
    check(source)
    assert entries()[0].stat().st_size > 5000


def test_concurrent_loads_leave_one_entry(source, entries):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [source] * 4))
    assert len(entries()) == 1


def test_an_unusable_or_full_cache_is_done_without(source, entries, tmp_path, monkeypatch):
    monkeypatch.setattr(quantized_cache, "MIN_FREE_BYTES", 2 * shutil.disk_usage(tmp_path).total)
    check(source)
    assert entries() == []
    monkeypatch.setenv("SHOAL_CACHE_DIR", str(source))
    check(source)


def test_the_least_recently_used_entry_is_evicted(entries, monkeypatch):
    first, second, third = np.split(ROWS[:300], 3)
    check(None, first)
    (kept,) = entries()
    monkeypatch.setattr(quantized_cache, "MAX_CACHE_BYTES", 2.5 * kept.stat().st_size)
    for rows in (second, first, third):
        check(None, rows)
    assert len(entries()) == 2 and kept in entries()


def test_a_bad_weight_is_named_and_leaves_no_entry(entries):
    with pytest.raises(sh.ShoalError, match="the weight 'w': it holds NaN"):
        check(None, ROWS * np.nan, threads=2)
    assert entries() == []
