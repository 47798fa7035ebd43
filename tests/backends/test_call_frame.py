"""Tests of how the CPU back end places weights in memory."""

import numpy as np

import shoal as sh
from shoal import ops
from shoal.backends.cpu import call_frame


def test_a_large_table_is_copied_in_chunks_whose_pages_are_dropped(monkeypatch):
    graph, released = sh.Graph(), []
    monkeypatch.setattr(call_frame, "_COPY_CHUNK_BYTES", 400)
    monkeypatch.setattr(call_frame, "release_pages", released.append)
    table = np.random.default_rng(0).normal(size=(50, 7)).astype(np.float32)
    graph.set_outputs(
        ops.take(graph.param("table", table.shape, value=table), graph.input("ids", "n", "int64"), 0)
    )
    np.testing.assert_array_equal(sh.Session("cpu").compile(graph).run({"ids": np.arange(50)})[0], table)
    assert len(released) == 4
