"""Work in processes of its own, where memory and caches owe nothing to what ran before."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock


def fresh_process() -> ProcessPoolExecutor:
    """One process, which imports only the modules of the functions that it is given."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    """An empty kernel cache, for this process and those that it starts."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, SHOAL_CACHE_DIR=folder):
        yield
