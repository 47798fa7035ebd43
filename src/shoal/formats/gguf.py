"""The GGUF reader. It replaces the `gguf` package's reader, which takes seconds to parse a vocabulary."""

from __future__ import annotations

import math
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from shoal.errors import ShoalError
from shoal.formats import hub
from shoal.formats.file_io import (
    checked_nbytes,
    corrupt,
    error_context,
    map_file,
    read_range,
    truncated,
    view_array,
)
from shoal.formats.weight_conversion import FLOAT_TYPES, Weight, block_sizes
from shoal.ir import DType

MAGIC = b"GGUF"
MAX_ENTRIES = 1 << 18
"""The limit on a file's number of metadata keys, and separately on its number of tensors."""
MAX_STRINGS = 1 << 22
MAX_STRING_BYTES = 1 << 27
MAX_DIMS = 4
ALIGNMENT = 32
"""The alignment of tensor data, in a file that states no other."""

STRUCT_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
_PLAIN_TYPES = {
    0: DType.float32,
    1: DType.float16,
    24: DType.int8,
    25: DType.int16,
    26: DType.int32,
    27: DType.int64,
    28: DType.float64,
    30: DType.bfloat16,
}
_BLOCK_TYPES = {
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    20: "IQ4_NL",
    23: "IQ4_XS",
    39: "MXFP4",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
}
"""The common quantised formats by GGML type id, listed here so that reading them does not import `gguf`."""
_FIRST_SHARD = re.compile(r"([^/\\]*)-00001-of-(\d{5})\.gguf$")


class GgufFile(NamedTuple):
    metadata: dict[str, Any]
    """Each metadata value is a number, a str, a list of str or a numeric array."""
    tensors: dict[str, Weight]
    """Each tensor is a read-only view of the file. Its axes are in NumPy's order, the reverse of GGUF's."""


def recognizes(data: memoryview) -> bool:
    """Return whether the data begins with GGUF's magic number."""
    return data[: len(MAGIC)] == MAGIC


def read_shards(source: str) -> GgufFile:
    """Read a GGUF model by path or `hf://` URI. For a split model, `source` is the first shard, and the
    tensors of all shards are returned."""
    first = read(map_file(hub.resolve(source), watch=True))
    count = first.metadata.get("split.count", 1)
    if isinstance(count, int) and count > 1:
        match = _FIRST_SHARD.search(hub.canonical(source))
        if not match or int(match[2]) != count:
            raise ShoalError(f"it is one of {count} parts: give the one named *-00001-of-{count:05}.gguf")
        for part in (f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(2, count + 1)):
            with error_context(f"its part {part}"):
                first.tensors.update(read(map_file(hub.resolve_beside(source, part), watch=True)).tensors)
    return first


def read(data: memoryview) -> GgufFile:
    """Parse one GGUF file. No tensor data is read: the tensors are views of `data`."""
    if not recognizes(data):
        raise ShoalError("it is not a GGUF file")
    header = _HeaderReader(data, len(MAGIC))
    version = header.number("I")
    if version not in (2, 3):
        variant = f"version {version}" if version % 2**16 else "big-endian"
        raise ShoalError(f"{variant} GGUF is not supported: use a little-endian file of version 2 or 3")
    tensor_count, key_count = (header.count("Q", MAX_ENTRIES, what) for what in ("tensors", "keys"))
    metadata = {header.strings(1)[0]: header.value() for _ in range(key_count)}
    entries = {header.strings(1)[0]: header.tensor() for _ in range(tensor_count)}
    if (len(metadata), len(entries)) != (key_count, tensor_count):
        raise corrupt("a key or a tensor appears twice")
    alignment = metadata.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise corrupt("its alignment is not a power of two")
    data_start = header.position + -header.position % alignment
    tensors = {}
    for name, (shape, type_id, offset) in entries.items():
        with error_context(f"tensor {name!r}"):
            if offset % alignment:
                raise corrupt("the data is not aligned")
            tensors[name] = _weight(data, data_start + offset, shape, type_id)
    return GgufFile(metadata, tensors)


def encoded_metadata(data: memoryview) -> dict[str, bytes]:
    """Return each metadata value of a valid file as it is stored, beginning with its type id."""
    header, values = _HeaderReader(data, len(MAGIC) + struct.calcsize("<IQ")), {}
    for _ in range(header.count("Q", MAX_ENTRIES, "keys")):
        key, start = header.strings(1)[0], header.position
        header.value()
        values[key] = bytes(data[start : header.position])
    return values


def tensor_type_id(name: str) -> int:
    """Return the GGML id of a float type, such as `BF16`, or of a block format."""
    for type_id, known in (_PLAIN_TYPES | _BLOCK_TYPES).items():
        if known == FLOAT_TYPES.get(name, name):
            return type_id
    import gguf

    return int(gguf.GGMLQuantizationType[name])


class _HeaderReader:
    """A cursor that reads the values of a GGUF header in sequence, with bounds checks."""

    def __init__(self, data: memoryview, position: int) -> None:
        self._data = data
        self.position = position

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def count(self, code: str, limit: int, what: str) -> int:
        count: int = self.number(code)
        if count > limit:
            raise corrupt(f"it claims {count} {what}, and the limit is {limit}")
        return count

    def strings(self, count: int) -> list[str]:
        """Read `count` length-prefixed strings.

        The loop inlines its reads and checks, because a vocabulary has some 300,000 strings.
        """
        data, end, length_at, strings = self._data, self.position, struct.Struct("<Q").unpack_from, []
        size = len(data)
        for _ in range(count):
            start = end + 8
            end = start + (length_at(data, end)[0] if start <= size else 0)
            if end - start > MAX_STRING_BYTES:
                raise corrupt(f"it claims a string of {end - start} bytes")
            if end > size:
                raise truncated(size, end)
            strings.append(str(data[start:end], "utf-8", "replace"))
        self.position = end
        return strings

    def value(self) -> Any:
        """Read a metadata value's type id, and then the value."""
        type_id = self.number("I")
        if type_id != ARRAY:
            return self.strings(1)[0] if type_id == STRING else self.number(_struct_code(type_id))
        type_id = self.number("I")
        if type_id == STRING:
            return self.strings(self.count("Q", MAX_STRINGS, "strings"))
        dtype = np.dtype(f"<{_struct_code(type_id)}")
        return np.frombuffer(self._take(self.number("Q") * dtype.itemsize), dtype).copy()

    def tensor(self) -> tuple[list[int], int, int]:
        """Read a tensor's shape (in NumPy's order), GGML type id and data offset."""
        sizes = [self.number("Q") for _ in range(self.count("I", MAX_DIMS, "axes"))]
        return sizes[::-1], self.number("I"), self.number("Q")

    def _take(self, size: int) -> memoryview:
        self.position += size
        return read_range(self._data, self.position - size, size)


def _struct_code(type_id: int) -> str:
    if type_id not in STRUCT_CODES:
        raise corrupt(f"its metadata has a value of type {type_id}")
    return STRUCT_CODES[type_id]


def _weight(data: memoryview, start: int, shape: list[int], type_id: int) -> Weight:
    """View the tensor at offset `start`. A quantised tensor becomes uint8, with whole blocks in each row."""
    dtype, format = _PLAIN_TYPES.get(type_id, DType.uint8), None
    if type_id not in _PLAIN_TYPES:
        format = _BLOCK_TYPES.get(type_id) or _lookup_format(type_id)
        size, nbytes = block_sizes(format)
        if math.prod(shape[-1:]) % size:
            raise corrupt(f"its rows are not whole blocks of {format}")
        shape = [*shape[:-1], shape[-1] // size * nbytes]
    return Weight(view_array(read_range(data, start, checked_nbytes(dtype, shape)), dtype, shape), format)


def _lookup_format(type_id: int) -> str:
    """Ask the `gguf` package for the name of a quantised format that `_BLOCK_TYPES` does not list."""
    import gguf

    if type_id not in gguf.GGML_QUANT_SIZES:
        raise ShoalError(f"its type, {type_id}, is unknown: `pip install --upgrade gguf` may add it")
    return gguf.GGMLQuantizationType(type_id).name
