"""SmolLM2-135M against llama.cpp, on the same GGUF files."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks import THREADS
from benchmarks.llm.gguf_files import KINDS, REPOSITORY, gguf_path
from benchmarks.llm.llama_cpp_baseline import SETTINGS, Peer
from benchmarks.llm.memory_bandwidth import ReadLoop
from benchmarks.onnx_runtimes import SHOAL
from benchmarks.report import RATIO, SHARE, Figure, Row, Table
from benchmarks.timing import Contestant, Pace, relative_error, time_in_turns
from shoal import llm
from shoal.ir import Array
from shoal.llm import checkpoint
from shoal.llm.runner import ModelRunner

_PEER, _READS = "llama.cpp", "reads"
_TARGETS = {"BF16": 1.2, "Q8_0": 1.2, "Q4_0": 1.2, "Q4_K_M": None}
_PROMPT, _LONG_CONTEXT, _STEPS = 256, 2048, 32
_CAPACITY = _LONG_CONTEXT + 256
_WINDOW = 512
_HEATS = 2
"""Rounds in which the peer's settings race one another. The winner meets Shoal."""
_DISQUALIFYING_ERROR = 0.15
"""The two round activations differently. Perplexity is the fine check, and this catches only nonsense."""
_TEXT = topics["types"] + topics["compound"]
_COMMAND_PROMPT, _COMMAND_TOKENS = "Once upon a time", 64
_MEMORY_ALLOWANCE = 300e6


def run(pace: Pace) -> Iterator[Table]:
    kinds, reads = ("Q4_0",) if pace.quick else KINDS, ReadLoop()
    yield Table(
        "Language models",
        f"Tokens a second for SmolLM2-135M; a decode is {_STEPS} tokens. llama.cpp races in {len(SETTINGS)} "
        "settings, and its best is shown. GB/s count the weights alone, and the bandwidth is that of a loop "
        "of reads in the same race. Weights that stay in the processor's cache can take the share past 100%.",
        [row for kind in kinds if kind in _TARGETS for row in _speeds(kind, reads, pace)],
    )
    yield Table(
        "Perplexity",
        f"On Python's language reference, in windows of {_WINDOW} tokens.",
        [_perplexities(kind, 1 if pace.quick else 4) for kind in kinds],
    )
    models = {kind: str(gguf_path(kind)) for kind in kinds if _TARGETS.get(kind)}
    yield Table(
        "`shoal generate`",
        f"The whole command with a warm cache, for {_COMMAND_TOKENS} tokens. Memory is bounded by 1.2 times "
        "the weights, plus the part of the KV cache that is filled, plus 300 MB.",
        [
            _command(*pair, pace)
            for pair in (models | ({} if pace.quick else {"safetensors": REPOSITORY})).items()
        ],
    )


def _open(kind: str) -> tuple[llm.Model, ModelRunner, list[int]]:
    model = llm.load(gguf_path(kind), "cpu", THREADS, context=_CAPACITY)
    return model, ModelRunner(model.program, model.vocabulary), model.encode(_TEXT)


def _speeds(kind: str, reads: ReadLoop, pace: Pace) -> Iterator[Row]:
    model, decoder, tokens = _open(kind)
    works = [
        (f"prefill of {_PROMPT}", _prefill, _PROMPT, _TARGETS[kind]),
        (f"decode after {_PROMPT}", _decode, _PROMPT, _TARGETS[kind]),
        (f"decode after {_LONG_CONTEXT:,}", _decode, _LONG_CONTEXT, None),
    ]
    with contextlib.ExitStack() as stack:
        peers = {
            str(setting): stack.enter_context(contextlib.closing(Peer(gguf_path(kind), _CAPACITY, setting)))
            for setting in SETTINGS
        }
        engines: dict[str, ModelRunner | Peer] = {SHOAL: decoder, **peers}
        for label, work, length, target in works[: 2 if pace.quick else None]:
            _check([engine.next_logits(tokens[:length], reuse=False)[0] for engine in engines.values()])
            contestants: dict[str, Contestant] = {
                name: functools.partial(work, engine, tokens, length) for name, engine in engines.items()
            }
            heats = time_in_turns({name: contestants[name] for name in peers}, pace._replace(rounds=_HEATS))
            best, count = min(peers, key=heats.__getitem__), _STEPS if work is _decode else length
            seconds = time_in_turns({SHOAL: contestants[SHOAL], best: contestants[best], _READS: reads}, pace)
            headline = f"SmolLM2 {kind}, {label}, over llama.cpp" if target else ""
            row: Row = {
                "File": kind,
                "Work": label,
                SHOAL: Figure(count / seconds[SHOAL]),
                _PEER: Figure(count / seconds[best]),
                "Its best setting": best,
                "Speed over llama.cpp": Figure(
                    seconds[best] / seconds[SHOAL], RATIO, at_least=target, headline=headline
                ),
            }
            if work is _decode:
                rate, peak = model.bytes_per_token * count / seconds[SHOAL], reads.nbytes / seconds[_READS]
                row |= {"GB/s": Figure(rate / 1e9), "Bandwidth": Figure(peak / 1e9)}
                row["Share"] = Figure(rate / peak, SHARE)
            yield row


def _prefill(engine: ModelRunner | Peer, tokens: list[int], length: int) -> None:
    engine.next_logits(tokens[:length], reuse=False)[0].argmax()


def _decode(engine: ModelRunner | Peer, tokens: list[int], length: int) -> None:
    """The cache holds the first `length` tokens. Both are fed the text, so that they do the same work."""
    for end in range(length + 1, length + _STEPS + 1):
        engine.next_logits(tokens[:end])[0].argmax()


def _check(logits: list[Array]) -> None:
    ours, *theirs = logits
    if not (error := max(relative_error([ours], [each]) for each in theirs)) < _DISQUALIFYING_ERROR:
        raise SystemExit(f"the logits differ from llama.cpp's by {error:.2f} of the largest")


def _perplexities(kind: str, windows: int) -> Row:
    _, decoder, tokens = _open(kind)
    texts = [tokens[start : start + _WINDOW] for start in range(0, windows * _WINDOW, _WINDOW)]
    with contextlib.closing(Peer(gguf_path(kind), _WINDOW)) as peer:
        ours, theirs = (
            math.exp(statistics.fmean(_loss(engine, text) for text in texts)) for engine in (decoder, peer)
        )
    return {
        "File": kind,
        SHOAL: Figure(ours, "{:.3f}"),
        _PEER: Figure(theirs, "{:.3f}"),
        "Difference": Figure(abs(ours / theirs - 1), "{:.2%}", at_most=0.01),
    }


def _loss(engine: ModelRunner | Peer, tokens: list[int]) -> float:
    logits = engine.all_logits(tokens)[:-1]
    logits -= logits.max(-1, keepdims=True)
    totals = np.exp(logits).sum(-1, dtype=np.float64)
    return float(np.mean(np.log(totals) - logits[np.arange(len(logits)), tokens[1:]]))


def _command(label: str, model: str, pace: Pace) -> Row:
    source = checkpoint.read(model)
    filled = len(source.read_tokenizer().encode(_COMMAND_PROMPT)) + _COMMAND_TOKENS
    weights = sum(weight.array.nbytes for weight in source.weights.values())
    bound = 1.2 * weights + source.architecture.cache_bytes(filled) + _MEMORY_ALLOWANCE
    _, *warm = (_run_command(model) for _ in range(1 + min(pace.rounds, 5)))
    seconds, peaks = zip(*warm)
    return {
        "Model": label,
        "First token": Figure(statistics.median(seconds), "{:.2f} s", at_most=2),
        "Peak memory": Figure(max(peaks) / 1e6, "{:,.0f} MB", at_most=bound / 1e6),
    }


def _run_command(model: str) -> tuple[float, int]:
    """The seconds to its first byte of text, and its peak memory."""
    options = [f"--max-tokens={_COMMAND_TOKENS}", "--ignore-eos", "--device=cpu", f"--threads={THREADS}"]
    command = [
        sys.executable,
        "-m",
        "benchmarks.cli_peak_memory",
        "generate",
        model,
        _COMMAND_PROMPT,
        *options,
    ]
    started = time.perf_counter()
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        errors = process.communicate()[1].decode()
    if process.returncode:
        raise SystemExit(f"shoal generate failed: {errors}")
    return seconds, int(errors.split()[-1])
