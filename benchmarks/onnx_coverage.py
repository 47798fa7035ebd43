"""Models of many kinds against ONNX Runtime: each must load, agree with its source and be no slower."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from benchmarks import onnx_runtimes
from benchmarks.model_zoo import SPECIMENS, Specimen
from benchmarks.onnx_runtimes import ONNX_RUNTIME, SHOAL, Runner
from benchmarks.pretrained_models import MINILM, tokens
from benchmarks.report import ERROR, RATIO, Figure, Row, Table, milliseconds
from benchmarks.timing import Pace, race, time_in_turns
from shoal.formats import hub

QUANTISED_MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"


def run(pace: Pace) -> Iterator[Table]:
    specimens = [SPECIMENS["mobilenet"]] if pace.quick else SPECIMENS.values()
    yield Table(
        "Other models",
        "Median milliseconds for a run of each of PyTorch's exports, whose batch and length are dynamic. "
        "The error is Shoal's, relative to the largest output of the PyTorch module.",
        [row for specimen in specimens for row in _race_exports(specimen, pace)],
    )
    yield Table(
        "Quantised MiniLM",
        "Median milliseconds for a run of `model_quantized.onnx`. A distance is the root mean square of the "
        "difference from the float model's output, over that of the output.",
        list(_race_quantised(pace)),
    )


def _open(path: str) -> dict[str, Runner]:
    return {SHOAL: onnx_runtimes.open_shoal(path), ONNX_RUNTIME: onnx_runtimes.open_onnx_runtime(path)}


def _verdict(seconds: dict[str, float]) -> Row:
    speed = Figure(seconds[ONNX_RUNTIME] / seconds[SHOAL], RATIO, at_least=1.0)
    return milliseconds(seconds) | {"Speed over ONNX Runtime": speed}


def _race_exports(specimen: Specimen, pace: Pace) -> Iterator[Row]:
    expected = specimen.answer()
    for exporter in specimen.exporters:
        runners = _open(specimen.onnx_path(exporter))
        contestants = {name: functools.partial(runner, specimen.inputs) for name, runner in runners.items()}
        seconds, errors = race(contestants, expected, pace)
        heading: Row = {"Model": specimen.label, "Exporter": exporter, "Error": Figure(errors[SHOAL], ERROR)}
        yield heading | _verdict(seconds)


def _race_quantised(pace: Pace) -> Iterator[Row]:
    """Rounding to bytes magnifies the last bits of floats, so each runtime is held to the float model."""
    runners, original = (
        _open(str(hub.resolve(QUANTISED_MINILM))),
        onnx_runtimes.open_onnx_runtime(MINILM.onnx_path()),
    )
    for batch, length in [(1, 16), (1, 128), (8, 128)][: 1 if pace.quick else None]:
        inputs = tokens(batch, length)
        contestants = {name: functools.partial(runner, inputs) for name, runner in runners.items()}
        (expected,) = original(inputs)
        distances = {
            name: float(np.linalg.norm(contestant()[0] - expected) / np.linalg.norm(expected))
            for name, contestant in contestants.items()
        }
        if not distances[SHOAL] < 1.25 * distances[ONNX_RUNTIME]:
            raise SystemExit(f"a wrong answer, with these distances: {distances}")
        row: Row = {"Tokens": f"{batch}x{length}"}
        row |= {f"{name}'s distance": Figure(distance, "{:.3f}") for name, distance in distances.items()}
        yield row | _verdict(time_in_turns(contestants, pace))
