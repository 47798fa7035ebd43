"""Reading and writing a model's input and output arrays as .npy, .npz, .safetensors or JSON.

Nothing is ever unpickled.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from shoal.errors import ShoalError
from shoal.formats import safetensors
from shoal.formats.file_io import PathLike, atomic_write, detached_copy, error_context, map_file, path_str
from shoal.ir import Array, Scalar
from shoal.ir.dtypes import as_array
from shoal.system import require_memory

ArrayLike: TypeAlias = Array | list[Any] | Scalar
"""JSON has no dtypes, so its values stay Python numbers until a Program casts them to the input's dtype."""

SUFFIXES = (".npy", ".npz", ".safetensors", ".json")


def read_arrays(path: PathLike, only: str = "") -> dict[str, ArrayLike] | ArrayLike:
    """Read a file's arrays as a dict by name, or its one unnamed array. The content decides the format.

    If a safetensors file has a tensor named `only`, the others are skipped, so their dtypes need not be
    supported.
    """
    with error_context(f"cannot read {path_str(path)}"):
        data = map_file(path)
        if safetensors.recognizes(data):
            tensors = safetensors.SafetensorsFile(data)
            names = [only] if only and only in tensors else list(tensors)
            return {name: detached_copy(tensors[name]) for name in names}
        is_numpy = bytes(data[:6]).startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06"))
        contents = _read_numpy(path) if is_numpy else _read_json(data)
        if isinstance(contents, dict):
            return {name: _validated(value, repr(name)) for name, value in contents.items()}
        return _validated(contents, "it")


def write_arrays(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Write arrays in the format that the suffix names.

    Only safetensors can store bfloat16, so the other formats get float32 in its place.
    """
    suffix = Path(path_str(path)).suffix.lower()
    if suffix == ".safetensors":
        safetensors.write(path, arrays)
        return
    arrays = {name: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for name, x in arrays.items()}
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        if suffix == ".json":
            file.write(json.dumps({name: array.tolist() for name, array in arrays.items()}).encode() + b"\n")
        elif suffix == ".npz":
            # np.savez would mistake an array named "file" or "allow_pickle" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
        elif suffix != ".npy":
            raise ShoalError(f"the name must end in one of {', '.join(SUFFIXES)}")
        elif len(arrays) != 1:
            raise ShoalError(f"a .npy file holds one array, and there are {len(arrays)}: use .npz")
        else:
            np.save(file, next(iter(arrays.values())), allow_pickle=False)


def _read_numpy(path: PathLike) -> Any:
    try:
        with open(path, "rb") as file:
            contents = np.load(file, allow_pickle=False)
            if isinstance(contents, np.ndarray):
                return contents
            require_memory(sum(member.file_size for member in contents.zip.infolist()), "unpacking it")
            return dict(contents)
    except ShoalError:
        raise
    except Exception as error:  # np.load passes on any exception of its parser or of a decompressor
        if "allow_pickle" in str(error):
            raise ShoalError("it holds pickled Python objects, which are never loaded") from None
        raise ShoalError(f"the file is cut short or corrupt: {error}") from None


def _read_json(data: memoryview) -> Any:
    require_memory(len(data) * 16, "reading it as JSON")
    try:
        return json.loads(bytes(data), parse_float=_json_number)
    except (ValueError, RecursionError) as error:
        detail = f": {error}" if isinstance(error, json.JSONDecodeError) else ""
        raise ShoalError(f"it is not .npy, .npz, .safetensors or valid JSON{detail}") from None


def _json_number(text: str) -> float:
    """Parse a JSON float, returning an int if it is whole, so that 3.0 is accepted for an integer input."""
    number = float(text)
    is_negative_zero = number == 0 and text.startswith("-")
    return int(number) if number.is_integer() and abs(number) < 2**53 and not is_negative_zero else number


def _validated(value: ArrayLike, what: str) -> ArrayLike:
    """Check that a value is a numeric array. Values from JSON are returned as they are, without a dtype."""
    array = as_array(value, None, what)
    return array if isinstance(value, np.ndarray) else value
