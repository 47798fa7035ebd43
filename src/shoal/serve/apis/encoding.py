"""What the embeddings and rerank APIs share: running an encoder on a request's inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from shoal.formats.file_io import error_context
from shoal.ir import Array
from shoal.serve.errors import ApiError
from shoal.serve.service import Service

MAX_INPUTS = 2048

_SLICE = 32
T = TypeVar("T")


async def encode(
    service: Service, encoder: Callable[[Sequence[T]], tuple[Array, int]], field: str, inputs: Sequence[T]
) -> tuple[Array, int]:
    """Return the encoder's result for each input, and the count of tokens.

    It runs on a slice at a time, so that requests take turns and a hang-up ends the work.
    """
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise ApiError(f"{field} has {len(inputs)} items, and it must have 1 to {MAX_INPUTS}", param=field)
    results = []
    for start in range(0, len(inputs), _SLICE):
        with error_context(f"counting from {field}[{start}]") if start else contextlib.nullcontext():
            results.append(await service.in_encoder_worker(encoder, inputs[start : start + _SLICE]))
    return np.concatenate([rows for rows, _ in results]), sum(tokens for _, tokens in results)
