"""The base of the CPU and GPU kernel builders: addressing buffers through layouts."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from shoal.ir import Dim, Size
from shoal.kernels.lang.builder import Builder, Memory
from shoal.kernels.lang.elementwise import PRIMITIVES
from shoal.kernels.lang.expr import INDEX, Expr, Index, as_expr, select
from shoal.kernels.lang.layout import Axis, Layout, SubAxis
from shoal.kernels.lang.target import Target
from shoal.kernels.specs.template import STORED, Access, stored_number


class Point(NamedTuple):
    """Where a kernel is: an index per axis, and `lanes` consecutive elements along one of them."""

    indices: tuple[Index, ...]
    axis: int = 0
    lanes: int = 1
    mask: Expr | None = None


class LayoutBuilder(Builder, abc.ABC):
    """What fused steps need of any schedule's builder: to reach its buffers through layouts."""

    target: Target
    buffers: list[Memory]
    primitives: Mapping[str, Callable[..., Expr]] = PRIMITIVES

    @abc.abstractmethod
    def size(self, size: Size) -> Index: ...

    @abc.abstractmethod
    def addresses(self, layout: Layout, point: Point) -> Expr:
        """The address in each lane. It is a scalar if they are all the same."""

    @abc.abstractmethod
    def read(self, access: Access, point: Point, shift: Index = 0) -> Expr:
        """The elements at a point, moved by `shift`. An operand that is broadcast gives a scalar."""

    @abc.abstractmethod
    def write(self, access: Access, point: Point, value: Expr, shift: Index = 0) -> None: ...

    @abc.abstractmethod
    def gather(self, step: int, access: Access, point: Point, given: Expr, axis: SubAxis) -> Expr:
        """A read that is moved along an axis by indices from a user's data. One out of range is reported."""

    def size_as_number(self, size: Size) -> Expr:
        """A size as an element of an int64 tensor."""
        return as_expr(self.size(size))

    def offset(self, axis: Axis, index: Index) -> Index:
        """How far an element is from the start of its axis."""
        result: Index = 0
        for position in reversed(range(len(axis))):
            size, stride = map(self.size, axis[position])
            if axis[position].stride != 0:
                result = result + (index % size if position else index) * stride
            index = index // size
        return result

    def address(self, layout: Layout, indices: Sequence[Index]) -> Index:
        return sum(map(self.offset, layout.axes, indices), self._start(layout.offset))

    def _start(self, offset: Size) -> Index:
        """A layout's offset, with any `stored_number` in it loaded from its buffer."""
        loaded: list[Index] = []
        for atoms, scale in offset.terms.items() if isinstance(offset, Dim) else ():
            if stored := next((atom for atom in atoms if atom.function == STORED), None):
                buffer, index = stored.arguments
                term = Dim({atoms: scale})
                factor = self.size(term // stored_number(buffer, index))
                loaded.append(self.load(self.buffers[buffer], index).to(self.index) * factor)
                offset -= term
        return sum(loaded, self.size(offset))


def from_the_front(given: Expr, size: Index) -> tuple[Expr, Expr]:
    """Indices from a user's data as int64s that count from the front, and which of them are out of range."""
    index, limit = given.to(INDEX), as_expr(size).to(INDEX)
    wrapped = select(index < 0, index + limit, index) if given.dtype.kind == "i" else index
    return wrapped, (wrapped < 0) | (wrapped >= limit)


def unravel(number: Index, inner_sizes: Sequence[Index]) -> list[Index]:
    """The row-major indices of an item, given the size of every axis but the first."""
    indices: list[Index] = []
    for size in reversed(inner_sizes):
        indices.insert(0, 0 if isinstance(size, int) and size == 1 else number % size)
        number = number // size
    return [number, *indices]


def power_of_two_from(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
