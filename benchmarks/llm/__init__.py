"""The `llm` suite: SmolLM2-135M's speed and perplexity against llama.cpp, on the same GGUF files."""

from __future__ import annotations

import contextlib
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import THREADS
from benchmarks.llm.gguf_files import SMOLLM2_135M, gguf_path
from benchmarks.llm.llama_cpp_baseline import SETTINGS, LlamaCpp
from benchmarks.llm.memory_bandwidth import ReadLoop
from benchmarks.llm.workloads import (
    BASELINE,
    CAPACITY,
    LONG_CONTEXT,
    PROMPT,
    STEPS,
    WINDOW,
    Engine,
    check_logits,
    decode,
    open_model,
    perplexities,
    prefill,
)
from benchmarks.onnx_runtimes import SHOAL
from benchmarks.report import PERCENT, RATIO, Metric, Row, Table
from benchmarks.timing import Runner, TimingConfig, time_interleaved
from shoal.llm import checkpoint

_READS = "reads"
_KINDS = ("BF16", "Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M")
_TARGETS = {"BF16": 1.2, "Q8_0": 1.2, "Q4_0": 1.2, "Q4_K_M": None}
_TUNING_ROUNDS = 2
"""The rounds spent finding llama.cpp's fastest setting, which is then timed against Shoal."""
_COMMAND_PROMPT, _COMMAND_TOKENS = "Once upon a time", 64
_MEMORY_ALLOWANCE = 300e6


def run(config: TimingConfig) -> Iterator[Table]:
    kinds, read_loop = ("Q4_0",) if config.quick else _KINDS, ReadLoop()
    yield Table(
        "Language models",
        f"Tokens a second for SmolLM2-135M; a decode is {STEPS} tokens. llama.cpp runs in {len(SETTINGS)} "
        "settings, and its best is shown. GB/s count the weights alone, and the bandwidth is that of a loop "
        "of reads timed in the same rounds. Weights that stay in cache can take the share past 100%.",
        [row for kind in kinds if kind in _TARGETS for row in _speeds(kind, read_loop, config)],
    )
    yield Table(
        "Perplexity",
        f"On Python's language reference, in windows of {WINDOW} tokens.",
        [{"File": kind, **perplexities(gguf_path(kind), 1 if config.quick else 4)} for kind in kinds],
    )
    models = {kind: str(gguf_path(kind)) for kind in kinds if _TARGETS.get(kind)}
    yield Table(
        "`shoal generate`",
        f"The whole command with a warm cache, for {_COMMAND_TOKENS} tokens. Memory is bounded by 1.2 times "
        "the weights, plus the part of the KV cache that is filled, plus 300 MB.",
        [
            _command(*pair, config)
            for pair in (models | ({} if config.quick else {"safetensors": SMOLLM2_135M.repository})).items()
        ],
    )


def _speeds(kind: str, read_loop: ReadLoop, config: TimingConfig) -> Iterator[Row]:
    model, runner, tokens = open_model(gguf_path(kind))
    workloads = [
        (f"prefill of {PROMPT}", prefill, PROMPT, _TARGETS[kind]),
        (f"decode after {PROMPT}", decode, PROMPT, _TARGETS[kind]),
        (f"decode after {LONG_CONTEXT:,}", decode, LONG_CONTEXT, None),
    ]
    with contextlib.ExitStack() as stack:
        baselines = {
            str(setting): stack.enter_context(
                contextlib.closing(LlamaCpp(gguf_path(kind), CAPACITY, setting))
            )
            for setting in SETTINGS
        }
        engines: dict[str, Engine] = {SHOAL: runner, **baselines}
        for label, workload, length, target in workloads[: 2 if config.quick else None]:
            check_logits([engine.next_logits(tokens[:length], reuse=False)[0] for engine in engines.values()])
            runners: dict[str, Runner] = {
                name: functools.partial(workload, engine, tokens, length) for name, engine in engines.items()
            }
            tuning = time_interleaved(
                {name: runners[name] for name in baselines}, config._replace(rounds=_TUNING_ROUNDS)
            )
            best, count = min(baselines, key=tuning.__getitem__), STEPS if workload is decode else length
            seconds = time_interleaved(
                {SHOAL: runners[SHOAL], best: runners[best], _READS: read_loop}, config
            )
            row: Row = {
                "File": kind,
                "Work": label,
                SHOAL: Metric(count / seconds[SHOAL]),
                BASELINE: Metric(count / seconds[best]),
                "Its best setting": best,
                "Speed over llama.cpp": Metric(seconds[best] / seconds[SHOAL], RATIO, at_least=target),
            }
            if workload is decode:
                rate, peak = (
                    model.bytes_per_token * count / seconds[SHOAL],
                    read_loop.nbytes / seconds[_READS],
                )
                row |= {"GB/s": Metric(rate / 1e9), "Bandwidth": Metric(peak / 1e9)}
                row["Share"] = Metric(rate / peak, PERCENT)
            yield row


def _command(label: str, model: str, config: TimingConfig) -> Row:
    source = checkpoint.read(model)
    filled = len(source.read_tokenizer().encode(_COMMAND_PROMPT)) + _COMMAND_TOKENS
    weights = sum(weight.array.nbytes for weight in source.weights.values())
    bound = 1.2 * weights + source.architecture.cache_bytes(filled) + _MEMORY_ALLOWANCE
    _, *warm = (_run_command(model) for _ in range(1 + min(config.rounds, 5)))
    seconds, peaks = zip(*warm)
    return {
        "Model": label,
        "First token": Metric(statistics.median(seconds), "{:.2f} s", at_most=2),
        "Peak memory": Metric(max(peaks) / 1e6, "{:,.0f} MB", at_most=bound / 1e6),
    }


def _run_command(model: str) -> tuple[float, int]:
    """Run `shoal generate`, and return the seconds to its first byte of output and its peak memory."""
    options = [f"--max-tokens={_COMMAND_TOKENS}", "--ignore-eos", "--device=cpu", f"--threads={THREADS}"]
    arguments = ["generate", model, _COMMAND_PROMPT, *options]
    command = [sys.executable, "-m", "benchmarks.cli_peak_memory", *arguments]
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
