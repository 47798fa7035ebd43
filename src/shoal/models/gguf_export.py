"""Describes a model from a transformers checkpoint in GGUF's terms, which reverses `registry.from_gguf`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.file_io import error_context
from shoal.formats.gguf import GgufFile
from shoal.formats.weight_conversion import Weight
from shoal.ir import DType, Graph
from shoal.models import registry
from shoal.models.decoder import Decoder
from shoal.models.params import placeholder_weight
from shoal.ops.creation import ConstantData

_TAKE_ROPE_FACTORS = ("llama", "granite", "granitemoe", "phi3", "gemma4")
"""The architectures for which llama.cpp reads tensors of RoPE factors. It refuses any other that has them."""
_TOLERANCE = 1e-5
"""GGUF holds settings as float32, so the constants that follow from them may differ by this fraction."""


def describe(model: Decoder, weights: Mapping[str, Weight]) -> GgufFile:
    """The metadata and the tensors of a model's GGUF file, without a tokenizer.

    Each tensor has its final shape, and must still go through `model.to_gguf` as it is written.
    """
    with error_context(f"this {model.model_types[0]} model cannot be written as GGUF"):
        name, settings = model.gguf_architecture, model.gguf_settings()
        factors = {key: Weight(settings.pop(key)) for key in list(settings) if key.endswith(".weight")}
        metadata = {"general.architecture": name} | {f"{name}.{key}": x for key, x in settings.items()}
        if factors and name not in _TAKE_ROPE_FACTORS:
            raise ShoalError("llama.cpp lacks its kind of RoPE scaling for this family")
        _require_same_model(model, metadata, factors)
    return GgufFile(metadata, {**factors, **weights})


def _require_same_model(model: Decoder, metadata: Mapping[str, Any], factors: Mapping[str, Weight]) -> None:
    """Read a description back, and check that it gives the same graph, so that no setting is lost unseen."""
    weights = {name: placeholder_weight(shape, DType.float32) for name, shape in model.shapes().items()}
    twin, _ = registry.from_gguf(metadata, {**factors, **weights}, is_permuted=False)
    for capacity in {model.rope.unextended_context, model.context}:
        if not _is_close(model.graph(weights, capacity), twin.graph(weights, capacity)):
            raise ShoalError("GGUF has no keys for some of the settings in its config.json")


def _is_close(a: Any, b: Any) -> bool:
    """Compare two graphs op by op, or two attributes of ops, allowing for the rounding of floats."""
    if isinstance(a, Graph) and isinstance(b, Graph):
        a, b = ([(node.op, [x.type for x in node.outputs]) for node in graph.nodes] for graph in (a, b))
    elif isinstance(a, ConstantData) and isinstance(b, ConstantData):
        return a.array.shape == b.array.shape and np.allclose(a.array, b.array, _TOLERANCE, 1e-20)
    elif isinstance(a, float) and isinstance(b, float):
        return bool(np.isclose(a, b, _TOLERANCE, 0))
    elif dataclasses.is_dataclass(a) and type(a) is type(b):
        a, b = ([getattr(x, field.name) for field in dataclasses.fields(x)] for x in (a, b))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_close, a, b))
    return bool(a == b)
