"""`Weight`, a tensor in the dtype or block format that a file stores, and conversions between formats."""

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

QUANTIZABLE_FORMATS = ("Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K")
"""The block formats that floats can be quantised to."""
_CHUNK_ELEMENTS = 1 << 18
"""A weight is converted in chunks of about this many elements, so that temporaries stay in the CPU cache."""


class Weight(NamedTuple):
    """A weight tensor. If `format` names a block format, `array` is uint8, with whole blocks in each row."""

    array: Array
    format: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, which counts elements and not packed bytes."""
        if self.format is None:
            return self.array.shape
        size, nbytes = block_sizes(self.format)
        return (*self.array.shape[:-1], self.array.shape[-1] // nbytes * size)

    @property
    def runnable_format(self) -> str | None:
        """The weight's format if graphs support it. Otherwise None: the weight must be dequantised first."""
        return self.format if self.format in BLOCK_FORMATS else None

    def nbytes_as(self, format: str | None) -> int:
        """Return the number of bytes that `converted(format)` would take."""
        if format == self.format:
            return self.array.nbytes
        size, nbytes = block_sizes(format) if format else (1, DType.float32.itemsize)
        return math.prod(self.shape) // size * nbytes

    def converted(self, format: str | None) -> Weight:
        """Return this weight quantised to `format`, whose block size must divide the row length.

        With None, a quantised weight is dequantised to float32, and any other is returned as it is.
        """
        if format == self.format:
            return self
        require_memory(self.nbytes_as(format), f"converting a weight to {format or 'float32'}")
        require_unchanged([self.array])
        *leading, columns = self.shape
        width = columns // BLOCK_FORMATS[format].size * BLOCK_FORMATS[format].nbytes if format else columns
        rows = self.array.reshape(math.prod(leading), self.array.shape[-1])
        result = np.empty((len(rows), width), np.uint8 if format else np.float32)
        step = max(_CHUNK_ELEMENTS // max(columns, 1), 1)
        for start in range(0, len(rows) if columns else 0, step):
            chunk = _as_float32(rows[start : start + step], self.format)
            result[start : start + step] = quantize(chunk, format) if format else chunk
        require_unchanged([self.array])
        release_pages(self.array)
        result.flags.writeable = False
        return Weight(result.reshape(*leading, width), format)

    def declare(self, graph: Graph, name: str) -> Value:
        """Add a param to `graph` that is bound to this weight's array, which is not copied or read."""
        param = graph.param(name, self.array.shape, self.array.dtype)
        graph.arrays[name] = self.array
        return param

    def elements(self, stored: Value) -> Value:
        """Dequantise or cast to float32. `stored` is this weight's param, or rows gathered from it."""
        return ops.dequantize(stored, self.format) if self.format else ops.cast(stored, DType.float32)


def block_sizes(format: str) -> tuple[int, int]:
    """Return the number of elements and the number of bytes in one block of a format."""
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
