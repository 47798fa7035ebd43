"""The `inference` suite: latency on real models, against ONNX Runtime, OpenVINO and PyTorch."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import shoal as sh
from benchmarks import THREADS, chart, onnx_runtimes
from benchmarks.machine import FmaLoop
from benchmarks.onnx_runtimes import ONNX_RUNTIME, SHOAL, InferenceFn, Inputs
from benchmarks.pretrained_models import MINILM, RESNET, VIT, Model, image, tokens
from benchmarks.report import ERROR, INTEGER, PERCENT, RATIO, Metric, Row, Table, milliseconds
from benchmarks.timing import TimingConfig, check_and_time
from shoal.ir.sizes import evaluate, product, total
from shoal.runtime.inputs import check_inputs

_ONE_THREAD, _PEAK = "one thread", "peak"
_OPENVINO, _OVER_FASTEST = "OpenVINO", "Over the faster of it and OpenVINO"


class Case(NamedTuple):
    label: str
    inputs: Inputs
    target: float
    """The minimum speedup over ONNX Runtime that this case should reach."""
    headline: bool = True


def run(config: TimingConfig) -> Iterator[Table]:
    torch.set_num_threads(THREADS)
    shapes = {(1, 16): 1.15, (1, 128): 1.15, (8, 128): 1.1, (1, 7): 1.1, (3, 37): 1.1, (5, 101): 1.1}
    texts = [Case(f"{b}x{n} tokens", tokens(b, n), target, n % 16 == 0) for (b, n), target in shapes.items()]
    cases = {
        MINILM: texts[:1] if config.quick else texts,
        VIT: [Case("one image", image(), 1.0)],
        RESNET: [Case("one image", image(), 0.85)],
    }
    rows = [pair for model in cases for pair in _bench_model(model, cases[model], config)]
    speeds = [speed for speed, _ in rows]
    headlines = chart.headlines(Table("", "", speeds))
    mean = Metric(statistics.geometric_mean(headlines.values()), RATIO, at_least=1.15)
    yield Table(
        "Inference",
        "Median milliseconds for a run. PyTorch is eager, and the others open the same ONNX file.",
        [*speeds, {"Model": "Geometric mean, without the odd shapes", _OVER_FASTEST: mean}],
    )
    yield Table(
        "Accuracy and efficiency",
        "The error is relative to ONNX Runtime's largest output. GFLOP/s count the model's matmuls and "
        "convolutions as direct sums, which Winograd's method shortens, and the peak is a loop of FMAs on "
        "registers that is timed in the same rounds.",
        [efficiency for _, efficiency in rows],
    )


def _bench_model(model: Model, cases: list[Case], config: TimingConfig) -> Iterator[tuple[Row, Row]]:
    path, fma_loop = model.onnx_path(), FmaLoop()
    models = {
        SHOAL: onnx_runtimes.open_shoal(path),
        ONNX_RUNTIME: onnx_runtimes.open_onnx_runtime(path),
        _OPENVINO: onnx_runtimes.open_openvino(path),
        "PyTorch": _open_pytorch(model),
    } | ({_ONE_THREAD: onnx_runtimes.open_shoal(path, threads=1)} if model == VIT else {})
    for label, inputs, target, headline in cases:
        runners = {name: functools.partial(infer, inputs) for name, infer in models.items()}
        seconds, errors = check_and_time(runners, runners[ONNX_RUNTIME](), config, {_PEAK: fma_loop})
        peak, single_thread = fma_loop.flops / seconds.pop(_PEAK), seconds.pop(_ONE_THREAD, None)
        rate, speed = _flops(sh.load(path), inputs) / seconds[SHOAL], seconds[ONNX_RUNTIME] / seconds[SHOAL]
        heading: Row = {"Model": f"{model.name}, {label}"}
        efficiency = heading | {
            "Error": Metric(errors[SHOAL], ERROR, at_most=1e-4),
            "GFLOP/s": Metric(rate / 1e9, INTEGER),
            "FMA peak": Metric(peak / 1e9, INTEGER),
            "Share of peak": Metric(rate / peak, PERCENT),
        }
        if single_thread:
            efficiency["Speed over one thread"] = Metric(single_thread / seconds[SHOAL], RATIO, at_least=1.8)
        baseline = min(ONNX_RUNTIME, _OPENVINO, key=seconds.__getitem__)
        name = f"{heading['Model']}, over {baseline}" if headline else ""
        speedups = {
            "Speed over ONNX Runtime": Metric(speed, RATIO, at_least=target),
            _OVER_FASTEST: Metric(seconds[baseline] / seconds[SHOAL], RATIO, at_least=1, headline=name),
        }
        yield heading | milliseconds(seconds) | speedups, efficiency


def _open_pytorch(model: Model) -> InferenceFn:
    module = model.module().to(memory_format=torch.channels_last)  # PyTorch convolves fastest in this layout.

    def run_module(inputs: Inputs) -> list[Any]:
        with torch.inference_mode():
            return [module(**{name: torch.from_numpy(array) for name, array in inputs.items()})[0]]

    return run_module


def _flops(graph: sh.Graph, inputs: Inputs) -> int:
    """Count matmul and convolution FLOPs in the unoptimized graph, so compiler padding cannot add to them."""
    multiply_adds = []
    for node in graph.nodes:
        if node.op.name == "matmul":
            multiply_adds.append(node.outputs[0].size * node.inputs[0].shape[-1])
        elif node.op.name == "conv":
            multiply_adds.append(node.outputs[0].size * product(node.inputs[1].shape[1:]))
    return 2 * evaluate(total(multiply_adds), check_inputs(graph, inputs)[1])
