"""Atomic file replacement: no reader sees a half-written file, even if the writer is killed."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

_TEMP_NAME_PATTERN = r"(?s)\..*\.[0-9a-f]{12}\.(?:partial|lock)"
_MAX_PREFIX_CHARACTERS = 50
"""A temporary file's name begins with at most this many characters of its target's name. At four bytes a
character, that leaves room for the suffix within the 255-byte limit on file names."""
_ABANDONED_AFTER_SECONDS = 3600
_swept_folders: set[Path] = set()


@contextlib.contextmanager
def atomic_path(
    path: str | os.PathLike[str], *, durable: bool = True, private: bool = False
) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has written it and ended without error.

    If `path` is a symbolic link, its target is replaced. When an old file exists, the new one takes its
    permissions, and until then only the owner can open it. A `private` file stays readable by its owner
    alone. A `durable` file is synced to disk, so that it survives a power cut.
    """
    target = Path(os.path.realpath(path))
    prefix = f".{target.name[:_MAX_PREFIX_CHARACTERS]}"
    # Writes that are not durable clean a folder only once per process: listing a cache of thousands of
    # files for each new entry would cost more than the write.
    if durable or target.parent not in _swept_folders:
        _remove_abandoned_temps(target.parent, prefix)
        _swept_folders.add(target.parent)
    with _locked_temp_path(target.parent, prefix) as temp:
        if private or target.exists():
            temp.touch(0o600, exist_ok=False)
        yield temp
        with temp.open("rb") as written:
            if not private:
                _copy_permissions(target, temp)
            if durable:
                os.fsync(written.fileno())
        temp.replace(target)


@contextlib.contextmanager
def _locked_temp_path(folder: Path, prefix: str) -> Iterator[Path]:
    """Yield an unused temporary path, whose lock file stays locked until the block or the process ends.

    The lock is a separate file because on SMB a locked file cannot be written through another descriptor.
    """
    while True:
        lock = folder / f"{prefix}.{os.urandom(6).hex()}.lock"
        descriptor = os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # On a file system without locks, the clean-up fails to lock too, and so leaves these files alone.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if lock.exists():  # another writer's clean-up may have deleted the file before it was locked
                yield lock.with_suffix(".partial")
                return
        finally:
            _remove_temp_files(lock)
            os.close(descriptor)


def _remove_abandoned_temps(folder: Path, prefix: str) -> None:
    """Delete the temporary files that killed writers left in a folder, which are those that nobody locks.

    A file whose name lacks `prefix` belongs to another target. It must also be over an hour old, since some
    network file systems do not show other machines' locks.
    """
    with contextlib.suppress(OSError):
        for name in filter(re.compile(_TEMP_NAME_PATTERN).fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                age = time.time() - (folder / name).lstat().st_mtime
                if name.startswith(prefix) or age > _ABANDONED_AFTER_SECONDS:
                    if (lock := (folder / name).with_suffix(".lock")).is_file():
                        fcntl.flock(stack.enter_context(lock.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
                    _remove_temp_files(lock)


def _remove_temp_files(lock: Path) -> None:
    for path in (lock.with_suffix(".partial"), lock):
        with contextlib.suppress(OSError):
            path.unlink()


def _copy_permissions(old: Path, new: Path) -> None:
    """Give the file `new` the owner, group, mode and ACL of the file `old`, as far as the system allows."""
    with contextlib.suppress(OSError):  # the old file may be missing, or its file system lack permissions
        status = old.stat()
        import shutil

        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
        if hasattr(os, "removexattr"):
            with contextlib.suppress(OSError):
                os.removexattr(new, "system.posix_acl_access")  # drop the ACL inherited from the folder
        if new.stat().st_gid == status.st_gid:
            shutil.copystat(old, new)
            os.utime(new)
        else:  # the group differs, so "group" and "other" get only the permissions that both had
            common_bits = status.st_mode >> 3 & status.st_mode & 0o7
            new.chmod(status.st_mode & 0o700 | common_bits << 3 | common_bits)
