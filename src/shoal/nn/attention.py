"""The multi-head self-attention layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from shoal import ops
from shoal.ir import Value
from shoal.ir.sizes import product
from shoal.nn.layers import Layer


def _attend_to_all(q: Value, k: Value, v: Value) -> Value:
    return ops.attention(*(x.swapaxes(-2, -3) for x in (q, k, v))).swapaxes(-2, -3)


@dataclass(frozen=True, eq=False)
class Attention:
    """Self-attention on [..., tokens, hidden_size]. There may be fewer KV heads than query heads."""

    qkv: Callable[[Value], Sequence[Value]]
    """Projects the input to its queries, keys and values, each [..., tokens, heads * head_dim]. A layer that
    attends to another layer's KV cache gives just its queries."""
    out: Layer
    head_dim: int
    _: KW_ONLY
    q_norm: Layer | None = None
    """The norm that each head's queries go through before RoPE. Keys and values may have one too."""
    k_norm: Layer | None = None
    v_norm: Layer | None = None
    rope: Layer | None = None
    """The rotation of queries and keys, as `RoPE.at` returns it."""
    attend: Callable[..., Value] = _attend_to_all
    """Attention on the queries, keys and values, each [..., tokens, heads, head_dim]. By default every token
    attends to every other. A decoder passes causal attention over its KV cache."""
    gate: Layer | None = None
    """A projection of the input whose sigmoid multiplies the heads' results before `out`."""

    def __call__(self, x: Value) -> Value:
        qkv = [y.reshape(*x.shape[:-1], y.shape[-1] // self.head_dim, self.head_dim) for y in self.qkv(x)]
        qkv = [
            y if norm is None else norm(y) for y, norm in zip(qkv, (self.q_norm, self.k_norm, self.v_norm))
        ]
        if self.rope is not None:
            qkv[:2] = map(self.rope, qkv[:2])
        y = self.attend(*qkv)
        y = y.reshape(*x.shape[:-1], product(y.shape[-2:]))
        return self.out(y if self.gate is None else y * ops.sigmoid(self.gate(x)))
