"""The DiT training step in eager PyTorch, using PyTorch's fused ops wherever one exists."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from benchmarks import THREADS
from benchmarks.dit.worker import LEARNING_RATE, WEIGHT_DECAY


def training_step(
    sizes: dict[str, int], initial_params: Mapping[str, Any], batch: dict[str, Any]
) -> Callable[[], float]:
    torch.set_num_threads(THREADS)
    params = as_params(initial_params)
    images, times, labels, targets = map(torch.from_numpy, batch.values())
    optimizer = torch.optim.AdamW(params.values(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = functional.mse_loss(predict(sizes, params, images, times, labels), targets)
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def as_params(initial_params: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: torch.from_numpy(x.T.copy() if name.endswith(".weight") else x).requires_grad_()
        for name, x in initial_params.items()
    }


def predict(sizes: dict[str, int], params: Mapping[str, Any], images: Any, times: Any, labels: Any) -> Any:
    """Compute the forward pass of `shoal.models.DiT` in PyTorch."""
    batch, channels, width, patch = len(images), sizes["channels"], sizes["width"], sizes["patch"]
    side = sizes["image_size"] // patch

    def linear(name: str, x: Any) -> Any:
        return functional.linear(x, params[f"{name}.weight"], params[f"{name}.bias"])

    def modulated(x: Any, scale: Any, shift: Any) -> Any:
        return torch.addcmul(shift, functional.layer_norm(x, (width,), eps=1e-6), 1 + scale)

    patches = images.reshape(batch, channels, side, patch, side, patch).permute(0, 2, 4, 3, 5, 1)
    x = linear("patches", patches.reshape(batch, side * side, -1)) + _positions(side, width)
    angles = times[:, None] * (1000 * _frequencies(width // 2)).float()
    time = linear("time.out", functional.silu(linear("time.in", torch.cat([angles.cos(), angles.sin()], -1))))
    condition = functional.silu(time + functional.embedding(labels, params["label_embedding"]))[:, None]

    for block in (f"blocks.{index}" for index in range(sizes["depth"])):
        modulation = linear(f"{block}.modulation", condition).chunk(6, -1)

        shift, scale, gate = modulation[:3]
        qkv = linear(f"{block}.qkv", modulated(x, scale, shift)).unflatten(-1, (3, sizes["heads"], -1))
        y = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        x = torch.addcmul(x, gate, linear(f"{block}.attention_out", y))

        shift, scale, gate = modulation[3:]
        y = functional.gelu(linear(f"{block}.mlp_in", modulated(x, scale, shift)), approximate="tanh")
        x = torch.addcmul(x, gate, linear(f"{block}.mlp_out", y))

    shift, scale = linear("final.modulation", condition).chunk(2, -1)
    patches = linear("final.out", modulated(x, scale, shift)).reshape(
        batch, side, side, patch, patch, channels
    )
    return patches.permute(0, 5, 1, 3, 2, 4).reshape(images.shape)


@functools.cache
def _positions(side: int, width: int) -> Any:
    positions = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    angles = (positions[:, :, None] * _frequencies(width // 4)).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], -1).float()


def _frequencies(count: int) -> Any:
    return torch.exp(-math.log(10_000) * torch.arange(count, dtype=torch.float64) / count)
