"""Identifies the host's operating system and CPU architecture."""

import os
import platform
import sys


def platform_name() -> str:
    """The operating system and the CPU architecture, such as `Linux x86_64`."""
    return f"{platform.system()} {platform.machine()}"


def is_64_bit_posix() -> bool:
    return os.name == "posix" and sys.maxsize > 2**32
