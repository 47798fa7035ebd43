"""The `parity` stage: compares a real GPU with the reference device.

The checks cover every op, the DiT's tolerances, and what the unit tests can only emulate, such as cuBLAS.
"""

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
from benchmarks.report import Metric, Row, Table
from benchmarks.single_sequence import SingleSequence
from benchmarks.timing import relative_error
from shoal import ops
from shoal.backends import open_backend
from shoal.runtime import op_conformance

_OP_TABLE_SHARDS = 16
_REPLAYS = 3
"""Runs per check: the first launches each kernel, the second captures a CUDA graph, the third replays it."""


class Check(NamedTuple):
    name: str
    measure: Callable[[], float]
    limit: float


class CheckResult(NamedTuple):
    check: Check
    value: float
    problem: str = ""


def checks(quick: bool) -> list[Check]:
    partial = functools.partial
    count, shape, rows = len(op_conformance.cases()), *(((2, 4, 8), 64) if quick else ((3, 70, 1152), 512))
    shards = (
        [range(0, count, count // 2)]
        if quick
        else [range(n, count, _OP_TABLE_SHARDS) for n in range(_OP_TABLE_SHARDS)]
    )
    return [
        *(Check("The op table: cases that fail", partial(_op_table, shard), 0) for shard in shards),
        Check("`ada_layer_norm`", partial(_dit_op, "layer", shape, backward=False), 1e-4),
        Check("`ada_layer_norm`", partial(_dit_op, "rms", shape, backward=False), 1e-4),
        Check("`gated_residual`", partial(_dit_op, "gate", shape, backward=False), 1e-5),
        *(
            Check("Their gradients", partial(_dit_op, x, shape, backward=True), 2e-4)
            for x in workloads.DIT_OPS
        ),
        *(
            Check("Six sublayers, relative", partial(_sublayers, each), 2e-4)
            for each in [(2, 4, 8), (3, 17, 40), (4, 128, 256)][: 1 if quick else None]
        ),
        Check("Matmuls through cuBLAS, relative", partial(_matmuls, rows, tf32=False), 1e-5),
        Check("The same with TF32, relative", partial(_matmuls, rows, tf32=True), 3e-3),
        Check("One query over many keys, relative", partial(_decode_attention, 600 if quick else 5000), 1e-5),
        Check("Llama with bfloat16 weights, relative", partial(_llama, None), 1e-4),
        *(
            Check("Quantised Llama, relative", partial(_llama, x), 1e-1)
            for x in ["Q8_0", "Q4_0"][2 * quick :]
        ),
        Check("Subnormals, NaN and a bad index: faults", _edge_cases, 0),
        Check("PyTorch's tensors, in and out through DLPack", _dlpack_round_trip, 0),
    ]


def run_check(check: Check) -> CheckResult:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="shoal.backends.cuda")  # Fail if graph capture fails.
            return CheckResult(check, check.measure())
    except Exception as error:
        return CheckResult(check, math.inf, f"{type(error).__name__}: {error}")


def summary(results: Sequence[CheckResult]) -> tuple[Table, bool]:
    rows: list[Row] = []
    for name, limit in {x.check.name: x.check.limit for x in results}.items():
        worst = float(np.max([x.value for x in results if x.check.name == name]))
        rows.append({"Check": name, "Largest difference": Metric(worst, "{:.2g}", at_most=limit)})
    problems = "".join(f"\n- {x.check.name}: {x.problem}" for x in results if x.problem)
    note = (
        f"Against the reference device, with {len(op_conformance.cases())} cases in the op table.{problems}"
    )
    return Table("Parity", note, rows), all(x.value <= x.check.limit for x in results)


def _op_table(numbers: Sequence[int]) -> float:
    backend, cases = open_backend(DEVICE, 1), op_conformance.cases()
    outcomes = [x for n in numbers for x in op_conformance.check(backend, cases[n], cases[n].quick_dtypes)]
    if failed := [f"{x.case} in {x.dtype}: {x.problem}" for x in outcomes if x.verdict != "passed"]:
        raise AssertionError("; ".join(failed))
    return len(failed)


def _output_pairs(graph: sh.Graph, inputs: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Return (GPU, reference) pairs for each output of several runs. The inputs change between runs."""
    ours, reference = (sh.Session(device).compile(graph) for device in (DEVICE, "reference"))
    runs = [{name: np.roll(x, run) for name, x in inputs.items()} for run in range(_REPLAYS)]
    return [pair for feeds in runs for pair in zip(ours.run(feeds), reference.run(feeds), strict=True)]


def _dit_op(kind: str, shape: workloads.Shape, *, backward: bool) -> float:
    pairs = _output_pairs(*workloads.dit_op(kind, shape, backward=backward))
    return float(np.max([np.abs(ours - expected).max() for ours, expected in pairs]))


def _sublayers(shape: workloads.Shape) -> float:
    return relative_error(*zip(*_output_pairs(*workloads.sublayers(shape))))


def _matmuls(rows: int, *, tf32: bool) -> float:
    """Return the relative error of matmuls with plain, transposed, batched and float64 operands."""

    def matmuls(a: sh.Value, b: sh.Value, c: sh.Value) -> list[sh.Value]:
        wide = a.astype("float64") @ b.astype("float64")
        return [a @ b, a @ c[0].T, b.T @ a.T + 1, c @ c.swapaxes(1, 2), wide]

    inputs = workloads.uniform(a=(rows, 260), b=(260, 300), c=(2, 280, 260))
    with mock.patch.dict(os.environ, SHOAL_TF32=str(int(tf32))):
        return relative_error(*zip(*_output_pairs(workloads.graph_of(matmuls, inputs), inputs)))


def _decode_attention(keys: int) -> float:
    inputs = workloads.uniform(q=(2, 1, 32), k=(2, keys, 32), v=(2, keys, 32))
    return relative_error(
        *zip(*_output_pairs(workloads.graph_of(lambda *xs: [sh.ops.attention(*xs)], inputs), inputs))
    )


def _llama(storage: str | None) -> float:
    model = workloads.TINY_LLAMA
    graph, layout = model.step(workloads.llama_weights(model, storage), model.context)
    ours, reference = (SingleSequence(sh.Session(x).compile(graph), layout) for x in (DEVICE, "reference"))
    prompts = [list(range(length)) for length in range(9, 10 + _REPLAYS)]
    return relative_error(*([each.next_logits(x)[0] for x in prompts] for each in (ours, reference)))


def _edge_cases() -> float:
    inputs = {"x": np.array([1e-40, np.nan, -np.inf], "f"), "index": np.array([-1, -3])}
    graph = workloads.graph_of(lambda x, index: [x * 0.5, x.max(), ops.take(x, index, 0)], inputs)
    wrong = sum(not np.array_equal(*pair, equal_nan=True) for pair in _output_pairs(graph, inputs))
    try:
        sh.Session(DEVICE).compile(graph).run(inputs | {"index": np.array([0, 3])})
    except sh.ShoalError as error:
        return wrong + ("3" not in str(error))
    return wrong + 1


def _dlpack_round_trip() -> float:
    """Return the error of a run on a PyTorch tensor, which shows whether DLPack synchronizes streams.

    PyTorch writes the input on its own CUDA stream just before the run, and overwrites it just after.
    """
    from benchmarks.gpu.timing import TORCH_DEVICE, torch

    inputs = workloads.uniform(x=(1 << (22 if TORCH_DEVICE == "cuda" else 4),))
    program = sh.Session(DEVICE).compile(workloads.graph_of(lambda x: [x + x], inputs))
    with torch.cuda.stream(torch.cuda.Stream() if TORCH_DEVICE == "cuda" else None):
        tensor = torch.tensor(inputs["x"], device=TORCH_DEVICE) * 2
        (result,) = program.run_on_device({"x": tensor})
        tensor.zero_()
        actual = torch.from_dlpack(result).cpu().numpy() if TORCH_DEVICE == "cuda" else result.get()
    return float(np.abs(actual - inputs["x"] * 4).max())
