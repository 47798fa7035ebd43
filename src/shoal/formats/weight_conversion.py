"""Weights in the type that a file stores them in, and conversions from one such type to another."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.quantizer import quantize
from shoal.ir import Array, DType, Graph, Value
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.ops.block_quantization import Dequantize
from shoal.system import release_pages, require_memory, require_unchanged

_ELEMENTS_AT_ONCE = 1 << 18
"""A conversion works on so few that its temporaries stay in the cache."""


class Weight(NamedTuple):
    """Plain numbers, or with a `format` the bytes of whole blocks along the last axis."""

    array: Array
    format: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """In elements, however they are packed."""
        if self.format is None:
            return self.array.shape
        size, nbytes = block_sizes(self.format)
        return (*self.array.shape[:-1], self.array.shape[-1] // nbytes * size)

    @property
    def runnable_format(self) -> str | None:
        """The format, if graphs can hold it. Any other becomes float32."""
        return self.format if self.format in BLOCK_FORMATS else None

    def nbytes_as(self, format: str | None) -> int:
        """The size of `converted(format)`."""
        if format == self.format:
            return self.array.nbytes
        size, nbytes = block_sizes(format) if format else (1, DType.float32.itemsize)
        return math.prod(self.shape) // size * nbytes

    def converted(self, format: str | None) -> Weight:
        """This weight packed in a format whose blocks fill its rows, or with None as plain numbers."""
        if format == self.format:
            return self
        require_memory(self.nbytes_as(format), f"converting a weight to {format or 'float32'}")
        require_unchanged([self.array])
        *ahead, columns = self.shape
        width = columns // BLOCK_FORMATS[format].size * BLOCK_FORMATS[format].nbytes if format else columns
        rows = self.array.reshape(math.prod(ahead), self.array.shape[-1])
        result = np.empty((len(rows), width), np.uint8 if format else np.float32)
        step = max(_ELEMENTS_AT_ONCE // max(columns, 1), 1)
        for start in range(0, len(rows) if columns else 0, step):
            numbers = _as_float32(rows[start : start + step], self.format)
            result[start : start + step] = quantize(numbers, format) if format else numbers
        require_unchanged([self.array])
        release_pages(self.array)
        result.flags.writeable = False
        return Weight(result.reshape(*ahead, width), format)

    def declare(self, graph: Graph, name: str) -> Value:
        """A param that holds the array itself, which is neither copied nor read."""
        param = graph.param(name, self.array.shape, self.array.dtype)
        graph.arrays[name] = self.array
        return param

    def elements(self, stored: Value) -> Value:
        """The float32 numbers that this weight's param, or some of its rows, stands for."""
        return ops.dequantize(stored, self.format) if self.format else ops.cast(stored, DType.float32)


def block_sizes(format: str) -> tuple[int, int]:
    """The elements and the bytes of a block."""
    if format in BLOCK_FORMATS:
        return BLOCK_FORMATS[format].size, BLOCK_FORMATS[format].nbytes
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]


def _as_float32(rows: Array, format: str | None) -> Array:
    with np.errstate(all="ignore"):
        if format is None:
            return rows.astype(np.float32)
        if format in BLOCK_FORMATS:
            return Dequantize(format).reference(rows)
        import gguf

        try:
            return gguf.dequantize(np.ascontiguousarray(rows), gguf.GGMLQuantizationType[format])
        except NotImplementedError:
            raise ShoalError(f"{format} weights are not supported: use a Q8_0 or Q4_K_M file") from None
