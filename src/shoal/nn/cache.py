"""What a language model remembers between steps: its KV cache, and the state of its recurrent layers."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from shoal import ops
from shoal.ir import Graph, Value
from shoal.ir.sizes import evaluate
from shoal.nn import layers
from shoal.nn.rope import RoPE
from shoal.ops.views import narrow


class RaggedBatch(NamedTuple):
    """The tokens of one step: the new tokens of each running sequence, laid end to end. All are integers."""

    tokens: Value
    positions: Value
    """Each token's position in its own sequence, [tokens]."""
    sequence_ids: Value
    """The index in this batch of each token's sequence, [tokens]."""
    starts: Value
    """The index of each sequence's first token in this batch, [sequences]."""
    lengths: Value
    """How many tokens each sequence has in this batch, [sequences]. Each has at least one."""
    slots: Value
    """The row in which each sequence keeps its recurrent state, [sequences]."""


class Cache:
    """Declares the inputs and states of a language model's step, and gives its layers access to them.

    The input `tokens` follows `past` tokens of one sequence that are already in the cache, and the step's
    output is for the last `keep` of them. `past` and `keep` are dynamic sizes, so each is passed as an empty
    array with that many rows.
    """

    def __init__(self, graph: Graph, capacity: int) -> None:
        self.graph, self.capacity = graph, capacity
        tokens = graph.input("tokens", ("seq",), "int32")
        past, self._keep = (graph.input(name, (name, 0)).shape[0] for name in ("past", "keep"))
        self._seq = seq = tokens.shape[0]
        self._length, zero = past + seq, graph.constant([0])
        positions, lengths = ops.arange(graph, seq) + past, graph.constant(seq).reshape(1)
        self.batch = RaggedBatch(tokens, positions, ops.broadcast_to(zero, seq), zero, lengths, zero)
        self.rotation = functools.cache(functools.partial(RoPE.at, positions=positions))
        """Gives a RoPE's rotation at this step's positions. Layers share its cosines and sines."""

    def attend(
        self,
        name: str,
        q: Value,
        k: Value | None,
        v: Value | None,
        *,
        scale: float | None = None,
        window: int | None = None,
        sinks: Value | None = None,
        soft_cap: float | None = None,
    ) -> Value:
        """Add keys and values to the KV cache `name`, and attend causally. All are [tokens, heads, head_dim].

        Without keys and values, the queries attend to those that an earlier layer added under that name.
        `window` is how many positions a token sees, itself included. `sinks` has one logit per head, which
        joins the softmax and has no value. `soft_cap` bounds the scaled scores.
        """
        keys, values = self._append(f"{name}.keys", k), self._append(f"{name}.values", v)
        q, positions = q.swapaxes(0, 1), self.batch.positions[:, None]
        key_positions, mask = ops.arange(self.graph, self._length), None
        if window is not None and window < self.capacity:
            mask = key_positions > positions - window
        if sinks is None and soft_cap is None:
            return ops.attention(q, keys, values, mask, scale=scale, causal=True).swapaxes(0, 1)
        grouped = q.reshape(keys.shape[0], q.shape[0] // keys.shape[0], *q.shape[1:])
        scores = grouped @ keys[:, None].swapaxes(-1, -2) * (scale or evaluate(q.shape[-1], {}) ** -0.5)
        visible = key_positions <= positions if mask is None else mask & (key_positions <= positions)
        scores = ops.where(visible, layers.soft_cap(scores, soft_cap), -math.inf)
        if sinks is not None:
            sinks = ops.broadcast_to(sinks.reshape(*grouped.shape[:2], 1, 1), (*scores.shape[:-1], 1))
            scores = ops.concatenate([scores, sinks], -1)
        y = narrow(ops.softmax(scores), 3, 0, self._length) @ values[:, None]
        return y.reshape(*q.shape[:2], y.shape[-1]).swapaxes(0, 1)

    def state(self, name: str, shape: tuple[int, ...]) -> Value:
        """The recurrent state that each sequence begins this step with, [sequences, *shape].

        It is zeros for a sequence that starts at position 0.
        """
        is_new = self.batch.positions[self.batch.starts] == 0
        return ops.where(is_new.reshape(-1, *[1] * len(shape)), 0, self.state_slots(name, shape))

    def state_slots(self, name: str, shape: tuple[int, ...]) -> Value:
        """The graph's state that holds a recurrent state in all slots, [slots, *shape].

        It serves an op that updates the rows `batch.slots` in place, which needs no `state` or `set_state`.
        """
        return self.graph.state(name, (1, *shape))

    def set_state(self, name: str, value: Value) -> None:
        """Keep the recurrent state that each sequence ends this step with, [sequences, *shape]."""
        self.graph.update(self.graph.states[name], value)

    def select_outputs(self, x: Value) -> Value:
        """The rows of [tokens, ...] whose logits are wanted."""
        return narrow(x, 0, self._seq - self._keep, self._keep)

    def _append(self, name: str, new: Value | None) -> Value:
        """Append keys or values to one tensor of the cache, and return its filled part, heads first."""
        if new is not None:
            cache = self.graph.state(name, (new.shape[1], self.capacity, new.shape[2]))
            self.graph.update(cache, ops.scatter(cache, self.batch.positions, new.swapaxes(0, 1), axis=1))
        return narrow(self.graph.updates[name], 1, 0, self._length)
