"""Refusing a run whose sizes overflow int64, or whose memory the system does not grant."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from shoal.errors import ShoalError
from shoal.ir import Dim, Graph, Node, Shape, Size
from shoal.ir.sizes import Atom, evaluate, names_within

_INT64 = range(-(2**63), 2**63)


def out_of_memory(purpose: str, error: MemoryError) -> ShoalError:
    return ShoalError(f"there is not enough memory for {purpose}" + (f": {error}" if str(error) else ""))


@contextlib.contextmanager
def allocating(purpose: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(purpose, error) from None


class SizeLimits:
    """Kernels compute sizes and strides in int64, also for views and other tensors that are never stored."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._safe: dict[str, int] = {}
        """Nothing overflows while each dimension is at most this, so most runs evaluate no size."""

    def check(self, sizes: Mapping[str, int]) -> None:
        safe = self._safe
        if all(size <= safe.get(name, -1) for name, size in sizes.items()):
            return
        safe = {name: max(safe.get(name, 0), 1 << int(size).bit_length()) for name, size in sizes.items()}
        bound = functools.partial(_bound, ceilings=safe)
        known = {shape: node for shape, node in self._products.items() if names_within(shape) <= sizes.keys()}
        suspects = {
            shape: node for shape, node in known.items() if math.prod(map(bound, shape)) not in _INT64
        }
        for shape, node in suspects.items():
            stride = math.prod(evaluate(size, sizes) or 1 for size in shape)
            if stride not in _INT64 or any(evaluate(x, sizes) not in _INT64 for x in _dims_within(shape)):
                given = ", ".join(f"{name} = {sizes[name]}" for name in sorted(names_within(shape)))
                raise ShoalError(
                    f"with {given}: {node.op.name}: a size is too large for a 64-bit integer ({node.origin})"
                )
        if not suspects:
            self._safe = safe

    @functools.cached_property
    def _products(self) -> dict[Shape, Node]:
        """The factors of each result's size in bytes, and each size in an op's attributes, with its node."""
        products: dict[Shape, Node] = {}
        for node in self._graph.nodes:
            for value in node.outputs:
                products.setdefault((*value.shape, value.dtype.itemsize), node)
            for size in _dims_within(tuple(node.op.attributes.values()), nested=False):
                products.setdefault((size,), node)
        return {shape: node for shape, node in products.items() if names_within(shape)}


def _dims_within(item: Any, *, nested: bool = True) -> Iterator[Dim]:
    """The dynamic sizes in a tuple. With `nested`, also the operands of their `//`, `min` and `max`."""
    if isinstance(item, tuple):
        for part in item:
            yield from _dims_within(part, nested=nested)
    elif isinstance(item, Dim):
        yield item
        if nested:
            yield from _dims_within(tuple(atom.arguments for atoms in item.terms for atom in atoms))


def _bound(size: Size, ceilings: Mapping[str, int]) -> int:
    """At least 1, and at least the magnitude of the size and of every dynamic size within it."""
    if isinstance(size, int):
        return max(abs(size), 1)

    def factor(atom: Atom) -> int:
        if atom.function == "name":
            return ceilings[atom.arguments[0]]
        # A slice to "the end" is min(n, 2**63 - 1). Such a constant only moves the result towards zero.
        operands = (
            x for x in atom.arguments if isinstance(x, Dim) or atom.function != ("min" if x >= 0 else "max")
        )
        return max((_bound(x, ceilings) for x in operands), default=1)

    return sum(math.prod(map(factor, atoms), start=abs(scale)) for atoms, scale in size.terms.items())
