"""The grouped matmul of a mixture of experts, in which each row chooses its weight matrix at run time."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shoal.ir import Array, Checks, Factor, Node, Op, RuleContext, Sample, Size, TensorType, Value, apply
from shoal.ir.dtypes import FLOATS, HALF_FLOATS, INTEGERS
from shoal.ops.block_quantization import Dequantize
from shoal.ops.creation import arange, constant
from shoal.ops.indexing import Scatter, checked_indices, take, take_along_axis
from shoal.ops.promotion import Cast, Operand, promoted, unpromoted
from shoal.ops.transform_rules import needed_gradients, sum_of
from shoal.ops.views import broadcast_to


def _sample(x: Value, weights: Value, active: int) -> Value:
    """Routes tokens unevenly: one expert is never chosen, and some tokens choose the same expert twice."""
    choices = arange(x.graph, x.shape[0] * active).reshape(-1, active)
    return grouped_matmul(x, weights, choices * choices // 2 % 3 - 1)


class GroupedMatmul(Op, stored_as="grouped_matmul"):
    """`result[t, a] = weights[expert_ids[t, a]] @ x[t, a]`, where x may have one row for all of a token's
    experts."""

    samples = (
        Sample(lambda x, weights: _sample(x, weights, 2), [(9, 1, 12), (4, 18, 12)]),
        Sample(lambda x, weights: _sample(x, weights, 3), [(2, 3, 7), (4, 6, 7)]),
    )

    def infer(self, check: Checks, x: TensorType, weights: TensorType, ids: TensorType) -> TensorType:
        check.that(x.ndim == 3, "x must be [tokens, 1, K] or [tokens, active, K]")
        check.that(weights.ndim == 3, "the weights must be [experts, N, K]")
        check.that(ids.ndim == 2 and ids.dtype in INTEGERS, "expert ids must be integers, [tokens, active]")
        check.at_least(weights.shape[0], 1, "there are no experts")
        check.equal(x.shape[2], weights.shape[2], "inner sizes differ")
        check.equal(x.shape[0], ids.shape[0], "x and the expert ids have different numbers of tokens")
        check.broadcasts_to(x.shape[1:2], ids.shape[1:], "x must have one row per token or per active expert")
        return TensorType(check.dtype(FLOATS, x, weights), (*ids.shape, weights.shape[1]))

    def reference(self, x: Array, weights: Array, ids: Array) -> Array:
        return multiply_by_experts(x, weights, ids, lambda matrix: matrix)

    def decompose(self, x: Value, weights: Value, ids: Value) -> Value:
        """Multiplies by every expert and keeps the chosen results, which takes far less memory than
        gathering a matrix for each row."""
        experts, size_n, size_k = weights.shape
        products = x @ weights.reshape(experts * size_n, size_k).T
        by_expert = products.reshape(*x.shape[:2], experts, size_n)
        return take_along_axis(by_expert, ids[:, :, None, None], 2).reshape(*ids.shape, size_n)

    def vjp(self, at: RuleContext, d: Value) -> list[Value | None]:
        x, weights, ids = at.operands

        def by_weights() -> Value:
            (experts, size_n, size_k), rows = weights.shape, x.shape[0] * x.shape[1]
            uses: Size = ids.shape[1] if x.shape[1] == 1 else 1
            zeros = broadcast_to(constant(x.graph, 0, d.dtype), (rows, experts, size_n))
            routed = apply(
                Scatter(1, "add"), zeros, ids.reshape(rows, uses, 1), d.reshape(rows, uses, size_n)
            )
            return (routed.reshape(rows, experts * size_n).T @ x.reshape(rows, size_k)).reshape(weights.shape)

        return needed_gradients(at, lambda: apply(self, d, weights.swapaxes(1, 2), ids), by_weights, None)

    def jvp(self, at: RuleContext, dx: Value | None, d_weights: Value | None, _: None) -> Value:
        x, weights, ids = at.operands
        terms = ((dx, weights), (x, d_weights))
        return sum_of(apply(self, a, b, ids) for a, b in terms if a is not None and b is not None)

    def batch(self, at: RuleContext, x: Value, weights: Value, ids: Value) -> Value:
        """Lays the examples' tokens end to end, and their experts too if each example has its own."""
        size = next(each.shape[0] for each, varies in zip((x, weights, ids), at.varying) if varies)
        experts, *matrix = at.operands[1].shape
        if at.varying[1]:
            # The gather checks each id against one example's experts, so none reaches another example's.
            ids = take(arange(x.graph, experts), ids) + arange(x.graph, size)[:, None, None] * experts
            weights = weights.reshape(size * experts, *matrix)

        def joined(each: Value, example: Value) -> Value:
            tokens, *rest = example.shape
            return broadcast_to(each, (size, *example.shape)).reshape(size * tokens, *rest)

        result = apply(self, joined(x, at.operands[0]), weights, joined(ids, at.operands[2]))
        return result.reshape(size, *at.result.shape)

    def sharding(self, node: Node) -> list[Factor]:
        shares_rows = node.inputs[0].shape[1] == 1
        return [
            Factor(0, (0, None, 0)),
            Factor(1, (None if shares_rows else 1, None, 1)),
            Factor(2, (None, 1, None), name="columns"),
            Factor(None, (2, 2, None), name="k"),
        ]


def multiply_by_experts(x: Array, stored: Array, ids: Array, decode: Callable[[Array], Array]) -> Array:
    """The grouped matmul in NumPy. `decode` gives one expert's matrix from its stored form, and is called
    only for the experts that some token reads."""
    rows = np.broadcast_to(x, (*ids.shape, x.shape[2]))
    result = np.empty((*ids.shape, stored.shape[1]), x.dtype)
    chosen = checked_indices(ids, len(stored)) % len(stored) if ids.size else ids
    for expert in np.unique(chosen):
        result[chosen == expert] = rows[chosen == expert] @ decode(stored[expert]).T
    return result


def experts_read(experts: int, tokens: int, active: int) -> float:
    """How many different experts a grouped matmul is expected to read, if tokens choose them uniformly."""
    return experts * (1 - (1 - min(active / experts, 1)) ** tokens)


def stored_experts(weights: Value) -> tuple[str | None, Value]:
    """The block format, if any, and the stored tensor behind a grouped matmul's weights: what was
    dequantised or widened from 16 bits to give them, or else the weights themselves."""
    if isinstance(weights.op, Dequantize):
        return weights.op.format, weights.operands[0]
    is_cast = isinstance(weights.op, Cast) and weights.dtype not in HALF_FLOATS
    return None, weights.operands[0] if is_cast and weights.operands[0].dtype in HALF_FLOATS else weights


def grouped_matmul(x: Value, weights: Value, expert_ids: Operand) -> Value:
    """Multiplies each token's rows by the transposed weights of the experts that the token is routed to.

    `weights` is [experts, N, K], `expert_ids` is [tokens, active], `x` is [tokens, 1, K] or [tokens, active,
    K], and the result is [tokens, active, N]. Ids follow the rules of `take`: a negative one counts from the
    end, and one out of range is an error. Weights that are a cast or a `dequantize` of a param stay packed.
    """
    x, weights = promoted(x, weights, floating=True)
    return apply(GroupedMatmul(), x, weights, unpromoted(x, expert_ids))
