"""Files of inputs and outputs: .npy, .npz, .safetensors and JSON. Nothing is ever unpickled."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from shoal.errors import ShoalError
from shoal.formats import safetensors
from shoal.formats.files import PathLike, as_text, detached, error_context, map_file, writing
from shoal.ir import Array, DType, Scalar
from shoal.ir.dtypes import as_array
from shoal.system import require_memory

Numbers: TypeAlias = Array | list[Any] | Scalar
"""JSON has no dtypes, so its numbers stay as they are until a Program converts them to an input's."""

SUFFIXES = (".npy", ".npz", ".safetensors", ".json")


def read_arrays(path: PathLike, wanted: str = "") -> dict[str, Numbers] | Numbers:
    """The named arrays in a file, or its one unnamed array. The content decides the format.

    If a safetensors file has a tensor named `wanted`, the others are left out, whatever their dtypes.
    """
    with error_context(f"cannot read {as_text(path)}"):
        data = map_file(path)
        if safetensors.recognizes(data):
            tensors = safetensors.Tensors(data)
            names = [wanted] if wanted and wanted in tensors else list(tensors)
            return {name: detached(tensors[name]) for name in names}
        is_numpy = bytes(data[:6]).startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06"))
        found = _read_numpy(path) if is_numpy else _read_json(data)
        if isinstance(found, dict):
            return {name: _checked(each, repr(name)) for name, each in found.items()}
        return _checked(found, "it")


def write_arrays(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Write in the format that the suffix names. Only safetensors has bfloat16: the others get float32."""
    suffix = Path(as_text(path)).suffix.lower()
    if suffix == ".safetensors":
        safetensors.write(path, arrays)
        return
    plain = {
        name: x.astype(np.float32) if x.dtype.name == DType.bfloat16 else x for name, x in arrays.items()
    }
    with writing(path) as scratch, scratch.open("wb") as file:
        if suffix == ".json":
            file.write(json.dumps({name: array.tolist() for name, array in plain.items()}).encode() + b"\n")
        elif suffix == ".npz":
            with zipfile.ZipFile(file, "w") as archive:  # np.savez would take some names for its options
                for name, array in plain.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
        elif suffix != ".npy":
            raise ShoalError(f"the name must end in one of {', '.join(SUFFIXES)}")
        elif len(plain) != 1:
            raise ShoalError(f"a .npy file holds one array, and there are {len(plain)}: use .npz")
        else:
            np.save(file, next(iter(plain.values())), allow_pickle=False)


def _read_numpy(path: PathLike) -> Any:
    try:
        with open(path, "rb") as file:
            found = np.load(file, allow_pickle=False)
            if isinstance(found, np.ndarray):
                return found
            require_memory(sum(member.file_size for member in found.zip.infolist()), "unpacking it")
            return dict(found)
    except ShoalError:
        raise
    except Exception as error:  # NumPy lets through whatever its parser and the decompressors raise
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
    """JSON has one kind of number, so 3.0 will do for an integer."""
    number = float(text)
    is_negative_zero = number == 0 and text.startswith("-")
    return int(number) if number.is_integer() and abs(number) < 2**53 and not is_negative_zero else number


def _checked(found: Any, what: str) -> Numbers:
    array = as_array(found, None, what)
    result: Numbers = array if isinstance(found, np.ndarray) else found
    return result
