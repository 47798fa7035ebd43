"""Replacing a file all at once, so that no reader sees half of it, even if the writer is killed."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

_SCRATCH_NAME = r"(?s)\..*\.[0-9a-f]{12}\.(?:partial|lock)"
_SCRATCH_NAME_CHARACTERS = 50
"""At four bytes each, they leave room for the suffix in a file name of 255 bytes."""
_ABANDONED_AFTER_SECONDS = 3600
_swept_folders: set[Path] = set()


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
        for name in filter(re.compile(_SCRATCH_NAME).fullmatch, os.listdir(folder)):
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
