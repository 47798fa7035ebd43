"""Paged attention on a KV cache that a graph updates in place, against attention on each whole sequence."""

import itertools

import numpy as np
import pytest
from testing_utils import random_array

import shoal as sh
from shoal import ops
from shoal.ir import apply
from shoal.ops.paged_attention import PagedAttention

PAGE, PAGES, KV_HEADS = 32, 40, 2
CASES = {
    "float32": {"group": 3, "head_dim": 64, "dtype": "float32"},
    "float16": {"group": 1, "head_dim": 88, "dtype": "float16", "window": 300, "soft_cap": 4.0},
    "int8": {"group": 7, "head_dim": 40, "dtype": "int8", "window": 5, "sinks": True},
}


class Cache:
    """A program of one attention layer, and three random sequences on shuffled pages among NaNs."""

    lengths = (600, 70, 1)

    def __init__(self, device, threads, group, head_dim, dtype, sinks=False, **options):
        rng, graph, total = np.random.default_rng(0), sh.Graph(), sum(self.lengths)
        self.op, self.first = PagedAttention(head_dim**-0.5, PAGE, **options), np.cumsum([0, *self.lengths])
        self.rows = {"q": random_array(rng, (total, KV_HEADS * group, head_dim))}
        self.rows |= {name: random_array(rng, (total, KV_HEADS, head_dim), dtype) for name in "kv"}
        for name in ("k_scales", "v_scales") if dtype == "int8" else ():
            self.rows[name] = random_array(rng, (total, KV_HEADS, -(-head_dim // 32)), "float16", 0.5, 1)
        self.sinks = random_array(rng, (KV_HEADS * group,)) if sinks else None
        self.table, free = np.full((3, 19), -1, np.int32), iter(rng.permutation(PAGES))
        for row, length in zip(self.table, self.lengths):
            row[: -(-length // PAGE)] = [next(free) for _ in range(0, length, PAGE)]

        q, *new = (graph.input(name, ("seq", *x.shape[1:]), x.dtype) for name, x in self.rows.items())
        slots, ids, positions = (
            graph.input(name, ("seq",), "int32") for name in ("slots", "ids", "positions")
        )
        table, pools = graph.input("table", ("sequences", "pages"), "int32"), []
        for x in new:
            pool = graph.state(f"{x.name}_pages", (KV_HEADS, PAGES * PAGE, x.shape[2]), x.dtype)
            graph.update(pool, updated := ops.scatter(pool, slots, x.swapaxes(0, 1), axis=1))
            pools.append(updated)
        extra = [graph.constant(self.sinks)] if sinks else []
        graph.set_outputs(apply(self.op, q, *pools[:2], table, ids, positions, *pools[2:], *extra))
        self.program = sh.Session(device, threads).compile(graph)
        for name, pool in graph.states.items():
            stale = np.nan if pool.dtype.kind == "f" else 99
            self.program.set_state(name, np.full(pool.shape, stale, pool.dtype.numpy))

    def inputs(self, *chunks):
        """The inputs of a step, where each chunk is a sequence and the range of its positions."""
        ids = np.int32([row for row, start, stop in chunks for _ in range(start, stop)])
        positions = np.int32([position for _, *bounds in chunks for position in range(*bounds)])
        slots = self.table[ids, positions // PAGE] * PAGE + positions % PAGE
        new = {name: x[self.first[ids] + positions] for name, x in self.rows.items()}
        return new | {"slots": slots, "ids": ids, "positions": positions, "table": self.table.copy()}

    def step(self, *chunks):
        return self.program.run(self.inputs(*chunks))[0]

    def expected(self, row):
        """Attention over one whole sequence, written out in float64."""
        x = {
            name: np.float64(x[slice(*self.first[row : row + 2])]).swapaxes(0, 1)
            for name, x in self.rows.items()
        }
        for name in "kv" if "k_scales" in x else "":
            x[name] *= x[f"{name}_scales"].repeat(32, -1)[..., : x[name].shape[-1]]
        q, k, v = (x[name].repeat(len(x["q"]) // len(x[name]), 0) for name in "qkv")
        scores, op, length = q @ k.swapaxes(1, 2) * self.op.scale, self.op, self.lengths[row]
        distance = np.arange(length)[:, None] - np.arange(length)
        weights = np.exp(np.tanh(scores / op.soft_cap) * op.soft_cap if op.soft_cap else scores)
        weights *= (distance >= 0) & (distance < (op.window or length))
        sinks = 0 if self.sinks is None else np.exp(self.sinks)[:, None, None]
        return (weights @ v / (weights.sum(-1, keepdims=True) + sinks)).swapaxes(0, 1)


@pytest.mark.every_device
@pytest.mark.parametrize("case", CASES)
def test_a_ragged_batch_matches_whole_sequences(case, device):
    cache = Cache(device, 2, **CASES[case])
    long, short, single = map(cache.expected, range(3))
    for chunks, expected in [
        ([(0, 0, 530)], [long[:530]]),
        ([(0, 530, 531)], [long[530:531]]),
        ([(2, 0, 1), (1, 0, 69), (0, 531, 532)], [single, short[:69], long[531:532]]),
        ([(0, 532, 535), (1, 69, 70)], [long[532:535], short[69:]]),
    ]:
        np.testing.assert_allclose(cache.step(*chunks), np.concatenate(expected), atol=3e-5)
    written = cache.program.get_state("k_pages")[:, cache.inputs((1, 0, 70))["slots"]]
    np.testing.assert_array_equal(written.swapaxes(0, 1), cache.rows["k"][600:670])


@pytest.mark.parametrize("case", CASES)
def test_a_row_has_the_same_bits_in_any_chunk_and_batch_on_any_threads(case):
    whole = Cache("cpu", 1, **CASES[case]).step((0, 0, 600))
    cache, cuts = Cache("cpu", 2, **CASES[case]), [0, 1, 3, 100, 255, 256, 257, 511, 514, 515, 599, 600]
    for start, stop in itertools.pairwise(cuts):
        np.testing.assert_array_equal(cache.step((0, start, stop)), whole[start:stop])
        np.testing.assert_array_equal(cache.step((1, 0, 5), (0, start, stop))[5:], whole[start:stop])


@pytest.mark.every_device
def test_bad_indices_are_errors_unless_no_token_sees_them(device):
    cache = Cache(device, 2, **CASES["int8"])
    expected = cache.step((1, 0, 70))[69:]
    for name, place, bad in [
        ("table", (1, 2), -1),
        ("table", (1, 2), PAGES),
        ("ids", 0, 3),
        ("positions", 0, -1),
    ]:
        inputs = cache.inputs((1, 69, 70))
        inputs[name][place] = bad
        with pytest.raises(sh.ShoalError, match="out of range"):
            cache.program.run(inputs)
    cache.table[1, :2] = -1  # these pages lie before the window
    np.testing.assert_allclose(cache.step((1, 69, 70)), expected, atol=1e-5)
