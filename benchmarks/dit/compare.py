"""The race between the two sides, each in a process of its own so that its memory can be measured."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path

import numpy as np

from benchmarks.dit import worker
from benchmarks.isolation import fresh_process
from benchmarks.onnx_runtimes import SHOAL
from benchmarks.peak_memory import peak_bytes
from benchmarks.report import RATIO, Figure, Row, Table, mebibytes, milliseconds
from benchmarks.timing import Pace, check_answers, time_in_turns
from shoal.formats.array_files import write_arrays
from shoal.models import DiT

_PYTORCH = "PyTorch"
_CHECKED_STEPS = 3
"""The losses after the first follow from updates, so they vouch for the gradients and the optimizer too."""

CASES = [
    ("Digits DiT", DiT(image_size=8, channels=1, classes=10, width=128, depth=4, heads=4), 64),
    ("DiT-S/2", DiT(), 4),
]


def tables(pace: Pace) -> list[Table]:
    rows = [_race_case(*case, pace) for case in (CASES[:1] if pace.quick else CASES)]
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


def _race_case(name: str, model: DiT, batch_size: int, pace: Pace) -> tuple[Row, list[Row]]:
    with tempfile.TemporaryDirectory() as folder, fresh_process() as ours, fresh_process() as theirs:
        write_start(model, batch_size, Path(folder))
        processes, sizes = {SHOAL: ours, _PYTORCH: theirs}, dataclasses.asdict(model)
        imported = {
            side: process.submit(worker.start, f"benchmarks.dit.{side.lower()}_step", sizes, folder).result()
            for side, process in processes.items()
        }
        contestants = {side: functools.partial(_step, process) for side, process in processes.items()}
        losses = {side: [step() for _ in range(_CHECKED_STEPS)] for side, step in contestants.items()}
        check_answers(losses, losses[_PYTORCH])
        seconds = time_in_turns(contestants, pace)
        peaks = {side: process.submit(peak_bytes).result() for side, process in processes.items()}
    heading: Row = {"Model": f"{name}, batch of {batch_size}"}
    ratio, headline = seconds[_PYTORCH] / seconds[SHOAL], f"{name} training step, over PyTorch"
    speed = {"Speed over PyTorch": Figure(ratio, RATIO, at_least=1.3, headline=headline)}
    grown = {side: peaks[side] - imported[side] for side in peaks}
    memory = [heading | _memory("whole process", peaks, target=1), heading | _memory("after imports", grown)]
    return heading | milliseconds(seconds) | speed, memory


def _step(process: Executor) -> float:
    return process.submit(worker.step).result()


def _memory(part: str, sizes: Mapping[str, int], target: float | None = None) -> Row:
    ratio = Figure(sizes[SHOAL] / sizes[_PYTORCH], RATIO, at_most=target)
    return {"Part": part, **{side: mebibytes(size) for side, size in sizes.items()}, "Ratio": ratio}


def write_start(model: DiT, batch_size: int, folder: Path) -> None:
    """The params get noise, since with its starting zeros the model's answer would depend on few of them."""
    rng = np.random.default_rng(0)
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    write_arrays(
        folder / "params.npz", {name: x + 0.02 * normal(x.shape) for name, x in model.init().items()}
    )
    shape = (batch_size, model.channels, model.image_size, model.image_size)
    times, labels = rng.random(batch_size, np.float32), rng.integers(0, model.classes, batch_size)
    np.savez(folder / "batch.npz", images=normal(shape), times=times, labels=labels, wanted=normal(shape))
