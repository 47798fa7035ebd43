"""The op table: a conformance check that runs every op's samples on a device against the reference.

`shoal devices --check` and the test suite both run it.
"""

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
from shoal.runtime.graph_segments import compile_graph
from shoal.runtime.program import Program

TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
"""The tolerance for each float dtype. It serves as `rtol`, and times the largest expected element as `atol`.
Results of other dtypes must be exactly equal."""


class Case(NamedTuple):
    """One sample of one op."""

    name: str
    sample: Sample
    quick_dtypes: tuple[DType, ...]
    """The dtypes for a quick check: the sample's first dtype, and the one of its others that earlier cases
    have used least."""


class Outcome(NamedTuple):
    """The result of one case in one dtype. "lacking" means that the device lacks a dtype that it needs."""

    case: str
    dtype: DType
    verdict: Literal["passed", "failed", "lacking"]
    problem: str = ""


def cases() -> list[Case]:
    dtype_uses: Counter[DType] = Counter()
    table = []
    for name, op in REGISTRY.items():
        for position, sample in enumerate(op.samples):
            other = sorted(sample.dtypes[1:], key=dtype_uses.__getitem__)[:1]
            dtype_uses.update(other)
            table.append(Case(f"{name}-{position}", sample, (sample.dtypes[0], *other)))
    return table


def check(backend: Backend, case: Case, dtypes: Sequence[DType]) -> list[Outcome]:
    """Run a case on a back end, and return an outcome for each of `dtypes`.

    All the dtypes share one graph, which leaves out the results that need a dtype that the device lacks.
    """
    lacks, graph = backend.device().lacks, Graph(case.name)
    inputs: dict[str, Array] = {}
    results: list[tuple[DType, Value]] = []
    for dtype in (dtype for dtype in dtypes if dtype not in lacks):
        arrays = {f"{dtype}_{position}": x for position, x in enumerate(operands(case.sample, dtype))}
        built = case.sample.build(*(graph.input(name, x.shape, dtype) for name, x in arrays.items()))
        results += [(dtype, value) for value in as_values(built) if not _needs_any(value, lacks)]
        inputs |= arrays
    graph.set_outputs(*(value for _, value in results))
    messages = _problems(backend, rewrite(graph), inputs) if results else []

    def outcome(dtype: DType) -> Outcome:
        problems = [text for (input_dtype, _), text in zip(results, messages) if input_dtype is dtype]
        if any(problems):
            return Outcome(case.name, dtype, "failed", next(filter(None, problems)))
        return Outcome(case.name, dtype, "passed" if problems else "lacking")

    return list(map(outcome, dtypes))


def operands(sample: Sample, dtype: DType) -> list[Array]:
    """Random operands for a sample, the same on every call."""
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
    lowest, highest = int(max(low, element.limits[0])), int(min(high, element.limits[1]))
    return np.asarray(rng.integers(lowest, highest, shape, element.numpy, endpoint=True))


def _needs_any(value: Value, dtypes: Sequence[DType]) -> bool:
    """Whether computing `value` makes a result of any of these dtypes."""
    return any(x.dtype in dtypes for node in live_nodes(value.graph.nodes, [value]) for x in node.outputs)


def _problems(backend: Backend, graph: Graph, inputs: dict[str, Array]) -> list[str]:
    """For each output, describe how the back end's result differs from the reference, or "" if it matches."""

    def run(target: Backend) -> list[Array]:
        return Program(graph, compile_graph(target, graph)).run(inputs)

    expected = run(open_backend("reference", 1))
    try:
        return [_difference(*pair) for pair in zip(run(backend), expected, strict=True)]
    except Exception as error:  # any error from a driver fails only this case, and the other cases still run
        return [f"{type(error).__name__}: {error}"] * len(expected)


def _difference(actual: Array, expected: Array) -> str:
    """Describe how an array differs from the expected one, or return "" if it is within tolerance."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)} in place of {expected.dtype}{list(expected.shape)}"
    if tolerance := TOLERANCE.get(actual.dtype.name):
        actual64, expected64 = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(expected64[np.isfinite(expected64)]).max(initial=0)
        wrong = ~np.isclose(actual64, expected64, tolerance, tolerance * scale, equal_nan=True)
    else:
        wrong = np.asarray(actual != expected)
    if not wrong.any():
        return ""
    first = int(wrong.argmax())
    return (
        f"{wrong.sum()} of {wrong.size} elements differ, "
        f"such as {actual.flat[first]} in place of {expected.flat[first]}"
    )
