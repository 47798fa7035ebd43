"""The work that the language model suites give to Shoal and llama.cpp alike, and checks of the results."""

from __future__ import annotations

import contextlib
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import TypeAlias

import numpy as np

from benchmarks import THREADS
from benchmarks.llm.llama_cpp_baseline import LlamaCpp
from benchmarks.onnx_runtimes import SHOAL
from benchmarks.report import Metric, Row
from benchmarks.single_sequence import SingleSequence
from benchmarks.timing import relative_error
from shoal import llm
from shoal.ir import Array
from shoal.llm import checkpoint
from shoal.llm.engine import Engine as ShoalEngine

Engine: TypeAlias = SingleSequence | LlamaCpp

BASELINE = "llama.cpp"
PROMPT, LONG_CONTEXT, STEPS = 256, 2048, 32
CAPACITY = LONG_CONTEXT + 256
WINDOW = 512
_MAX_LOGIT_ERROR = 0.15
"""A loose bound, since Shoal and llama.cpp quantise activations differently. Perplexity is the fine check."""
_TEXT = topics["types"] + topics["compound"]


def open_model(path: Path) -> tuple[llm.Model, SingleSequence, list[int]]:
    """Load a file in Shoal. Return the model, its runner, and the tokens of the text that the suites use."""
    model = llm.load(path, "cpu", THREADS, context=CAPACITY)
    assert isinstance(model._generator.engine, ShoalEngine)
    layout = model._generator.engine.runner.blocks.layout
    return model, SingleSequence(model.program, layout), model.encode(_TEXT)


def prefill(engine: Engine, tokens: list[int], length: int) -> None:
    engine.next_logits(tokens[:length], reuse=False)[0].argmax()


def decode(engine: Engine, tokens: list[int], length: int, steps: int = STEPS) -> None:
    """Decode after `length` cached tokens. The tokens come from a fixed text, so engines do equal work."""
    for end in range(length + 1, length + steps + 1):
        engine.next_logits(tokens[:end])[0].argmax()


def check_logits(logits: list[Array]) -> None:
    ours, *theirs = logits
    if not (error := max(relative_error([ours], [each]) for each in theirs)) < _MAX_LOGIT_ERROR:
        raise SystemExit(f"the logits differ from llama.cpp's by {error:.2f} of the largest")


def perplexities(path: Path, windows: int) -> Row:
    """The perplexity of one file in each engine."""
    _, runner, tokens = open_model(path)
    with contextlib.closing(LlamaCpp(path, WINDOW)) as baseline:
        ours, theirs = (perplexity(engine, tokens, windows) for engine in (runner, baseline))
    return {
        SHOAL: Metric(ours, "{:.3f}"),
        BASELINE: Metric(theirs, "{:.3f}"),
        "Difference": Metric(abs(ours / theirs - 1), "{:.2%}", at_most=0.01),
    }


def baseline_perplexity(path: Path, windows: int) -> float:
    tokens = checkpoint.read(str(path)).read_tokenizer().encode(_TEXT)
    with contextlib.closing(LlamaCpp(path, WINDOW)) as baseline:
        return perplexity(baseline, tokens, windows)


def perplexity(engine: Engine, tokens: list[int], windows: int) -> float:
    texts = [tokens[start : start + WINDOW] for start in range(0, windows * WINDOW, WINDOW)]
    return math.exp(statistics.fmean(_loss(engine, text) for text in texts))


def _loss(engine: Engine, tokens: list[int]) -> float:
    logits = engine.all_logits(tokens)[:-1]
    logits -= logits.max(-1, keepdims=True)
    totals = np.exp(logits).sum(-1, dtype=np.float64)
    return float(np.mean(np.log(totals) - logits[np.arange(len(logits)), tokens[1:]]))
