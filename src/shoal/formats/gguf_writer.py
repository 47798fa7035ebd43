"""The GGUF writer. It converts tensors as it writes them, so that no model needs to fit in memory."""

from __future__ import annotations

import shutil
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shoal import progress
from shoal.errors import ShoalError
from shoal.formats import gguf
from shoal.formats.file_io import error_context
from shoal.formats.weight_conversion import Weight
from shoal.ir import Array
from shoal.system import format_bytes

_VERSION = 3
_SCALAR_DTYPES = {bool: np.bool_, int: np.uint32, float: np.float32}
"""The types that llama.cpp expects of metadata that is a flag, a count or any other number."""
_VALUE_TYPES = {np.dtype(f"<{code}"): type_id for type_id, code in gguf.STRUCT_CODES.items()}


def write(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Weight],
    types: Mapping[str, str],
    threads: int,
    rearrange: Callable[[str, Weight], Weight] | None = None,
) -> None:
    """Write a GGUF file in which each tensor has the type that `types` names.

    A metadata value is a number, a str, a list of either, an array, or bytes that `gguf.encoded_metadata`
    returned. `rearrange` is applied to each tensor just before it is written, and must keep its shape.
    """
    header, offset = [gguf.MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))], 0
    header += (_string(key) + _value(value) for key, value in metadata.items())
    for name, weight in tensors.items():
        sizes, type_id = weight.shape[::-1], gguf.tensor_type_id(types[name])
        header.append(_string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type_id, offset))
        offset += (size := weight.nbytes_as(types[name])) + -size % gguf.ALIGNMENT
    if (needed := offset + sum(map(len, header))) > (free := shutil.disk_usage(path.parent).free):
        raise ShoalError(f"it needs {format_bytes(needed)}, and the disk has {format_bytes(free)} free")
    with path.open("wb") as file, progress.task("Converting weights", offset, "B") as advance:
        file.writelines(header)
        for name, weight in tensors.items():
            file.write(bytes(-file.tell() % gguf.ALIGNMENT))
            with error_context(f"the weight {name!r}"):
                stored = rearrange(name, weight) if rearrange else weight
                for chunk in stored.converted_chunks(types[name], threads):
                    advance(file.write(chunk.data))
        file.write(bytes(-file.tell() % gguf.ALIGNMENT))


def _string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    """Encode a metadata value, after its type id."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return struct.pack("<I", gguf.STRING) + _string(value)
    if isinstance(value, list) and value and not isinstance(value[0], str):
        value = np.array(value, _SCALAR_DTYPES[type(value[0])])
    if isinstance(value, list):
        return struct.pack("<IIQ", gguf.ARRAY, gguf.STRING, len(value)) + b"".join(map(_string, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", gguf.ARRAY, _VALUE_TYPES[value.dtype], len(value)) + value.tobytes()
    scalar: Array = np.array(value, _SCALAR_DTYPES[type(value)])
    return struct.pack("<I", _VALUE_TYPES[scalar.dtype]) + scalar.tobytes()
