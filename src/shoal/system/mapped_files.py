"""Files that are mapped into memory: noticing that one has changed, and giving its pages back."""

import contextlib
import ctypes
import mmap
import os
import re
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shoal.errors import ShoalError

MOST_COPIED_BYTES = 1 << 20


class _WatchedMapping(mmap.mmap):
    """A read-only mapping that can tell whether its file has since been written to."""

    path: str
    descriptor: int
    version: tuple[int, ...]


class _Copy(bytearray):
    """Unlike its base class, it can be referred to weakly."""


_mappings: weakref.WeakValueDictionary[tuple[int, ...], _WatchedMapping] = weakref.WeakValueDictionary()
_copies: weakref.WeakValueDictionary[tuple[int, ...], _Copy] = weakref.WeakValueDictionary()


def watched_contents(file: BinaryIO) -> memoryview:
    """A file's bytes, read-only and shared by all who load this version of it. See `require_unchanged`.

    A small file is copied: that costs little, and it can be written twice within one tick of a file's clock.
    """
    version = _file_version(file.fileno())
    if file.seek(0, os.SEEK_END) <= MOST_COPIED_BYTES:
        file.seek(0)
        copy, shared = _Copy(file.read()), _copies.get(version)
        if shared is None or shared != copy:
            shared = _copies[version] = copy
        return memoryview(shared).toreadonly()
    if (mapping := _mappings.get(version)) is None:
        mapping = _WatchedMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.path, mapping.descriptor, mapping.version = file.name, os.dup(file.fileno()), version
        weakref.finalize(mapping, os.close, mapping.descriptor).atexit = False
        _mappings[version] = mapping
    return memoryview(mapping)


def require_unchanged(arrays: Iterable[NDArray[Any]]) -> None:
    """Refuse views of a file that was rewritten or truncated: reading them gives other values, or SIGBUS."""
    for mapping in {owner for owner in map(_owner, arrays) if isinstance(owner, _WatchedMapping)}:
        if _file_version(mapping.descriptor) != mapping.version:
            raise ShoalError(
                f"{mapping.path} was changed in place after weights were mapped from it: load it again. "
                "To update a file that is in use, write a new one and rename it over the old"
            )


def copy_unchanged(array: NDArray[Any], dtype: Any = None) -> NDArray[Any]:
    """A row-major copy of an array that may view a mapped file, with the values that it was loaded with."""
    require_unchanged([array])
    copy = np.array(array, dtype, order="C")
    require_unchanged([array])
    return copy


def release_pages(array: NDArray[Any]) -> None:
    """If `array` views a mapped file, give the file's pages back. Reading them again maps them in again."""
    if isinstance(owner := _owner(array), mmap.mmap) and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)


def _owner(view: Any) -> object:
    """The buffer at the end of a chain of views, or None for an array's own memory."""
    while isinstance(view, np.ndarray | memoryview):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    return view


def _file_version(descriptor: int) -> tuple[int, ...]:
    """It leaves out the change time, which a rename or an unlink moves without touching the contents."""
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def release_library(name: str) -> None:
    """On Linux, give back the pages of a shared library that are still exactly as in its file."""
    with contextlib.suppress(OSError):
        fields = r"\n(?:[A-Z].*\n)*?"
        regions = rf"^(\w+)-(\w+) r-.p .*/{re.escape(name)}{fields}Anonymous: +0 kB{fields}Swap: +0 kB"
        for start, end in re.findall(
            regions, Path("/proc/self/smaps").read_text(errors="replace"), re.MULTILINE
        ):
            address, size = ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(end, 16) - int(start, 16))
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
