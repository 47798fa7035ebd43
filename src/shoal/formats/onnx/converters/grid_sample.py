"""Ops that read images at points which a run computes."""

from __future__ import annotations

import functools

from shoal import ops
from shoal.formats.onnx.converters.conv_pool import settings, window_of
from shoal.formats.onnx.converters.elementwise import widened
from shoal.formats.onnx.converters.indexing import along, arange_along
from shoal.formats.onnx.registry import Integers, Sizes, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import DType, Size, Value
from shoal.ir.sizes import product
from shoal.ops.creation import size_of
from shoal.ops.interpolation import Border, Mode, sample

_MODES: dict[str, Mode] = {
    "nearest": "nearest",
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
}


@converts("GridSample")
def grid_sample(
    call: NodeContext,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    fits = x.ndim == grid.ndim > 2 and grid.shape[-1] == x.ndim - 2
    require(fits, f"the grid {grid.type} does not fit {x.type}")
    kind, margin = choose("mode", mode, _MODES), 0.0 if align_corners else 0.5
    borders: dict[str, Border | None] = {
        "zeros": None,
        "border": lambda places, size: ops.clip(places, 0, size - 1),
        "reflection": functools.partial(_reflected, margin),
    }
    border = choose("padding_mode", padding_mode, borders)
    points, places = widened(grid).reshape(grid.shape[0], product(grid.shape[1:-1]), x.ndim - 2), []
    for axis, size in enumerate(x.shape[2:]):
        unit = points[..., -1 - axis] + 1
        at = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        at = ops.round(at) if kind == "nearest" else at
        places.append(
            ops.where((at < -margin) | (at - margin > size - 1), border(at, size), at) if border else at
        )
    result = sample(x if kind == "nearest" else widened(x), places, kind, border)
    return result.astype(x.dtype).reshape(*x.shape[:2], *grid.shape[1:-1])


def _reflected(margin: float, places: Value, size: Size) -> Value:
    span = size_of(places.graph, size - 1).astype(places.dtype) + 2 * margin
    return ops.where(span > 0, span - abs((places + margin) % (2 * span) - span) - margin, 0)


@converts("AffineGrid")
def affine_grid(call: NodeContext, theta: Value, size: Sizes, *, align_corners: int = 0) -> Value:
    spatial = size[2:]
    require(theta.shape[1:] == (len(spatial), len(spatial) + 1), f"{theta.type} does not fit the size {size}")
    matrices = ops.expand_dims(widened(theta), range(1, 1 + len(spatial)))
    result = matrices[..., -1]
    for axis, length in enumerate(spatial):
        index = arange_along(call, axis, length, len(spatial) + 1).astype(result.dtype)
        steps = ops.maximum(size_of(call.graph, length - 1), 1)
        result = result + matrices[..., -2 - axis] * (
            (2 * index / steps if align_corners else (2 * index + 1) / length) - 1
        )
    return result.astype(theta.dtype)


@converts("RoiAlign")
def align_regions(
    call: NodeContext,
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """Every bin takes as many samples as the largest region needs, and uses those that it needs itself."""
    require(
        x.ndim == 4 and regions.shape[1:] == (4,), "it takes images, and four coordinates for each region"
    )
    usual = "half_pixel" if call.opset >= 16 else "output_half_pixel"
    offsets = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    offset = choose("coordinate_transformation_mode", coordinate_transformation_mode or usual, offsets)
    corners = widened(regions) * spatial_scale - offset
    axes = []
    for axis, (size, bins) in enumerate(zip(x.shape[2:], (output_height, output_width))):
        start, length = corners[:, 1 - axis], corners[:, 3 - axis] - corners[:, 1 - axis]
        width = (length if offset else ops.maximum(length, 1)) / bins
        count = (
            ops.full_like(width, sampling_ratio) if sampling_ratio > 0 else ops.maximum(ops.ceil(width), 0)
        )
        most = sampling_ratio if sampling_ratio > 0 else call.sizes(ops.maximum(count.max(), 1))[0]
        # [region, row, column, sample down, sample across, channel]
        start, width, count = (each.reshape(along(0, each.size, 6)) for each in (start, width, count))
        number = arange_along(call, 1 + axis, bins, 6)
        part = arange_along(call, 3 + axis, most, 6)
        at = start + number * width + (part + 0.5) * width / count
        axes.append((_neighbours(at, size, (part < count) & (at >= -1) & (at <= size)), part < count))
    (rows, used_down), (columns, used_across) = axes
    pixels = ops.moveaxis(widened(x), 1, -1).reshape(x.shape[0] * x.shape[2] * x.shape[3], x.shape[1])
    first = (
        ops.take(ops.arange(call.graph, x.shape[0]), images, 0).reshape(along(0, images.size, 6)) * x.shape[2]
    )
    terms = [
        ops.take(pixels, ((first + row) * x.shape[3] + column)[..., 0], 0) * (down * across)
        for row, down in rows
        for column, across in columns
    ]
    used = used_down & used_across
    if choose("mode", mode, {"avg": True, "max": False}):
        result = functools.reduce(ops.add, terms).sum((3, 4)) / ops.maximum(used.sum((3, 4)), 1)
    else:
        largest = ops.where(used, functools.reduce(ops.maximum, terms), x.dtype.limits[0]).max((3, 4))
        result = ops.where(used.max((3, 4)), largest, 0)
    return ops.moveaxis(result, -1, 1).astype(x.dtype)


def _neighbours(at: Value, size: Size, counts: Value) -> list[tuple[Value, Value]]:
    """The index and the weight of the elements on either side."""
    at = ops.where(counts, ops.clip(at, 0, size - 1), 0)
    low, share = at.astype(DType.int64), at - ops.floor(at)
    return [(low, ops.where(counts, 1 - share, 0)), (ops.minimum(low + 1, size - 1), share)]


@converts("DeformConv")
def deformable_conv(
    call: NodeContext,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Integers = (),
    group: int = 1,
    kernel_shape: Integers = (),
    offset_group: int = 1,
    pads: Integers = (),
    strides: Integers = (),
) -> Value:
    window = window_of(weights, kernel_shape)
    given, count = settings(x, window, "NOTSET", dilations, pads, strides), len(window)
    require(group > 0 and offset_group > 0, "group and offset_group must be positive")
    (batch, channels), positions, filters = x.shape[:2], offsets.shape[2:], weights.shape[0]
    stacks, taps, pixels = batch * offset_group, product(window), product(positions)
    moves, places = widened(offsets).reshape(stacks, taps, count, pixels), []
    for axis in range(count):
        tap = ops.broadcast_to(arange_along(call, axis, window[axis], count), window).reshape(taps, 1)
        pixel = ops.broadcast_to(arange_along(call, axis, positions[axis], count), positions).reshape(pixels)
        at = tap * given["dilation"][axis] + pixel * given["stride"][axis] - given["padding"][axis][0]
        places.append((moves[:, :, axis] + at).reshape(stacks, taps * pixels))
    patches = sample(widened(x).reshape(stacks, channels // offset_group, *x.shape[2:]), places, "linear")
    patches = patches if mask is None else patches * mask.reshape(stacks, 1, taps * pixels)
    depth = channels // group * taps
    result = weights.reshape(group, filters // group, depth) @ patches.reshape(batch, group, depth, pixels)
    result = result.reshape(batch, filters, *positions)
    return (result if bias is None else result + bias.reshape(along(1, filters, x.ndim))).astype(x.dtype)
