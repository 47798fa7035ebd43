"""Finding composite ops that a graph spells out in primitives.

A pattern may round differently from its source, but must not overflow or underflow where the source does not.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from shoal.compiler.capabilities import Capabilities
from shoal.ir import DType, Graph, Node, Value, apply
from shoal.ir.rewrite import ValueMap, rewrite, use_counts
from shoal.ops.activations import GELU_TANH_CUBIC, GELU_TANH_SCALE, Gelu
from shoal.ops.arithmetic import Add, Divide, Multiply, Power, Subtract
from shoal.ops.creation import scalar_of
from shoal.ops.dot_product_attention import Attention
from shoal.ops.linalg import Matmul
from shoal.ops.logic import NotEqual, Where
from shoal.ops.maths import Erf, Sqrt, Tanh
from shoal.ops.modulation import AdaLayerNorm, GatedResidual
from shoal.ops.normalization import LayerNorm, RmsNorm, Softmax
from shoal.ops.reductions import Mean, Sum
from shoal.ops.views import BroadcastTo

_DEEPEST_SEARCH = 5
_GELU_CONSTANTS = (1e-2, 1e1)
"""The range of the constants in a GELU. Others could cancel, overflow or underflow on the way to its own."""
_ROUNDING = {DType.float64: 1e-15, DType.float32: 3e-7, DType.float16: 1e-3, DType.bfloat16: 8e-3}
"""How far a constant may be from the true one, and still be that constant rounded to its dtype."""


def recognise(graph: Graph, capabilities: Capabilities) -> Graph:
    uses = use_counts(graph)

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        if len(node.outputs) == 1 and (value := node.outputs[0]).dtype.kind == "f":
            for pattern in _PATTERNS.get(type(node.op), ()):
                found = pattern(value, translation, uses)
                if found is not None and found.type == value.type:
                    return found
        return None

    return rewrite(graph, rule, tuple(_PATTERNS))


def _gelu(value: Value, new: ValueMap, uses: Counter[Value]) -> Value | None:
    """0.5 * x * (1 + erf(x / sqrt(2))) or its tanh form, with the factors in any order."""
    numbers, factors = _factors(value, keep_shared=uses)
    if numbers != [0.5] or len(factors) != 2:
        return None
    for x, step in (factors, factors[::-1]):
        offset, curve = _plus_number(step)
        if offset == 1 and isinstance(curve.op, Erf | Tanh):
            tanh_form = isinstance(curve.op, Tanh)
            wanted = (
                [0, GELU_TANH_SCALE, 0, GELU_TANH_SCALE * GELU_TANH_CUBIC] if tanh_form else [0, 0.5**0.5]
            )
            found = _polynomial(curve.operands[0], x, _DEEPEST_SEARCH)
            if found and len(found) == len(wanted) and np.allclose(found, wanted, _ROUNDING[x.dtype], 0):
                return apply(Gelu(tanh_form), new[x])
    return None


def _norm(value: Value, new: ValueMap, uses: Counter[Value]) -> Value | None:
    """x / sqrt(mean(x * x) + eps), which is a layer norm if x is itself centred."""
    a, b = value.operands
    if isinstance(value.op, Divide):
        choices = [(a, b.operands[0])] if isinstance(b.op, Sqrt) else []
    else:
        choices = [(x, root) for x, y in ((a, b), (b, a)) if (root := _under_inverse_root(y)) is not None]
    for x, root in choices:
        eps, mean_square = _plus_number(root)
        axes, squares = _mean(mean_square)
        if axes and eps >= 0 and isinstance(squares.op, Multiply) and all(y is x for y in squares.operands):
            if isinstance(x.op, Subtract):
                centre_axes, centred = _mean(x.operands[1])
                if centre_axes == axes and centred is x.operands[0]:
                    return apply(LayerNorm(axes, eps), new[centred])
            return apply(RmsNorm(axes, eps), new[x])
    return None


def _attention(value: Value, new: ValueMap, uses: Counter[Value]) -> Value | None:
    """softmax(scale * q @ k + mask) @ v, as long as nothing else needs the scores or the weights."""
    weights, v = value.operands
    guarded = _is_nan_guard(weights) and uses[weights] == 1
    weights = weights.operands[2] if guarded else weights
    if weights.op != Softmax((weights.ndim - 1,)) or uses[weights] != (3 if guarded else 1):
        return None
    scores = weights.operands[0]
    choices: list[tuple[Value, list[Value]]] = [(scores, [])]
    if isinstance(scores.op, Add):
        choices += [(scaled, [mask]) for scaled, mask in (scores.operands, scores.operands[::-1])]
    elif isinstance(scores.op, Where) and _number(scores.operands[2]) == -math.inf:
        choices.append((scores.operands[1], [scores.operands[0]]))
    elif isinstance(scores.op, Where) and _number(scores.operands[1]) == -math.inf:
        choices.append((scores.operands[2], [scores.operands[0]]))
    for scaled, masks in choices:
        scale, product = _scaled(scaled)
        if (
            isinstance(product.op, Matmul)
            and product.type == scores.type
            and uses[product] == uses[scores] == 1
        ):
            q, k, scale = _scaled_operands(product, scale, new)
            hidden = isinstance(scores.op, Where) and scaled is scores.operands[2]
            masks = [~new[mask] if hidden else new[mask] for mask in masks]
            op = Attention(scale, None, "undefined" if guarded else "none")
            return apply(op, q, k.swapaxes(-1, -2), new[v], *masks)
    return None


def _scaled_operands(product: Value, scale: float, new: ValueMap) -> tuple[Value, Value, float]:
    """The queries, the keys, and the scale that is left for their product.

    Exporters scale both operands down so that the product cannot overflow, so those factors must stay ahead
    of it. The keys' factor moves to the queries, which spares a pass over a whole KV cache. If a query then
    underflows, a term of a score changes by at most a subnormal times the largest key: about an ulp of 1.
    """
    queries, keys = product.operands
    (q_scale, q), (k_scale, k) = map(_scaled, product.operands)
    if product.dtype is DType.float16:  # it is computed in float32, which has room for any such product
        return new[q], new[k], scale * q_scale * k_scale
    if k is keys or max(abs(k_scale), abs(scale)) > 1:
        return new[queries], new[keys], scale
    return new[q] * (q_scale * k_scale) if abs(q_scale) <= 1 else new[queries] * k_scale, new[k], scale


def _modulation(value: Value, new: ValueMap, uses: Counter[Value]) -> Value | None:
    """norm(x) * (1 + scale) + shift, or x + gate * y with a gate that broadcasts."""
    for product, rest in (value.operands, value.operands[::-1]):
        if not isinstance(product.op, Multiply) or uses[product] > 1:
            continue
        for y, factor in (product.operands, product.operands[::-1]):
            norm, (offset, scale) = new[y].op, _plus_number(factor)
            if isinstance(norm, LayerNorm | RmsNorm) and norm.axes == (y.ndim - 1,) and offset == 1:
                op = AdaLayerNorm("layer" if isinstance(norm, LayerNorm) else "rms", norm.eps)
                return apply(op, new[y].operands[0], new[scale], new[rest])
            if y.type == rest.type == value.type and factor.shape != y.shape and _number(factor) is None:
                return apply(GatedResidual(), new[rest], new[y], new[factor])
    return None


def _is_nan_guard(value: Value) -> bool:
    """where(isnan(x), 0, x)."""
    if not isinstance(value.op, Where):
        return False
    test, zero, x = value.operands
    return isinstance(test.op, NotEqual) and all(y is x for y in test.operands) and _number(zero) == 0


def _number(value: Value) -> float | None:
    number = scalar_of(value.operands[0] if isinstance(value.op, BroadcastTo) else value)
    return None if number is None else float(number)


def _plus_number(value: Value) -> tuple[float, Value]:
    if isinstance(value.op, Add):
        for x, y in (value.operands, value.operands[::-1]):
            if (number := _number(y)) is not None:
                return number, x
    return 0.0, value


def _factors(
    value: Value, keep_shared: Counter[Value], depth: int = _DEEPEST_SEARCH
) -> tuple[list[float], list[Value]]:
    """`value` as a product of numbers and other values. A product that has other uses stays whole."""
    if (number := _number(value)) is not None:
        return [number], []
    if depth and (depth == _DEEPEST_SEARCH or keep_shared[value] == 1):
        if isinstance(value.op, Multiply):
            (a, left), (b, right) = (_factors(x, keep_shared, depth - 1) for x in value.operands)
            return a + b, left + right
        if isinstance(value.op, Divide) and (divisor := _number(value.operands[1])):
            numbers, rest = _factors(value.operands[0], keep_shared, depth - 1)
            return [*numbers, 1 / divisor], rest
    return [], [value]


def _scaled(value: Value) -> tuple[float, Value]:
    """`value` as an ordinary number times one value of its own type."""
    numbers, factors = _factors(value, Counter())
    scale = math.prod(numbers)
    plain = len(factors) == 1 and factors[0].type == value.type and 1e-9 < abs(scale) < 1e9
    return (scale, factors[0]) if plain else (1.0, value)


def _polynomial(value: Value, x: Value, depth: int) -> list[float] | None:
    """The coefficients of `value` as a polynomial in x, lowest power first."""
    if value is x:
        return [0.0, 1.0]
    if (number := _number(value)) is not None:
        return [number] if _GELU_CONSTANTS[0] <= number <= _GELU_CONSTANTS[1] else None
    if not depth or not isinstance(value.op, Add | Multiply | Divide):
        return None
    a, b = (_polynomial(operand, x, depth - 1) for operand in value.operands)
    if a is None or b is None:
        return None
    if isinstance(value.op, Add):
        return [left + right for left, right in itertools.zip_longest(a, b, fillvalue=0.0)]
    if isinstance(value.op, Multiply):
        return list(np.convolve(a, b))
    return [term / b[0] for term in a] if len(b) == 1 and b[0] else None


def _under_inverse_root(value: Value) -> Value | None:
    if (
        isinstance(value.op, Divide)
        and _number(value.operands[0]) == 1
        and isinstance(value.operands[1].op, Sqrt)
    ):
        return value.operands[1].operands[0]
    return value.operands[0] if isinstance(value.op, Power) and _number(value.operands[1]) == -0.5 else None


def _mean(value: Value) -> tuple[tuple[int, ...], Value]:
    """The axes and the operand of a mean, or no axes."""
    if isinstance(value.op, Mean):
        return value.op.axes, value.operands[0]
    if isinstance(value.op, Divide) and isinstance(total := value.operands[0].op, Sum):
        summed = value.operands[0].operands[0]
        if _number(value.operands[1]) == total.count(summed):
            return total.axes, summed
    return (), value


_PATTERNS: dict[type, list[Callable[[Value, ValueMap, Counter[Value]], Value | None]]] = {
    Multiply: [_gelu, _norm],
    Divide: [_gelu, _norm],
    Matmul: [_attention],
    Add: [_modulation],
}
