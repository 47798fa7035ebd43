"""`make gpu-check`: the `cuda` device checked against the reference, and raced against PyTorch.

It needs NumPy, ml_dtypes, CuPy and PyTorch, and neither a network nor an installed Shoal.
"""

import importlib

from benchmarks.report import Table

DEVICE = "cuda:0"
_MODULES = {"join": "all_reduce", "ops": "dit_ops", "step": "dit_step", "llama": "llama_decode"}


def race(stage: str, quick: bool) -> Table:
    """Only the process that runs a race imports PyTorch."""
    table: Table = importlib.import_module(f"{__name__}.{_MODULES[stage]}").table(quick)
    return table
