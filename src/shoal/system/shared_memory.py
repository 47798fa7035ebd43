"""Memory that ranks on one Linux host share. It has no name in any folder, so it ends with its last user."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import mmap
import os
import secrets
from pathlib import Path

import numpy as np

from shoal.errors import ShoalError
from shoal.system.memory import require_memory

_PREFIX = "shoal-mesh-"


@functools.cache
def host_identity() -> str:
    """Equal for processes that can share memory, or empty. A container is a host of its own."""
    with contextlib.suppress(OSError):
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net", "user")]
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        if hasattr(os, "memfd_create"):
            return hashlib.sha256(f"{boot}{spaces}{os.getuid()}".encode()).hexdigest()[:16]
    return ""


class SharedMemory:
    def __init__(self, descriptor: int, secret: str) -> None:
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self.secret, self.handle = secret, (os.getpid(), descriptor, secret)
        """With the `handle`, another process can `attach`."""
        try:
            self.bytes = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        except BaseException:
            self._file.close()
            raise

    @classmethod
    def create(cls, size: int) -> SharedMemory:
        """Zeros. The size is sealed, so that no rank can take pages from under another."""
        require_memory(size, "what the ranks share")
        if not host_identity():
            raise ShoalError("ranks can share memory only on Linux")
        secret = secrets.token_hex(16)
        try:
            descriptor = os.memfd_create(_PREFIX + secret, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            with contextlib.ExitStack() as undo:
                undo.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
                undo.pop_all()
            return cls(descriptor, secret)
        except (OSError, ValueError) as error:
            raise ShoalError(f"cannot make shared memory: {error}") from None

    @classmethod
    def attach(cls, process: int, descriptor: int, secret: str) -> SharedMemory:
        """A handle comes from another rank, so nothing is opened until it is known to be a mesh's."""
        try:
            found = os.open(f"/proc/{process}/fd/{descriptor}", os.O_PATH | os.O_CLOEXEC)
            try:
                if os.readlink(path := f"/proc/self/fd/{found}") != f"/memfd:{_PREFIX}{secret} (deleted)":
                    raise ShoalError("cannot share memory: the handle is not of a mesh on this host")
                return cls(os.open(path, os.O_RDWR | os.O_CLOEXEC), secret)
            finally:
                os.close(found)
        except (OSError, AttributeError) as error:  # other systems have no O_PATH
            raise ShoalError(f"cannot share memory: {error}") from None

    def __del__(self) -> None:
        self._file.close()
