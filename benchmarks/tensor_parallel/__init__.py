"""The `tensor` suite: all-reduce latency against Open MPI, and tensor-parallel against threaded decoding."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.mesh.job_driver import JobSpec, job_spec, time_jobs
from benchmarks.report import PERCENT, RATIO, Metric, Row, Table
from benchmarks.timing import TimingConfig
from shoal.llm import checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTH, ALL_REDUCES = 4096, 20_000
PROMPT_TOKENS, NEW_TOKENS = 32, 64

_ALL_REDUCE_TARGET, _DECODE_TARGET = 2.5, 0.8
_BASELINE, _TWO_THREADS = "Open MPI, persistent all-reduce", "One process, two threads"


def run(config: TimingConfig) -> Iterator[Table]:
    yield all_reduce_table(config)
    yield decode_table(config)


def all_reduce_table(config: TimingConfig) -> Table:
    jobs = {
        _BASELINE: job_spec("benchmarks.tensor_parallel.mpi_job", on_mpi=True),
        "Shoal, ranks started by MPI": _shoal("all_reduce", "mpi"),
        "Shoal, ranks joined by ZeroMQ": _shoal("all_reduce", "zmq"),
    }
    seconds, _ = time_jobs(jobs, config, _require_exact)
    rows: list[Row] = [
        {"Join": name, "Microseconds": Metric(1e6 * statistics.median(x))} for name, x in seconds.items()
    ]
    for row, times in list(zip(rows, seconds.values()))[1:]:
        headline = "A 16 KiB all-reduce, over Open MPI" if row is rows[1] else ""
        row["Over Open MPI"] = Metric(
            _ratio(seconds[_BASELINE], times), RATIO, _ALL_REDUCE_TARGET, headline=headline
        )
    note = "Two processes sum 16 KiB of float32. Each all-reduce is one Python call, on persistent buffers."
    return Table("All-reduce", note, rows)


def decode_table(config: TimingConfig) -> Table:
    checkpoint.read(MODEL)  # Download the model here, because the MPI ranks run without network access.
    jobs = {
        _TWO_THREADS: _shoal("decode", "2"),
        "One process, one thread": _shoal("decode", "1"),
        "Two one-thread ranks on MPI": _shoal("decode", "mpi"),
        "Two one-thread ranks on ZeroMQ": _shoal("decode", "zmq"),
    }
    seconds, _ = time_jobs(jobs, config, _require_same_tokens)
    rows: list[Row] = [
        {
            "Runs on": name,
            "Tokens a second": Metric(1 / statistics.median(times)),
            "Of two threads": Metric(
                _ratio(seconds[_TWO_THREADS], times),
                PERCENT,
                at_least=_DECODE_TARGET if "ranks" in name else None,
            ),
        }
        for name, times in seconds.items()
    ]
    note = f"SmolLM2-135M in bfloat16. All decode the same {NEW_TOKENS} tokens after {PROMPT_TOKENS}."
    return Table("Decoding under tensor parallelism", note, rows)


def _shoal(workload: str, engine: str) -> JobSpec:
    return job_spec("benchmarks.tensor_parallel.shoal_job", workload, engine, on_mpi=engine == "mpi")


def _ratio(theirs: list[float], ours: list[float]) -> float:
    """Return the speedup as the median of per-round ratios, which cancels drift in the machine's speed."""
    return statistics.median(a / b for a, b in zip(theirs, ours))


def _require_exact(outputs: Mapping[str, Any]) -> None:
    if wrong := [name for name, exact in outputs.items() if not exact]:
        raise SystemExit(f"wrong outputs from: {', '.join(wrong)}")


def _require_same_tokens(outputs: Mapping[str, Any]) -> None:
    _require_exact({name: tokens == outputs[_TWO_THREADS] for name, tokens in outputs.items()})
