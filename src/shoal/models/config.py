"""A language model's configuration, read by the key names of config.json whether it is that or GGUF."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.model_config import MAX_COUNT, ConfigReader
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
        self.is_permuted = self.is_gguf
        """Whether the weights are in the order that `Decoder.to_gguf` and llama.cpp's converter give them."""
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

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(self._aliases.get(key, key)), list | np.ndarray)

    def counts(self, key: str, layers: int, low: int = 1) -> list[int]:
        """Read an integer of at least `low` for each layer, from one number for them all or from a list."""
        if not self.is_list(key):
            return [self.count(key, low=low)] * layers
        values = self._read(key, None)
        values = values.tolist() if isinstance(values, np.ndarray) else list(values)
        if len(values) != layers or not all(type(x) is int and low <= x <= MAX_COUNT for x in values):
            raise self._invalid(key, f"it must have a whole number from {low} up for each of {layers} layers")
        return values

    def layer_sections(self, key: str, layers: int) -> list[ConfigReader]:
        """A reader for each layer's entry, if any, in an object whose keys are zero-padded layer numbers."""
        padded = {name.lstrip("0") or "0": name for name in self.get(key, dict, {})}
        section = self.section(key)
        return [section.section(padded.get(str(layer), str(layer))) for layer in range(layers)]

    def override(self, **values: object) -> None:
        """Replace keys' values for all later reads. None removes a key."""
        self.ignore(*values)
        stored = self._values | {self._aliases.get(key, key): value for key, value in values.items()}
        self._values = {key: value for key, value in stored.items() if value is not None}

    def gguf_biases(self) -> frozenset[str]:
        """The names of the projections, such as `attn_q`, for which a GGUF file has a bias."""
        return frozenset(name.split(".")[-2] for name in self.tensors if name.endswith(".bias"))
