"""The worker process of the DiT benchmark. It imports Shoal or PyTorch only when `start` names one."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.peak_memory import peak_bytes

LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01

_step: Callable[[], float]


def start(module: str, sizes: dict[str, int], folder: str) -> int:
    """Import `module` and build its training step. Return the peak memory after the import alone."""
    global _step
    library, imported = importlib.import_module(module), peak_bytes()
    with np.load(Path(folder, "params.npz")) as params, np.load(Path(folder, "batch.npz")) as batch:
        _step = library.training_step(sizes, params, dict(batch))
    return imported


def step() -> float:
    """Run one optimizer step, and return the loss from before the update."""
    return _step()
