"""The language model workload of the planning suite: SmolLM2's graph, and the inputs for one step."""

from __future__ import annotations

import numpy as np

import shoal as sh
from benchmarks.llm.gguf_files import gguf_path
from benchmarks.onnx_runtimes import Inputs
from shoal.llm import checkpoint

_CONTEXT = 1024


def language_model(format: str) -> sh.Graph:
    source = checkpoint.read(str(gguf_path(format)))
    return source.architecture.graph(source.weights, _CONTEXT)


def step_inputs(new: int, past: int) -> Inputs:
    """Return the graph inputs for a step that processes `new` tokens after `past` cached ones."""
    sizes = {"past": past, "keep": 1}
    empty = {name: np.empty((size, 0), np.float32) for name, size in sizes.items()}
    return {"tokens": np.arange(100, 100 + new, dtype=np.int32), **empty}
