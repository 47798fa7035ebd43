"""The `step` stage: times the loss and gradients of six DiT sublayers on the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from benchmarks.gpu import timing, workloads
from benchmarks.gpu.timing import EAGER, SHOAL, torch
from benchmarks.report import Row, Table
from benchmarks.timing import Runner

_SHAPES = [(8, 64, 128), (4, 256, 384), (32, 256, 1152)]


def table(quick: bool) -> Table:
    return Table(
        "Six DiT sublayers",
        "Median microseconds for the loss and the gradients of x and the six W, in runs of 5 steps on arrays "
        "that are on the GPU. All are in float32, without TF32.",
        [_bench(shape, quick) for shape in ([(2, 4, 8)] if quick else _SHAPES)],
    )


def _bench(shape: workloads.Shape, quick: bool) -> Row:
    graph, inputs = workloads.sublayers(shape)
    tensors = [timing.tensor(x, trained=name in workloads.TRAINED) for name, x in inputs.items()]
    trained = [x for x in tensors if x.requires_grad]

    def torch_runner(loss_of: Callable[..., Any]) -> Runner:
        def step() -> list[Any]:
            loss = loss_of(*tensors)
            return [loss.detach(), *torch.autograd.grad(loss, trained)]

        return step

    baselines = {EAGER: torch_runner(_loss)} | timing.compiled(_loss, torch_runner)
    times = timing.check_and_time(
        {SHOAL: timing.shoal_runner(graph, inputs)} | baselines, baselines[EAGER](), 5, quick
    )
    return {"B, S, D": ", ".join(map(str, shape)), **times.cells(), **times.speed(target=1)}


def _loss(scale: Any, shift: Any, gate: Any, x: Any, *weights: Any) -> Any:
    gain = 1 + scale
    for weight in weights:
        normalised = torch.nn.functional.layer_norm(x, x.shape[-1:], eps=workloads.EPS)
        x = torch.addcmul(x, gate, torch.addcmul(shift, normalised, gain) @ weight)
    return x.sum()
