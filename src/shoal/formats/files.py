"""Opening and writing files, with errors that name the cause."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array, DType, TensorType
from shoal.ir.types import Checks, Mismatch
from shoal.system import atomic_path, copy_unchanged, release_pages, watched_contents

PathLike: TypeAlias = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"
_LEAST_RELEASED_BYTES = 1 << 20


def as_text(path: PathLike) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ShoalError(f"expected the path of a file, and got {type(path).__name__}")
    return os.fsdecode(path)


@contextlib.contextmanager
def error_context(prefix: str) -> Iterator[None]:
    """Begin the message of any ShoalError from this block with `prefix`."""
    try:
        yield
    except ShoalError as error:
        raise ShoalError(f"{prefix}: {error}") from error.__cause__


def map_file(path: PathLike, *, watch: bool = False) -> memoryview:
    """A file's bytes, read-only and paged in on use. The mapping lasts as long as any view of it.

    Views that outlive the load, as weights do, need `watch`, so that `require_unchanged` can check them.
    """
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise ShoalError("it is a folder, not a file")
        if not stat.S_ISREG(status.st_mode):
            raise ShoalError("it is not a regular file")
        if not status.st_size:
            raise ShoalError("the file is empty")
        with open(path, "rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ShoalError("it is a Git LFS pointer, not the file itself: run `git lfs pull`")
            if watch:
                return watched_contents(file)
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except FileNotFoundError:
        raise ShoalError("no such file") from None
    except (OSError, ValueError) as error:
        raise ShoalError(_reason(error)) from None


def stored_size(dtype: DType, shape: Sequence[int]) -> int:
    """The bytes of a tensor whose shape came from a file, and so may be anything."""
    try:
        Checks().well_formed(TensorType(dtype, tuple(shape)))
    except Mismatch as mismatch:
        raise ShoalError(str(mismatch)) from None
    return math.prod(shape) * dtype.itemsize


def view_array(data: memoryview, dtype: DType, shape: Sequence[int]) -> Array:
    """`data` as a read-only array, which may be unaligned. Only bools are read, to make each 0 or 1."""
    if len(data) != (size := stored_size(dtype, shape)):
        raise ShoalError(
            f"{TensorType(dtype, tuple(shape))} takes {size} bytes, and the file has {len(data)}"
        )
    array = np.frombuffer(data, np.uint8) != 0 if dtype is DType.bool else np.frombuffer(data, dtype.numpy)
    array.flags.writeable = False
    return array.reshape(shape)


def detached(array: Array) -> Array:
    """A read-only copy that no longer depends on the mapped file, whose pages are given back."""
    copy = copy_unchanged(array)
    copy.flags.writeable = False
    if array.nbytes >= _LEAST_RELEASED_BYTES:
        release_pages(array)
    return copy


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[Path]:
    """A scratch file that replaces `path` once it is whole, so mappings of the old file stay valid."""
    with error_context(f"cannot write {as_text(path)}"):
        try:
            if os.path.isdir(path or "."):
                raise ShoalError("it is a folder")
            if os.path.exists(path) and not os.path.isfile(path):
                raise ShoalError("it is not a regular file")
            with atomic_path(path) as scratch:
                scratch.touch()
                yield scratch
        except FileNotFoundError:
            raise ShoalError("its folder does not exist") from None
        except (OSError, ValueError) as error:
            raise ShoalError(_reason(error)) from None


def _reason(error: Exception) -> str:
    return error.strerror.lower() if isinstance(error, OSError) and error.strerror else str(error)
