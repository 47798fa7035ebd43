"""Telling which arrays keep their elements for as long as they live."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.system.mapped_files import _Copy, _owner, _WatchedMapping


def is_immutable(array: NDArray[Any]) -> bool:
    """Whether it views bytes, a watched file or a read-only array. Its own memory could be made writeable."""
    base = array.base
    if isinstance(base, np.ndarray) and base.flags.owndata:
        return not (array.flags.writeable or base.flags.writeable)
    return isinstance(_owner(array), bytes | _Copy | _WatchedMapping)
