"""Where a node gets tensors: from those that were pushed to it, by content hash, and from shared folders."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from shoal.errors import ShoalError
from shoal.formats import weight_uri
from shoal.formats.files import PathLike, as_text, map_file, stored_size, view_array
from shoal.ir import Array
from shoal.mesh.transport.messages import Content
from shoal.system import atomic_path, cache_folder, release_pages
from shoal.system.process_limits import allow_open_files

MOST_BYTES = 32 << 30

_SHARE_OF_DISK = 0.25
_DIGEST = re.compile(r"[0-9a-f]{64}")
_DIGEST_OF_NOTHING = hashlib.sha256().hexdigest()
_SPARE_FILES = 1024


def bytes_of(array: Array) -> Array:
    return array.ravel().view(np.uint8)


def digest_of(array: Array) -> str:
    digest = hashlib.sha256(bytes_of(array).data).hexdigest()
    release_pages(array)
    return digest


class WeightCache:
    """A file for each tensor, named by its digest. Where none can be written, the tensor stays in memory.

    It holds those of one offer at a time. Their files are mapped, so another process may delete them.
    """

    def __init__(self) -> None:
        self._folder = cache_folder() / "weights"
        self._held: dict[str, Array] = {}
        self._missing: dict[str, int] = {}
        """The size of each tensor that is yet to be pushed."""

    def prepare(self, contents: Iterable[Content]) -> tuple[str, ...]:
        """Make room for these tensors, and return the digests of those that must be pushed."""
        sizes = {content.digest: stored_size(content.dtype, content.shape) for content in contents}
        if strays := [digest for digest in sizes if not _DIGEST.fullmatch(digest)]:
            raise ShoalError(f"{strays[0][:80]!r} is not a digest")
        # Each mapped tensor keeps a file open, and as many of the previous stage may still be loaded.
        allow_open_files(2 * len(sizes) + _SPARE_FILES)
        earlier = self._held | {_DIGEST_OF_NOTHING: np.empty(0, np.uint8)}
        found = {digest: earlier[digest] if digest in earlier else self._intact(digest) for digest in sizes}
        self._held = {digest: data for digest, data in found.items() if data is not None}
        self._missing = {digest: size for digest, size in sizes.items() if digest not in self._held}
        for digest in self._held:
            with contextlib.suppress(OSError):
                os.utime(self._folder / digest)
        with contextlib.suppress(OSError):
            self._trim(sizes)
        return tuple(self._missing)

    def put(self, digest: str, data: Array) -> None:
        if digest_of(data) != digest:
            raise ShoalError("a tensor does not match its digest")
        if self._missing.pop(digest, None) != data.nbytes:
            raise ShoalError("a tensor was pushed that was not asked for")
        self._held[digest] = bytes_of(data)
        with contextlib.suppress(OSError, ShoalError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_path(self._folder / digest, durable=False) as scratch:
                scratch.write_bytes(self._held[digest].data)
            self._held[digest] = self._mapped(digest)

    def get(self, content: Content) -> Array:
        if content.digest not in self._held:
            raise ShoalError(f"the tensor {content.digest} was never pushed")
        return view_array(self._held[content.digest].data, content.dtype, content.shape)

    def _intact(self, digest: str) -> Array | None:
        """A damaged file does not count, so it is pushed again."""
        with contextlib.suppress(ShoalError):
            if digest_of(found := self._mapped(digest)) == digest:
                return found
        return None

    def _trim(self, wanted: Mapping[str, int]) -> None:
        """Delete the files that were used longest ago, until the rest and these tensors are within limits."""
        room = min(MOST_BYTES, shutil.disk_usage(self._folder).total * _SHARE_OF_DISK) - sum(wanted.values())
        others = []
        for path in (path for path in self._folder.iterdir() if path.name not in wanted):
            with contextlib.suppress(FileNotFoundError):  # the nodes of one machine share the folder
                others.append((path.stat(), path))
        for status, path in sorted(others, key=lambda other: -other[0].st_mtime):
            if (room := room - status.st_size) < 0:
                path.unlink(missing_ok=True)

    def _mapped(self, digest: str) -> Array:
        return np.frombuffer(map_file(self._folder / digest), np.uint8)


class SharedFolders:
    """The folders in which a coordinator may name files. With None it may name any, as the same user can."""

    def __init__(self, folders: Sequence[PathLike] | None) -> None:
        self._folders = None if folders is None else [Path(os.path.realpath(as_text(x))) for x in folders]
        for folder in self._folders or ():
            if not folder.is_dir():
                raise ShoalError(f"cannot share {folder}: there is no such folder")

    def resolve(self, uri: str) -> Array:
        weight = weight_uri.resolve(uri, self._locate)
        return weight.converted(weight.runnable_format).array

    def _locate(self, path: str) -> str:
        """A relative path is looked for in each folder. Links are followed before the check."""
        if self._folders is None:
            return path
        found = [os.path.realpath(folder / path) for folder in self._folders if "\0" not in path]
        inside = [x for x in found if any(Path(x).is_relative_to(folder) for folder in self._folders)]
        if not inside:
            raise ShoalError(
                "it is outside the folders that this node shares: start the node with --share FOLDER"
            )
        return next(filter(os.path.exists, inside), inside[0])
