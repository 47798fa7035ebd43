"""The language model workload of the planning suite: SmolLM2's graph, and the inputs for one step."""

from __future__ import annotations

import shoal as sh
from benchmarks.llm.gguf_files import gguf_path
from benchmarks.onnx_runtimes import Inputs
from shoal.llm import checkpoint, runner
from shoal.llm.block_manager import BlockManager
from shoal.nn.cache import CacheLayout

_CONTEXT = 1024


def language_model(format: str) -> sh.Graph:
    source = checkpoint.read(str(gguf_path(format)))
    return source.architecture.graph(source.weights, _CONTEXT)


def step_inputs(new: int, past: int) -> Inputs:
    """Return the graph inputs for a step that processes `new` tokens after `past` cached ones."""
    blocks = BlockManager(CacheLayout(_CONTEXT))
    (sequence := blocks.open()).tokens.extend(range(past))
    blocks.reserve(sequence, new)
    return runner.step_inputs([runner.Chunk(sequence, range(100, 100 + new))])
