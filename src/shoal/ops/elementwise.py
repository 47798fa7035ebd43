"""The base class of elementwise ops, and the wrappers that make their public functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from shoal.ir import Array, Checks, DType, Op, RuleContext, Sample, TensorType, Value, apply
from shoal.ir.dtypes import ALL, FLOATS
from shoal.ir.op import RuleName
from shoal.ops.promotion import Operand, cast, promoted
from shoal.ops.transform_rules import Broadcasting, Partial, sum_of


class Elementwise(Broadcasting):
    """An elementwise op whose operands share a dtype and broadcast. Each subclass gets test samples
    automatically."""

    arity: ClassVar[int] = 1
    dtypes: ClassVar[tuple[DType, ...]] = FLOATS
    result_dtype: ClassVar[DType | None] = None
    numpy: ClassVar[Any]
    """The NumPy function that defines the op, unless `reference` is overridden."""
    domain: ClassVar[tuple[float, float]] = (-3.0, 3.0)
    """The range from which the test samples draw their random operands."""

    def __init_subclass__(cls, stored_as: str | None = None) -> None:
        super().__init_subclass__(stored_as)
        if "samples" not in vars(cls):
            shapes: list[tuple[int, ...]] = [(3, 19), (19,)]
            cls.samples = (
                Sample(lambda *xs: apply(cls(), *xs), shapes[: cls.arity], cls.dtypes, *cls.domain),
            )

    def infer(self, check: Checks, *operands: TensorType) -> TensorType:
        check.that(len(operands) == self.arity, f"it takes {self.arity} operands")
        dtype = check.dtype(self.dtypes, *operands)
        return TensorType(self.result_dtype or dtype, check.broadcast(*(x.shape for x in operands)))

    def reference(self, *operands: Any, **_: Any) -> Array:
        result: Array = type(self).numpy(*operands)
        return result

    def partials(self, result: Value, *operands: Any, **_: Any) -> Sequence[Partial]:
        """The partial derivative with respect to each operand. Both the vjp and the jvp rule are derived from
        these."""
        raise NotImplementedError

    def vjp(self, at: RuleContext, d: Value) -> list[Value | None]:
        partials = self.partials(at.result, *at.operands)
        return [partial(d) if varies else None for partial, varies in zip(partials, at.varying)]

    def jvp(self, at: RuleContext, *tangents: Value | None) -> Value:
        partials = self.partials(at.result, *at.operands)
        return sum_of(partial(d) for partial, d in zip(partials, tangents) if d is not None)

    def has_rule(self, rule: RuleName) -> bool:
        return rule == "batch" or type(self).partials is not Elementwise.partials

    def __call__(self, *operands: Operand) -> Value:
        weak = [isinstance(x, Value) and x.is_weak for x in operands]
        given: Sequence[Any] = operands
        if any(weak) and self.result_dtype is DType.bool:
            # Compare a weakly typed integer at its own width, since the other operand's dtype may not hold
            # it.
            given = [cast(x, x.dtype) if w and x.dtype.kind == "i" else x for x, w in zip(given, weak)]
        result = apply(self, *promoted(*given, floating=self.dtypes == FLOATS))
        if any(weak) and all(w or type(x) in (bool, int, float) for x, w in zip(operands, weak)):
            result.graph.weak[result] = set()
        return result


class StopGradient(Elementwise, stored_as="stop_gradient"):
    """The identity function, which differentiation treats as a constant."""

    dtypes, numpy, flat, moves_data = ALL, np.asarray, True, True

    def decompose(self, x: Value) -> Value:
        return x


def unary(op: Elementwise) -> Callable[[Value], Value]:
    """Wraps a unary elementwise op as a public function with the op's name and docstring."""

    def function(x: Value) -> Value:
        return op(x)

    return _named_after(op, function)


def binary(op: Elementwise) -> Callable[[Operand, Operand], Value]:
    """Wraps a binary elementwise op as a public function with the op's name and docstring."""

    def function(x: Operand, y: Operand) -> Value:
        return op(x, y)

    return _named_after(op, function)


def _named_after(op: Op, function: Callable[..., Value]) -> Callable[..., Value]:
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = type(op).__doc__
    return function


stop_gradient = unary(StopGradient())
