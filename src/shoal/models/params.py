"""How a model's code asks for its weights: by GGUF name and shape, as float32 Values or whole layers."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

import numpy as np

from shoal import nn, ops
from shoal.formats.weight_conversion import Weight, block_sizes
from shoal.ir import DType, Graph, Value


def placeholder_weight(shape: tuple[int, ...], dtype: DType, format: str | None = None) -> Weight:
    """A weight with this shape and storage format that takes no memory, for planning without the data."""
    size, nbytes = block_sizes(format) if format else (1, 1)
    zero = np.zeros((), np.uint8 if format else dtype.numpy)
    return Weight(np.broadcast_to(zero, (*shape[:-1], shape[-1] // size * nbytes)), format)


def squeezed_filter(weight: Weight) -> Weight:
    """PyTorch's depthwise filter of [channels, 1, taps] as GGUF's [channels, taps]. Other shapes are kept."""
    return Weight(weight.array[:, 0], weight.format) if weight.shape[1:-1] == (1,) else weight


@dataclass(frozen=True)
class Params:
    """Declares a weight as a param of the graph when the model first asks for it.

    A model's code is therefore the only list of its weights: tracing it tells their names and shapes.
    """

    graph: Graph
    fetch: Callable[[str, tuple[int, ...]], Weight]
    """Supplies the weight of this name and shape."""
    eps: float
    """The epsilon of the model's norms."""
    biased: Container[str]
    """The names of the linear projections that have a bias, without their prefix, such as `attn_q`."""
    prefix: str = ""

    def __call__(self, name: str, *shape: int) -> Value:
        weight, param = self._declare(name, shape)
        return weight.elements(param)

    def of_layer(self, layer: int) -> Params:
        return replace(self, prefix=f"blk.{layer}.")

    def linear(self, name: str, inputs: int, outputs: int) -> nn.Linear:
        weight = self(f"{name}.weight", outputs, inputs)
        return nn.Linear(weight, self(f"{name}.bias", outputs) if name in self.biased else None)

    def rms_norm(self, name: str, size: int) -> nn.RMSNorm:
        return nn.RMSNorm(self(f"{name}.weight", size), self.eps)

    def embed(self, name: str, tokens: Value, vocab_size: int, size: int) -> Value:
        """Look tokens up in an embedding table. Only their rows are dequantised."""
        weight, param = self._declare(f"{name}.weight", (vocab_size, size))
        return weight.elements(ops.take(param, tokens, 0))

    def _declare(self, name: str, shape: tuple[int, ...]) -> tuple[Weight, Value]:
        weight = self.fetch(name := self.prefix + name, shape)
        params = self.graph.params
        return weight, params[name] if name in params else weight.declare(self.graph, name)
