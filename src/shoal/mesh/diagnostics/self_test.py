"""The checks behind `shoal mesh check`, which compare a mesh's results with NumPy's in float64."""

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
TOLERANCE_PER_STAGE = 2e-5

_FEATURES, _TRAINING_STEPS, _LR = 8, 32, 0.1
_TRAINING_TOLERANCE = 1e-4


@dataclass(frozen=True)
class PipelineCheck:
    """The result of the pipeline check. The field names are keys of the command's JSON output."""

    passed: bool
    steps: int
    hops: int
    """The number of pipeline stages, which is one for each worker."""
    error: float
    """The largest error in the last stage's output: absolute, or relative for values above 1."""
    tolerance: float
    first_wrong_rank: int | None


@dataclass(frozen=True)
class TrainingCheck:
    """The result of the training check. The field names are keys of the command's JSON output."""

    passed: bool
    first_loss: float
    last_loss: float
    replicas_agree: bool
    error: float
    """The largest difference between a trained param and the same training in NumPy."""
    ranks: list[RankReport]


def check_pipeline(mesh: Mesh, steps: int) -> PipelineCheck:
    """Stream inputs through one stage per worker, and check every stage to find the first wrong rank."""
    stages = range(1, mesh.world)
    pipeline = mesh.pipeline([_stage(n) for n in stages], outputs=[f"x{n}" for n in stages])
    errors, tolerances = np.zeros(len(stages)), [n * TOLERANCE_PER_STAGE for n in stages]
    for step, results in enumerate(pipeline.stream({"x0": _input(step)} for step in range(steps))):
        expected = _input(step).astype(np.float64)
        for index, result in enumerate(results):
            expected = _gelu(expected * 3 + 1)
            errors[index] = np.maximum(errors[index], _error(result, expected))
    wrong = [x.rank for x, passed in zip(pipeline.placement, errors <= tolerances) if not passed]
    first_wrong = next(iter(wrong), None)
    return PipelineCheck(not wrong, steps, len(stages), float(errors[-1]), tolerances[-1], first_wrong)


def check_training(mesh: Mesh) -> TrainingCheck:
    """Fit a linear regression on uneven shards, and compare it with full-batch gradient descent in NumPy."""
    shares, rng = [16 + 3 * rank for rank in range(mesh.world)], np.random.default_rng(0)
    x = rng.standard_normal((sum(shares), _FEATURES), np.float32)
    y = x @ rng.standard_normal(_FEATURES, np.float32) + 0.1 * rng.standard_normal(len(x), np.float32)
    graph = Graph("regression")
    weights = graph.param("w", _FEATURES, value=np.zeros(_FEATURES))
    residuals = graph.input("x", ("rows", _FEATURES)) @ weights - graph.input("y", "rows")
    graph.set_outputs(loss=ops.square(residuals).mean())
    report = mesh.train(Job(graph, SGD(_LR), {"x": x, "y": y}, len(x), _TRAINING_STEPS, shares=shares))
    expected = np.zeros(_FEATURES)
    for _ in range(_TRAINING_STEPS):
        expected -= _LR * 2 * x.T @ (x @ expected - y) / len(x)
    (first, *_, last), error = report.history["loss"], _error(report.params["w"], expected)
    passed = last < first and report.replicas_agree and error <= _TRAINING_TOLERANCE
    return TrainingCheck(passed, first, last, report.replicas_agree, error, report.ranks)


def _stage(number: int) -> Stage:
    graph = Graph(f"check, stage {number}")
    with graph.building("check"):
        graph.set_outputs(**{f"x{number}": ops.gelu(graph.input(f"x{number - 1}", WIDTH) * 3 + 1)})
    return Stage(graph)


def _input(step: int) -> Array:
    return np.random.default_rng(step).standard_normal(WIDTH, np.float32)


def _gelu(x: Array) -> Array:
    return np.array([0.5 * each * math.erfc(-each / math.sqrt(2)) for each in x])


def _error(actual: Array, expected: Array) -> float:
    """Return the largest error, relative for values above 1. A correct overflow to infinity counts as none.

    Each stage triples large values, so float32 overflows after about 80 stages.
    """
    if actual.shape != expected.shape:
        return math.inf
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / np.maximum(np.abs(expected), 1)
        return float(np.where(np.isinf(actual) & (actual == expected.astype(np.float32)), 0, errors).max())
