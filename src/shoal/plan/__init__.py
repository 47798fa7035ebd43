"""The planner, which decides on which devices and machines each part of a graph runs.

Every `Session("auto")` imports this file, so it imports nothing else of the package.
"""

import numbers
from collections.abc import Mapping
from pathlib import Path

from shoal.errors import ShoalError
from shoal.ir.types import MAX_ELEMENTS
from shoal.system import cache_folder

ACCELERATOR = "accelerator"
"""The file-name prefix of the saved calibrations of accelerators, which `auto` may choose over the CPU."""


def calibration_folder() -> Path:
    return cache_folder() / "figures"


def accelerator_files() -> list[Path]:
    try:
        return sorted(calibration_folder().glob(f"{ACCELERATOR}-*.json"))
    except OSError:
        return []


def checked_sizes(sizes: Mapping[str, int] | None) -> dict[str, int]:
    """Validate the hints for dynamic sizes that a user passed, and return them as plain integers."""
    if not isinstance(sizes, Mapping | None):
        raise ShoalError(f"sizes must be a dict of dynamic sizes by name, and it is {sizes!r}")
    for name, size in (sizes or {}).items():
        if not isinstance(size, numbers.Integral) or not 0 <= int(size) <= MAX_ELEMENTS:
            raise ShoalError(f"the size {name!r} must be a whole number from 0 to 2**48, and it is {size!r}")
    return {name: int(size) for name, size in (sizes or {}).items()}
