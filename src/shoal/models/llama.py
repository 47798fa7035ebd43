"""The Llama family of language models: Llama, SmolLM2, Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from shoal import ops
from shoal.formats.weight_conversion import Weight
from shoal.ir import DType, Graph, Value
from shoal.ops.views import narrow

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"


@dataclass(frozen=True)
class Llama:
    """A model's sizes, and what sets it apart in the family. Its weights have the names that GGUF uses."""

    vocabulary: int
    width: int
    mlp_width: int
    depth: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    context: int
    """The longest sequence that it was trained for."""
    frequencies: tuple[float, ...]
    """The angle by which each pair of a head's features turns from one position to the next."""
    interleaved: bool = False
    """Whether such a pair are neighbours, rather than half a head apart."""
    rotary_gain: float = 1.0
    """What rotated queries and keys are multiplied by."""
    biased: frozenset[str] = frozenset()
    """Those of a layer's matrices that have a bias."""
    head_norms: bool = False
    tied: bool = False
    window: int | None = None
    """How many positions a token sees, itself included, in `windowed_layers`."""
    windowed_layers: frozenset[int] = frozenset()

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Every weight's name and shape."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        matrices = {
            "attn_q": (queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
            "ffn_gate": (self.mlp_width, self.width),
            "ffn_up": (self.mlp_width, self.width),
            "ffn_down": (self.width, self.mlp_width),
        }
        norms = {"attn_norm": (self.width,), "ffn_norm": (self.width,)}
        if self.head_norms:
            norms |= {"attn_q_norm": (self.head_size,), "attn_k_norm": (self.head_size,)}
        yield EMBEDDING, (self.vocabulary, self.width)
        for layer in range(self.depth):
            for name, shape in {**norms, **matrices}.items():
                yield f"blk.{layer}.{name}.weight", shape
                if name in self.biased:
                    yield f"blk.{layer}.{name}.bias", shape[:1]
        yield "output_norm.weight", (self.width,)
        if not self.tied:
            yield OUTPUT, (self.vocabulary, self.width)

    @property
    def output_matrix(self) -> str:
        return EMBEDDING if self.tied else OUTPUT

    def cache_bytes(self, capacity: int) -> int:
        return 2 * self.depth * self.kv_heads * capacity * self.head_size * DType.float32.itemsize

    def graph(self, weights: Mapping[str, Weight], capacity: int) -> Graph:
        """The `logits` of the last `keep` of `tokens`, which follow `past` others in a cache of `capacity`.

        `past` and `keep` are sizes, so each is given as an empty array with that many rows.
        """
        return _Builder(self, weights, capacity).build()


class _Builder:
    """Below, S is the number of new tokens, D the width and F the features of a head."""

    def __init__(self, model: Llama, weights: Mapping[str, Weight], capacity: int) -> None:
        self.model, self.weights, self.capacity = model, weights, capacity
        self.graph = graph = Graph("llama")
        self.params = {name: weight.declare(graph, name) for name, weight in weights.items()}
        self.tokens = graph.input("tokens", ("seq",), "int32")
        past, self.keep = (graph.input(name, (name, 0)).shape[0] for name in ("past", "keep"))
        self.seq = self.tokens.shape[0]
        self.length = past + self.seq
        self.positions = ops.arange(graph, self.seq) + past  # [S]
        self.pair_axis = -1 if model.interleaved else -2
        self.cos, self.signed_sin = self.rotations()

    def build(self) -> Graph:
        x = self.weights[EMBEDDING].elements(ops.take(self.params[EMBEDDING], self.tokens, 0))  # [S, D]
        for layer in range(self.model.depth):
            with self.graph.building(f"layer {layer}"):
                x = x + self.attention(layer, self.norm(f"blk.{layer}.attn_norm", x))
                if layer == self.model.depth - 1:
                    x = narrow(x, 0, self.seq - self.keep, self.keep)  # no row reads another from here on
                x = x + self.mlp(layer, self.norm(f"blk.{layer}.ffn_norm", x))
        self.graph.set_outputs(logits=self.norm("output_norm", x) @ self.weight(self.model.output_matrix).T)
        return self.graph

    def attention(self, layer: int, x: Value) -> Value:
        model, block = self.model, f"blk.{layer}"
        q, k, v = (
            self.linear(f"{block}.attn_{name}", x).reshape(self.seq, heads, model.head_size)
            for name, heads in (("q", model.heads), ("k", model.kv_heads), ("v", model.kv_heads))
        )
        if model.head_norms:
            q, k = self.norm(f"{block}.attn_q_norm", q), self.norm(f"{block}.attn_k_norm", k)
        q, k, v = (each.swapaxes(0, 1) for each in (self.rotated(q), self.rotated(k), v))  # [heads, S, F]
        keys, values = self.remembered(f"{block}.keys", k), self.remembered(f"{block}.values", v)
        y = ops.attention(q, keys, values, self.window_mask(layer), causal=True)
        return self.linear(f"{block}.attn_output", y.swapaxes(0, 1).reshape(self.seq, -1))

    def mlp(self, layer: int, x: Value) -> Value:
        gate, up = (self.linear(f"blk.{layer}.ffn_{name}", x) for name in ("gate", "up"))
        return self.linear(f"blk.{layer}.ffn_down", ops.silu(gate) * up)

    def remembered(self, name: str, new: Value) -> Value:
        """Add [kv_heads, S, F] to a cache, and return all of it that is filled."""
        cache = self.graph.state(name, (self.model.kv_heads, self.capacity, self.model.head_size))
        updated = ops.scatter(cache, self.positions, new, axis=1)
        self.graph.update(cache, updated)
        return narrow(updated, 1, 0, self.length)

    def window_mask(self, layer: int) -> Value | None:
        window = self.model.window
        if window is None or window >= self.capacity or layer not in self.model.windowed_layers:
            return None
        return ops.arange(self.graph, self.length) > self.positions[:, None] - window  # [S, past + S]

    def rotations(self) -> tuple[Value, Value]:
        """Each [S, 1, 2, F / 2], or [S, 1, F / 2, 2] for interleaved pairs."""
        frequencies = np.stack([self.model.frequencies] * 2, self.pair_axis, dtype=np.float32)
        gain = self.model.rotary_gain
        signs = [-gain, gain] if self.model.interleaved else [[-gain], [gain]]
        angles = self.positions.astype("float32").reshape(self.seq, 1, 1, 1) * frequencies
        return ops.cos(angles) * gain, ops.sin(angles) * signs

    def rotated(self, x: Value) -> Value:
        """Rotary position embedding of [S, heads, F]."""
        pairs = x.reshape(*x.shape[:2], *self.cos.shape[2:])
        return (pairs * self.cos + ops.flip(pairs, self.pair_axis) * self.signed_sin).reshape(x.shape)

    def linear(self, name: str, x: Value) -> Value:
        y = x @ self.weight(f"{name}.weight").T
        return y + self.weight(f"{name}.bias") if f"{name}.bias" in self.weights else y

    def norm(self, name: str, x: Value) -> Value:
        return ops.rms_norm(x, self.weight(f"{name}.weight"), eps=self.model.eps)

    def weight(self, name: str) -> Value:
        return self.weights[name].elements(self.params[name])
