"""Emits the code for a kernel's fused steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from shoal.kernels.common.builder import LayoutBuilder, Point
from shoal.kernels.lang.builder import carrier
from shoal.kernels.lang.elementwise import convert
from shoal.kernels.lang.expr import Expr, as_expr, literal, select
from shoal.kernels.lang.layout import SubAxis
from shoal.kernels.lang.target import CACHE_LINE
from shoal.kernels.specs.body import WRITES, Body, body_steps, needed_for

Known: TypeAlias = dict[int, Expr]


def evaluate(
    k: LayoutBuilder, body: Body, point: Point, wanted: Iterable[int], known: Mapping[int, Expr]
) -> Known:
    """Carry out steps at a point. Stores come last, so that a kernel may overwrite what it has read there."""
    values, steps = dict(known), needed_for(body, wanted, known)
    for number in steps:
        if body[number].op not in WRITES:
            values[number] = _value(k, body, number, point, [values[arg] for arg in body[number].args])
    for step in (body[number] for number in steps if body[number].op in WRITES):
        value = values[step.args[0]]
        if step.op == "accumulate":
            fresh = as_expr(point.indices[0] % step.rows_added).eq(0)
            value = value + select(fresh, 0, k.read(step.access, point))
        k.write(step.access, point, value)
    return values


def epilogue(k: LayoutBuilder, body: Body, point: Point, result: Expr) -> None:
    """Take a template's result through the fused steps to their stores."""
    evaluate(k, body, point, body_steps(body, "store"), dict.fromkeys(body_steps(body, "result"), result))


def prefetch_rows(k: LayoutBuilder, body: Body, point: Point) -> None:
    """Start fetching what the steps will touch at a point, where the middle axis has a plain stride."""
    for step in (step for step in body if step.op in ("load", "store")):
        buffer, layout = step.access
        if all(len(layout.axes[axis]) == 1 and layout.varies(axis) for axis in (1, 2)):
            for offset in range(0, point.lanes, CACHE_LINE // step.dtype.itemsize):
                k.prefetch(k.buffers[buffer], k.address(layout, point.indices) + offset, level=2)


def _value(k: LayoutBuilder, body: Body, number: int, point: Point, args: Sequence[Expr]) -> Expr:
    step = body[number]
    match step.op:
        case "literal":
            wide = literal(step.detail, step.dtype.widened)
            return convert(wide, step.dtype.widened, step.dtype, k.target)
        case "size":
            return k.size_as_number(step.detail)
        case "position":
            return k.addresses(step.access.layout, point)
        case "load":
            return k.read(step.access, point)
        case "gather":
            return k.gather(number, step.access, point, args[0], SubAxis(*step.detail[1:]))
        case "cast":
            return convert(args[0], body[step.args[0]].dtype, step.dtype, k.target)
    result = k.primitives[step.op](*args)
    assert result.dtype is carrier(step.dtype)
    return result
