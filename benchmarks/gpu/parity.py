"""What must hold on a real card: the op table, the DiT's tolerances, and what the tests only imitate."""

from __future__ import annotations

import functools
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import shoal as sh
from benchmarks.gpu import DEVICE, workloads
from benchmarks.report import Figure, Row, Table
from benchmarks.timing import relative_error
from shoal import ops
from shoal.backends import open_backend
from shoal.llm.runner import ModelRunner
from shoal.runtime import op_table

_TABLE_PARTS = 16
_REPLAYS = 3
"""The first run is launched kernel by kernel, the second captured, and the third replayed."""


class Check(NamedTuple):
    name: str
    measure: Callable[[], float]
    limit: float


class Verdict(NamedTuple):
    check: Check
    value: float
    problem: str = ""


def checks(quick: bool) -> list[Check]:
    part = functools.partial
    count, shape, rows = len(op_table.cases()), *(((2, 4, 8), 64) if quick else ((3, 70, 1152), 512))
    shares = (
        [range(0, count, count // 2)]
        if quick
        else [range(n, count, _TABLE_PARTS) for n in range(_TABLE_PARTS)]
    )
    return [
        *(Check("The op table: cases that fail", part(_table, share), 0) for share in shares),
        Check("`ada_layer_norm`", part(_dit_op, "layer", shape, backward=False), 1e-4),
        Check("`ada_layer_norm`", part(_dit_op, "rms", shape, backward=False), 1e-4),
        Check("`gated_residual`", part(_dit_op, "gate", shape, backward=False), 1e-5),
        *(Check("Their gradients", part(_dit_op, x, shape, backward=True), 2e-4) for x in workloads.DIT_OPS),
        *(
            Check("Six sublayers, relative", part(_sublayers, each), 2e-4)
            for each in [(2, 4, 8), (3, 17, 40), (4, 128, 256)][: 1 if quick else None]
        ),
        Check("Products through cuBLAS, relative", part(_products, rows, tf32=False), 1e-5),
        Check("The same with TF32, relative", part(_products, rows, tf32=True), 3e-3),
        Check("One query over many keys, relative", part(_lone_query, 600 if quick else 5000), 1e-5),
        Check("Llama with bfloat16 weights, relative", part(_llama, None), 1e-4),
        *(Check("Quantised Llama, relative", part(_llama, x), 1e-1) for x in ["Q8_0", "Q4_0"][2 * quick :]),
        Check("Subnormals, NaN and a bad index: faults", _edges, 0),
        Check("PyTorch's tensors, in and out through DLPack", _shared_with_pytorch, 0),
    ]


def carry_out(check: Check) -> Verdict:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="shoal.backends.cuda")  # a capture that failed
            return Verdict(check, check.measure())
    except Exception as error:
        return Verdict(check, math.inf, f"{type(error).__name__}: {error}")


def summary(verdicts: Sequence[Verdict]) -> tuple[Table, bool]:
    rows: list[Row] = []
    for name, limit in {x.check.name: x.check.limit for x in verdicts}.items():
        worst = float(np.max([x.value for x in verdicts if x.check.name == name]))
        rows.append({"Check": name, "Largest difference": Figure(worst, "{:.2g}", at_most=limit)})
    problems = "".join(f"\n- {x.check.name}: {x.problem}" for x in verdicts if x.problem)
    note = f"Against the reference device, with {len(op_table.cases())} cases in the op table.{problems}"
    return Table("Answers", note, rows), all(x.value <= x.check.limit for x in verdicts)


def _table(numbers: Sequence[int]) -> float:
    backend, cases = open_backend(DEVICE, 1), op_table.cases()
    outcomes = [x for n in numbers for x in op_table.check(backend, cases[n], cases[n].few_dtypes)]
    if failed := [f"{x.case} in {x.dtype}: {x.problem}" for x in outcomes if x.verdict != "passed"]:
        raise AssertionError("; ".join(failed))
    return len(failed)


def _answers(graph: sh.Graph, inputs: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each output of several runs, beside the reference's. Every run has other inputs than the one before."""
    ours, reference = (sh.Session(device).compile(graph) for device in (DEVICE, "reference"))
    runs = [{name: np.roll(x, run) for name, x in inputs.items()} for run in range(_REPLAYS)]
    return [pair for given in runs for pair in zip(ours.run(given), reference.run(given), strict=True)]


def _dit_op(kind: str, shape: workloads.Shape, *, backward: bool) -> float:
    pairs = _answers(*workloads.dit_op(kind, shape, backward=backward))
    return float(np.max([np.abs(ours - expected).max() for ours, expected in pairs]))


def _sublayers(shape: workloads.Shape) -> float:
    return relative_error(*zip(*_answers(*workloads.sublayers(shape))))


def _products(rows: int, *, tf32: bool) -> float:
    """Each operand as it is and transposed, a batch, and float64."""

    def products(a: sh.Value, b: sh.Value, c: sh.Value) -> list[sh.Value]:
        wide = a.astype("float64") @ b.astype("float64")
        return [a @ b, a @ c[0].T, b.T @ a.T + 1, c @ c.swapaxes(1, 2), wide]

    inputs = workloads.uniform(a=(rows, 260), b=(260, 300), c=(2, 280, 260))
    with mock.patch.dict(os.environ, SHOAL_TF32=str(int(tf32))):
        return relative_error(*zip(*_answers(workloads.graph_of(products, inputs), inputs)))


def _lone_query(keys: int) -> float:
    inputs = workloads.uniform(q=(2, 1, 32), k=(2, keys, 32), v=(2, keys, 32))
    return relative_error(
        *zip(*_answers(workloads.graph_of(lambda *xs: [sh.ops.attention(*xs)], inputs), inputs))
    )


def _llama(storage: str | None) -> float:
    model = workloads.TINY_LLAMA
    graph = model.graph(workloads.llama_weights(model, storage), model.context)
    ours, reference = (
        ModelRunner(sh.Session(x).compile(graph), model.vocabulary) for x in (DEVICE, "reference")
    )
    prompts = [list(range(length)) for length in range(9, 10 + _REPLAYS)]
    return relative_error(*([each.next_logits(x)[0] for x in prompts] for each in (ours, reference)))


def _edges() -> float:
    inputs = {"x": np.array([1e-40, np.nan, -np.inf], "f"), "index": np.array([-1, -3])}
    graph = workloads.graph_of(lambda x, index: [x * 0.5, x.max(), ops.take(x, index, 0)], inputs)
    wrong = sum(not np.array_equal(*pair, equal_nan=True) for pair in _answers(graph, inputs))
    try:
        sh.Session(DEVICE).compile(graph).run(inputs | {"index": np.array([0, 3])})
    except sh.ShoalError as error:
        return wrong + ("3" not in str(error))
    return wrong + 1


def _shared_with_pytorch() -> float:
    """The input is written on a stream of PyTorch's just before the run, and is overwritten just after."""
    from benchmarks.gpu.timing import PLACE, torch

    inputs = workloads.uniform(x=(1 << (22 if PLACE == "cuda" else 4),))
    program = sh.Session(DEVICE).compile(workloads.graph_of(lambda x: [x + x], inputs))
    with torch.cuda.stream(torch.cuda.Stream() if PLACE == "cuda" else None):
        tensor = torch.tensor(inputs["x"], device=PLACE) * 2
        (result,) = program.run_on_device({"x": tensor})
        tensor.zero_()
        found = torch.from_dlpack(result).cpu().numpy() if PLACE == "cuda" else result.get()
    return float(np.abs(found - inputs["x"] * 4).max())
