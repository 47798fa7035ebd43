"""Detects arrays whose contents cannot change, so that results computed from them can be cached."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.system.mapped_files import FileCopy, WatchedMapping, base_buffer


def is_immutable(array: NDArray[Any]) -> bool:
    """Whether an array is a view of `bytes`, of a file from `watched_contents`, or of a read-only array.

    An array that owns its memory never counts, because its holder can make it writeable again.
    """
    base = array.base
    if isinstance(base, np.ndarray) and base.flags.owndata:
        return not (array.flags.writeable or base.flags.writeable)
    return isinstance(base_buffer(array), bytes | FileCopy | WatchedMapping)
