"""Compares the time and peak memory of a DiT training step in Shoal and PyTorch, each in its own process."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path

import numpy as np

from benchmarks.dit import worker
from benchmarks.fresh_process import fresh_process
from benchmarks.onnx_runtimes import SHOAL
from benchmarks.peak_memory import peak_bytes
from benchmarks.report import RATIO, Metric, Row, Table, mebibytes, milliseconds
from benchmarks.timing import TimingConfig, check_outputs, time_interleaved
from shoal.formats.array_files import write_arrays
from shoal.models import DiT

_PYTORCH = "PyTorch"
_CHECKED_STEPS = 3
"""The number of steps whose losses are compared. Later losses also verify the gradients and the optimizer."""

CASES = [
    ("Digits DiT", DiT(image_size=8, channels=1, classes=10, width=128, depth=4, heads=4), 64),
    ("DiT-S/2", DiT(), 4),
]


def tables(config: TimingConfig) -> list[Table]:
    rows = [_bench_case(*case, config) for case in (CASES[:1] if config.quick else CASES)]
    return [
        Table(
            "A whole DiT's training step",
            "Median milliseconds for forward, backward and AdamW. PyTorch is eager, with its fused AdamW.",
            [speed for speed, _ in rows],
        ),
        Table(
            "Memory in training",
            "The peak resident memory of each process, and how much of it came after importing the library.",
            [row for _, memory in rows for row in memory],
        ),
    ]


def _bench_case(name: str, model: DiT, batch_size: int, config: TimingConfig) -> tuple[Row, list[Row]]:
    with tempfile.TemporaryDirectory() as folder, fresh_process() as ours, fresh_process() as theirs:
        write_initial_state(model, batch_size, Path(folder))
        processes, sizes = {SHOAL: ours, _PYTORCH: theirs}, dataclasses.asdict(model)
        imported = {
            library: process.submit(
                worker.start, f"benchmarks.dit.{library.lower()}_step", sizes, folder
            ).result()
            for library, process in processes.items()
        }
        runners = {library: functools.partial(_step, process) for library, process in processes.items()}
        losses = {library: [step() for _ in range(_CHECKED_STEPS)] for library, step in runners.items()}
        check_outputs(losses, losses[_PYTORCH])
        seconds = time_interleaved(runners, config)
        peaks = {library: process.submit(peak_bytes).result() for library, process in processes.items()}
    heading: Row = {"Model": f"{name}, batch of {batch_size}"}
    ratio, headline = seconds[_PYTORCH] / seconds[SHOAL], f"{name} training step, over PyTorch"
    speed = {"Speed over PyTorch": Metric(ratio, RATIO, at_least=1.3, headline=headline)}
    grown = {library: peaks[library] - imported[library] for library in peaks}
    memory = [heading | _memory("whole process", peaks, target=1), heading | _memory("after imports", grown)]
    return heading | milliseconds(seconds) | speed, memory


def _step(process: Executor) -> float:
    return process.submit(worker.step).result()


def _memory(part: str, sizes: Mapping[str, int], target: float | None = None) -> Row:
    ratio = Metric(sizes[SHOAL] / sizes[_PYTORCH], RATIO, at_most=target)
    return {"Part": part, **{library: mebibytes(size) for library, size in sizes.items()}, "Ratio": ratio}


def write_initial_state(model: DiT, batch_size: int, folder: Path) -> None:
    """Write the initial params and one batch to `folder`, for every process to load.

    Noise is added to the params, because with DiT's zero initialization the loss depends on few of them.
    """
    rng = np.random.default_rng(0)
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    write_arrays(
        folder / "params.npz", {name: x + 0.02 * normal(x.shape) for name, x in model.init().items()}
    )
    shape = (batch_size, model.channels, model.image_size, model.image_size)
    times, labels = rng.random(batch_size, np.float32), rng.integers(0, model.classes, batch_size)
    np.savez(folder / "batch.npz", images=normal(shape), times=times, labels=labels, targets=normal(shape))
