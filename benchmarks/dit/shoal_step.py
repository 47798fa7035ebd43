"""The step in Shoal."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import shoal as sh
from benchmarks import THREADS
from benchmarks.dit.worker import LEARNING_RATE, WEIGHT_DECAY
from shoal import models, ops, train


def training_step(
    sizes: dict[str, int], start: Mapping[str, Any], batch: dict[str, Any]
) -> Callable[[], float]:
    graph = loss_graph(sizes, start, batch, len(batch["images"]))
    optimizer = train.AdamW(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    trainer = train.Trainer(graph, optimizer, session=sh.Session("cpu", THREADS))
    return lambda: trainer.step(batch)["loss"]


def loss_graph(
    sizes: dict[str, int], start: Mapping[str, Any], batch: dict[str, Any], rows: int | str
) -> sh.Graph:
    graph = sh.Graph()
    params = {name: graph.param(name, x.shape, value=x) for name, x in start.items()}
    images, times, labels, wanted = (
        graph.input(name, (rows, *x.shape[1:]), x.dtype) for name, x in batch.items()
    )
    graph.set_outputs(loss=ops.square(models.DiT(**sizes)(params, images, times, labels) - wanted).mean())
    return graph
