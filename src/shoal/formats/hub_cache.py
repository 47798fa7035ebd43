"""Finding files in the hub's local cache.

Only `huggingface_hub` knows the cache's layout, and importing it takes longer than mapping a model. So its
answers are recorded, and used again for as long as nothing in the repository's folder has changed.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shoal.system import atomic_path, cache_folder


class HubFile(NamedTuple):
    repository: str
    """`owner/repo`, after `datasets/` or `spaces/` unless it is a model."""
    revision: str
    path: str


@dataclass
class _Record:
    """What is known of one repository. Files are keyed as `revision:path`, and no revision has a colon."""

    paths: dict[str, str] = field(default_factory=dict)
    fingerprint: str = ""
    """That of the cache when the client gave `paths`."""
    absent: list[str] = field(default_factory=list)
    """Files that a commit lacks, which never changes."""


def client_arguments(file: HubFile) -> dict[str, Any]:
    """The keywords that name a file to `huggingface_hub`."""
    kind, _, rest = file.repository.partition("/")
    is_model = kind not in ("datasets", "spaces")
    return {
        "repo_id": file.repository if is_model else rest,
        "repo_type": "model" if is_model else kind.removesuffix("s"),
        "revision": file.revision,
        "filename": file.path,
        "cache_dir": _hub_folder(),
    }


def find(file: HubFile) -> Path | None:
    """The local path of a file, if it is cached. This never uses the network."""
    record, key = _read(file.repository), _key(file)
    if key not in record.paths or record.fingerprint != _fingerprint(record):
        found = {
            x: _ask_client(HubFile(file.repository, *x.partition(":")[::2])) for x in {key, *record.paths}
        }
        record.paths = {x: path for x, path in found.items() if isinstance(path, str)}
        record.fingerprint = _fingerprint(record)
        if record.paths:
            _write(file.repository, record)
    return Path(record.paths[key]) if key in record.paths else None


def is_absent(file: HubFile) -> bool:
    """Whether the hub has told Shoal, or another user of its cache, that a commit lacks this file."""
    if _key(file) in _read(file.repository).absent:
        return True
    # Any answer besides a path or None is the client's mark for a file that is known not to exist.
    if absent := not isinstance(_ask_client(file), str | None):
        record_absent(file)
    return absent


def record_absent(file: HubFile) -> None:
    find(file)  # the client may have noted the absence too, which changes the fingerprint
    record = _read(file.repository)
    record.absent.append(_key(file))
    _write(file.repository, record)


def _ask_client(file: HubFile) -> object:
    from huggingface_hub import try_to_load_from_cache

    try:
        return try_to_load_from_cache(**client_arguments(file))
    except (OSError, ValueError):  # a download meets the same fault, and reports it
        return None


def _key(file: HubFile) -> str:
    return f"{file.revision}:{file.path}"


def _hub_folder() -> Path:
    """The cache's place, from the environment variables that `huggingface_hub` documents."""
    home = os.environ.get(
        "HF_HOME", os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    )
    folder = os.environ.get(
        "HF_HUB_CACHE", os.environ.get("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub"))
    )
    return Path(os.path.expandvars(os.path.expanduser(folder))).absolute()


def _fingerprint(record: _Record) -> str:
    """A digest of the names and times of all files in the cache's top folders that hold a recorded path."""
    root, files = _hub_folder(), []
    for top in {os.path.relpath(path, root).partition(os.sep)[0] for path in record.paths.values()}:
        for folder, _, names in os.walk(root / top):
            for path in (os.path.join(folder, name) for name in names):
                with contextlib.suppress(OSError):
                    files.append((path, os.stat(path).st_mtime_ns))
    return hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()


def _record_path(repository: str) -> Path:
    name = hashlib.sha256(os.fsencode(_hub_folder() / repository)).hexdigest()
    return cache_folder() / "hub" / f"{name}.json"


def _read(repository: str) -> _Record:
    """Checked without msgspec, whose import would slow the start of every model."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        match json.loads(_record_path(repository).read_bytes()):
            case {"paths": dict(paths), "fingerprint": str(fingerprint), "absent": list(absent)}:
                if all(isinstance(path, str) for path in paths.values()):
                    return _Record(paths, fingerprint, absent)
    return _Record()


def _write(repository: str, record: _Record) -> None:
    with contextlib.suppress(OSError):  # without a record, the client is asked each time
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        (path := _record_path(repository)).parent.mkdir(exist_ok=True)
        with atomic_path(path, durable=False) as scratch:
            scratch.write_text(json.dumps(vars(record)))
