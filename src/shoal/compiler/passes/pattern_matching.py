"""Recognises composite ops, such as GELU, norms and attention, that a graph spells out in primitives.

A replacement may round differently from the original, but must not overflow or underflow where that does not.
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
from shoal.ops.adaln import AdaLayerNorm, GatedResidual
from shoal.ops.arithmetic import Add, Divide, Multiply, Power, Subtract
from shoal.ops.creation import scalar_of
from shoal.ops.dot_product_attention import Attention
from shoal.ops.linalg import Matmul
from shoal.ops.logic import NotEqual, Where
from shoal.ops.maths import Erf, Sqrt, Tanh
from shoal.ops.normalization import LayerNorm, RmsNorm, Softmax
from shoal.ops.reductions import Mean, Sum
from shoal.ops.views import BroadcastTo

_MAX_DEPTH = 5
_GELU_TANH_POLYNOMIAL = [0, GELU_TANH_SCALE, 0, GELU_TANH_SCALE * GELU_TANH_CUBIC]
_GELU_CONSTANT_RANGE = (1e-2, 1e1)
"""The range that every constant inside a spelled-out GELU's erf or tanh must lie in. Constants outside it
could cancel, overflow or underflow before they combine into GELU's coefficients."""
_CONSTANT_TOLERANCE = {DType.float64: 1e-15, DType.float32: 3e-7, DType.float16: 1e-3, DType.bfloat16: 8e-3}
"""For each dtype, the relative error that a pattern's constant may have from being rounded to that dtype."""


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
    """Match GELU: `0.5 * x * (1 + erf(x / sqrt(2)))` or its tanh approximation, with the factors in any
    order."""
    numbers, factors = _factors(value, keep_shared=uses)
    if numbers != [0.5] or len(factors) != 2:
        return None
    for x, step in (factors, factors[::-1]):
        offset, curve = _split_added_constant(step)
        if offset == 1 and isinstance(curve.op, Erf | Tanh):
            tanh_form = isinstance(curve.op, Tanh)
            expected = _GELU_TANH_POLYNOMIAL if tanh_form else [0, 0.5**0.5]
            found = _polynomial(curve.operands[0], x, _MAX_DEPTH) or []
            if len(found) == len(expected) and np.allclose(found, expected, _CONSTANT_TOLERANCE[x.dtype], 0):
                return apply(Gelu(tanh_form), new[x])
    return None


def _norm(value: Value, new: ValueMap, uses: Counter[Value]) -> Value | None:
    """Match an RMS norm, `x / sqrt(mean(x * x) + eps)`, or a layer norm if x itself has had its mean
    subtracted."""
    a, b = value.operands
    if isinstance(value.op, Divide):
        choices = [(a, b.operands[0])] if isinstance(b.op, Sqrt) else []
    else:
        choices = [(x, root) for x, y in ((a, b), (b, a)) if (root := _rsqrt_operand(y)) is not None]
    for x, root in choices:
        eps, mean_square = _split_added_constant(root)
        axes, squares = _mean(mean_square)
        if axes and eps >= 0 and isinstance(squares.op, Multiply) and all(y is x for y in squares.operands):
            if isinstance(x.op, Subtract):
                centre_axes, centred = _mean(x.operands[1])
                if centre_axes == axes and centred is x.operands[0]:
                    return apply(LayerNorm(axes, eps), new[centred])
            return apply(RmsNorm(axes, eps), new[x])
    return None


def _attention(value: Value, new: ValueMap, uses: Counter[Value]) -> Value | None:
    """Match attention, `softmax(scale * q @ k + mask) @ v`, provided nothing else uses the scores or the
    weights."""
    weights, v = value.operands
    guarded = _is_nan_guard(weights) and uses[weights] == 1
    weights = weights.operands[2] if guarded else weights
    if weights.op != Softmax((weights.ndim - 1,)) or uses[weights] != (3 if guarded else 1):
        return None
    scores = weights.operands[0]
    choices: list[tuple[Value, list[Value]]] = [(scores, [])]
    if isinstance(scores.op, Add):
        choices += [(scaled, [mask]) for scaled, mask in (scores.operands, scores.operands[::-1])]
    elif isinstance(scores.op, Where) and _scalar(scores.operands[2]) == -math.inf:
        choices.append((scores.operands[1], [scores.operands[0]]))
    elif isinstance(scores.op, Where) and _scalar(scores.operands[1]) == -math.inf:
        choices.append((scores.operands[2], [scores.operands[0]]))
    for scaled, masks in choices:
        scale, qk = _split_scale(scaled)
        if isinstance(qk.op, Matmul) and qk.type == scores.type and uses[qk] == uses[scores] == 1:
            q, k, scale = _scaled_operands(qk, scale, new)
            inverted = isinstance(scores.op, Where) and scaled is scores.operands[2]
            masks = [~new[mask] if inverted else new[mask] for mask in masks]
            op = Attention(scale, None, "undefined" if guarded else "none")
            return apply(op, q, k.swapaxes(-1, -2), new[v], *masks)
    return None


def _scaled_operands(qk: Value, scale: float, new: ValueMap) -> tuple[Value, Value, float]:
    """Split attention's `q @ k` into queries, keys and the scale that remains to apply to the scores.

    Exporters scale both operands down so that the matmul cannot overflow, so those factors must stay before
    it. The keys' factor moves to the queries, which saves a pass over the whole KV cache. If a query then
    underflows, a term of a score changes by at most a subnormal times the largest key: about one ULP of 1.
    """
    queries, keys = qk.operands
    (q_scale, q), (k_scale, k) = map(_split_scale, qk.operands)
    if qk.dtype is DType.float16:  # Scores of float16 operands are computed in float32 and cannot overflow.
        return new[q], new[k], scale * q_scale * k_scale
    if k is keys or max(abs(k_scale), abs(scale)) > 1:
        return new[queries], new[keys], scale
    return new[q] * (q_scale * k_scale) if abs(q_scale) <= 1 else new[queries] * k_scale, new[k], scale


def _modulation(value: Value, new: ValueMap, uses: Counter[Value]) -> Value | None:
    """Match an adaptive layer norm, `norm(x) * (1 + scale) + shift`, or a gated residual, `x + gate * y`,
    whose gate is broadcast."""
    for product, rest in (value.operands, value.operands[::-1]):
        if not isinstance(product.op, Multiply) or uses[product] > 1:
            continue
        for y, factor in (product.operands, product.operands[::-1]):
            norm, (offset, scale) = new[y].op, _split_added_constant(factor)
            if isinstance(norm, LayerNorm | RmsNorm) and norm.axes == (y.ndim - 1,) and offset == 1:
                op = AdaLayerNorm("layer" if isinstance(norm, LayerNorm) else "rms", norm.eps)
                return apply(op, new[y].operands[0], new[scale], new[rest])
            if y.type == rest.type == value.type and factor.shape != y.shape and _scalar(factor) is None:
                return apply(GatedResidual(), new[rest], new[y], new[factor])
    return None


def _is_nan_guard(value: Value) -> bool:
    """Whether a value is `where(isnan(x), 0, x)`, which exporters put after attention's softmax."""
    if not isinstance(value.op, Where):
        return False
    test, zero, x = value.operands
    return isinstance(test.op, NotEqual) and all(y is x for y in test.operands) and _scalar(zero) == 0


def _scalar(value: Value) -> float | None:
    number = scalar_of(value.operands[0] if isinstance(value.op, BroadcastTo) else value)
    return None if number is None else float(number)


def _split_added_constant(value: Value) -> tuple[float, Value]:
    """Write a value as a scalar constant plus another value. The constant is 0 if there is none."""
    if isinstance(value.op, Add):
        for x, y in (value.operands, value.operands[::-1]):
            if (number := _scalar(y)) is not None:
                return number, x
    return 0.0, value


def _factors(
    value: Value, keep_shared: Counter[Value], depth: int = _MAX_DEPTH
) -> tuple[list[float], list[Value]]:
    """Flatten a tree of multiplies and constant divides into its scalar constants and its other factors. A
    nested product stays whole unless `keep_shared` counts exactly one use of it."""
    if (number := _scalar(value)) is not None:
        return [number], []
    if depth and (depth == _MAX_DEPTH or keep_shared[value] == 1):
        if isinstance(value.op, Multiply):
            (a, left), (b, right) = (_factors(x, keep_shared, depth - 1) for x in value.operands)
            return a + b, left + right
        if isinstance(value.op, Divide) and (divisor := _scalar(value.operands[1])):
            numbers, rest = _factors(value.operands[0], keep_shared, depth - 1)
            return [*numbers, 1 / divisor], rest
    return [], [value]


def _split_scale(value: Value) -> tuple[float, Value]:
    """Write a value as a constant of moderate size times one value of the same type. The constant is 1 if the
    value has no such form."""
    numbers, factors = _factors(value, Counter())
    scale = math.prod(numbers)
    is_scaled = len(factors) == 1 and factors[0].type == value.type and 1e-9 < abs(scale) < 1e9
    return (scale, factors[0]) if is_scaled else (1.0, value)


def _polynomial(value: Value, x: Value, depth: int) -> list[float] | None:
    """The coefficients of `value` as a polynomial in x, lowest power first, or None if it is not one."""
    if value is x:
        return [0.0, 1.0]
    if (number := _scalar(value)) is not None:
        return [number] if _GELU_CONSTANT_RANGE[0] <= number <= _GELU_CONSTANT_RANGE[1] else None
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


def _rsqrt_operand(value: Value) -> Value | None:
    """The x in `1 / sqrt(x)` or `x ** -0.5`, or None if the value has neither form."""
    match value.op, value.operands:
        case Divide(), [one, root] if _scalar(one) == 1 and isinstance(root.op, Sqrt):
            return root.operands[0]
        case Power(), [x, exponent] if _scalar(exponent) == -0.5:
            return x
    return None


def _mean(value: Value) -> tuple[tuple[int, ...], Value]:
    """Match a mean, or a sum divided by its count, and return its axes and operand. Without a match the axes
    are empty."""
    if isinstance(value.op, Mean):
        return value.op.axes, value.operands[0]
    if isinstance(value.op, Divide) and isinstance(total := value.operands[0].op, Sum):
        summed = value.operands[0].operands[0]
        if _scalar(value.operands[1]) == total.count(summed):
            return total.axes, summed
    return (), value


_PATTERNS: dict[type, list[Callable[[Value, ValueMap, Counter[Value]], Value | None]]] = {
    Multiply: [_gelu, _norm],
    Divide: [_gelu, _norm],
    Matmul: [_attention],
    Add: [_modulation],
}
