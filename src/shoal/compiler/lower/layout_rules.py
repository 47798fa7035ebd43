"""What a template assumes of the layout of an operand that it reads from memory.

Every operand of a template is given with one of these rules, and `Lowering.anchor` copies any that breaks it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from shoal.compiler.buffers import TensorView
from shoal.ir.sizes import exact_quotient
from shoal.kernels.lang.layout import Layout

_WORD_BYTES = 4
_GPU_VECTOR_BYTES = 16

LayoutRule: TypeAlias = Callable[[TensorView], bool]
"""Whether a template can read a tensor as it lies. A row-major copy must satisfy every rule."""


def any_layout(tensor: TensorView) -> bool:
    """The template computes each element's address from the layout."""
    return True


def dense_rows(tensor: TensorView) -> bool:
    """The elements along the last axis are contiguous."""
    return Layout(tensor.layout.axes[-1:]).is_dense()


def evenly_spaced_rows(tensor: TensorView) -> bool:
    """One stride leads from each row of a matrix to the next."""
    return len(tensor.layout.axes[-2]) <= 1


def aligned_rows(tensor: TensorView) -> bool:
    """Rows are contiguous, and each begins where a GPU can load a whole vector."""
    *outer, _ = tensor.layout.axes
    starts = [tensor.layout.offset, *(run.stride for axis in outer for run in axis)]
    aligned = (exact_quotient(start * tensor.dtype.itemsize, _GPU_VECTOR_BYTES) for start in starts)
    return dense_rows(tensor) and None not in aligned


def word_runs(tensor: TensorView) -> bool:
    """A row is made of contiguous runs, each a whole number of 32-bit words."""
    size, stride = tensor.layout.axes[-1][-1]
    return stride == 1 and isinstance(size, int) and size * tensor.dtype.itemsize % _WORD_BYTES == 0


def dense_panels(tensor: TensorView) -> bool:
    """Each matrix of the last two axes is contiguous and row-major."""
    return Layout(tensor.layout.axes[-2:]).is_dense()


def whole_buffer(tensor: TensorView) -> bool:
    """The tensor is row-major from the start of its buffer, so the template needs no layout for it."""
    return tensor.layout.is_dense()
