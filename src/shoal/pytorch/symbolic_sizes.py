"""Converts PyTorch's SymInts into Shoal sizes, which are expressions in named dynamic dimensions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shoal.ir import Size
from shoal.ir.sizes import ceil_divide, maximum, minimum, named
from shoal.pytorch.converters.registry import Unsupported

_SYMPY_OPS: dict[str, Callable[[Any, Any], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": ceil_divide,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": maximum,
    "Min": minimum,
}


class DimSource(NamedTuple):
    """Where a dynamic dimension is read at run time: from an FX node's integer, or an axis of its tensor."""

    node: Any
    axis: int | None


def _symints(node: Any) -> list[tuple[Any, DimSource]]:
    """Return the non-negative SymInts in an FX node's result: a tensor's sizes, or the result itself."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return [
            (n, DimSource(node, axis)) for axis, n in enumerate(value.shape) if isinstance(n, torch.SymInt)
        ]
    if isinstance(value, torch.SymInt) and value.node.shape_env.bound_sympy(value.node.expr).lower >= 0:
        return [(value, DimSource(node, None))]
    return []


class SymbolicDims:
    """The dynamic dimensions of one FX graph: non-negative integers that PyTorch supplies at run time.

    Most dimensions are SymPy symbols. An expression that Shoal's sizes cannot represent, such as
    `int(1.5 * length)`, becomes a dimension of its own.
    """

    def __init__(self) -> None:
        self.sources: dict[str, DimSource] = {}
        self.hints: dict[str, int] = {}
        """The value that each dimension had during tracing. A data-dependent dimension has no entry."""
        self._names: dict[Any, str] = {}

    def learn_from(self, *nodes: Any) -> None:
        """Register new dimensions from the results of `nodes`, which PyTorch must hold at run time."""
        symints = [pair for node in nodes for pair in _symints(node)]
        for number, source in sorted(symints, key=lambda pair: not pair[0].node.expr.is_Symbol):
            if self._size_if_known(number) is None:
                name = self._names[number.node.expr] = f"size_{len(self._names)}"
                self.sources[name] = source
                if number.node.hint is not None:
                    self.hints[name] = int(number.node.hint)

    def size(self, number: Any) -> Size:
        return number if isinstance(number, int) else self._convert(number.node.expr)

    def size_of(self, node: Any) -> Size | None:
        """Return an FX node's result as a size, or None unless it is an integer made of known dimensions."""
        value = node.meta.get("val")
        return self._size_if_known(value) if isinstance(value, torch.SymInt) or type(value) is int else None

    def _size_if_known(self, number: Any) -> Size | None:
        try:
            return self.size(number)
        except Unsupported:
            return None

    def _convert(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression in self._names:
            return named(self._names[expression])
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return functools.reduce(operator.mul, [self._convert(expression.base)] * int(expression.exp))
        if function := _SYMPY_OPS.get(type(expression).__name__):
            return functools.reduce(function, map(self._convert, expression.args))
        raise Unsupported("with these dynamic sizes")
