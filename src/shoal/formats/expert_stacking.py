"""Joins weights along a new first axis, as a view of their file where possible, and otherwise on demand."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from shoal.formats.weight_conversion import Weight
from shoal.ir import Array
from shoal.system import release_pages, require_memory, require_unchanged
from shoal.system.mapped_files import base_buffer, content_key


class DeferredWeight(Weight):
    """A weight that is assembled from parts of a file each time that its `array` is read.

    It takes no memory meanwhile, so a model's weights can be converted one at a time, or only planned for.
    """

    _outline: Weight
    """A weight of the same shape and type, without the data."""
    _item: Callable[[int], Array]
    _sources: Sequence[Array]

    @classmethod
    def of(cls, outline: Weight, item: Callable[[int], Array], sources: Sequence[Array]) -> Self:
        """A weight like `outline`, in which `array[i]` is `item(i)`, a function of the arrays `sources`."""
        weight = cls(*outline)
        weight._outline, weight._item, weight._sources = outline, item, sources
        return weight

    @property
    def array(self) -> Array:
        require_memory(self.nbytes, "stacking a weight")
        array = np.empty(self._outline.array.shape, self.dtype)
        require_unchanged(self._sources)
        for index in range(len(array)):
            array[index] = self._item(index)
        require_unchanged(self._sources)
        for source in self._sources:
            release_pages(source)
        array.flags.writeable = False
        return array[...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._outline.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._outline.dtype

    @property
    def nbytes(self) -> int:
        return self._outline.nbytes

    def content_key(self) -> object:
        return self.shape, [content_key(source) for source in self._sources]


def stack(parts: Sequence[Weight]) -> Weight:
    """Stack weights of one shape and type. If they lie evenly spaced in one file, nothing is copied."""
    arrays, format = [part.array for part in parts], parts[0].format
    if (view := _strided_view(arrays)) is not None:
        return Weight(view, format)
    outline = Weight(np.broadcast_to(arrays[0], (len(arrays), *arrays[0].shape)), format)
    return DeferredWeight.of(outline, arrays.__getitem__, arrays)


def _strided_view(arrays: Sequence[Array]) -> Array | None:
    """One view of all these arrays, or None unless they are contiguous and evenly spaced in one buffer."""
    first, buffer = arrays[0], base_buffer(arrays[0])
    if buffer is None or not all(base_buffer(x) is buffer and x.flags.c_contiguous for x in arrays):
        return None
    step, *others = {b.ctypes.data - a.ctypes.data for a, b in itertools.pairwise(arrays)} or {first.nbytes}
    if others or step < first.nbytes or step % first.itemsize:
        return None
    whole = np.frombuffer(memoryview(buffer).toreadonly(), np.uint8)  # type: ignore[arg-type]
    offset = first.ctypes.data - whole.ctypes.data
    return np.ndarray((len(arrays), *first.shape), first.dtype, whole, offset, (step, *first.strides))
