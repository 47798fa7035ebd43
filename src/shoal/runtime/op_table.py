"""The op table: every op's samples on a device, against the reference. Users and the tests run the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shoal.backends import open_backend
from shoal.backends.base import Backend
from shoal.ir import REGISTRY, Array, DType, Graph, Sample, Value
from shoal.ir.dtypes import as_dtype
from shoal.ir.rewrite import as_values, live_nodes, rewrite
from shoal.runtime.program import Program
from shoal.runtime.segments import compile_graph

TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
"""Relative to an element, plus as much again of the largest one. Other dtypes must be equal."""


class Case(NamedTuple):
    name: str
    sample: Sample
    few_dtypes: tuple[DType, ...]
    """The sample's first dtype and one more, which changes from case to case so that each has its turn."""


class Outcome(NamedTuple):
    case: str
    dtype: DType
    verdict: Literal["passed", "failed", "lacking"]
    problem: str = ""


def cases() -> list[Case]:
    turns: Counter[DType] = Counter()
    table = []
    for name, op in REGISTRY.items():
        for position, sample in enumerate(op.samples):
            other = sorted(sample.dtypes[1:], key=turns.__getitem__)[:1]
            turns.update(other)
            table.append(Case(f"{name}-{position}", sample, (sample.dtypes[0], *other)))
    return table


def check(backend: Backend, case: Case, dtypes: Sequence[DType]) -> list[Outcome]:
    """An outcome for each dtype. One graph holds them all, less the results that the device cannot have."""
    lacks, graph = backend.device().lacks, Graph(case.name)
    inputs: dict[str, Array] = {}
    results: list[tuple[DType, Value]] = []
    for dtype in (dtype for dtype in dtypes if dtype not in lacks):
        arrays = {f"{dtype}_{place}": x for place, x in enumerate(operands(case.sample, dtype))}
        built = case.sample.build(*(graph.input(name, x.shape, dtype) for name, x in arrays.items()))
        results += [(dtype, value) for value in as_values(built) if not _needs_any(value, lacks)]
        inputs |= arrays
    graph.set_outputs(*(value for _, value in results))
    found = _problems(backend, rewrite(graph), inputs) if results else []

    def outcome(dtype: DType) -> Outcome:
        problems = [problem for (given, _), problem in zip(results, found) if given is dtype]
        if any(problems):
            return Outcome(case.name, dtype, "failed", next(filter(None, problems)))
        return Outcome(case.name, dtype, "passed" if problems else "lacking")

    return list(map(outcome, dtypes))


def operands(sample: Sample, dtype: DType) -> list[Array]:
    rng = np.random.default_rng(0)
    return [random_array(rng, shape, dtype, sample.low, sample.high) for shape in sample.shapes]


def random_array(
    rng: np.random.Generator, shape: Sequence[int], dtype: Any = "float32", low: float = -3, high: float = 3
) -> Array:
    element = as_dtype(dtype)
    if element is DType.bool:
        return np.asarray(rng.random(shape) < 0.5)
    if element.kind == "f":
        return np.asarray(rng.uniform(low, high, shape)).astype(element.numpy)
    least, most = int(max(low, element.limits[0])), int(min(high, element.limits[1]))
    return np.asarray(rng.integers(least, most, shape, element.numpy, endpoint=True))


def _needs_any(value: Value, dtypes: Sequence[DType]) -> bool:
    return any(x.dtype in dtypes for node in live_nodes(value.graph.nodes, [value]) for x in node.outputs)


def _problems(backend: Backend, graph: Graph, inputs: dict[str, Array]) -> list[str]:
    """What is wrong with each output, or nothing."""

    def run(on: Backend) -> list[Array]:
        return Program(graph, compile_graph(on, graph)).run(inputs)

    expected = run(open_backend("reference", 1))
    try:
        return [_difference(*pair) for pair in zip(run(backend), expected, strict=True)]
    except Exception as error:  # whatever a driver raises is this case's result, and the table goes on
        return [f"{type(error).__name__}: {error}"] * len(expected)


def _difference(actual: Array, expected: Array) -> str:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)} in place of {expected.dtype}{list(expected.shape)}"
    if tolerance := TOLERANCE.get(actual.dtype.name):
        found, wanted = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        wrong = ~np.isclose(found, wanted, tolerance, tolerance * scale, equal_nan=True)
    else:
        wrong = np.asarray(actual != expected)
    if not wrong.any():
        return ""
    first = int(wrong.argmax())
    return (
        f"{wrong.sum()} of {wrong.size} elements differ, "
        f"such as {actual.flat[first]} in place of {expected.flat[first]}"
    )
