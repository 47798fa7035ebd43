"""Comparisons, bitwise and logical ops, and `where`."""

from __future__ import annotations

import math

import numpy as np

from shoal.ir import Array, Checks, DType, Sample, TensorType, Value, apply
from shoal.ir.dtypes import ALL, INTEGERS
from shoal.ir.tracing import enclosing_graph
from shoal.ops.creation import constant
from shoal.ops.elementwise import Elementwise, binary, unary
from shoal.ops.promotion import Operand, cast, promoted, unpromoted
from shoal.ops.transform_rules import Partial

_BITS = (*INTEGERS, DType.bool)


class Comparison(Elementwise):
    arity, dtypes, result_dtype = 2, ALL, DType.bool


class Equal(Comparison, stored_as="equal"):
    numpy = np.equal


class NotEqual(Comparison, stored_as="not_equal"):
    numpy = np.not_equal


class Less(Comparison, stored_as="less"):
    numpy = np.less


class LessEqual(Comparison, stored_as="less_equal"):
    numpy = np.less_equal


class BitwiseAnd(Elementwise, stored_as="bitwise_and"):
    arity, dtypes, numpy = 2, _BITS, np.bitwise_and


class BitwiseOr(Elementwise, stored_as="bitwise_or"):
    arity, dtypes, numpy = 2, _BITS, np.bitwise_or


class BitwiseXor(Elementwise, stored_as="bitwise_xor"):
    arity, dtypes, numpy = 2, _BITS, np.bitwise_xor


class Invert(Elementwise, stored_as="invert"):
    dtypes, numpy = _BITS, np.invert


class LeftShift(Elementwise, stored_as="left_shift"):
    """A left shift. A count that is negative, or at least the dtype's width, shifts every bit out."""

    arity, dtypes, numpy, domain = 2, INTEGERS, np.left_shift, (-4.0, 70.0)


class RightShift(Elementwise, stored_as="right_shift"):
    """A right shift, which is arithmetic for signed integers and logical for unsigned ones."""

    arity, dtypes, numpy, domain = 2, INTEGERS, np.right_shift, (-4.0, 70.0)


class Where(Elementwise, stored_as="where"):
    arity, dtypes = 3, ALL
    samples = (Sample(lambda c, x, y: where(c > 0, x, y), [(3, 1), (3, 19), (19,)], ALL),)

    def infer(self, check: Checks, *operands: TensorType) -> TensorType:
        check.that(operands and operands[0].dtype is DType.bool, "the condition must be bool")
        return super().infer(check, operands[-1].with_shape(operands[0].shape), *operands[1:])

    def reference(self, condition: Array, x: Array, y: Array) -> Array:
        return np.where(condition, x, y)

    def partials(self, result: Value, condition: Value, x: Value, y: Value) -> list[Partial]:
        # A bool condition has no gradient, so the first partial derivative is only a placeholder.
        return [lambda d: d, lambda d: where(condition, d, 0), lambda d: where(condition, 0, d)]


equal = binary(Equal())
not_equal = binary(NotEqual())
less = binary(Less())
less_equal = binary(LessEqual())
bitwise_and = binary(BitwiseAnd())
bitwise_or = binary(BitwiseOr())
bitwise_xor = binary(BitwiseXor())
invert = unary(Invert())
left_shift = binary(LeftShift())
right_shift = binary(RightShift())


def greater(x: Operand, y: Operand) -> Value:
    return less(y, x)


def greater_equal(x: Operand, y: Operand) -> Value:
    return less_equal(y, x)


def logical_and(x: Operand, y: Operand) -> Value:
    return bitwise_and(*(cast(value, DType.bool) for value in promoted(x, y)))


def logical_or(x: Operand, y: Operand) -> Value:
    return bitwise_or(*(cast(value, DType.bool) for value in promoted(x, y)))


def logical_not(x: Value) -> Value:
    return invert(cast(x, DType.bool))


def isnan(x: Value) -> Value:
    return not_equal(x, x)


def isinf(x: Value) -> Value:
    return equal(abs(*promoted(x, floating=True)), math.inf)


def isfinite(x: Value) -> Value:
    return less(abs(*promoted(x, floating=True)), math.inf)


def where(condition: Operand, x: Operand, y: Operand) -> Value:
    """`x` where the condition is true, and `y` elsewhere."""
    if not isinstance(x, Value) and not isinstance(y, Value):
        x = constant(enclosing_graph([condition]), x)
    x, y = promoted(x, y)
    return apply(Where(), cast(unpromoted(x, condition), DType.bool), x, y)
