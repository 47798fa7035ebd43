"""Safetensors files, read and written without the library, which copies each tensor that it reads, and writes
by way of a scratch file of its own that a killed process leaves behind."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.files import PathLike, error_context, view_array, writing
from shoal.ir import Array, DType
from shoal.ir.dtypes import as_dtype
from shoal.system import require_unchanged

MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"

_DTYPES = {f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype for dtype in DType if dtype.kind != "b"} | {
    "BOOL": DType.bool,
    "BF16": DType.bfloat16,
    "F16": DType.float16,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_OPENING = re.compile(rb"\0\0\0\0[ \t\r\n]*\{")


def recognizes(data: memoryview) -> bool:
    """Whether the data opens with a 64-bit length and a JSON object."""
    return _OPENING.match(data, 4, 8 + MAX_HEADER_BYTES) is not None


class Tensors(Mapping[str, Array]):
    """A file's tensors, as read-only views. One in a dtype that Shoal lacks is refused only on access."""

    def __init__(self, data: memoryview) -> None:
        length = int.from_bytes(data[:8], "little")
        _require_header_fits(length)
        _require_bytes(data, 8 + length)
        try:
            header = json.loads(str(data[8 : 8 + length], "utf-8"))
        except (ValueError, RecursionError):
            raise ShoalError("the file is corrupt: its header is not JSON") from None
        self.metadata: dict[str, str] = header.pop(METADATA, None) or {}
        if not isinstance(self.metadata, dict) or not all(isinstance(x, str) for x in self.metadata.values()):
            raise ShoalError("the file is corrupt: its metadata is not text")
        self._entries = {name: _entry(name, description) for name, description in header.items()}
        self._body, end = data[8 + length :], 0
        for start, stop, _, _ in sorted(self._entries.values()):
            if start != end or stop < start:
                raise ShoalError("the file is corrupt: its tensors overlap or leave gaps")
            end = stop
        _require_bytes(data, 8 + length + end)

    def __getitem__(self, name: str) -> Array:
        start, stop, dtype, shape = self._entries[name]
        with error_context(f"tensor {name!r}"):
            if dtype not in _DTYPES:
                raise ShoalError(f"the dtype {dtype} is not supported")
            return view_array(self._body[start:stop], _DTYPES[dtype], shape)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def read(data: memoryview) -> tuple[dict[str, Array], dict[str, str]]:
    """Every tensor, as a read-only view of `data`, and the metadata."""
    tensors = Tensors(data)
    return dict(tensors), tensors.metadata


def write(path: PathLike, arrays: Mapping[str, Array], metadata: dict[str, str] | None = None) -> None:
    """The widest dtypes come first, which keeps every tensor aligned."""
    ordered = dict(sorted(arrays.items(), key=lambda item: (-item[1].itemsize, item[0])))
    with writing(path) as scratch, scratch.open("wb") as file:
        file.write(_header(ordered, metadata))
        for array in ordered.values():
            require_unchanged([array])
            file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8).data)
        require_unchanged(ordered.values())


def as_bytes(arrays: Mapping[str, Array], metadata: dict[str, str]) -> bytes:
    from safetensors.numpy import save

    if METADATA in arrays:
        raise ShoalError(f"a tensor cannot be named {METADATA!r}")
    return save({name: np.asarray(array, order="C") for name, array in arrays.items()}, metadata)


def _header(arrays: Mapping[str, Array], metadata: dict[str, str] | None) -> bytes:
    """The header of these tensors laid end to end, with its length in front, padded to a multiple of 8."""
    if METADATA in arrays:
        raise ShoalError(f"a tensor cannot be named {METADATA!r}")
    header: dict[str, Any] = {METADATA: metadata} if metadata else {}
    end = 0
    for name, array in arrays.items():
        dtype, start, end = _DTYPE_NAMES[as_dtype(array.dtype.name)], end, end + array.nbytes
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    _require_header_fits(len(text))
    return len(text).to_bytes(8, "little") + text


def _entry(name: str, description: Any) -> tuple[int, int, str, list[int]]:
    match description:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, stop]}:
            if all(type(number) is int and 0 <= number < 2**63 for number in (start, stop, *shape)):
                return start, stop, dtype, shape
    raise ShoalError(f"the file is corrupt: the header's entry for {name!r} is malformed")


def _require_header_fits(length: int) -> None:
    if length > MAX_HEADER_BYTES:
        raise ShoalError(f"its header is longer than {MAX_HEADER_BYTES} bytes")


def _require_bytes(data: memoryview, size: int) -> None:
    if len(data) < size:
        raise ShoalError(f"the file is cut short: it has {len(data)} bytes of at least {size}")
