"""The mesh suite's Shoal job, run as a script with the arguments WORKLOAD ENGINE FOLDER.

WORKLOAD is `pipeline` or `training`, ENGINE is `mpi`, `zmq` or `alone` for one process, and FOLDER holds the
DiT's initial params and batch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import shoal as sh
from benchmarks.dit.compare import CASES
from benchmarks.dit.shoal_step import loss_graph
from benchmarks.dit.worker import LEARNING_RATE, WEIGHT_DECAY
from benchmarks.mesh.timed_rounds import STEPS, mean_interval, serve_rounds
from benchmarks.pretrained_models import MINILM, tokens
from shoal import mesh, train

_INPUTS, _LENGTH = 40, 128


def pipeline(ranks: mesh.Mesh | None) -> None:
    graph, inputs = sh.load(MINILM.onnx_path()), [tokens(1, _LENGTH)] * _INPUTS
    sizes = {"batch_size": 1, "sequence_length": _LENGTH}
    program = ranks.compile(graph, sizes) if ranks else sh.Session("cpu", 1).compile(graph)

    def run_round() -> dict[str, Any]:
        started = time.perf_counter()
        *_, last = program.stream(inputs) if isinstance(program, mesh.Pipeline) else map(program.run, inputs)
        return {"seconds": (time.perf_counter() - started) / _INPUTS, "output": last[0][0, 0].tolist()}

    serve_rounds(run_round)


def training(ranks: mesh.Mesh | None, folder: Path) -> None:
    initial_params, batch = (dict(np.load(folder / f"{name}.npz")) for name in ("params", "batch"))
    _, model, batch_size = CASES[0]
    graph = loss_graph(dataclasses.asdict(model), initial_params, batch, "batch" if ranks else batch_size)
    optimizer = train.AdamW(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    trainer = train.Trainer(graph, optimizer, session=sh.Session("cpu", 1))

    def run_round() -> dict[str, Any]:
        timestamps, losses, parts = [], [], {}

        def on_step(step: int, metrics: dict[str, float]) -> None:
            timestamps.append(time.perf_counter())
            losses.append(metrics["loss"])

        if ranks:
            reports = ranks.train(mesh.Job(graph, optimizer, batch, batch_size, STEPS), on_step).ranks
            parts["compute"] = statistics.mean(x.compute_seconds for x in reports) / STEPS
            parts["communication"] = statistics.mean(x.communication_seconds for x in reports) / STEPS
        else:
            train.fit(trainer, lambda index: batch, trainer.steps + STEPS, on_step=on_step)
        return {"seconds": mean_interval(timestamps), "output": losses, **parts}

    serve_rounds(run_round)


if __name__ == "__main__":
    workload, engine, folder = sys.argv[1:]
    alone = contextlib.nullcontext()
    with alone if engine == "alone" else mesh.connect(2, local=engine == "zmq", threads=1) as ranks:
        pipeline(ranks) if workload == "pipeline" else training(ranks, Path(folder))
