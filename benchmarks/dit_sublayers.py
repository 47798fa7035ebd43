"""The loss and gradients of six sublayers, each x = gated_residual(x, ada_layer_norm(x) @ W, gate).

Every contestant takes x and the six W as inputs, so none can lay the weights out before the race.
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
from benchmarks.report import ERROR, RATIO, Figure, Row, Table, milliseconds
from benchmarks.timing import Contestant, Pace, race
from shoal import ops

_EPS = 1e-5
_TRAINED = ("x", *(f"w{layer}" for layer in range(6)))
"""The inputs that get gradients. They follow scale, shift and gate."""
_POSITIONS = tuple(range(3, 3 + len(_TRAINED)))

Norm = Literal["layer", "rms"]


class Case(NamedTuple):
    shape: tuple[int, int, int]
    norm: Norm
    target: float
    """The least speed over the fastest peer."""
    headline: bool = False


CASES = [
    Case((2, 4, 8), "layer", 3),
    Case((8, 64, 128), "layer", 1.5, headline=True),
    Case((8, 64, 128), "rms", 1.5),
    Case((7, 61, 120), "layer", 1.2),
    Case((5, 83, 136), "layer", 1.2),
    Case((4, 256, 384), "layer", 1.05, headline=True),
]


def table(pace: Pace) -> Table:
    torch.set_num_threads(THREADS)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # spares it a hand-over between threads
    return Table(
        "Six DiT sublayers",
        "Median milliseconds for the loss and the gradients of x and the six W. Shoal runs the graph from "
        "`grad_with_loss`, and `sh.jit` the same step as a function. "
        "The error is relative to the reference device.",
        [_race_case(case, pace) for case in (CASES[:1] if pace.quick else CASES)],
    )


def _race_case(case: Case, pace: Pace) -> Row:
    inputs, norm = _inputs(*case.shape), case.norm
    torch.compiler.reset()  # past a few shapes it would fall back to eager
    peers = {
        "PyTorch": _pytorch(functools.partial(_pytorch_loss, norm), inputs),
        "torch.compile": _pytorch(
            torch.compile(functools.partial(_pytorch_loss, norm), dynamic=False, fullgraph=True), inputs
        ),
        "JAX jit": _jax(norm, inputs),
    }
    ours = {SHOAL: _shoal(norm, inputs, "cpu"), "`sh.jit`": _shoal_jit(norm, inputs)}
    seconds, errors = race(ours | peers, _shoal(norm, inputs, "reference")(), pace)
    fastest = min(peers, key=seconds.__getitem__)
    shape = ", ".join(map(str, case.shape)) + (", RMS norm" if norm == "rms" else "")
    headline = f"DiT sublayers ({shape}), over {fastest}" if case.headline else ""
    speed = Figure(seconds[fastest] / seconds[SHOAL], RATIO, at_least=case.target, headline=headline)
    return {
        "B, S, D": shape,
        **milliseconds(seconds),
        "Speed over the fastest peer": speed,
        "Error": Figure(errors[SHOAL], ERROR, at_most=2e-4),
    }


def _inputs(batch: int, length: int, width: int) -> Inputs:
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    inputs = {name: 0.5 * normal((batch, 1, width)) for name in ("scale", "shift", "gate")}
    inputs["x"] = 1 + normal(
        (batch, length, width)
    )  # off centre, so that the loss does not cancel to nothing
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


def _shoal(norm: Norm, inputs: Inputs, device: str) -> Contestant:
    graph = sh.Graph()
    graph.set_outputs(_shoal_loss(norm, *(graph.input(name, x.shape) for name, x in inputs.items())))
    return functools.partial(
        sh.Session(device, THREADS).compile(sh.grad_with_loss(graph, _TRAINED)).run, inputs
    )


def _shoal_jit(norm: Norm, inputs: Inputs) -> Contestant:
    step = _flat(sh.value_and_grad(functools.partial(_shoal_loss, norm), _POSITIONS))
    return functools.partial(sh.jit(step, device="cpu", threads=THREADS), *inputs.values())


def _pytorch(loss_of: Callable[..., Any], inputs: Inputs) -> Contestant:
    tensors = [torch.tensor(array, requires_grad=name in _TRAINED) for name, array in inputs.items()]
    trained = operator.itemgetter(*_POSITIONS)(tensors)

    def step() -> tuple[Any, ...]:
        loss = loss_of(*tensors)
        return loss.detach(), *torch.autograd.grad(loss, trained)

    return step


def _jax(norm: Norm, inputs: Inputs) -> Contestant:
    compiled = jax.jit(_flat(jax.value_and_grad(functools.partial(_jax_loss, norm), _POSITIONS)))
    arrays = jax.device_put(list(inputs.values()))

    def step() -> Any:
        results = compiled(*arrays)
        results[-1].block_until_ready()  # the results of one program are ready together
        return results

    return step


def _flat(value_and_grad: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
    def step(*arguments: Any) -> tuple[Any, ...]:
        loss, gradients = value_and_grad(*arguments)
        return loss, *gradients

    return step
