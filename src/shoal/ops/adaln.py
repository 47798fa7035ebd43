"""The adaLN and gated-residual ops of diffusion transformers, with backward ops that compute all their
gradients in one pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from shoal.ir import Array, Checks, Op, RuleContext, Sample, TensorType, Value, apply
from shoal.ir.dtypes import FLOATS
from shoal.ir.tracing import enclosing_graph
from shoal.ops.normalization import LayerNorm, RmsNorm
from shoal.ops.promotion import Operand, promoted, real
from shoal.ops.transform_rules import Broadcasting
from shoal.ops.views import fit_to_shape

NormKind = Literal["layer", "rms"]

_SHAPES: list[list[tuple[int, ...]]] = [
    [(2, 5, 19), (2, 1, 19), (2, 1, 19)],
    [(5, 9), (2, 5, 1), (9,)],
    [(2, 3, 9), (), (2, 3, 9)],
]


def _backward_samples(*ops: Op) -> tuple[Sample, ...]:
    def build(*operands: Value) -> list[Value]:
        return [gradient for op in ops for gradient in enclosing_graph(operands).apply(op, *operands)]

    return tuple(Sample(build, [np.broadcast_shapes(*shapes), *shapes]) for shapes in _SHAPES)


@dataclass(frozen=True)
class Normalizing(Op):
    kind: NormKind
    eps: float

    def norm(self, ndim: int) -> LayerNorm | RmsNorm:
        return (LayerNorm if self.kind == "layer" else RmsNorm)((ndim - 1,), self.eps)


class AdaLayerNorm(Normalizing, Broadcasting, stored_as="ada_layer_norm"):
    """n * (1 + scale) + shift, where n is x normalised over its last axis."""

    core_ndim = 1
    samples = tuple(
        Sample(lambda x, a, b: [ada_layer_norm(x, a, b), ada_layer_norm(x, a, b, "rms")], shapes)
        for shapes in _SHAPES
    )

    def infer(self, check: Checks, x: TensorType, scale: TensorType, shift: TensorType) -> TensorType:
        check.that(self.kind in ("layer", "rms"), f"kind must be 'layer' or 'rms', and it is {self.kind!r}")
        check.that(x.ndim > 0, "a scalar has no axis to normalise")
        return _broadcast(check, x, scale, shift)

    def reference(self, x: Array, scale: Array, shift: Array) -> Array:
        return np.asarray(self.norm(x.ndim).reference(x) * (1 + scale) + shift)

    def decompose(self, x: Value, scale: Value, shift: Value) -> Value:
        return apply(self.norm(x.ndim), x) * (1 + scale) + shift

    def vjp(self, at: RuleContext, d: Value) -> tuple[Value, ...]:
        return d.graph.apply(AdaLayerNormBackward(self.kind, self.eps), d, *at.operands)


class AdaLayerNormBackward(Normalizing, stored_as="ada_layer_norm_backward"):
    """The backward pass of adaLN. It takes the result's gradient, x, scale and shift, and returns their
    gradients."""

    def infer(self, check: Checks, d: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        return _gradient_types(check, AdaLayerNorm(self.kind, self.eps), d, operands)

    def reference(self, d: Array, x: Array, scale: Array, shift: Array) -> tuple[Array, ...]:
        average = self.norm(x.ndim).reference_mean
        centred = x - average(x) if self.kind == "layer" else x
        inverse = 1 / np.sqrt(average(centred**2) + self.eps)
        normal, d_normal = centred * inverse, _summed(d * (1 + scale), x)
        along = normal * average(d_normal * normal) + (average(d_normal) if self.kind == "layer" else 0)
        return (d_normal - along) * inverse, _summed(d * normal, scale), _summed(d, shift)

    def decompose(self, d: Value, x: Value, scale: Value, shift: Value) -> tuple[Value, ...]:
        norm = self.norm(x.ndim)
        normal, inverse = norm.statistics(x)
        d_x = norm.projected(fit_to_shape(d * (1 + scale), x.shape), normal) * inverse
        return d_x, fit_to_shape(d * normal, scale.shape), fit_to_shape(d, shift.shape)


class GatedResidual(Broadcasting, stored_as="gated_residual"):
    """x + gate * y."""

    samples = tuple(Sample(lambda x, y, gate: gated_residual(x, y, gate), shapes) for shapes in _SHAPES)

    def infer(self, check: Checks, x: TensorType, y: TensorType, gate: TensorType) -> TensorType:
        return _broadcast(check, x, y, gate)

    def reference(self, x: Array, y: Array, gate: Array) -> Array:
        return np.asarray(x + gate * y)

    def decompose(self, x: Value, y: Value, gate: Value) -> Value:
        return x + gate * y

    def vjp(self, at: RuleContext, d: Value) -> tuple[Value, ...]:
        return d.graph.apply(GatedResidualBackward(), d, *at.operands)


class GatedResidualBackward(Op, stored_as="gated_residual_backward"):
    """The backward pass of the gated residual. It takes the result's gradient, x, y and gate, and returns
    their gradients."""

    def infer(self, check: Checks, d: TensorType, *operands: TensorType) -> tuple[TensorType, ...]:
        return _gradient_types(check, GatedResidual(), d, operands)

    def reference(self, d: Array, x: Array, y: Array, gate: Array) -> tuple[Array, ...]:
        return _summed(d, x), _summed(d * gate, y), _summed(d * y, gate)

    def decompose(self, d: Value, x: Value, y: Value, gate: Value) -> tuple[Value, ...]:
        return fit_to_shape(d, x.shape), fit_to_shape(d * gate, y.shape), fit_to_shape(d * y, gate.shape)


AdaLayerNormBackward.samples = _backward_samples(
    AdaLayerNormBackward("layer", 1e-5), AdaLayerNormBackward("rms", 0.1)
)
GatedResidualBackward.samples = _backward_samples(GatedResidualBackward())


def _broadcast(check: Checks, *operands: TensorType) -> TensorType:
    return TensorType(check.dtype(FLOATS, *operands), check.broadcast(*(x.shape for x in operands)))


def _gradient_types(
    check: Checks, forward: AdaLayerNorm | GatedResidual, d: TensorType, operands: tuple[TensorType, ...]
) -> tuple[TensorType, ...]:
    check.that(len(operands) == 3, "it takes 4 operands")
    result, problem = forward.infer(check, *operands), "the gradient does not match the result"
    check.that((d.dtype, d.ndim) == (result.dtype, result.ndim), problem)
    for size, expected in zip(d.shape, result.shape):
        check.equal(size, expected, problem)
    return operands


def _summed(gradient: Array, operand: Array) -> Array:
    sizes = (1,) * (gradient.ndim - operand.ndim) + operand.shape
    return np.reshape(
        gradient.sum(tuple(axis for axis, size in enumerate(sizes) if size == 1)), operand.shape
    )


def ada_layer_norm(
    x: Value, scale: Operand, shift: Operand, kind: NormKind = "layer", eps: float = 1e-5
) -> Value:
    """n * (1 + scale) + shift, where n is `x` normalised over its last axis, by layer norm or RMS norm."""
    op = AdaLayerNorm(kind, real("ada_layer_norm", "eps", eps))
    return apply(op, *promoted(x, scale, shift, floating=True))


def gated_residual(x: Operand, y: Operand, gate: Operand) -> Value:
    """x + gate * y."""
    return apply(GatedResidual(), *promoted(x, y, gate, floating=True))
