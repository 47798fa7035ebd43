"""The DiT training step in Shoal: a loss graph and an AdamW `Trainer`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import shoal as sh
from benchmarks import THREADS
from benchmarks.dit.worker import LEARNING_RATE, WEIGHT_DECAY
from shoal import models, ops, train


def training_step(
    sizes: dict[str, int], initial_params: Mapping[str, Any], batch: dict[str, Any]
) -> Callable[[], float]:
    graph = loss_graph(sizes, initial_params, batch, len(batch["images"]))
    optimizer = train.AdamW(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    trainer = train.Trainer(graph, optimizer, session=sh.Session("cpu", THREADS))
    return lambda: trainer.step(batch)["loss"]


def loss_graph(
    sizes: dict[str, int], initial_params: Mapping[str, Any], batch: dict[str, Any], rows: int | str
) -> sh.Graph:
    graph = sh.Graph()
    params = {name: graph.param(name, x.shape, value=x) for name, x in initial_params.items()}
    images, times, labels, targets = (
        graph.input(name, (rows, *x.shape[1:]), x.dtype) for name, x in batch.items()
    )
    graph.set_outputs(loss=ops.square(models.DiT(**sizes)(params, images, times, labels) - targets).mean())
    return graph
