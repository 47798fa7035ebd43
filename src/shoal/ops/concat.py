"""Concatenating, stacking, splitting and padding tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.ir import Array, Checks, RuleContext, Sample, Size, TensorType, Value, apply
from shoal.ir.dtypes import ALL
from shoal.ir.sizes import as_list, as_shape, replace_axis, total
from shoal.ops.arithmetic import clip
from shoal.ops.creation import arange
from shoal.ops.indexing import take
from shoal.ops.promotion import Operand, argument_error, as_value, cast, integer, one_axis, promoted
from shoal.ops.views import OverAxis, Pad, expand_dims, narrow, or_zeros, slice_axis

MAX_PARTS = 65_536


class Concat(OverAxis, stored_as="concat"):
    moves_data = True
    samples = (
        Sample(lambda x, y: concatenate([x, y, x], axis=1), [(3, 5), (3, 17)], ALL),
        Sample(lambda x, y, z: concatenate([x, y, z]), [(2, 9), (0, 9), (5, 9)]),
        Sample(lambda x, y: stack([x * y, x], axis=-1), [(3, 9), (9,)]),
        Sample(lambda x: concatenate([pad(x, 4, mode) for mode in ("edge", "reflect", "wrap")]), [(3, 9)]),
    )

    def infer(self, check: Checks, *parts: TensorType) -> TensorType:
        check.that(len({part.ndim for part in parts}) == 1, "the parts must have the same number of axes")
        check.axes([self.axis], parts[0].ndim)
        shape = list(parts[0].shape)
        for part, axis in itertools.product(parts, range(len(shape))):
            if axis != self.axis:
                shape[axis] = check.equal(shape[axis], part.shape[axis], f"sizes differ on axis {axis}")
        shape[self.axis] = total(part.shape[self.axis] for part in parts)
        return TensorType(check.dtype(ALL, *parts), tuple(shape))

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def vjp(self, at: RuleContext, d: Value) -> list[Value | None]:
        sizes = [part.shape[self.axis] for part in at.operands]
        places = zip(itertools.accumulate(sizes, initial=0), sizes, at.varying)
        return [narrow(d, self.axis, start, size) if varies else None for start, size, varies in places]

    def jvp(self, at: RuleContext, *tangents: Value | None) -> Value:
        return apply(self, *map(or_zeros, tangents, at.operands))


def concatenate(values: Sequence[Operand], axis: int = 0) -> Value:
    parts = _parts("concatenate", values)
    return apply(Concat(one_axis("concatenate", axis, parts[0].ndim)), *parts)


def stack(values: Sequence[Operand], axis: int = 0) -> Value:
    return concatenate([expand_dims(part, axis) for part in _parts("stack", values)], axis)


def _parts(op: str, values: Sequence[Operand]) -> list[Value]:
    if not (np.iterable(values) and (parts := [*values])):
        raise argument_error(op, f"it takes a list of one or more tensors, and got {values!r}")
    return promoted(*parts)


def split(x: Value, indices_or_sections: int | Sequence[Size], axis: int = 0) -> list[Value]:
    """Splits `x` into a number of equal parts, or at the given indices, as NumPy does."""
    x = as_value(x)
    axis = one_axis("split", axis, x.ndim)
    if np.iterable(indices_or_sections):
        cuts = [None, *as_list(indices_or_sections), None]
        return [slice_axis(x, axis, slice(start, stop)) for start, stop in itertools.pairwise(cuts)]
    count = integer("split", "the number of parts", indices_or_sections)
    if count > MAX_PARTS:
        raise argument_error("split", f"it gives at most {MAX_PARTS} parts, and was asked for {count}")
    if count < 1 or (isinstance(rest := x.shape[axis] % count, int) and rest):
        raise argument_error("split", f"axis {axis} of {x.type} does not divide into {count} equal parts")
    size = x.shape[axis] // count
    x = x.reshape(replace_axis(x.shape, axis, size * count))
    return [narrow(x, axis, part * size, size) for part in range(count)]


def pad(x: Value, pad_width: Any, mode: str = "constant", constant_values: Operand = 0) -> Value:
    """Pad by one width, one (before, after) pair or a pair per axis, in NumPy's modes of the same names:
    `constant`, `edge`, `reflect` and `wrap`."""
    x = as_value(x)
    try:
        pairs = np.broadcast_to(np.array(pad_width, object), (x.ndim, 2)).tolist()
    except ValueError:
        raise argument_error(
            "pad", f"{pad_width!r} is not a pair of widths for each axis of {x.type}"
        ) from None
    before, after = (as_shape([pair[side] for pair in pairs]) for side in (0, 1))
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise argument_error("pad", f"mode must be constant, edge, reflect or wrap, and it is {mode!r}")
    if all(width == 0 for width in before + after):
        return x
    if mode == "constant":
        return apply(Pad(before, after), x, cast(promoted(x, constant_values)[1], x.dtype))
    for axis, (front, size, back) in enumerate(zip(before, x.shape, after)):
        if front != 0 or back != 0:
            x = take(x, fold_index(arange(x.graph, front + size + back) - front, size, mode), axis)
    return x


def fold_index(position: Value, size: Size | Value, mode: str) -> Value:
    """Maps an out-of-range index back into an axis, for the padding modes `edge`, `wrap` and `reflect`."""
    if mode == "edge":
        return clip(position, 0, size - 1)
    if mode == "wrap":
        return position % size
    return (size - 1) - abs(position % (2 * size - 2) - (size - 1))
