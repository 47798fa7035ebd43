"""The mesh token: the secret that all ranks share, from which their authentication keys are derived."""

from __future__ import annotations

import contextlib
import hmac
import os
import re
import secrets

from shoal.errors import ShoalError
from shoal.system import atomic_path, config_folder

TOKEN_ENV_VAR = "SHOAL_TOKEN"

_TOKEN = re.compile(r"[\w-]{32,256}", re.ASCII)


def new_token() -> str:
    return secrets.token_hex(16)


def optional_token(token: str | None) -> str | None:
    """Return the given token or else the one in SHOAL_TOKEN, after checking its format. It may be None."""
    token = os.environ.get(TOKEN_ENV_VAR) or None if token is None else token
    if token is not None and not (isinstance(token, str) and _TOKEN.fullmatch(token)):
        raise ShoalError(
            "a token is 32 or more letters and digits: copy all of the one that the coordinator prints"
        )
    return token


def required_token(token: str | None) -> str:
    if token := optional_token(token):
        return token
    raise ShoalError(
        f"joining needs the token that the coordinator prints: give --token, or set {TOKEN_ENV_VAR}"
    )


def stored_token() -> str:
    """Return the token in the user's config folder, creating it on first use.

    The token is stored so that running nodes can join this user's next coordinator too.
    """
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


def derive_key(token: str, purpose: str) -> bytes:
    """Derive a 32-byte key by HMAC. The key reveals neither the token nor the keys for other purposes."""
    return hmac.digest(token.encode(), f"shoal {purpose}".encode(), "sha256")
