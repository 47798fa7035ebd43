"""The token: the one secret of a mesh, from which each of its keys follows."""

from __future__ import annotations

import contextlib
import hmac
import os
import re
import secrets

from shoal.errors import ShoalError
from shoal.system import atomic_path, config_folder

VARIABLE = "SHOAL_TOKEN"

_TOKEN = re.compile(r"[\w-]{32,256}", re.ASCII)


def new_token() -> str:
    return secrets.token_hex(16)


def given_token(token: str | None) -> str | None:
    """The argument, or else the environment's."""
    token = os.environ.get(VARIABLE) or None if token is None else token
    if token is not None and not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise ShoalError(
            "a token is 32 or more letters and digits: copy all of the one that the coordinator prints"
        )
    return token


def required_token(token: str | None) -> str:
    if found := given_token(token):
        return found
    raise ShoalError(f"joining takes the token that the coordinator prints: give --token, or set {VARIABLE}")


def kept_token() -> str:
    """This user's token. It is kept, so that the nodes of one coordinator can serve the next."""
    path = config_folder() / "token"
    with contextlib.suppress(OSError, ValueError):
        if _TOKEN.fullmatch(token := path.read_text().strip()):
            return token
    token = new_token()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_path(path) as scratch:
            scratch.touch(0o600)
            scratch.write_text(token + "\n")
    return token


def derive(token: str, purpose: str) -> bytes:
    """32 bytes that tell nothing of the token, or of those for another purpose."""
    return hmac.digest(token.encode(), f"shoal {purpose}".encode(), "sha256")
