"""How each of PyTorch's ops is written in Shoal's, a file per family."""

from shoal.pytorch.converters import (
    attention,
    creation,
    elementwise,
    indexing,
    layers,
    pooling,
    reductions,
    shapes,
)
from shoal.pytorch.converters.registry import FxNodeContext, Unsupported, converter_for

__all__ = [
    "FxNodeContext",
    "Unsupported",
    "attention",
    "converter_for",
    "creation",
    "elementwise",
    "indexing",
    "layers",
    "pooling",
    "reductions",
    "shapes",
]
