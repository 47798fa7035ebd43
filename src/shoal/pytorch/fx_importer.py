"""Converts the nodes of a PyTorch FX graph into a Shoal graph."""

from __future__ import annotations

import functools
import operator
import os
import re
from typing import Any

import torch
from torch.fx.node import map_arg

from shoal.ir import DType, Graph, Value
from shoal.ir.rewrite import as_values
from shoal.ir.sizes import names_within
from shoal.pytorch.converters.registry import FxContext, Unsupported, coerce, converter_for
from shoal.pytorch.symbolic_sizes import SymbolicDims
from shoal.pytorch.tensor_bindings import InputBinding, tensor_type

_IGNORED_KWARGS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
"""Keyword arguments that converters never receive, because the result's FakeTensor shows their effect."""
_SCALAR_DTYPES = {torch.SymInt: DType.int64, torch.SymFloat: DType.float64, torch.SymBool: DType.bool}
_TORCH_DIR = os.path.dirname(torch.__file__) + os.sep


class FxImporter:
    """Builds a Shoal graph from FX nodes. An operand whose node was not added becomes a graph input."""

    def __init__(self, dims: SymbolicDims) -> None:
        self.graph, self.dims = Graph("torch"), dims
        self.values: dict[Any, Any] = {}
        self.tensor_inputs: dict[Any, InputBinding] = {}
        self.scalar_inputs: dict[Any, Value] = {}
        """The graph inputs that carry a SymFloat, a SymBool, or a SymInt that is not a size, by FX node."""

    def add(self, node: Any) -> None:
        """Convert one FX node. Raise `Unsupported` or `ShoalError` if Shoal cannot compute it."""
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        converter, fake = converter_for(node.target), node.meta.get("val")
        if converter is None or fake is None:
            raise Unsupported
        is_tuple = isinstance(fake, tuple | list)
        types: Any = [x if x is None else tensor_type(x, self.dims) for x in (fake if is_tuple else [fake])]
        origin = " at ".join([op_name(node), *_user_line(node.meta.get("stack_trace") or "")])
        with self.graph.building(origin):
            kwargs = {name: x for name, x in node.kwargs.items() if name not in _IGNORED_KWARGS}
            args, kwargs = map_arg((node.args, kwargs), self._operand)
            ctx = FxContext(self.graph, node, types, self.dims.hints, origin)
            if all(tensor and 0 in tensor.shape for tensor in types):
                results: Any = [ctx.full(0, tensor) for tensor in types]
            else:
                results = as_values(converter(ctx, *args, **kwargs))
            results = [tensor and coerce(x, tensor) for x, tensor in zip(results, types, strict=True)]
        self.values[node] = results if is_tuple else results[0]

    def used_dims(self) -> set[str]:
        """Return the names of the dynamic dimensions in the graph's input shapes, requirements and ops."""
        shapes = tuple(value.shape for value in self.graph.inputs.values())
        in_ops = (node.op.dimensions for node in self.graph.nodes)
        return names_within((shapes, tuple(self.graph.requirements))).union(*in_ops)

    def _operand(self, node: Any) -> Any:
        if node not in self.values:
            fake, name = node.meta.get("val"), f"input_{len(self.graph.inputs)}"
            if isinstance(fake, torch.Tensor):
                self.tensor_inputs[node] = InputBinding(self.graph, name, fake, self.dims)
                self.values[node] = self.tensor_inputs[node].value
            elif (size := self.dims.size_of(node)) is not None:
                self.values[node] = size
            elif dtype := _SCALAR_DTYPES.get(type(fake)):
                self.values[node] = self.scalar_inputs[node] = self.graph.input(name, (), dtype)
            elif isinstance(fake, bool | float):
                self.values[node] = fake
            else:
                raise Unsupported
        return self.values[node]


def op_name(node: Any) -> str:
    """Return the name of an FX node's op for messages, such as `aten.add`.

    PyTorch wraps a custom op that mutates or has side effects in a higher-order op. The name is then that of
    the custom op, which is among the node's arguments.
    """
    target = next((x for x in (node.target, *node.args) if isinstance(x, torch._ops.OpOverload)), node.target)
    target = getattr(target, "overloadpacket", target)
    return str(target) if isinstance(target, torch._ops.OpOverloadPacket) else target.__name__


@functools.lru_cache(maxsize=256)
def _user_line(stack_trace: str) -> list[str]:
    """Return a stack trace's innermost frame outside PyTorch as `["model.py:12"]`, or else an empty list."""
    frames = re.findall(r'File "(.*)", line (\d+)', stack_trace)
    return [f"{os.path.basename(path)}:{n}" for path, n in frames if not path.startswith(_TORCH_DIR)][-1:]
