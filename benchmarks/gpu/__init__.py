"""`make gpu-check`: the `cuda` device checked against the reference, and benchmarked against PyTorch.

The check needs NumPy, ml_dtypes, CuPy and PyTorch, and neither a network nor an installed Shoal.
"""

import importlib

from benchmarks.report import Table

DEVICE = "cuda:0"
_MODULES = {"join": "all_reduce", "ops": "dit_ops", "step": "dit_step", "llama": "llama_decode"}


def run_stage(stage: str, quick: bool) -> Table:
    """Run one benchmark stage. Its module is imported here, so that only the child process loads PyTorch."""
    table: Table = importlib.import_module(f"{__name__}.{_MODULES[stage]}").table(quick)
    return table
