"""Tensor types, and the checks that an op's type inference makes on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal.ir.dtypes import DType
from shoal.ir.sizes import Shape, Size, evaluate, product, surely_at_least

MAX_RANK = 32
MAX_ELEMENTS = 2**48


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    def with_shape(self, shape: Sequence[Size]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """The concrete shape, given the value of each dynamic dimension."""
        return tuple(evaluate(size, sizes) for size in self.shape)


class Requirement(NamedTuple):
    """A guard on dynamic sizes, `left == right` or `left >= right`, which type inference had to assume and
    each run must check."""

    left: Size
    relation: str
    right: Size

    def holds(self, sizes: Mapping[str, int]) -> bool:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        return left == right if self.relation == "==" else left >= right

    def __repr__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


class Mismatch(Exception):
    """Raised by an op's type inference. The graph turns it into an error with the op, operands and user's
    line."""


class Checks:
    """The assertions available to an op's type inference. One that depends on dynamic sizes is recorded in
    `deferred`, and checked at each run."""

    def __init__(self) -> None:
        self.deferred: dict[Requirement, str] = {}

    def that(self, condition: object, problem: str) -> None:
        if not condition:
            raise Mismatch(problem)

    def equal(self, a: Size, b: Size, problem: str) -> Size:
        """Require a == b, and return the simpler of the two."""
        if a == b:
            return a
        self.that(not isinstance(a - b, int), problem)
        self.deferred[Requirement(a, "==", b)] = problem
        return min(a, b, key=lambda size: 0 if isinstance(size, int) else 1 if size.name else len(size.text))

    def at_least(self, a: Size, b: Size, problem: str) -> None:
        if not surely_at_least(a, b):
            self.that(not isinstance(a - b, int), problem)
            self.deferred[Requirement(a, ">=", b)] = problem

    def axes(self, axes: Sequence[int], ndim: int) -> None:
        self.that(all(0 <= axis < ndim for axis in axes), f"axes {tuple(axes)} are out of range")
        self.that(len(set(axes)) == len(axes), f"axes {tuple(axes)} repeat")

    def dtype(self, allowed: Sequence[DType], *operands: TensorType) -> DType:
        """Require that the operands share one of the allowed dtypes, and return it."""
        dtype = operands[0].dtype
        self.that(all(operand.dtype is dtype for operand in operands), "dtypes differ")
        self.that(dtype in allowed, f"{dtype} is not supported")
        return dtype

    def broadcast(self, *shapes: Shape) -> Shape:
        """NumPy's broadcasting, except that only a literal 1 broadcasts: a dynamic size must match the other
        size."""
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if result[axis] == 1:
                    result[axis] = size
                elif size != 1:
                    result[axis] = self.equal(result[axis], size, "shapes do not broadcast")
        return tuple(result)

    def broadcasts_to(self, shape: Shape, target: Shape, problem: str) -> None:
        """Require that `shape` broadcasts to exactly `target`."""
        self.that(len(shape) <= len(target), problem)
        for size, wanted in zip(reversed(shape), reversed(target)):
            if size != 1:
                self.equal(size, wanted, problem)

    def well_formed(self, tensor: TensorType) -> None:
        self.that(tensor.ndim <= MAX_RANK, f"a tensor may have at most {MAX_RANK} axes")
        known = 1
        for size in tensor.shape:
            if not isinstance(size, int) or size < 0:
                self.at_least(size, 0, f"{tensor} has a negative size")
            else:
                known *= max(size, 1)
        if known > MAX_ELEMENTS:
            raise Mismatch(f"{tensor} is too large for memory: the limit is 2**48 elements")
