"""PyTorch's symbolic integers as Shoal's sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shoal.ir import Size
from shoal.ir.sizes import ceil_divide, maximum, minimum, named
from shoal.pytorch.converters import Unsupported

_FUNCTIONS: dict[str, Callable[[Any, Any], Size]] = {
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


class Source(NamedTuple):
    """Where a run finds the value of a dimension: in an integer, or along an axis of a tensor."""

    node: Any
    axis: int | None


def _integers(node: Any) -> list[tuple[Any, Source]]:
    """The symbolic integers that a node shows, and that are never negative."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return [(n, Source(node, axis)) for axis, n in enumerate(value.shape) if isinstance(n, torch.SymInt)]
    if isinstance(value, torch.SymInt) and value.node.shape_env.bound_sympy(value.node.expr).lower >= 0:
        return [(value, Source(node, None))]
    return []


class Symbols:
    """The dimensions of one graph: integers that a run can find in PyTorch, and that are never negative.

    Most are symbols. The others are expressions that sizes cannot spell, such as `int(1.5 * length)`.
    """

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self.examples: dict[str, int] = {}
        """The values that the graph was traced with. Dimensions that depend on data have none."""
        self._names: dict[Any, str] = {}

    def learn_from(self, *nodes: Any) -> None:
        """Note the new dimensions that nodes show. PyTorch must hold the nodes' values in a run."""
        shown = [each for node in nodes for each in _integers(node)]
        for number, source in sorted(shown, key=lambda each: not each[0].node.expr.is_Symbol):
            if self._size_if_known(number) is None:
                name = self._names[number.node.expr] = f"size_{len(self._names)}"
                self.sources[name] = source
                if number.node.hint is not None:
                    self.examples[name] = int(number.node.hint)

    def size(self, number: Any) -> Size:
        return number if isinstance(number, int) else self._read(number.node.expr)

    def size_of(self, node: Any) -> Size | None:
        """The size that a node computes, if it is an integer that follows from the symbols."""
        value = node.meta.get("val")
        return self._size_if_known(value) if isinstance(value, torch.SymInt) or type(value) is int else None

    def _size_if_known(self, number: Any) -> Size | None:
        try:
            return self.size(number)
        except Unsupported:
            return None

    def _read(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression in self._names:
            return named(self._names[expression])
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return functools.reduce(operator.mul, [self._read(expression.base)] * int(expression.exp))
        if function := _FUNCTIONS.get(type(expression).__name__):
            return functools.reduce(function, map(self._read, expression.args))
        raise Unsupported("with these dynamic sizes")
