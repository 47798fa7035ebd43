"""A model's inputs and outputs. A graph has only tensors of Shoal's dtypes, and so has a loaded model.

The Backend interface allows the other kinds too. It imports the model for the values that a run was given,
and takes them apart into such tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.files import error_context
from shoal.formats.onnx import low_precision, schema, values
from shoal.formats.onnx.registry import require
from shoal.formats.onnx.tensors import dtype_name, dtype_of
from shoal.formats.onnx.values import Absent, Item, LowPrecision, Stacked, Tensors
from shoal.ir import Array, DType, Graph, Size, Value, sizes
from shoal.ir.graph import unused_name

_PLACEHOLDERS = ("", "?", "-1", "None")
"""What exporters call a dimension that has no name. Two such dimensions need not be equal."""


def free_inputs(body: schema.Graph) -> list[schema.ValueInfo]:
    initialized = {tensor.name for tensor in body.initializers}
    return [each for each in body.inputs if each.name not in initialized]


def has_known_rank(declared: schema.Type | None) -> bool:
    """Whether an input of this type is a tensor whose number of axes is known."""
    return declared is not None and declared.tensor is not None and declared.tensor.shape is not None


class Inputs:
    """Declares a graph's inputs. `given` has a run's values by name, or is None for a loaded model."""

    def __init__(self, graph: Graph, declared: Sequence[schema.ValueInfo], given: Mapping[str, Any] | None):
        self._graph, self._given = graph, given
        shapes = [each.type.tensor.shape for each in declared if each.type and each.type.tensor]
        self.dimensions = {dimension.name for shape in shapes if shape for dimension in shape.dims}

    def declare(self, name: str, declared: schema.Type | None) -> Item:
        with error_context(f"input {name!r}"):
            require(declared, "it has no type")
            return self._item(name, declared, (self._given or {}).get(name))

    def new_dimension(self, op_type: str) -> str:
        """A name that no input's dimension has."""
        self.dimensions.add(name := unused_name(f"{op_type.lower()}_{len(self.dimensions)}", self.dimensions))
        return name

    def _item(self, name: str, declared: schema.Type | None, given: Any) -> Item:
        if declared and declared.tensor:
            return self._tensor(name, declared.tensor, given)
        if declared is None or not (declared.optional or declared.sequence):
            raise ShoalError("it is not a tensor: maps and sparse tensors are not supported")
        require(
            self._given is not None, "it is not a tensor: sequences and optionals need shoal.onnx_backend"
        )
        if declared.optional:
            return Absent() if given is None else self._item(name, declared.optional.element, given)
        assert declared.sequence
        element = declared.sequence.element
        members = (
            self._item(f"{name}[{place}]", element, x) for place, x in enumerate(_members(name, given))
        )
        return Tensors(tuple(values.tensor(member, "a member") for member in members))

    def _tensor(self, name: str, declared: schema.TensorType, given: Any) -> Item:
        if declared.shape is not None:
            shape = [self._size(each, f"{name}_{axis}") for axis, each in enumerate(declared.shape.dims)]
        else:
            require(given is not None, "it has no shape: its number of axes must be known")
            shape = list(np.shape(given))
        if self._given is not None and (dtype := dtype_name(declared.data_type)) in low_precision.FORMATS:
            return LowPrecision(self._graph.input(name, shape, DType.uint8), dtype)
        return self._graph.input(name, shape, dtype_of(declared.data_type))

    def _size(self, dimension: schema.Dimension, suggestion: str) -> Size:
        if dimension.value >= 0:
            return dimension.value
        own = dimension.name in _PLACEHOLDERS or "[" in suggestion  # a sequence's members may differ
        name = unused_name(suggestion, self.dimensions) if own else dimension.name
        self.dimensions.add(name)
        return sizes.named(name)


def flatten_input(name: str, declared: schema.Type | None, given: Any) -> Iterator[tuple[str, Any]]:
    """The graph's inputs for one of the model's."""
    if declared and declared.optional:
        yield from () if given is None else flatten_input(name, declared.optional.element, given)
    elif declared and declared.sequence:
        yield from ((f"{name}[{place}]", member) for place, member in enumerate(_members(name, given)))
    elif (
        declared
        and declared.tensor
        and (dtype := dtype_name(declared.tensor.data_type)) in low_precision.FORMATS
    ):
        right = getattr(given, "dtype", None) == low_precision.numpy_dtype(dtype)
        require(right, f"input {name!r} must be an array of {low_precision.numpy_dtype(dtype)}")
        yield name, np.asarray(given).view(np.uint8)
    else:
        yield name, given


def _members(name: str, given: Any) -> Sequence[Any]:
    require(isinstance(given, list | tuple), f"input {name!r} is a sequence, and must be a list of arrays")
    return list(given)


def tensors_in(item: Item) -> Sequence[Value]:
    """The graph's outputs for one of the model's."""
    if isinstance(item, Tensors | Absent):
        return item.members if isinstance(item, Tensors) else ()
    if isinstance(item, Stacked):
        return [item.members]
    return [item.codes if isinstance(item, LowPrecision) else values.tensor(item, "an output")]


def unflatten_output(item: Item, arrays: Iterator[Array]) -> Array | list[Array] | None:
    """One of the model's outputs, from the next of the graph's."""
    if isinstance(item, Tensors | Absent):
        return [next(arrays) for _ in item.members] if isinstance(item, Tensors) else None
    if isinstance(item, Stacked):
        return list(map(np.asarray, next(arrays)))
    return (
        next(arrays).view(low_precision.numpy_dtype(item.dtype))
        if isinstance(item, LowPrecision)
        else next(arrays)
    )
