"""Arrays that are needed once more and then seldom, kept on disk and not in memory."""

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
    """Read-only copies, mapped from one file that has no name and goes when they do. Raises OSError."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    places = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for array in arrays:
            places.append((array.shape, array.dtype, file.tell()))
            file.write(array.reshape(-1).view(np.uint8).data)
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if places else b""
    return [np.ndarray(shape, dtype, mapping, start) for shape, dtype, start in places]
