"""What kind of machine this is."""

import os
import platform
import sys


def platform_name() -> str:
    """Such as `Linux x86_64`."""
    return f"{platform.system()} {platform.machine()}"


def is_64_bit_posix() -> bool:
    return os.name == "posix" and sys.maxsize > 2**32
