"""The disk cache of compiled code. It is only ever a short cut: whatever goes wrong, the caller compiles."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

from shoal.system import atomic_path, cache_folder

MOST_BYTES = 256 << 20
_DIGEST_BYTES = 32
_SUFFIX = ".kernel"


class DiskCache:
    """Each entry is a digest of its key and its code, and then the code."""

    def __init__(self) -> None:
        self.folder = cache_folder()

    def read(self, key: str) -> bytes | None:
        try:
            with self._path(key).open("rb") as entry:
                digest, code = entry.read(_DIGEST_BYTES), entry.read(MOST_BYTES)
        except OSError:
            return None
        return code if digest == _digest(key, code) else None

    def write(self, key: str, code: bytes) -> None:
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_path(self._path(key), durable=False) as scratch:
                scratch.write_bytes(_digest(key, code) + code)
            if key.endswith("00"):  # keys are hashes, so this is one write in 256
                self.trim()

    def trim(self) -> None:
        """Remove the oldest entries while the cache is over its limit."""
        entries = sorted(
            ((path.stat(), path) for path in self.folder.glob(f"*{_SUFFIX}")), key=lambda e: -e[0].st_mtime
        )
        held = 0
        for status, path in entries:
            held += status.st_size
            if held > MOST_BYTES:
                path.unlink(missing_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / (key + _SUFFIX)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.blake2b(key.encode() + code, digest_size=_DIGEST_BYTES).digest()
