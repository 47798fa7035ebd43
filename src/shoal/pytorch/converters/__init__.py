"""Converters from ATen ops to Shoal ops, a file per family. Importing a file registers its converters."""

from shoal.pytorch.converters import (  # noqa: F401
    attention,
    creation,
    elementwise,
    indexing,
    layers,
    pooling,
    reductions,
    shapes,
)
