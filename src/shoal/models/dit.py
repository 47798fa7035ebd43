"""The class-conditional diffusion transformer of Peebles and Xie, with adaLN-Zero blocks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shoal import nn, ops
from shoal.ir import Array, Value
from shoal.ops.promotion import argument_error, integer

_TIME_SCALE = 1000
_MAX_PERIOD = 10_000
_EPS = 1e-6


@dataclass(frozen=True)
class DiT:
    """A diffusion transformer's configuration. `init` creates its weights, and a call takes them as Values.

    Labels run from 0 to `classes`. The last one means no class, which classifier-free guidance needs.
    """

    image_size: int = 32
    channels: int = 4
    classes: int = 1000
    patch: int = 2
    width: int = 384
    depth: int = 12
    heads: int = 6
    mlp_ratio: int = 4

    def __call__(self, params: Mapping[str, Value], images: Value, times: Value, labels: Value) -> Value:
        """The forward pass, which gives a prediction of the same shape as `images`, [B, C, H, W].

        `times`, from 0 to 1, and `labels` have the shape [B].
        """
        self._check_sizes()
        if images.shape[1:] != (self.channels, self.image_size, self.image_size):
            raise argument_error("DiT", f"the images are {images.type}, which does not fit {self}")
        batch, side, patch = images.shape[0], self.image_size // self.patch, self.patch

        def linear(name: str) -> nn.Linear:
            return nn.Linear(
                params[f"{name}.weight"].T, params[f"{name}.bias"]
            )  # stored as [inputs, outputs]

        def attention(block: str) -> nn.Attention:
            qkv, head_dim = linear(f"{block}.qkv"), self.width // self.heads
            return nn.Attention(
                lambda x: ops.split(qkv(x), 3, -1), linear(f"{block}.attention_out"), head_dim
            )

        patches = images.reshape(batch, self.channels, side, patch, side, patch).transpose(0, 2, 4, 3, 5, 1)
        patches = patches.reshape(batch, side * side, patch * patch * self.channels)
        x = linear("patches")(patches) + self._position_embedding()  # [batch, patches, width]

        angles = times[:, None] * (_TIME_SCALE * _frequencies(self.width // 2))  # [batch, width / 2]
        time = ops.concatenate([ops.cos(angles), ops.sin(angles)], -1).astype(x.dtype)  # [batch, width]
        time = nn.MLP(linear("time.in"), linear("time.out"), ops.silu)(time)
        condition = ops.silu(time + params["label_embedding"][labels])[:, None]  # [batch, 1, width]

        for block in (f"blocks.{index}" for index in range(self.depth)):
            modulation = ops.split(linear(f"{block}.modulation")(condition), 6, -1)  # each [batch, 1, width]

            shift, scale, gate = modulation[:3]
            y = ops.ada_layer_norm(x, scale, shift, eps=_EPS)
            x = ops.gated_residual(x, attention(block)(y), gate)

            shift, scale, gate = modulation[3:]
            y = ops.ada_layer_norm(x, scale, shift, eps=_EPS)
            mlp = nn.MLP(linear(f"{block}.mlp_in"), linear(f"{block}.mlp_out"), _tanh_gelu)
            x = ops.gated_residual(x, mlp(y), gate)

        shift, scale = ops.split(linear("final.modulation")(condition), 2, -1)
        patches = linear("final.out")(ops.ada_layer_norm(x, scale, shift, eps=_EPS))
        patches = patches.reshape(batch, side, side, patch, patch, self.channels)
        return patches.transpose(0, 5, 1, 3, 2, 4).reshape(images.shape)

    def init(self, seed: int = 0) -> dict[str, Array]:
        """Initial weights, by name.

        The adaLN modulation starts at zero, so each block starts as the identity.
        """
        self._check_sizes()
        if integer("DiT", "seed", seed) < 0:
            raise argument_error("DiT", f"seed must be at least 0, and it is {seed}")
        rng, width, pixels = np.random.default_rng(seed), self.width, self.patch**2 * self.channels
        params = {"label_embedding": rng.normal(0, 0.02, (self.classes + 1, width))}

        def linear(name: str, inputs: int, outputs: int, zero: bool = False) -> None:
            shape, limit = (inputs, outputs), math.sqrt(6 / (inputs + outputs))
            params[f"{name}.weight"] = np.zeros(shape) if zero else rng.uniform(-limit, limit, shape)
            params[f"{name}.bias"] = np.zeros(outputs)

        linear("patches", pixels, width)
        linear("time.in", width, width)
        linear("time.out", width, width)
        for block in (f"blocks.{index}" for index in range(self.depth)):
            linear(f"{block}.modulation", width, 6 * width, zero=True)
            linear(f"{block}.qkv", width, 3 * width)
            linear(f"{block}.attention_out", width, width)
            linear(f"{block}.mlp_in", width, self.mlp_ratio * width)
            linear(f"{block}.mlp_out", self.mlp_ratio * width, width)
        linear("final.modulation", width, 2 * width, zero=True)
        linear("final.out", width, pixels, zero=True)
        return {name: array.astype(np.float32) for name, array in params.items()}

    def _check_sizes(self) -> None:
        if not all(isinstance(size, int) and size > 0 for size in vars(self).values()):
            raise argument_error("DiT", f"every size must be a positive integer in {self}")
        if self.image_size % self.patch or self.width % self.heads or self.width % 4:
            rule = "patch must divide image_size, and heads and 4 must divide width"
            raise argument_error("DiT", f"{rule}, in {self}")

    def _position_embedding(self) -> Array:
        """The fixed 2-D sinusoidal embedding of each patch's row and column, of shape [patches, width]."""
        side = self.image_size // self.patch
        angles = np.indices((side, side)).reshape(2, -1, 1) * _frequencies(self.width // 4)
        return np.concatenate([*np.sin(angles), *np.cos(angles)], -1)


def _tanh_gelu(x: Value) -> Value:
    return ops.gelu(x, approximate="tanh")


def _frequencies(count: int) -> Array:
    return np.exp(-math.log(_MAX_PERIOD) * np.arange(count) / count)
