"""What this machine grants the process: cores, memory, mapped files and safe writes to disk."""

import contextlib
import ctypes
import fcntl
import functools
import gc
import math
import mmap
import os
import re
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shoal.errors import ShoalError

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
MOST_COPIED_BYTES = 1 << 20

_SCRATCH_NAME = re.compile(r"\..*\.[0-9a-f]{12}\.(?:partial|lock)", re.DOTALL)
_SCRATCH_NAME_CHARACTERS = 50
"""At four bytes each, they leave room for the suffix in a file name of 255 bytes."""
_ABANDONED_AFTER_SECONDS = 3600
_swept_folders: set[Path] = set()


def usable_cores() -> int:
    """The cores that the affinity mask and any cgroup quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and min(quota) > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


@functools.cache
def usable_memory() -> int:
    """Bytes of physical memory, or the cgroup's limit where that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def require_memory(size: int, purpose: str) -> None:
    """Refuse an allocation that cannot fit, before the operating system kills the process for it."""
    if size > usable_memory():
        raise ShoalError(
            f"{purpose} needs {format_bytes(size)} of memory, "
            f"and this machine has {format_bytes(usable_memory())}"
        )


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.4g} PiB"


def cache_folder() -> Path:
    """Where Shoal keeps what it can make again. It may not exist yet."""
    if chosen := os.environ.get("SHOAL_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("shoal")


@contextlib.contextmanager
def atomic_path(
    path: str | os.PathLike[str], *, durable: bool = True, private: bool = False
) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has filled it and ended without error.

    A symbolic link is followed. The new file takes the permissions of the old one, and until then only its
    owner can open it; a `private` file stays that way. A `durable` file also survives a power cut.
    """
    target = Path(os.path.realpath(path))
    prefix = f".{target.name[:_SCRATCH_NAME_CHARACTERS]}"
    # Listing a cache of thousands of files for each new entry would cost more than the writes.
    if durable or target.parent not in _swept_folders:
        _remove_abandoned_scratch(target.parent, prefix)
        _swept_folders.add(target.parent)
    with _locked_scratch(target.parent, prefix) as scratch:
        if private or target.exists():
            scratch.touch(0o600, exist_ok=False)
        yield scratch
        with scratch.open("rb") as written:
            if not private:
                _copy_permissions(target, scratch)
            if durable:
                os.fsync(written.fileno())
        scratch.replace(target)


@contextlib.contextmanager
def _locked_scratch(folder: Path, prefix: str) -> Iterator[Path]:
    """An unused path, beside a lock file that stays locked until the block ends or the process dies.

    The lock has a file of its own because on SMB a locked file cannot be written through another descriptor.
    """
    while True:
        lock = folder / f"{prefix}.{os.urandom(6).hex()}.lock"
        descriptor = os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with contextlib.suppress(OSError):  # where there are no locks, nothing is taken for abandoned
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if lock.exists():  # another writer may have swept it away before it was locked
                yield lock.with_suffix(".partial")
                return
        finally:
            _remove_scratch(lock)
            os.close(descriptor)


def _remove_abandoned_scratch(folder: Path, prefix: str) -> None:
    """Delete the scratch files of writers that were killed.

    Those of other targets must also be old, since some network file systems hide other machines' locks.
    """
    with contextlib.suppress(OSError):
        for name in filter(_SCRATCH_NAME.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError), contextlib.ExitStack() as held:
                age = time.time() - (folder / name).lstat().st_mtime
                if name.startswith(prefix) or age > _ABANDONED_AFTER_SECONDS:
                    if (lock := (folder / name).with_suffix(".lock")).is_file():
                        fcntl.flock(held.enter_context(lock.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
                    _remove_scratch(lock)


def _remove_scratch(lock: Path) -> None:
    for path in (lock.with_suffix(".partial"), lock):
        with contextlib.suppress(OSError):
            path.unlink()


def _copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the owner, group, mode and access list of `old`, as far as the system allows."""
    with contextlib.suppress(OSError):  # there is no old file, or its file system has no permissions
        status = old.stat()
        import shutil

        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
        if hasattr(os, "removexattr"):
            with contextlib.suppress(OSError):
                os.removexattr(new, "system.posix_acl_access")  # inherited from the folder
        if new.stat().st_gid == status.st_gid:
            shutil.copystat(old, new)
            os.utime(new)
        else:  # the new group and all other users get only what both had
            shared = status.st_mode >> 3 & status.st_mode & 0o7
            new.chmod(status.st_mode & 0o700 | shared << 3 | shared)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Passes make many small objects, and Python's collector would spend a third of the time walking them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _WatchedMapping(mmap.mmap):
    """A read-only mapping that can tell whether its file has since been written to."""

    path: str
    descriptor: int
    version: tuple[int, ...]


class _Copy(bytearray):
    """Unlike its base class, it can be referred to weakly."""


_mappings: weakref.WeakValueDictionary[tuple[int, ...], _WatchedMapping] = weakref.WeakValueDictionary()
_copies: weakref.WeakValueDictionary[tuple[int, ...], _Copy] = weakref.WeakValueDictionary()


def watched_contents(file: BinaryIO) -> memoryview:
    """A file's bytes, read-only and shared by all who load this version of it. See `require_unchanged`.

    A small file is copied: that costs little, and it can be written twice within one tick of a file's clock.
    """
    version = _file_version(file.fileno())
    if file.seek(0, os.SEEK_END) <= MOST_COPIED_BYTES:
        file.seek(0)
        copy, shared = _Copy(file.read()), _copies.get(version)
        if shared is None or shared != copy:
            shared = _copies[version] = copy
        return memoryview(shared).toreadonly()
    if (mapping := _mappings.get(version)) is None:
        mapping = _WatchedMapping(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.path, mapping.descriptor, mapping.version = file.name, os.dup(file.fileno()), version
        weakref.finalize(mapping, os.close, mapping.descriptor).atexit = False
        _mappings[version] = mapping
    return memoryview(mapping)


def require_unchanged(arrays: Iterable[NDArray[Any]]) -> None:
    """Refuse views of a file that was rewritten or truncated: reading them gives other values, or SIGBUS."""
    for mapping in {owner for owner in map(_owner, arrays) if isinstance(owner, _WatchedMapping)}:
        if _file_version(mapping.descriptor) != mapping.version:
            raise ShoalError(
                f"{mapping.path} was changed in place after weights were mapped from it: load it again. "
                "To update a file that is in use, write a new one and rename it over the old"
            )


def copy_unchanged(array: NDArray[Any], dtype: Any = None) -> NDArray[Any]:
    """A row-major copy of an array that may view a mapped file, with the values that it was loaded with."""
    require_unchanged([array])
    copy = np.array(array, dtype, order="C")
    require_unchanged([array])
    return copy


def release_pages(array: NDArray[Any]) -> None:
    """If `array` views a mapped file, give the file's pages back. Reading them again maps them in again."""
    if isinstance(owner := _owner(array), mmap.mmap) and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)


def _owner(view: Any) -> object:
    """The buffer at the end of a chain of views, or None for an array's own memory."""
    while isinstance(view, np.ndarray | memoryview):
        view = view.base if isinstance(view, np.ndarray) else view.obj
    return view


def _file_version(descriptor: int) -> tuple[int, ...]:
    """It leaves out the change time, which a rename or an unlink moves without touching the contents."""
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def release_library(name: str) -> None:
    """On Linux, give back the pages of a shared library that are still exactly as in its file."""
    with contextlib.suppress(OSError):
        fields = r"\n(?:[A-Z].*\n)*?"
        regions = rf"^(\w+)-(\w+) r-.p .*/{re.escape(name)}{fields}Anonymous: +0 kB{fields}Swap: +0 kB"
        for start, end in re.findall(
            regions, Path("/proc/self/smaps").read_text(errors="replace"), re.MULTILINE
        ):
            address, size = ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(end, 16) - int(start, 16))
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in either version of the hierarchy."""
    try:
        lines = CGROUP_MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / part for part in (path, *path.parents))


def _numbers(path: Path) -> list[int]:
    """The integers in a cgroup file; none if it is missing or says `max`."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
