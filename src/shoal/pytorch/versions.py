"""Checks of the PyTorch version. The back end uses private PyTorch APIs, which any release may change."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from shoal.errors import ShoalError

MIN_VERSION, MAX_VERSION = "2.13", "2.14"
"""The oldest and newest PyTorch that the back end is tested with. The `torch` extra pins the same range."""

_ADVICE = 'Run pip install ".[torch]"'


def require_pytorch() -> None:
    try:
        import torch
    except ImportError:
        raise ShoalError(f"the torch.compile back end needs PyTorch. {_ADVICE}") from None
    if _major_minor(torch.__version__) < _major_minor(MIN_VERSION):
        raise ShoalError(
            f"the torch.compile back end needs PyTorch {MIN_VERSION} or later, "
            f"and this is {torch.__version__}. {_ADVICE}"
        )


@contextlib.contextmanager
def explain_version_errors() -> Iterator[None]:
    """On a PyTorch newer than `MAX_VERSION`, report errors from a changed API as a version mismatch.

    A newer PyTorch is not refused up front, because it may work. A moved name or a changed signature shows up
    as an AttributeError, an ImportError or a TypeError.
    """
    import torch

    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if _major_minor(torch.__version__) <= _major_minor(MAX_VERSION):
            raise
        raise ShoalError(
            f"the torch.compile back end supports PyTorch up to {MAX_VERSION}, "
            f"and it failed on {torch.__version__} ({error}). {_ADVICE}"
        ) from error


def _major_minor(version: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", version)[:2])]
