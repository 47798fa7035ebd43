"""Mapping an ONNX model's inputs and outputs to a graph's, which can only be tensors of Shoal's dtypes.

`shoal.load` accepts only such tensors. The Backend interface also accepts sequences, optionals, low-precision
tensors and tensors of unknown rank: it specialises the import to the inputs of a run (the feeds), and
flattens each of those kinds into ordinary tensors.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.file_io import error_context
from shoal.formats.onnx import low_precision, schema, value_kinds
from shoal.formats.onnx.registry import require
from shoal.formats.onnx.schema import GraphProto, TypeProto, ValueInfoProto
from shoal.formats.onnx.tensors import dtype_name, dtype_of
from shoal.formats.onnx.value_kinds import (
    DynamicSequence,
    EmptyOptional,
    LowPrecision,
    OnnxValue,
    StaticSequence,
)
from shoal.ir import Array, DType, Graph, Size, Value, sizes
from shoal.ir.graph import unused_name

Feeds: TypeAlias = Mapping[str, Any]

_UNNAMED_DIMS = ("", "?", "-1", "None")
"""The names that exporters give to an anonymous dimension. Two such dimensions need not be equal."""


def free_inputs(body: GraphProto) -> list[ValueInfoProto]:
    """Return the inputs that a caller must supply, which are those without an initializer."""
    initialized = {tensor.name for tensor in body.initializer}
    return [each for each in body.input if each.name not in initialized]


def has_known_rank(declared: TypeProto | None) -> bool:
    """Return whether a type is a tensor type that declares its number of axes."""
    return bool(declared and declared.tensor_type and declared.tensor_type.shape)


class ModelInputs:
    """Declares a model's inputs in a graph, and keeps the names of all dimensions distinct."""

    def __init__(self, graph: Graph, body: GraphProto, feeds: Feeds | None):
        self._graph, self._feeds = graph, feeds
        shapes = [x.type.tensor_type.shape for x in free_inputs(body) if x.type and x.type.tensor_type]
        self.dim_names = {dim.dim_param for shape in shapes if shape for dim in shape.dim}

    def declare(self, info: ValueInfoProto) -> OnnxValue:
        with error_context(f"input {info.name!r}"):
            require(info.type, "it has no type")
            return self._declare(info.name, info.type, (self._feeds or {}).get(info.name))

    def new_dim(self, op_type: str) -> str:
        """Reserve and return a dimension name that is not in use, based on an op's name."""
        self.dim_names.add(name := unused_name(f"{op_type.lower()}_{len(self.dim_names)}", self.dim_names))
        return name

    def _declare(self, name: str, declared: TypeProto | None, feed: Any) -> OnnxValue:
        if declared and declared.tensor_type:
            return self._declare_tensor(name, declared.tensor_type, feed)
        if not declared or not (container := declared.optional_type or declared.sequence_type):
            raise ShoalError("it is not a tensor: maps and sparse tensors are not supported")
        if self._feeds is None:
            raise ShoalError("it is not a tensor: sequences and optionals need shoal.onnx_backend")
        if declared.optional_type:
            return EmptyOptional() if feed is None else self._declare(name, container.elem_type, feed)
        elements = (self._declare(key, container.elem_type, x) for key, x in _named_elements(name, feed))
        return StaticSequence(tuple(value_kinds.as_tensor(x, "an element") for x in elements))

    def _declare_tensor(self, name: str, declared: schema.TypeProtoTensor, feed: Any) -> OnnxValue:
        if declared.shape is not None:
            shape = [self._size(each, f"{name}_{axis}") for axis, each in enumerate(declared.shape.dim)]
        else:
            require(feed is not None, "it has no shape: its number of axes must be known")
            shape = list(np.shape(feed))
        if self._feeds is not None and (dtype := dtype_name(declared.elem_type)) in low_precision.FORMATS:
            return LowPrecision(self._graph.input(name, shape, DType.uint8), dtype)
        return self._graph.input(name, shape, dtype_of(declared.elem_type))

    def _size(self, dim: schema.TensorShapeProtoDimension, fallback_name: str) -> Size:
        if dim.dim_value is not None and dim.dim_value >= 0:
            return dim.dim_value
        # A sequence's elements, which are named `input[i]`, may differ in size even along a named dimension.
        is_anonymous = dim.dim_param in _UNNAMED_DIMS or "[" in fallback_name
        name = unused_name(fallback_name, self.dim_names) if is_anonymous else dim.dim_param
        self.dim_names.add(name)
        return sizes.named(name)


def flatten_input(name: str, declared: TypeProto | None, feed: Any) -> Feeds:
    """Convert the value fed to one of the model's inputs into arrays for the graph's inputs, by name."""
    if declared and declared.optional_type:
        return {} if feed is None else flatten_input(name, declared.optional_type.elem_type, feed)
    if declared and declared.sequence_type:
        return dict(_named_elements(name, feed))
    dtype = dtype_name(declared.tensor_type.elem_type) if declared and declared.tensor_type else ""
    if dtype in low_precision.FORMATS:
        expected = low_precision.numpy_dtype(dtype)
        require(getattr(feed, "dtype", None) == expected, f"input {name!r} must be an array of {expected}")
        feed = np.asarray(feed).view(np.uint8)
    return {name: feed}


def _named_elements(name: str, feed: Any) -> list[tuple[str, Any]]:
    """Pair each element that is fed to a sequence input with the name of its graph input."""
    require(isinstance(feed, list | tuple), f"input {name!r} is a sequence, and must be a list of arrays")
    return [(f"{name}[{i}]", element) for i, element in enumerate(feed)]


def flatten_output(output: OnnxValue) -> Sequence[Value]:
    """Return the graph outputs that represent one of the model's outputs."""
    match output:
        case EmptyOptional():
            return ()
        case StaticSequence(elements):
            return elements
        case DynamicSequence(tensor) | LowPrecision(tensor):
            return [tensor]
    return [value_kinds.as_tensor(output, "an output")]


def unflatten_output(output: OnnxValue, arrays: Iterator[Array]) -> Array | list[Array] | None:
    """Rebuild one of the model's outputs, consuming its arrays from an iterator over the graph's results."""
    match output:
        case EmptyOptional():
            return None
        case StaticSequence(elements):
            return [next(arrays) for _ in elements]
        case DynamicSequence():
            return list(map(np.asarray, next(arrays)))
        case LowPrecision(_, dtype):
            return next(arrays).view(low_precision.numpy_dtype(dtype))
    return next(arrays)
