"""Resize, one axis at a time: each output element is a weighted sum of a few that are gathered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.onnx.converters.indexing import along
from shoal.formats.onnx.registry import Integers, Setting, Sizes, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Size, Value
from shoal.ir.sizes import maximum, total
from shoal.ops.creation import size_of
from shoal.ops.interpolation import REACH, Mode, interpolate, nearby
from shoal.ops.operands import many_axes

_MODES: dict[str, Mode] = {"nearest": "nearest", "linear": "linear", "cubic": "cubic"}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda place: ops.floor(place) + (_past_half(place) > _TIE),
    "round_prefer_ceil": lambda place: ops.floor(place) + (_past_half(place) >= -_TIE),
    "floor": ops.floor,
    "ceil": ops.ceil,
}
_TIE = 1e-6
"""ONNX Runtime takes a place that is this near to halfway between two elements for a tie."""
_CROPPING = "tf_crop_and_resize"


class _Change(NamedTuple):
    """What becomes of one axis. Without a `factor`, the scale is the ratio of the lengths."""

    length: Size
    target: Size
    factor: Value | None


@converts("Resize")
def resize(
    call: NodeContext,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Sizes = (),
    *,
    antialias: int = 0,
    axes: Integers | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if call.opset < 11:
        if roi is None or scales is not None:
            raise ShoalError("in opset 10 it takes a tensor and the scales")
        return upsample(call, x, roi, mode=mode)
    kind, rounding = choose("mode", mode, _MODES), choose("nearest_mode", nearest_mode, _ROUNDINGS)
    chosen, crops = many_axes("Resize", axes, x.ndim), coordinate_transformation_mode == _CROPPING
    scales = None if scales is None or scales.size == 0 else scales
    given = {0 if scales is None else scales.size, len(sizes)}
    require(given == {0, len(chosen)}, "it needs either a scale or a size for each axis")
    require(not crops or (roi is not None and roi.size == 2 * len(chosen)), f"{_CROPPING} needs a roi")
    lengths = [x.shape[axis] for axis in chosen]
    changes = (
        _sized(call, lengths, sizes, keep_aspect_ratio_policy)
        if scales is None
        else _scaled(call, lengths, scales)
    )
    result = x if kind == "nearest" else _real(x)
    for position, (axis, change) in enumerate(zip(chosen, changes)):
        ends = roi[position :: len(chosen)] if crops and roi is not None else None
        if ends is None and change.target == change.length and change.factor is None:
            continue
        places = _source_places(call, coordinate_transformation_mode, change, ends, kind == "nearest")
        if change.length == 1:
            result = ops.broadcast_to(
                result, (*result.shape[:axis], change.target, *result.shape[axis + 1 :])
            )
        elif kind == "nearest":
            result = nearby(result, axis, rounding(places))
        else:
            widening = _widening(call, change, REACH[kind]) if antialias else None
            result = interpolate(
                result,
                axis,
                places,
                kind,
                a=cubic_coeff_a,
                exclude_outside=bool(exclude_outside),
                antialias=widening,
            )
        if crops:
            outside = ((places < 0) | (places > change.length - 1)).reshape(
                along(axis, change.target, x.ndim)
            )
            result = ops.where(outside, call.graph.constant(extrapolation_value).astype(result.dtype), result)
    return (result if x.dtype.kind == "f" else ops.round(result)).astype(x.dtype)


@converts("Upsample")
def upsample(call: NodeContext, x: Value, scales: Setting, *, mode: str = "nearest") -> Value:
    require(scales.size == x.ndim, f"it needs a scale for each axis of {x.type}")
    is_nearest = choose("mode", mode, {"nearest": True, "linear": False, "bilinear": False})
    result = x if is_nearest else _real(x)
    for axis, change in enumerate(_scaled(call, x.shape, scales)):
        if change.factor is not None:
            places = _source_places(call, "asymmetric", change, None, is_nearest)
            whole = ops.where(change.factor < 1, ops.ceil(places), ops.floor(places))
            result = (
                nearby(result, axis, whole) if is_nearest else interpolate(result, axis, places, "linear")
            )
    return result.astype(x.dtype)


def _past_half(place: Value) -> Value:
    return place - ops.floor(place) - 0.5


def _real(x: Value) -> Value:
    return x.astype(
        x.dtype.widened if x.dtype.kind == "f" else DType.float32 if x.dtype.itemsize < 4 else DType.float64
    )


def _scaled(call: NodeContext, lengths: Sequence[Size], scales: Value) -> list[_Change]:
    known = call.known(scales)
    targets = [_times(length, factor) for length, factor in zip(lengths, known)]
    if None in targets:
        measured = call.sizes(ops.floor(call.vector(lengths).astype(DType.float32) * scales))
        targets = [late if target is None else target for target, late in zip(targets, measured)]

    changes = [_Change(length, target or 0, None) for length, target in zip(lengths, targets)]
    may_keep_shape = all(1 <= factor < 2 for factor in known if isinstance(factor, float))
    growth = total(maximum(new - old, old - new) for old, new, _ in changes) if may_keep_shape else 1

    def factor(place: int) -> Value | None:
        if known[place] == 1:
            return None
        given = call.graph.constant(known[place]) if isinstance(known[place], float) else scales[place]
        if may_keep_shape:  # scales that change no length do nothing, in ONNX Runtime as in PyTorch
            given = ops.where(size_of(call.graph, growth) == 0, 1, given)
        return given.astype(DType.float64)

    return [change._replace(factor=factor(place)) for place, change in enumerate(changes)]


def _times(length: Size, factor: object) -> Size | None:
    """The scaled length, if that can be said at import."""
    if not isinstance(factor, float):
        return None
    require(0 < factor < 2**31, f"a scale must be positive, and it is {factor}")
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(factor))  # in float32, 10 * 0.7 is 7
    ratio = Fraction(factor).limit_denominator(1024)
    # A factor that was rounded further down, as 1.3 is, leaves some products just short of a whole number.
    is_faithful = np.float32(ratio) == factor and factor >= ratio * (1 - Fraction(1, 2**25))
    return length * ratio.numerator // ratio.denominator if is_faithful else None


def _sized(call: NodeContext, lengths: Sequence[Size], targets: Sizes, policy: str) -> list[_Change]:
    pick = choose(
        "keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": ops.min, "not_smaller": ops.max}
    )
    if pick is None:
        return [_Change(length, target, None) for length, target in zip(lengths, targets)]
    old, new = (call.vector(sizes).astype(DType.float32) for sizes in (lengths, targets))
    factor = pick(_quotient(new, old))
    rounded = call.sizes(ops.floor((old * factor).astype(DType.float64) + 0.5))
    return [_Change(*pair, factor.astype(DType.float64)) for pair in zip(lengths, rounded)]


def _widening(call: NodeContext, change: _Change, reach: int) -> tuple[Value, Size]:
    old, new = (size_of(call.graph, size).astype(DType.float64) for size in change[:2])
    scale = ops.minimum(new / old if change.factor is None else change.factor, 1)
    return scale, call.sizes(ops.ceil(ops.where(scale > 0, reach / scale, reach)))[0]


def _quotient(a: Value, b: Value) -> Value:
    """Correctly rounded, which a GPU's own float32 division need not be."""
    return (a.astype(DType.float64) / b.astype(DType.float64)).astype(a.dtype)


def _source_places(
    call: NodeContext, mode: str, change: _Change, ends: Value | None, is_nearest: bool
) -> Value:
    """Where along the input's axis each element of the output lies.

    The last bit decides which element is nearest, so then each step rounds to float32, as in ONNX Runtime and
    PyTorch. With a scale of 1/3, the place of element 1 is 3 in float32, and just below 3 in float64.
    """
    dtype = DType.float32 if is_nearest or ends is not None else DType.float64
    old, new = (size_of(call.graph, size).astype(dtype) for size in change[:2])
    index = ops.arange(call.graph, change.target).astype(dtype)
    scale = _quotient(new, old) if change.factor is None else change.factor.astype(dtype)

    def symmetric() -> Value:
        offset = old / 2 * (1 - _quotient(new, scale * old))
        return (offset + (index.astype(DType.float64) + 0.5) / scale - 0.5).astype(dtype)

    def cropped() -> Value:
        assert ends is not None
        first, last = ends.astype(dtype)
        spread = first * (old - 1) + _quotient(index * (last - first) * (old - 1), new - 1)
        return ops.where(new > 1, spread, 0.5 * (first + last) * (old - 1))

    formulas: dict[str, Callable[[], Value]] = {
        "half_pixel": lambda: _quotient(index + 0.5, scale) - 0.5,
        "half_pixel_symmetric": symmetric,
        "pytorch_half_pixel": lambda: ops.where(new > 1, _quotient(index + 0.5, scale) - 0.5, 0),
        "tf_half_pixel_for_nn": lambda: ops.where(scale == 1, index, _quotient(index + 0.5, scale)),
        "align_corners": lambda: _quotient(index * (old - 1), ops.maximum(new - 1, 1)),
        "asymmetric": lambda: _quotient(index, scale),
        _CROPPING: cropped,
    }
    return choose("coordinate_transformation_mode", mode, formulas)()
