"""The disk cache of compiled kernels. Any error is treated as a cache miss, so the caller just compiles."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

from shoal.system import atomic_path, cache_folder

MAX_CACHE_BYTES = 256 << 20
_DIGEST_BYTES = 32
_SUFFIX = ".kernel"


class DiskCache:
    """One file per key. A file holds a checksum of the key and the code, followed by the code."""

    def __init__(self) -> None:
        self.folder = cache_folder()

    def read(self, key: str) -> bytes | None:
        try:
            with self._path(key).open("rb") as entry:
                digest, code = entry.read(_DIGEST_BYTES), entry.read(MAX_CACHE_BYTES)
        except OSError:
            return None
        return code if digest == _digest(key, code) else None

    def write(self, key: str, code: bytes) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_path(self._path(key), durable=False) as temp:
                temp.write_bytes(_digest(key, code) + code)
            if key.endswith("00"):  # keys end in a hex digest, so one write in 256 trims the cache
                self.trim()

    def trim(self) -> None:
        """Delete the oldest entries until the cache is within `MAX_CACHE_BYTES`."""
        entries = [(path.stat(), path) for path in self.folder.glob(f"*{_SUFFIX}")]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += status.st_size
            if total > MAX_CACHE_BYTES:
                path.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / (key + _SUFFIX)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.blake2b(key.encode() + code, digest_size=_DIGEST_BYTES).digest()
