"""A language model's configuration, read by the key names of config.json whether it is that or GGUF."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.model_config import ConfigReader
from shoal.formats.weight_conversion import Weight

T = TypeVar("T")


class Config(ConfigReader):
    """The keys of config.json, or given `tensors`, the metadata of the GGUF file that holds them."""

    def __init__(
        self,
        values: Mapping[str, Any],
        prefix: str = "",
        aliases: Mapping[str, str] | None = None,
        tensors: Mapping[str, Weight] | None = None,
    ) -> None:
        super().__init__(values, prefix, aliases)
        self.is_gguf = tensors is not None
        self.tensors = dict(tensors or {})
        """A GGUF file's tensors. A reader removes those that hold settings, such as RoPE's factors."""

    def per_layer(self, key: str, default: Sequence[T], known: Sequence[T]) -> list[T]:
        """Read a list with one of the `known` values for each layer, of which `default` has as many."""
        values = self._read(key, default)
        values = values.tolist() if isinstance(values, np.ndarray) else values
        if not isinstance(values, list) or len(values) != len(default) or any(x not in known for x in values):
            choices = " or ".join(map(str, known))
            raise ShoalError(f"{self._stored(key)} must say {choices} for each of the {len(default)} layers")
        return values

    def gguf_biases(self) -> frozenset[str]:
        """The names of the projections, such as `attn_q`, for which a GGUF file has a bias."""
        return frozenset(name.split(".")[-2] for name in self.tensors if name.endswith(".bias"))
