"""Dot products of bytes. Each 32-bit lane holds four weights, or four activations from -127 to 127."""

from __future__ import annotations

from shoal.ir import DType
from shoal.kernels.lang.expr import Expr, literal, select
from shoal.kernels.lang.target import Target

I8, I16, I32 = DType.int8, DType.int16, DType.int32


class Int8Dot:
    """A running sum of products in each lane, for weights from 0 to `highest`, or signed if that is None."""

    def __init__(self, target: Target, highest: int | None) -> None:
        self._style, self._signed = target.int8_dot, highest is None
        self._room = (2**15 - 1) // (2 * 127 * (highest or 128))
        self._pairs: list[Expr] = []
        self._sum = literal(0, I32, target.lanes())

    def add(self, weights: Expr, activations: Expr) -> Expr:
        """Returns the new partial sum, for the caller to evaluate while the operands are in registers."""
        w, a = weights.bits_as(I8), activations.spread(weights.lanes).bits_as(I8)
        if self._style == "quads":
            self._sum = Expr("byte_quads", I32, weights.lanes, [self._sum, w, a])
        elif self._style == "mixed_quads":
            assert not self._signed
            self._sum = Expr("byte_mixed_quads", I32, weights.lanes, [self._sum, w, a])
        elif self._style == "pairs":
            # The instruction takes unsigned weights, and sums pairs in 16 bits, which are widened when full.
            if self._signed:
                signs = Expr("byte_signs", I8, w.lanes, [a, w]) if w.lanes <= 32 else select(w < 0, -a, a)
                w, a = abs(w), signs
            pair = Expr("byte_pairs", I16, w.lanes // 2, [w, a])
            self._pairs.append(in_order(self._pairs[-1] + pair if self._pairs else pair))
            if len(self._pairs) < self._room:
                return self._pairs[-1]
        else:
            for shift in (0, 8, 16, 24):
                self._sum = self._sum + (weights << shift >> 24) * (activations << shift >> 24)
        return self.total()

    def total(self) -> Expr:
        if self._pairs:
            pairs = self._pairs[-1]
            widened = Expr("short_pairs", I32, pairs.lanes // 2, [pairs, literal(1, I16, pairs.lanes)])
            self._sum, self._pairs = in_order(self._sum + widened), []
        return self._sum


def in_order(x: Expr) -> Expr:
    """Stop the compiler from regrouping an integer sum, which makes it run out of registers."""
    return Expr("opaque", x.dtype, x.lanes, [x])
