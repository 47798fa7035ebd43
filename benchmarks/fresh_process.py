"""Isolates a measurement from earlier ones, with a fresh process or an empty kernel cache."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock


def fresh_process() -> ProcessPoolExecutor:
    """Return an executor with one spawned process, which imports only what the submitted functions need."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    """Point this process and its children at an empty temporary kernel cache."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, SHOAL_CACHE_DIR=folder):
        yield
