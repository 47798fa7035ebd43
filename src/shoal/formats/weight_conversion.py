"""`Weight`, a tensor in the dtype or block format that a file stores, and conversions between formats."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.quantizer import quantize
from shoal.ir import Array, DType, Graph, Value
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.ops.block_quantization import Dequantize
from shoal.system import release_pages, require_memory, require_unchanged
from shoal.system.mapped_files import content_key
from shoal.system.parallel_map import ordered_map

FLOAT_TYPES = {"F32": DType.float32, "F16": DType.float16, "BF16": DType.bfloat16}
"""The float types by their GGUF names, which stand beside the block formats as targets of a conversion."""
_CHUNK_ELEMENTS = 1 << 17
"""A weight is converted in chunks of about this many elements, so that temporaries stay in the CPU cache."""
_CHUNKS_PER_RELEASE = 64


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
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    @property
    def runnable_format(self) -> str | None:
        """The weight's format if graphs support it. Otherwise None: the weight must be dequantised first."""
        return self.format if self.format in BLOCK_FORMATS else None

    @property
    def type(self) -> str:
        """GGUF's name for the weight's block format or float type, such as `Q4_K` or `BF16`."""
        names = {dtype.value: name for name, dtype in FLOAT_TYPES.items()} | {"float64": "F64"}
        return self.format or names.get(self.dtype.name, self.dtype.name)

    def content_key(self) -> object:
        """A value whose `repr` changes whenever the weight's data does, and that is quick to compute."""
        return content_key(self.array)

    def nbytes_as(self, format: str | None) -> int:
        """Return the number of bytes that `converted(format)` would take."""
        if format in (self.format, self.type):
            return self.nbytes
        size, nbytes = block_sizes(format or "F32")
        return math.prod(self.shape) // size * nbytes

    def converted(self, format: str | None, threads: int = 1) -> Weight:
        """Return this weight in a float type, or in a block format whose block size divides the row length.

        With None, a quantised weight is dequantised to float32, and any other is returned as it is.
        """
        if format in (self.format, self.type):
            return self
        target, size = format or "F32", self.nbytes_as(format)
        require_memory(size, f"converting a weight to {target}")
        data, end = np.empty(size, np.uint8), 0
        for chunk in self.converted_chunks(target, threads):
            start, end = end, end + len(chunk)
            data[start:end] = chunk
        data.flags.writeable = False
        if target in FLOAT_TYPES:
            return Weight(data.view(FLOAT_TYPES[target].numpy).reshape(self.shape))
        block = BLOCK_FORMATS[target]
        return Weight(data.reshape(*self.shape[:-1], self.shape[-1] // block.size * block.nbytes), target)

    def converted_chunks(self, target: str, threads: int) -> Iterator[Array]:
        """Yield the bytes of this weight in another type, a few rows at a time, in bounded memory."""
        array, step = self.array, max(_CHUNK_ELEMENTS // max((1, *self.shape[-1:])), 1)
        chunks = (x[start : start + step] for x in _matrices(array) for start in range(0, len(x), step))

        def convert(chunk: Array) -> Array:
            require_unchanged([array])
            result = chunk if target == self.type else _from_float32(_as_float32(chunk, self.format), target)
            return np.ascontiguousarray(result).reshape(-1).view(np.uint8)

        for count, converted in enumerate(ordered_map(convert, chunks, threads), 1):
            yield converted
            if count % _CHUNKS_PER_RELEASE == 0:
                release_pages(array)
        require_unchanged([array])
        release_pages(array)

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
    if format in FLOAT_TYPES:
        return 1, FLOAT_TYPES[format].itemsize
    if format in BLOCK_FORMATS:
        return BLOCK_FORMATS[format].size, BLOCK_FORMATS[format].nbytes
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]


def _matrices(array: Array) -> Iterator[Array]:
    """Yield an array's rows as few 2-D views. A strided array is not reshaped, since that would copy it."""
    if array.ndim > 2 and not array.flags.c_contiguous:
        for item in array:
            yield from _matrices(item)
    elif array.size:
        yield array.reshape(-1, *array.shape[-1:] or [1])


def _from_float32(rows: Array, target: str) -> Array:
    if target not in FLOAT_TYPES:
        return quantize(rows, target)
    with np.errstate(all="ignore"):
        result = rows.astype(FLOAT_TYPES[target].numpy, copy=False)
    if target != "F32" and (np.isinf(result) & np.isfinite(rows)).any():
        raise ShoalError(f"it holds numbers too large for {target}: use BF16 or F32")
    return result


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
