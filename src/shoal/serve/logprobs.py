"""Tokens and their log-probabilities, as OpenAI's APIs write them."""

from __future__ import annotations

from collections.abc import Iterable

from shoal.llm.completion import Delta
from shoal.llm.tokenizer.base import Tokenizer
from shoal.serve.bodies import Json

_FLOOR = -9999.0
"""What stands for minus infinity, which JSON lacks."""


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _FLOOR)


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """A token's bytes, or the spelling of a special token."""
    return tokenizer.piece(token) or (tokenizer.inner.id_to_token(token) or "").encode()


def token_text(piece: bytes) -> str:
    """A token's bytes as text. Part of a character is written in escapes, so that tokens stay distinct."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def logprob_entries(tokenizer: Tokenizer, deltas: Iterable[Delta]) -> list[Json]:
    """The entries of the chat and responses APIs: each token, with the likeliest alternatives."""

    def entry(token: int, logprob: float | None) -> Json:
        piece = token_bytes(tokenizer, token)
        return {"token": token_text(piece), "logprob": finite(logprob), "bytes": list(piece)}

    return [
        entry(token.id, token.logprob) | {"top_logprobs": [entry(*each) for each in token.alternatives]}
        for token, *_ in deltas
        if token is not None
    ]
