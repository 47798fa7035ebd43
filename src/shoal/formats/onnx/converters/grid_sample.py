"""Converters for ops that sample images at computed coordinates: GridSample, RoiAlign and DeformConv."""

from __future__ import annotations

import functools

from shoal import ops
from shoal.formats.onnx.converters.conv_pool import kernel_size, window_args, with_bias
from shoal.formats.onnx.registry import Attributes, Ints, Sizes, bind, choose, converts, one_of, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.value_kinds import along_axis, widened
from shoal.ir import DType, Size, Value
from shoal.ir.sizes import product
from shoal.ops.creation import size_of
from shoal.ops.interpolation import Border, Mode, sample

_MODE_ALIASES = {"bilinear": "linear", "bicubic": "cubic"}
"""GridSample's names for its modes before opset 20."""


@converts("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: bool = False, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    fits = x.ndim == grid.ndim > 2 and grid.shape[-1] == x.ndim - 2
    require(fits, f"the grid {grid.type} does not fit {x.type}")
    kind: Mode = one_of("mode", _MODE_ALIASES.get(mode, mode), "nearest", "linear", "cubic")
    margin = 0.0 if align_corners else 0.5
    borders: dict[str, Border | None] = {
        "zeros": None,
        "border": lambda coords, size: ops.clip(coords, 0, size - 1),
        "reflection": functools.partial(_reflect, margin),
    }
    border = choose("padding_mode", padding_mode, borders)
    points, coords = widened(grid).reshape(grid.shape[0], product(grid.shape[1:-1]), x.ndim - 2), []
    for axis, size in enumerate(x.shape[2:]):
        unit = points[..., -1 - axis] + 1
        coord = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        coord = ops.round(coord) if kind == "nearest" else coord
        if border:
            coord = ops.where((coord < -margin) | (coord - margin > size - 1), border(coord, size), coord)
        coords.append(coord)
    result = sample(x if kind == "nearest" else widened(x), coords, kind, border)
    return result.astype(x.dtype).reshape(*x.shape[:2], *grid.shape[1:-1])


def _reflect(margin: float, coords: Value, size: Size) -> Value:
    """Fold coordinates into an axis by reflecting them at borders `margin` beyond the outermost pixels."""
    span = size_of(coords.graph, size - 1).astype(coords.dtype) + 2 * margin
    return ops.where(span > 0, span - abs((coords + margin) % (2 * span) - span) - margin, 0)


@converts("AffineGrid")
def affine_grid(ctx: NodeContext, theta: Value, size: Sizes, *, align_corners: bool = False) -> Value:
    spatial = size[2:]
    require(theta.shape[1:] == (len(spatial), len(spatial) + 1), f"{theta.type} does not fit the size {size}")
    matrices = ops.expand_dims(widened(theta), range(1, 1 + len(spatial)))
    result = matrices[..., -1]
    for axis, length in enumerate(spatial):
        index = ctx.arange(length, axis, len(spatial) + 1).astype(result.dtype)
        steps = ops.maximum(size_of(ctx.graph, length - 1), 1)
        column = matrices[..., -2 - axis]
        result = result + column * ((2 * index / steps if align_corners else (2 * index + 1) / length) - 1)
    return result.astype(theta.dtype)


@converts("RoiAlign")
def roi_align(
    ctx: NodeContext,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str | None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """Convert RoiAlign, which pools bilinear samples in each bin of each region.

    With an adaptive sampling ratio, the number of samples per bin varies by region. Every bin then takes as
    many samples as the largest region needs, and masks out those that it does not use.
    """
    require(x.ndim == 4 and rois.shape[1:] == (4,), "it takes images, and four coordinates for each region")
    default = "half_pixel" if ctx.opset >= 16 else "output_half_pixel"
    offsets = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    offset = choose("coordinate_transformation_mode", coordinate_transformation_mode or default, offsets)
    corners = widened(rois) * spatial_scale - offset
    axes = []
    for axis, (size, bins) in enumerate(zip(x.shape[2:], (output_height, output_width))):
        start, length = corners[:, 1 - axis], corners[:, 3 - axis] - corners[:, 1 - axis]
        width = (length if offset else ops.maximum(length, 1)) / bins
        is_adaptive = sampling_ratio <= 0
        count = ops.maximum(ops.ceil(width), 0) if is_adaptive else ops.full_like(width, sampling_ratio)
        max_count = ctx.to_sizes(ops.maximum(count.max(), 1))[0] if is_adaptive else sampling_ratio
        # The six axes are [region, bin row, bin column, sample row, sample column, channel].
        start, width, count = (along_axis(each, 0, 6) for each in (start, width, count))
        bin_index, tap = ctx.arange(bins, 1 + axis, 6), ctx.arange(max_count, 3 + axis, 6)
        coord = start + bin_index * width + (tap + 0.5) * width / count
        axes.append((_neighbours(coord, size, (tap < count) & (coord >= -1) & (coord <= size)), tap < count))
    (rows, row_used), (columns, column_used) = axes
    pixels = ops.moveaxis(widened(x), 1, -1).reshape(x.shape[0] * x.shape[2] * x.shape[3], x.shape[1])
    first = along_axis(ops.take(ctx.arange(x.shape[0]), batch_indices, 0), 0, 6) * x.shape[2]
    terms = [
        ops.take(pixels, ((first + row) * x.shape[3] + column)[..., 0], 0) * (row_weight * column_weight)
        for row, row_weight in rows
        for column, column_weight in columns
    ]
    used = row_used & column_used
    if one_of("mode", mode, "avg", "max") == "avg":
        result = functools.reduce(ops.add, terms).sum((3, 4)) / ops.maximum(used.sum((3, 4)), 1)
    else:
        largest = ops.where(used, functools.reduce(ops.maximum, terms), x.dtype.limits[0]).max((3, 4))
        result = ops.where(used.max((3, 4)), largest, 0)
    return ops.moveaxis(result, -1, 1).astype(x.dtype)


def _neighbours(coord: Value, size: Size, valid: Value) -> list[tuple[Value, Value]]:
    """Return (index, weight) of the two pixels around each coordinate, for linear interpolation.

    Both weights are 0 where `valid` is false.
    """
    coord = ops.where(valid, ops.clip(coord, 0, size - 1), 0)
    low, fraction = coord.astype(DType.int64), coord - ops.floor(coord)
    return [(low, ops.where(valid, 1 - fraction, 0)), (ops.minimum(low + 1, size - 1), fraction)]


@converts("DeformConv")
def deform_conv(
    ctx: NodeContext,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None,
    mask: Value | None,
    *,
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    attrs: Attributes,
) -> Value:
    window = kernel_size(weights, kernel_shape)
    args, rank = bind(ctx, window_args, attrs, x, kernel_shape=window, auto_pad="NOTSET"), len(window)
    require(group > 0 and offset_group > 0, "group and offset_group must be positive")
    (batch, channels), positions, filters = x.shape[:2], offsets.shape[2:], weights.shape[0]
    images, taps, pixels = batch * offset_group, product(window), product(positions)
    shifts, coords = widened(offsets).reshape(images, taps, rank, pixels), []
    for axis in range(rank):
        tap = ops.broadcast_to(ctx.arange(window[axis], axis, rank), window).reshape(taps, 1)
        pixel = ops.broadcast_to(ctx.arange(positions[axis], axis, rank), positions).reshape(pixels)
        coord = tap * args["dilation"][axis] + pixel * args["stride"][axis] - args["padding"][axis][0]
        coords.append((shifts[:, :, axis] + coord).reshape(images, taps * pixels))
    patches = sample(widened(x).reshape(images, channels // offset_group, *x.shape[2:]), coords, "linear")
    patches = patches if mask is None else patches * mask.reshape(images, 1, taps * pixels)
    k = channels // group * taps
    result = weights.reshape(group, filters // group, k) @ patches.reshape(batch, group, k, pixels)
    return with_bias(result.reshape(batch, filters, *positions), bias).astype(x.dtype)
