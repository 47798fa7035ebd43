"""Int8 dot products in SIMD. Each 32-bit lane packs four weights, or four activations from -127 to 127."""

from __future__ import annotations

from collections.abc import Sequence

from shoal.ir import DType
from shoal.kernels.lang.expr import Expr, Term, as_expr, literal, select, vector
from shoal.kernels.lang.target import Target

I8, I16, I32 = DType.int8, DType.int16, DType.int32


class Int8Dot:
    """Accumulates int8 dot products in int32 lanes, with the best instruction that the target has.

    Weights are unsigned, from 0 to `max_weight`, or signed bytes if `max_weight` is None. The sum begins at
    `start`.
    """

    def __init__(self, target: Target, max_weight: int | None, start: Term = 0) -> None:
        self._kind, self._signed = target.int8_dot, max_weight is None
        self._max_pairs = (2**15 - 1) // (2 * 127 * (max_weight or 128))
        self._pairs: list[Expr] = []
        self._sum = as_expr(start, I32).splat(target.lanes())

    def add(self, weights: Expr, activations: Expr) -> Expr:
        """Accumulate four products of weight and activation per lane, and return the new partial sum.

        The caller should evaluate that sum at once with `let`, while the operands are still in registers.
        """
        w, a = weights.bitcast(I8), activations.splat(weights.lanes).bitcast(I8)
        if self._kind == "quads":
            self._sum = Expr("byte_quads", I32, weights.lanes, [self._sum, w, a])
        elif self._kind == "mixed_quads":
            assert not self._signed
            self._sum = Expr("byte_mixed_quads", I32, weights.lanes, [self._sum, w, a])
        elif self._kind == "pairs":
            # x86's pmaddubsw takes unsigned weights and sums pairs of products in int16. Those sums are
            # accumulated in int16 too, and widened to int32 before they can overflow.
            if self._signed:
                signs = Expr("byte_signs", I8, w.lanes, [a, w]) if w.lanes <= 32 else select(w < 0, -a, a)
                w, a = abs(w), signs
            pair = Expr("byte_pairs", I16, w.lanes // 2, [w, a])
            self._pairs.append(no_reassociate(self._pairs[-1] + pair if self._pairs else pair))
            if len(self._pairs) < self._max_pairs:
                return self._pairs[-1]
        else:
            for shift in (0, 8, 16, 24):
                self._sum = self._sum + (weights << shift >> 24) * (activations << shift >> 24)
        return self.total()

    def total(self) -> Expr:
        """The int32 dot product so far, including any partial sums that are still in int16."""
        if self._pairs:
            pairs = self._pairs[-1]
            widened = Expr("short_pairs", I32, pairs.lanes // 2, [pairs, literal(1, I16, pairs.lanes)])
            self._sum, self._pairs = no_reassociate(self._sum + widened), []
        return self._sum


def lookup_bytes(table: Sequence[int], indices: Expr, target: Target) -> Expr:
    """Replace each byte of the int32 lanes, an index from 0 to 15, by that entry of `table`.

    Every target with an int8 dot product has a byte shuffle, such as pshufb or tbl. Others go through a tree
    of bitwise selections, one level for each bit of the index.
    """
    if target.int8_dot:
        entries = vector([literal(entry, I8) for entry in table] * (indices.lanes // 4))
        return Expr("byte_lookup", I8, entries.lanes, [entries, indices.bitcast(I8)]).bitcast(I32)
    words = [literal(int.from_bytes([entry % 256] * 4, "little", signed=True), I32) for entry in table]
    for bit in range(4):
        mask = (indices >> bit & 0x01010101) * 255
        words = [even ^ (even ^ odd) & mask for even, odd in zip(words[::2], words[1::2])]
    return words[0]


def no_reassociate(x: Expr) -> Expr:
    """Stop LLVM from reassociating an integer sum across `x`, since reordered sums spill registers."""
    return Expr("opaque", x.dtype, x.lanes, [x])
