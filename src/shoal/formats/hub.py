"""`hf://owner/repo[@revision]/path`: files of the Hugging Face hub, by way of its local cache."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import urllib.parse
from pathlib import Path
from typing import Any

from shoal import progress
from shoal.errors import ShoalError
from shoal.formats import hub_cache
from shoal.formats.files import PathLike, as_text
from shoal.formats.hub_cache import HubFile

SCHEME = "hf://"

_NAME = r"\w[\w.-]*"
_REVISION = r"refs/(?:pr|convert)/[\w.-]+|[^/]+"
_URI = re.compile(
    rf"hf://((?:datasets/|spaces/)?{_NAME}/{_NAME}|{_NAME}(?=@))(?:@({_REVISION}))?/(.+)", re.ASCII
)
_SITE = re.compile(r"(https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^?#]*).*", re.IGNORECASE)
_PAGE = re.compile(
    rf"((?:datasets/|spaces/|models/)?{_NAME}(?:/{_NAME})?)/(?:tree|blob|resolve|raw|commit)/({_REVISION})(/.*)?",
    re.ASCII,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")


class Unreachable(ShoalError):
    """The hub gave no answer at all: there is no network, or HF_HUB_OFFLINE is set."""


class NoSuchFile(ShoalError):
    """The hub answered that the repository lacks the file."""


def canonical(source: str) -> str:
    """The `hf://` URI of a repository, folder or file, however the hub spells it. A path gives itself."""
    if source.startswith(SCHEME):
        rest = source.removeprefix(SCHEME).partition("?")[0]
    elif (url := _SITE.fullmatch(source)) and (url[1] or not os.path.lexists(source)):
        rest = url[2].rstrip("/")
        if page := _PAGE.fullmatch(rest):
            rest = f"{page[1]}@{page[2]}{urllib.parse.unquote(page[3] or '')}"
        elif "/" not in rest:  # the oldest repositories, such as gpt2, need no owner
            rest += "@main"
    else:
        return source
    return SCHEME + rest.removeprefix("models/")


def resolve(source: PathLike) -> Path:
    """The local path of a file of the hub, which is downloaded unless it is cached. A path gives itself."""
    source = canonical(as_text(source))
    if source.startswith(("http://", "https://")):
        raise ShoalError(f"{source} is not on huggingface.co: download it, and give its path")
    if not source.startswith(SCHEME):
        return Path(source)
    file = parse(source)
    return hub_cache.find(file) or _download(file)


def resolve_beside(source: str, location: str) -> Path:
    """The local path of a file that `source` names relative to its own folder."""
    source = canonical(source)
    model = resolve(source)
    path = model.parent / location
    if os.path.exists(path):
        return path
    if source.startswith(SCHEME):
        return _download(_sibling(source, location))
    return model.resolve().parent / location


def fetch_beside_if_any(source: str, name: str) -> bool:
    """Download a file that a repository need not have. False means that the hub has said there is none."""
    if not source.startswith(SCHEME) or hub_cache.is_absent(file := _sibling(source, name)):
        return False
    try:
        _download(file)
    except NoSuchFile:
        if _COMMIT.fullmatch(file.revision):
            hub_cache.record_absent(file)
        return False
    return True


def parse(uri: str) -> HubFile:
    if match := _URI.fullmatch(uri):
        file = HubFile(match[1], urllib.parse.unquote(match[2] or "main"), match[3])
        parts = re.split(r"[/\\]", f"{file.revision}/{file.path}")
        if {"", ".", ".."}.isdisjoint(parts) and "".join(parts).isprintable():
            return file
    raise ShoalError(
        f"{uri!r} does not name a file: write hf://owner/repo/path or hf://owner/repo@revision/path"
    )


def _sibling(uri: str, location: str) -> HubFile:
    """A file at the same commit as `uri`, so that a branch that has moved cannot supply other weights.

    The client names a file's commit only in the path that it returns.
    """
    file = parse(uri)
    folders = resolve(uri).parents[file.path.count("/")].parts
    commit = next(filter(_COMMIT.fullmatch, reversed(folders)), file.revision)
    path = posixpath.normpath(posixpath.join(posixpath.dirname(file.path), location))
    return HubFile(file.repository, commit, path)


def _download(file: HubFile) -> Path:
    import huggingface_hub

    try:
        with contextlib.ExitStack() as tasks:
            bar = _progress_bar(f"Downloading {file.path}", tasks)
            path = huggingface_hub.hf_hub_download(**hub_cache.client_arguments(file), tqdm_class=bar)
    except Exception as error:  # the client's HTTP library, and so its errors, differ between releases
        kind, cause = _diagnose(file, error)
        raise kind(f"cannot fetch {file.path} from {file.repository}: {cause}") from error
    hub_cache.find(file)  # brings the record up to date, so that the next start need not import the client
    return Path(path)


def _diagnose(file: HubFile, error: Exception) -> tuple[type[ShoalError], str]:
    from huggingface_hub import errors

    page = f"https://huggingface.co/{file.repository}"
    log_in = "run `hf auth login` or set HF_TOKEN"
    # The client reports most failed requests as a miss in its cache, with the failure as the cause.
    is_cache_miss = isinstance(error, errors.LocalEntryNotFoundError)
    failure = (error.__cause__ or error) if is_cache_miss else error
    status = failure.response.status_code if isinstance(failure, errors.HfHubHTTPError) else 0
    match failure:
        case errors.GatedRepoError():
            cause = f"the repository is gated: accept its terms at {page}, and {log_in}"
        case errors.RepositoryNotFoundError():
            cause = f"there is no such repository, or it is private (HTTP {status}): {log_in}"
        case errors.RevisionNotFoundError():
            cause = f"the repository has no revision {file.revision!r}"
        case errors.RemoteEntryNotFoundError():
            return NoSuchFile, "the repository has no such file"
        case _ if status == 401:
            cause = f"the hub wants a valid access token (HTTP 401): {log_in}"
        case _ if status == 403:
            cause = (
                f"the hub denies access (HTTP 403): ask for it at {page}, "
                f"and {log_in}, with a token that may read the repository"
            )
        case _ if status == 429:
            cause = f"the hub's rate limit was reached (HTTP 429): wait a while, or to raise it, {log_in}"
        case _ if status:
            cause = f"the hub answered HTTP {status}{': try again later' * (status >= 500)}"
        case _ if is_cache_miss and not isinstance(failure, errors.FileMetadataError):
            advice = "check the network and HF_HUB_OFFLINE"
            return Unreachable, f"it is not in the cache, and the hub cannot be reached: {advice}"
        case _:
            cause = str(failure).strip().partition("\n")[0] or type(failure).__name__
    return ShoalError, cause


def _progress_bar(label: str, tasks: contextlib.ExitStack) -> Any:
    """A tqdm class that draws nothing, and reports to a task that lasts as long as `tasks`."""
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class Bar(tqdm):
        def __init__(self, *, total: float | None = None, initial: float = 0, **_: Any) -> None:
            super().__init__(total=total, disable=True)  # type: ignore[no-untyped-call]
            self.advance = tasks.enter_context(progress.task(label, total, "B"))
            self.advance(initial)

        def update(self, n: float = 1) -> None:
            self.advance(n)

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Without this, the client opens a second bar for the bytes that cross the network."""

        set_transfer_postfix_str = update_transfer

    return Bar
