"""The block manager, and what a paged cache means for a model: windows, rewinding and `kv_dtype`."""

import gguf
import numpy as np
import pytest
import tiny_language_models as tiny
from testing_utils import assert_close

import shoal as sh
from shoal import llm
from shoal.llm.block_manager import NO_PAGE, BlockManager, Chunk
from shoal.nn.cache import MAX_CHUNK, PAGE_SIZE, CacheLayout


def extend(blocks, sequence, count):
    inputs = blocks.step_inputs([Chunk(sequence, [0] * count)])
    sequence.tokens += [0] * count
    return inputs


def test_sequences_take_the_lowest_free_pages_and_never_share_one():
    blocks = BlockManager(CacheLayout(100, sequences=2))
    first, second = blocks.open(), blocks.open()
    extend(blocks, first, 33), extend(blocks, second, 1), extend(blocks, first, 32)
    inputs = blocks.step_inputs([Chunk(second, [7, 8], keep=2), Chunk(first, [9])])
    assert {name: x.tolist() for name, x in inputs.items()} == {
        "tokens": [7, 8, 9],
        "positions": [1, 2, 65],
        "sequence_ids": [0, 0, 1],
        "output_rows": [0, 1, 2],
        "starts": [0, 2],
        "lengths": [2, 1],
        "slots": [1, 0],
        "block_table": [[2, NO_PAGE, NO_PAGE], [0, 1, 3]],
        "slot_mapping": [65, 66, 97],
    }
    with pytest.raises(sh.ShoalError, match="room for 2 sequences"):
        blocks.open()
    blocks.close(first)
    assert extend(blocks, blocks.open(), 100)["block_table"].tolist() == [[0, 1, 3, 4]]


@pytest.mark.parametrize("window", [1, 2, 33, 100])
def test_a_window_keeps_what_its_tokens_see_in_a_pool_that_does_not_grow(window):
    layout, rng = CacheLayout(10**5, windows=(window,)), np.random.default_rng(0)
    blocks = BlockManager(layout)
    sequence = blocks.open()
    assert layout.pages_per_sequence(window) * PAGE_SIZE < window + MAX_CHUNK + 2 * PAGE_SIZE
    for count in rng.choice([1, 31, MAX_CHUNK], 60):
        start = blocks.rewind(sequence, max(len(sequence.tokens) - rng.integers(3), 0))
        (table,) = extend(blocks, sequence, count)[f"block_table.{window}"].tolist()
        seen = table[max(start + 1 - window, 0) // PAGE_SIZE :]
        assert len(set(seen)) == len(seen) and 0 <= min(seen) <= max(seen) < layout.pages_per_sequence(window)
    extend(blocks, sequence, MAX_CHUNK), extend(blocks, sequence, MAX_CHUNK)
    assert blocks.rewind(sequence, length := len(sequence.tokens) - 400) == length
    assert blocks.rewind(sequence, length - 400) == 0


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        (lambda x: [], "one chunk from each"),
        (lambda x: [Chunk(x, [1]), Chunk(x, [2])], "one chunk from each"),
        (lambda x: [Chunk(x, [], keep=0)], "has 0 tokens"),
        (lambda x: [Chunk(x, [1], keep=2)], "the logits of 2"),
        (lambda x: [Chunk(x, [1] * 11)], "exceeds the context of 10"),
    ],
)
def test_a_bad_step_is_refused(chunks, message):
    blocks = BlockManager(CacheLayout(10))
    with pytest.raises(sh.ShoalError, match=message):
        blocks.step_inputs(chunks(blocks.open()))


def test_a_windowed_model_reuses_its_pages_and_restarts_when_it_cannot_rewind(tmp_path):
    module = tiny.make_module("mistral", sliding_window=20, max_position_embeddings=2048)
    model, ids = llm.load(tiny.save_folder(module, tmp_path), "reference"), tiny.token_ids(1100)
    assert model.program.get_state("blk.0.keys").shape[1] < 600
    expected = np.float32(tiny.expected_logits(module, ids))
    for length, reused in [(1100, 0), (1000, 999), (300, 0), (301, 300)]:
        logits, cached = model._runner.next_logits(ids[:length])
        assert cached == reused
        assert_close(logits, expected[length - 1], 1e-3)


@pytest.mark.parametrize(
    ("options", "stored", "tolerance"),
    [
        ({}, "float32", 2e-4),
        ({"kv_dtype": "float16"}, "float16", 3e-3),
        ({"kv_dtype": "Q8_0"}, "int8", 4e-2),
        ({"quantize": "Q8_0"}, "float16", 0.1),
        ({"quantize": "Q8_0", "kv_dtype": "float32"}, "float32", 0.1),
    ],
)
def test_kv_dtype_sets_the_type_of_the_pages(saved, module, options, stored, tolerance):
    model = llm.load(saved, "reference", **options)
    assert model.program.get_state("blk.0.keys").dtype == stored
    tiny.assert_same_logits(model, module, tiny.token_ids(40), tolerance)


def test_q8_0_pages_hold_what_the_gguf_package_makes_of_the_values(tmp_path):
    ids = tiny.token_ids(20)
    folder = tiny.save_folder(tiny.make_module(head_dim=64), tmp_path)
    exact, packed = (llm.load(folder, "reference", kv_dtype=x) for x in ("float32", "q8_0"))
    exact.logits(ids), packed.logits(ids)
    kind, state = gguf.GGMLQuantizationType.Q8_0, packed.program.get_state
    expected = gguf.dequantize(gguf.quantize(exact.program.get_state("blk.0.values"), kind), kind)
    actual = state("blk.0.values") * np.float32(state("blk.0.values.scales")).repeat(32, -1)
    np.testing.assert_array_equal(actual, expected)


def test_an_unknown_kv_dtype_is_refused(saved):
    with pytest.raises(sh.ShoalError, match="kv_dtype must be one of auto, float32, float16, q8_0"):
        llm.load(saved, kv_dtype="int4")
