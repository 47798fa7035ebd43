"""Spills rarely used arrays to a temporary file, so that they need not stay in memory."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64


def spilled(arrays: Iterable[NDArray[Any]], folder: Path) -> list[NDArray[Any]]:
    """Write arrays to one unnamed file in `folder`, and return read-only copies that are mapped from it.

    The file is deleted with the last of the copies. A failure to write raises OSError.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    layouts = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for array in arrays:
            layouts.append((array.shape, array.dtype, file.tell()))
            file.write(array.reshape(-1).view(np.uint8).data)
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if layouts else b""
    return [np.ndarray(shape, dtype, mapping, offset) for shape, dtype, offset in layouts]
