"""GGUF files. The `gguf` package's reader takes seconds over a vocabulary, so reading is done here."""

from __future__ import annotations

import math
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from shoal.errors import ShoalError
from shoal.formats import hub
from shoal.formats.files import error_context, map_file, stored_size, view_array
from shoal.formats.weight_conversion import Weight, block_sizes
from shoal.ir import DType

MAGIC = b"GGUF"
MAX_ENTRIES = 1 << 18
"""Of metadata, and of tensors."""
MAX_STRINGS = 1 << 22
MAX_STRING_BYTES = 1 << 27
MAX_AXES = 4

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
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
_BLOCK_TYPES = {2: "Q4_0", 6: "Q5_0", 8: "Q8_0", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K"}
"""The common ones, which are known without importing `gguf`."""
_PART = re.compile(r"([^/\\]*)-00001-of-(\d{5})\.gguf$")


class GgufFile(NamedTuple):
    metadata: dict[str, Any]
    """Numbers, text, lists of text and arrays of numbers."""
    tensors: dict[str, Weight]
    """Read-only views of the file, with their axes in NumPy's order."""


def recognizes(data: memoryview) -> bool:
    return data[: len(MAGIC)] == MAGIC


def read_parts(source: str) -> GgufFile:
    """A file, given by its path or `hf://` URI, with the tensors of its other parts if it is split."""
    first = read(map_file(hub.resolve(source), watch=True))
    count = first.metadata.get("split.count", 1)
    if isinstance(count, int) and count > 1:
        name = _PART.search(hub.canonical(source))
        if not name or int(name[2]) != count:
            raise ShoalError(f"it is one of {count} parts: give the one named *-00001-of-{count:05}.gguf")
        for part in (f"{name[1]}-{number:05}-of-{name[2]}.gguf" for number in range(2, count + 1)):
            with error_context(f"its part {part}"):
                first.tensors.update(read(map_file(hub.resolve_beside(source, part), watch=True)).tensors)
    return first


def read(data: memoryview) -> GgufFile:
    if not recognizes(data):
        raise ShoalError("it is not a GGUF file")
    header = _Header(data, len(MAGIC))
    version = header.number("I")
    if version not in (2, 3):
        variety = f"version {version}" if version % 2**16 else "big-endian"
        raise ShoalError(f"{variety} GGUF is not supported: use a little-endian file of version 2 or 3")
    tensor_count, key_count = (header.count("Q", MAX_ENTRIES, what) for what in ("tensors", "keys"))
    metadata = {header.strings(1)[0]: header.value() for _ in range(key_count)}
    entries = {header.strings(1)[0]: header.tensor() for _ in range(tensor_count)}
    if (len(metadata), len(entries)) != (key_count, tensor_count):
        raise _corrupt("a key or a tensor appears twice")
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise _corrupt("its alignment is not a power of two")
    body = header.position + -header.position % alignment
    tensors = {}
    for name, (shape, kind, offset) in entries.items():
        with error_context(f"tensor {name!r}"):
            if offset % alignment:
                raise _corrupt("the data is not aligned")
            tensors[name] = _weight(data, body + offset, shape, kind)
    return GgufFile(metadata, tensors)


class _Header:
    """Reads one item after another."""

    def __init__(self, data: memoryview, position: int) -> None:
        self._data = data
        self.position = position

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def count(self, code: str, limit: int, what: str) -> int:
        count: int = self.number(code)
        if count > limit:
            raise _corrupt(f"it claims {count} {what}, and the limit is {limit}")
        return count

    def strings(self, count: int) -> list[str]:
        """The loop calls no method of ours, as it runs some 300,000 times for a vocabulary."""
        data, end, length_at, found = self._data, self.position, struct.Struct("<Q").unpack_from, []
        size = len(data)
        for _ in range(count):
            start = end + 8
            end = start + (length_at(data, end)[0] if start <= size else 0)
            if end - start > MAX_STRING_BYTES:
                raise _corrupt(f"it claims a string of {end - start} bytes")
            if end > size:
                raise _cut_short(data, end)
            found.append(str(data[start:end], "utf-8", "replace"))
        self.position = end
        return found

    def value(self) -> Any:
        kind = self.number("I")
        if kind != _ARRAY:
            return self.strings(1)[0] if kind == _STRING else self.number(_number_code(kind))
        kind = self.number("I")
        if kind == _STRING:
            return self.strings(self.count("Q", MAX_STRINGS, "strings"))
        dtype = np.dtype(f"<{_number_code(kind)}")
        return np.frombuffer(self._take(self.number("Q") * dtype.itemsize), dtype).copy()

    def tensor(self) -> tuple[list[int], int, int]:
        """Its shape, type and offset."""
        sizes = [self.number("Q") for _ in range(self.count("I", MAX_AXES, "axes"))]
        return sizes[::-1], self.number("I"), self.number("Q")

    def _take(self, size: int) -> memoryview:
        self.position += size
        return _section(self._data, self.position - size, size)


def _number_code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise _corrupt(f"its metadata has a value of type {kind}")
    return _NUMBERS[kind]


def _weight(data: memoryview, start: int, shape: list[int], kind: int) -> Weight:
    dtype, format = _PLAIN_TYPES.get(kind, DType.uint8), None
    if kind not in _PLAIN_TYPES:
        format = _BLOCK_TYPES.get(kind) or _rare_format(kind)
        size, nbytes = block_sizes(format)
        if math.prod(shape[-1:]) % size:
            raise _corrupt(f"its rows are not whole blocks of {format}")
        shape = [*shape[:-1], shape[-1] // size * nbytes]
    return Weight(view_array(_section(data, start, stored_size(dtype, shape)), dtype, shape), format)


def _rare_format(kind: int) -> str:
    import gguf

    if kind not in gguf.GGML_QUANT_SIZES:
        raise ShoalError(f"its type, {kind}, is unknown: `pip install --upgrade gguf` may add it")
    return gguf.GGMLQuantizationType(kind).name


def _section(data: memoryview, start: int, size: int) -> memoryview:
    if size and start + size > len(data):
        raise _cut_short(data, start + size)
    return data[start : start + size]


def _cut_short(data: memoryview, size: int) -> ShoalError:
    return ShoalError(f"the file is cut short: it has {len(data)} bytes of at least {size}. Fetch it again")


def _corrupt(problem: str) -> ShoalError:
    return ShoalError(f"the file is corrupt: {problem}")
