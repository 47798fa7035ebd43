"""Proving that a mesh computes rightly, against the host in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from shoal import ops
from shoal.ir import Array, Graph
from shoal.mesh.coordinator import Mesh
from shoal.mesh.parallel.data_parallel import Job
from shoal.mesh.parallel.pipeline import Stage
from shoal.mesh.transport.messages import RankReport
from shoal.train import SGD

WIDTH = 64
TOLERANCE_PER_HOP = 2e-5

_FEATURES, _TRAINING_STEPS, _RATE = 8, 32, 0.1
_TRAINING_TOLERANCE = 1e-4


@dataclass(frozen=True)
class PipelineCheck:
    passed: bool
    steps: int
    hops: int
    error: float
    """The largest after the last hop: absolute, or relative for values above 1."""
    tolerance: float
    first_wrong_rank: int | None


@dataclass(frozen=True)
class TrainingCheck:
    passed: bool
    first_loss: float
    last_loss: float
    replicas_agree: bool
    error: float
    """The largest difference of a param from the host's."""
    ranks: list[RankReport]


def check_pipeline(mesh: Mesh, steps: int) -> PipelineCheck:
    """Every hop's result comes back, so that the first to go wrong can be named."""
    hops = range(1, mesh.world)
    pipeline = mesh.pipeline([_stage(hop) for hop in hops], outputs=[f"x{hop}" for hop in hops])
    errors = np.zeros(len(hops))
    for step, results in enumerate(pipeline.stream({"x0": _input(step)} for step in range(steps))):
        expected = _input(step).astype(np.float64)
        for place, result in enumerate(results):
            expected = _gelu(expected * 3 + 1)
            errors[place] = np.maximum(errors[place], _error(result, expected))
    wrong = [
        x.rank
        for hop, x, error in zip(hops, pipeline.placement, errors)
        if not error <= hop * TOLERANCE_PER_HOP
    ]
    tolerance = len(hops) * TOLERANCE_PER_HOP
    return PipelineCheck(not wrong, steps, len(hops), float(errors[-1]), tolerance, next(iter(wrong), None))


def check_training(mesh: Mesh) -> TrainingCheck:
    """A linear regression on shards of unlike sizes. Each step takes all rows, so the host's is simple."""
    shares, rng = [16 + 3 * rank for rank in range(mesh.world)], np.random.default_rng(0)
    x = rng.standard_normal((sum(shares), _FEATURES), np.float32)
    y = x @ rng.standard_normal(_FEATURES, np.float32) + 0.1 * rng.standard_normal(len(x), np.float32)
    graph = Graph("regression")
    weights = graph.param("w", _FEATURES, value=np.zeros(_FEATURES))
    misses = graph.input("x", ("rows", _FEATURES)) @ weights - graph.input("y", "rows")
    graph.set_outputs(loss=ops.square(misses).mean())
    report = mesh.train(Job(graph, SGD(_RATE), {"x": x, "y": y}, len(x), _TRAINING_STEPS, shares=shares))
    expected = np.zeros(_FEATURES)
    for _ in range(_TRAINING_STEPS):
        expected -= _RATE * 2 * x.T @ (x @ expected - y) / len(x)
    (first, *_, last), error = report.history["loss"], _error(report.params["w"], expected)
    passed = last < first and report.replicas_agree and error <= _TRAINING_TOLERANCE
    return TrainingCheck(passed, first, last, report.replicas_agree, error, report.ranks)


def _stage(hop: int) -> Stage:
    graph = Graph(f"check, hop {hop}")
    with graph.building("check"):
        graph.set_outputs(**{f"x{hop}": ops.gelu(graph.input(f"x{hop - 1}", WIDTH) * 3 + 1)})
    return Stage(graph)


def _input(step: int) -> Array:
    return np.random.default_rng(step).standard_normal(WIDTH, np.float32)


def _gelu(x: Array) -> Array:
    return np.array([0.5 * each * math.erfc(-each / math.sqrt(2)) for each in x])


def _error(actual: Array, expected: Array) -> float:
    """Each hop triples large values, so after some 80 of them infinity is the right float32."""
    if actual.shape != expected.shape:
        return math.inf
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / np.maximum(np.abs(expected), 1)
        return float(np.where(np.isinf(actual) & (actual == expected.astype(np.float32)), 0, errors).max())
