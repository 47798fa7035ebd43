"""What a contestant's process does. It imports neither library until it is told which."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.peak_memory import peak_bytes

LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01

_step: Callable[[], float]


def start(module: str, sizes: dict[str, int], folder: str) -> int:
    """Build the module's model, and return how much memory the process had taken before it did."""
    global _step
    side, imported = importlib.import_module(module), peak_bytes()
    with np.load(Path(folder, "params.npz")) as params, np.load(Path(folder, "batch.npz")) as batch:
        _step = side.training_step(sizes, params, dict(batch))
    return imported


def step() -> float:
    """Make one update, and return the loss before it."""
    return _step()
