"""Times the loss and gradients of six DiT sublayers, each x = gated_residual(x, ada_layer_norm(x) @ W, gate).

Every implementation takes x and the six W as inputs, so none can prepack the weights before it is timed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import torch

import shoal as sh
from benchmarks import THREADS
from benchmarks.onnx_runtimes import SHOAL, Inputs
from benchmarks.report import ERROR, RATIO, Metric, Row, Table, milliseconds
from benchmarks.timing import Runner, TimingConfig, check_and_time
from shoal import ops

_EPS = 1e-5
_TRAINED = ("x", *(f"w{layer}" for layer in range(6)))
"""The names of the inputs that get gradients. In the argument list they follow scale, shift and gate."""
_POSITIONS = tuple(range(3, 3 + len(_TRAINED)))

Norm = Literal["layer", "rms"]


class Case(NamedTuple):
    shape: tuple[int, int, int]
    norm: Norm
    target: float
    """The minimum speedup over the fastest baseline that this case should reach."""
    headline: bool = False


CASES = [
    Case((2, 4, 8), "layer", 3),
    Case((8, 64, 128), "layer", 1.5, headline=True),
    Case((8, 64, 128), "rms", 1.5),
    Case((7, 61, 120), "layer", 1.2),
    Case((5, 83, 136), "layer", 1.2),
    Case((4, 256, 384), "layer", 1.05, headline=True),
]


def table(config: TimingConfig) -> Table:
    torch.set_num_threads(THREADS)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # This saves JAX a thread hand-off.
    return Table(
        "Six DiT sublayers",
        "Median milliseconds for the loss and the gradients of x and the six W. Shoal runs the graph from "
        "`grad_with_loss`, and `sh.jit` the same step as a function. "
        "The error is relative to the reference device.",
        [_bench_case(case, config) for case in (CASES[:1] if config.quick else CASES)],
    )


def _bench_case(case: Case, config: TimingConfig) -> Row:
    inputs, norm = _inputs(*case.shape), case.norm
    torch.compiler.reset()  # After a few recompilations, torch.compile would fall back to eager mode.
    baselines = {
        "PyTorch": _pytorch(functools.partial(_pytorch_loss, norm), inputs),
        "torch.compile": _pytorch(
            torch.compile(functools.partial(_pytorch_loss, norm), dynamic=False, fullgraph=True), inputs
        ),
        "JAX jit": _jax(norm, inputs),
    }
    ours = {SHOAL: _shoal(norm, inputs, "cpu"), "`sh.jit`": _shoal_jit(norm, inputs)}
    seconds, errors = check_and_time(ours | baselines, _shoal(norm, inputs, "reference")(), config)
    fastest = min(baselines, key=seconds.__getitem__)
    shape = ", ".join(map(str, case.shape)) + (", RMS norm" if norm == "rms" else "")
    headline = f"DiT sublayers ({shape}), over {fastest}" if case.headline else ""
    speed = Metric(seconds[fastest] / seconds[SHOAL], RATIO, at_least=case.target, headline=headline)
    return {
        "B, S, D": shape,
        **milliseconds(seconds),
        "Speed over the fastest peer": speed,
        "Error": Metric(errors[SHOAL], ERROR, at_most=2e-4),
    }


def _inputs(batch: int, length: int, width: int) -> Inputs:
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    inputs = {name: 0.5 * normal((batch, 1, width)) for name in ("scale", "shift", "gate")}
    # The input has a mean of 1, so that the summed loss does not cancel to nearly zero.
    inputs["x"] = 1 + normal((batch, length, width))
    return inputs | {name: normal((width, width)) / width**0.5 for name in _TRAINED[1:]}


def _shoal_loss(
    norm: Norm, scale: sh.Value, shift: sh.Value, gate: sh.Value, x: sh.Value, *weights: sh.Value
) -> sh.Value:
    for weight in weights:
        x = ops.gated_residual(x, ops.ada_layer_norm(x, scale, shift, norm, _EPS) @ weight, gate)
    return x.sum()


def _pytorch_loss(norm: Norm, scale: Any, shift: Any, gate: Any, x: Any, *weights: Any) -> Any:
    normalise = torch.nn.functional.layer_norm if norm == "layer" else torch.nn.functional.rms_norm
    gain = 1 + scale
    for weight in weights:
        modulated = torch.addcmul(shift, normalise(x, x.shape[-1:], eps=_EPS), gain)
        x = torch.addcmul(x, gate, modulated @ weight)
    return x.sum()


def _jax_loss(norm: Norm, scale: Any, shift: Any, gate: Any, x: Any, *weights: Any) -> Any:
    for weight in weights:
        centred = x - x.mean(-1, keepdims=True) if norm == "layer" else x
        normalised = centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + _EPS)
        x = x + gate * ((normalised * (1 + scale) + shift) @ weight)
    return x.sum()


def _shoal(norm: Norm, inputs: Inputs, device: str) -> Runner:
    graph = sh.Graph()
    graph.set_outputs(_shoal_loss(norm, *(graph.input(name, x.shape) for name, x in inputs.items())))
    return functools.partial(
        sh.Session(device, THREADS).compile(sh.grad_with_loss(graph, _TRAINED)).run, inputs
    )


def _shoal_jit(norm: Norm, inputs: Inputs) -> Runner:
    step = _flat(sh.value_and_grad(functools.partial(_shoal_loss, norm), _POSITIONS))
    return functools.partial(sh.jit(step, device="cpu", threads=THREADS), *inputs.values())


def _pytorch(loss_of: Callable[..., Any], inputs: Inputs) -> Runner:
    tensors = [torch.tensor(array, requires_grad=name in _TRAINED) for name, array in inputs.items()]
    trained = operator.itemgetter(*_POSITIONS)(tensors)

    def step() -> tuple[Any, ...]:
        loss = loss_of(*tensors)
        return loss.detach(), *torch.autograd.grad(loss, trained)

    return step


def _jax(norm: Norm, inputs: Inputs) -> Runner:
    compiled = jax.jit(_flat(jax.value_and_grad(functools.partial(_jax_loss, norm), _POSITIONS)))
    arrays = jax.device_put(list(inputs.values()))

    def step() -> Any:
        results = compiled(*arrays)
        results[-1].block_until_ready()  # All results of one JAX program become ready together.
        return results

    return step


def _flat(value_and_grad: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
    def step(*arguments: Any) -> tuple[Any, ...]:
        loss, gradients = value_and_grad(*arguments)
        return loss, *gradients

    return step
