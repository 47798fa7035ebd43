"""Looking up files in the Hugging Face hub's local cache, without using the network.

The cache's layout is private to `huggingface_hub`, so every answer comes from its public functions. Importing
it takes longer than mapping a model, so Shoal keeps the answers in an index per repository, and reuses them
until a file in the repository's cache folder changes.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shoal.system import atomic_path, cache_folder

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo


class HubFile(NamedTuple):
    repository: str
    """The repository is `owner/repo` for a model, and otherwise has the prefix `datasets/` or `spaces/`."""
    revision: str
    path: str


class CachedFile(NamedTuple):
    path: Path
    commit: str | None
    """The commit that the file came from, or None if `huggingface_hub` cannot scan its repository."""


@dataclass
class _Index:
    """The saved answers for one repository. A file's key is `revision:path`, and no revision has a colon."""

    paths: dict[str, str] = field(default_factory=dict)
    """The local path of each cached hub file, keyed by its revision and its path in the repository."""
    commits: dict[str, str] = field(default_factory=dict)
    """The commit of each local path."""
    folder: str = ""
    """The repository's folder in the hub's cache."""
    fingerprint: str = ""
    """The fingerprint that the folder had when `paths` was filled in."""
    absent: list[str] = field(default_factory=list)
    """The keys of files that a commit lacks. Commits are immutable, so these never go stale."""
    listings: dict[str, list[str]] = field(default_factory=dict)
    """The paths of the repository's files at each revision, as the hub last listed them."""


def client_arguments(file: HubFile) -> dict[str, Any]:
    """Return the keyword arguments that identify a file to `huggingface_hub`'s functions."""
    kind, _, rest = file.repository.partition("/")
    is_model = kind not in ("datasets", "spaces")
    return {
        "repo_id": file.repository if is_model else rest,
        "repo_type": "model" if is_model else kind.removesuffix("s"),
        "revision": file.revision,
        "filename": file.path,
        "cache_dir": _cache_root(),
    }


def find(file: HubFile) -> CachedFile | None:
    """Return a file's local path and commit, or None if it is not cached."""
    index, key = _read_index(file.repository), _key(file)
    if key not in index.paths or index.fingerprint != _fingerprint(index.folder):
        answers = {x: _lookup(HubFile(file.repository, *x.partition(":")[::2])) for x in {key, *index.paths}}
        index.paths = {x: path for x, path in answers.items() if isinstance(path, str)}
        for path in {*index.paths.values()} - index.commits.keys():
            if scanned := _scan_for(path):
                index.folder, index.commits[path] = scanned
        if index.folder:  # without a folder to watch, the answers cannot be reused
            index.fingerprint = _fingerprint(index.folder)
            _write_index(file.repository, index)
    return CachedFile(Path(local), index.commits.get(local)) if (local := index.paths.get(key)) else None


def is_absent(file: HubFile) -> bool:
    """Return whether the hub has told Shoal, or another user of its cache, that a file does not exist."""
    if _key(file) in _read_index(file.repository).absent:
        return True
    # An answer other than a path or None is huggingface_hub's sentinel for a file known not to exist.
    if absent := not isinstance(_lookup(file), str | None):
        record_absent(file)
    return absent


def record_absent(file: HubFile) -> None:
    """Remember that a commit lacks a file. Nothing is recorded for a branch or tag, which can move."""
    if re.fullmatch("[0-9a-f]{40}", file.revision):
        find(file)  # huggingface_hub may have cached the absence too, which changes the fingerprint
        index = _read_index(file.repository)
        index.absent.append(_key(file))
        _write_index(file.repository, index)


def last_listing(repository: str, revision: str) -> list[str]:
    """Return the listing that `record_listing` saved, which is empty if there is none."""
    paths = _read_index(repository).listings.get(revision)
    return paths if isinstance(paths, list) and all(isinstance(x, str) for x in paths) else []


def record_listing(repository: str, revision: str, paths: list[str]) -> None:
    index = _read_index(repository)
    index.listings[revision] = paths
    _write_index(repository, index)


def cached_paths(repository: str, revision: str) -> list[str]:
    """Return the paths of a revision's files that are in the cache, whichever program downloaded them."""
    arguments = client_arguments(HubFile(repository, revision, ""))
    return [
        file.file_path.relative_to(snapshot.snapshot_path).as_posix()
        for cached in _scan()
        if (cached.repo_type, cached.repo_id) == (arguments["repo_type"], arguments["repo_id"])
        for snapshot in cached.revisions
        if revision in (snapshot.commit_hash, *snapshot.refs)
        for file in snapshot.files
    ]


def _lookup(file: HubFile) -> object:
    from huggingface_hub import try_to_load_from_cache

    try:
        return try_to_load_from_cache(**client_arguments(file))
    except (OSError, ValueError):  # the download that follows hits the same error, and reports it
        return None


@functools.cache
def _scan_for(path: str) -> tuple[str, str] | None:
    """Return the repository folder and the commit of a cached file, by a scan of the whole cache.

    The result is None if the scan fails or skips the repository, as it does one with a broken symlink.
    """
    parent = Path(path).parent.resolve()
    for repository in _scan():
        for revision in repository.revisions:
            if parent.is_relative_to(revision.snapshot_path.resolve()):
                return str(repository.repo_path), revision.commit_hash
    return None


def _scan() -> frozenset[CachedRepoInfo]:
    from huggingface_hub import CacheNotFound, scan_cache_dir

    try:
        return scan_cache_dir(_cache_root()).repos
    except (OSError, ValueError, CacheNotFound):
        return frozenset()


def _key(file: HubFile) -> str:
    return f"{file.revision}:{file.path}"


def _cache_root() -> Path:
    """Locate the hub's cache, from the environment variables that `huggingface_hub` documents."""
    home = os.getenv("HF_HOME", os.path.join(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    folder = os.getenv("HF_HUB_CACHE", os.getenv("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub")))
    return Path(os.path.expandvars(os.path.expanduser(folder))).absolute()


def _fingerprint(folder: str) -> str:
    """Hash the path and the modification time of every file under a folder."""
    files = []
    for path in (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names):
        with contextlib.suppress(OSError):
            files.append((path, os.stat(path).st_mtime_ns))
    return hashlib.sha256(ascii(sorted(files)).encode()).hexdigest()


def _index_path(repository: str) -> Path:
    name = hashlib.sha256(os.fsencode(_cache_root() / repository)).hexdigest()
    return cache_folder() / "hub" / f"{name}.json"


def _read_index(repository: str) -> _Index:
    """Load a repository's index, or return an empty one if it is missing or malformed.

    The types are checked without msgspec, whose import would slow the start of every model.
    """
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        match index := _Index(**json.loads(_index_path(repository).read_bytes())):
            case _Index(dict(paths), dict(commits), str(), str(), list(), dict()):
                if all(isinstance(x, str) for x in (*paths.values(), *commits.values())):
                    return index
    return _Index()


def _write_index(repository: str, index: _Index) -> None:
    with contextlib.suppress(OSError):  # without an index, huggingface_hub is asked each time
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        (path := _index_path(repository)).parent.mkdir(exist_ok=True)
        with atomic_path(path, durable=False) as temporary:
            temporary.write_text(json.dumps(vars(index)))
