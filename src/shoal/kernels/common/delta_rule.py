"""The parts of the gated delta rule that the CPU and GPU kernels share."""

from __future__ import annotations

from shoal.kernels.common.builder import LayoutBuilder, Point
from shoal.kernels.lang.expr import INDEX, Expr, Index, as_expr, imin, select
from shoal.kernels.specs.delta_rule import DeltaRuleSpec


def token_range(k: LayoutBuilder, op: DeltaRuleSpec, sequence: Index) -> tuple[Expr, Expr, Expr]:
    """A sequence's first token, the end of its tokens, and an index that the kernel must check against the
    token count. If the sequence's start is invalid, the range is empty and that index is out of range."""
    tokens, last = as_expr(k.size(op.values.shape[0])).to(INDEX), k.size(op.starts.shape[0]) - 1
    number = as_expr(sequence, k.index)
    start, following = (k.read(op.starts, Point((n,))).to(INDEX) for n in (number, imin(number + 1, last)))
    end = select(number < last, following, tokens)
    valid = select(number.eq(0), start.eq(0), start > 0) & (start < end) & (end <= tokens)
    start, end = (k.let(select(valid, bound, 0).to(k.index)) for bound in (start, end))
    return start, end, select(valid, 0, tokens)


def gates(k: LayoutBuilder, op: DeltaRuleSpec, token: Index, head: Index) -> tuple[Expr, Expr]:
    """A token's decay factor and its beta, for one head."""
    log_decay, beta = (k.read(gate, Point((token, head))) for gate in (op.log_decay, op.beta))
    return k.let(k.primitives["exp"](log_decay)), beta
