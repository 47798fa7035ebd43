"""The Llama family of language models: Llama, SmolLM2, Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.weight_conversion import Weight
from shoal.ir import Array, DType, Graph, Value
from shoal.ops.views import narrow

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"


@dataclass(frozen=True)
class Llama:
    """The configuration of a Llama-style decoder. Its weights go by the names that GGUF uses."""

    vocabulary: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    context: int
    """The longest sequence that the model supports, after any RoPE scaling."""
    frequencies: tuple[float, ...] | Array
    """The RoPE inverse frequencies: the angle per position by which each pair of a head's features
    rotates."""
    interleaved: bool = False
    """Whether RoPE rotates adjacent features together (GPT-J style), not ones half a head apart (NeoX)."""
    attention_factor: float = 1.0
    """The factor by which RoPE scales queries and keys, as YaRN requires."""
    biased: frozenset[str] = frozenset()
    """The names of a layer's linear projections that have a bias, such as `attn_q`."""
    qk_norm: bool = False
    """Whether each head's queries and keys go through an RMS norm before RoPE, as in Qwen3."""
    tied: bool = False
    """Whether the output projection shares the token embedding's weights."""
    window: int | None = None
    """The sliding-window size of `windowed_layers`: how many positions a token attends to, itself
    included."""
    windowed_layers: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ShoalError(f"its {self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        if self.head_dim % 2:
            raise ShoalError(f"its head_dim is {self.head_dim}, and RoPE needs an even one")

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name and shape of every weight that the model needs."""
        hidden, intermediate = self.hidden_size, self.intermediate_size
        q_size, kv_size = self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices = {
            "attn_q": (q_size, hidden),
            "attn_k": (kv_size, hidden),
            "attn_v": (kv_size, hidden),
            "attn_output": (hidden, q_size),
            "ffn_gate": (intermediate, hidden),
            "ffn_up": (intermediate, hidden),
            "ffn_down": (hidden, intermediate),
        }
        norms = {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
        if self.qk_norm:
            norms |= {"attn_q_norm": (self.head_dim,), "attn_k_norm": (self.head_dim,)}
        yield EMBEDDING, (self.vocabulary, hidden)
        for layer in range(self.num_layers):
            for name, shape in {**norms, **matrices}.items():
                yield f"blk.{layer}.{name}.weight", shape
                if name in self.biased:
                    yield f"blk.{layer}.{name}.bias", shape[:1]
        yield "output_norm.weight", (hidden,)
        if not self.tied:
            yield OUTPUT, (self.vocabulary, hidden)

    @property
    def output_matrix(self) -> str:
        return EMBEDDING if self.tied else OUTPUT

    def cache_bytes(self, capacity: int) -> int:
        """The size of a KV cache that holds `capacity` tokens."""
        return 2 * self.num_layers * self.kv_heads * capacity * self.head_dim * DType.float32.itemsize

    def graph(self, weights: Mapping[str, Weight], capacity: int) -> Graph:
        """The graph for both prefill and decode, with a KV cache of `capacity` tokens as its state.

        The input `tokens` follows `past` tokens that are already in the cache, and the output is the logits
        of the last `keep` of them. `past` and `keep` are dynamic sizes, so each is passed as an empty array
        with that many rows.
        """
        return _LlamaGraphBuilder(self, weights, capacity).build()


class _LlamaGraphBuilder:
    """Builds a Llama's graph. In shapes, S is the number of new tokens, D the hidden size and F head_dim."""

    def __init__(self, model: Llama, weights: Mapping[str, Weight], capacity: int) -> None:
        self.model, self.weights, self.capacity = model, weights, capacity
        self.graph = graph = Graph("llama")
        self.params = {name: weight.declare(graph, name) for name, weight in weights.items()}
        self.tokens = graph.input("tokens", ("seq",), "int32")
        past, self.keep = (graph.input(name, (name, 0)).shape[0] for name in ("past", "keep"))
        self.seq = self.tokens.shape[0]
        self.length = past + self.seq
        self.positions = ops.arange(graph, self.seq) + past  # the new tokens' positions in the sequence, [S]
        self.pair_axis = -1 if model.interleaved else -2
        self.cos, self.signed_sin = self.rope_tables()

    def build(self) -> Graph:
        x = self.weights[EMBEDDING].elements(ops.take(self.params[EMBEDDING], self.tokens, 0))  # [S, D]
        for layer in range(self.model.num_layers):
            with self.graph.building(f"layer {layer}"):
                x = x + self.attention(layer, self.norm(f"blk.{layer}.attn_norm", x))
                if layer == self.model.num_layers - 1:
                    # After the last attention the tokens are independent, so unwanted rows can be dropped.
                    x = narrow(x, 0, self.seq - self.keep, self.keep)
                x = x + self.mlp(layer, self.norm(f"blk.{layer}.ffn_norm", x))
        self.graph.set_outputs(logits=self.norm("output_norm", x) @ self.weight(self.model.output_matrix).T)
        return self.graph

    def attention(self, layer: int, x: Value) -> Value:
        model, block = self.model, f"blk.{layer}"
        q, k, v = (
            self.linear(f"{block}.attn_{name}", x).reshape(self.seq, heads, model.head_dim)
            for name, heads in (("q", model.heads), ("k", model.kv_heads), ("v", model.kv_heads))
        )
        if model.qk_norm:
            q, k = self.norm(f"{block}.attn_q_norm", q), self.norm(f"{block}.attn_k_norm", k)
        q, k, v = (x.swapaxes(0, 1) for x in (self.apply_rope(q), self.apply_rope(k), v))  # [heads, S, F]
        keys, values = self.update_kv_cache(f"{block}.keys", k), self.update_kv_cache(f"{block}.values", v)
        y = ops.attention(q, keys, values, self.window_mask(layer), causal=True)
        return self.linear(f"{block}.attn_output", y.swapaxes(0, 1).reshape(self.seq, -1))

    def mlp(self, layer: int, x: Value) -> Value:
        gate, up = (self.linear(f"blk.{layer}.ffn_{name}", x) for name in ("gate", "up"))
        return self.linear(f"blk.{layer}.ffn_down", ops.silu(gate) * up)

    def update_kv_cache(self, name: str, new: Value) -> Value:
        """Append new keys or values, [kv_heads, S, head_dim], to a KV cache, and return its filled part."""
        cache = self.graph.state(name, (self.model.kv_heads, self.capacity, self.model.head_dim))
        updated = ops.scatter(cache, self.positions, new, axis=1)
        self.graph.update(cache, updated)
        return narrow(updated, 1, 0, self.length)

    def window_mask(self, layer: int) -> Value | None:
        """The sliding-window attention mask of a layer, or None if its tokens attend to the whole context."""
        window = self.model.window
        if window is None or window >= self.capacity or layer not in self.model.windowed_layers:
            return None
        return ops.arange(self.graph, self.length) > self.positions[:, None] - window  # [queries, keys]

    def rope_tables(self) -> tuple[Value, Value]:
        """The RoPE cosines and signed sines of the new tokens' positions.

        Each has the shape [S, 1, 2, head_dim / 2], or [S, 1, head_dim / 2, 2] for interleaved pairs.
        """
        frequencies = np.stack([self.model.frequencies] * 2, self.pair_axis, dtype=np.float32)
        factor = self.model.attention_factor
        signs = [-factor, factor] if self.model.interleaved else [[-factor], [factor]]
        angles = self.positions.astype("float32").reshape(self.seq, 1, 1, 1) * frequencies
        return ops.cos(angles) * factor, ops.sin(angles) * signs

    def apply_rope(self, x: Value) -> Value:
        """Apply the rotary position embedding to queries or keys of shape [S, heads, head_dim]."""
        pairs = x.reshape(*x.shape[:2], *self.cos.shape[2:])
        return (pairs * self.cos + ops.flip(pairs, self.pair_axis) * self.signed_sin).reshape(x.shape)

    def linear(self, name: str, x: Value) -> Value:
        y = x @ self.weight(f"{name}.weight").T
        return y + self.weight(f"{name}.bias") if f"{name}.bias" in self.weights else y

    def norm(self, name: str, x: Value) -> Value:
        return ops.rms_norm(x, self.weight(f"{name}.weight"), eps=self.model.eps)

    def weight(self, name: str) -> Value:
        return self.weights[name].elements(self.params[name])
