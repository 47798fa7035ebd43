"""Nodes of PyTorch's graph, built again in one of Shoal's."""

from __future__ import annotations

import functools
import operator
import os
import re
from typing import Any

import torch
from torch.fx.node import map_arg

from shoal.ir import DType, Graph, Value
from shoal.pytorch.converters import FxNodeContext, Unsupported, converter_for
from shoal.pytorch.converters.registry import conformed
from shoal.pytorch.symbolic_sizes import Symbols
from shoal.pytorch.tensor_bindings import DTYPES, InputBinding, fills_its_storage, memory_order, tensor_type

_SHOWN_BY_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_NUMBERS = {torch.SymInt: DType.int64, torch.SymFloat: DType.float64, torch.SymBool: DType.bool}
_PLAIN = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class ValueMap:
    """A graph under construction. An operand that was not added to it becomes one of its inputs."""

    def __init__(self, symbols: Symbols) -> None:
        self.graph, self.symbols = Graph("torch"), symbols
        self.values: dict[Any, Any] = {}
        self.tensors: dict[Any, InputBinding] = {}
        self.numbers: dict[Any, Value] = {}
        """The inputs for Python's numbers that are not sizes."""

    def add(self, node: Any) -> None:
        """Raises `Unsupported` or `ShoalError` if Shoal cannot compute the node."""
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        converter, fake = converter_for(node.target), node.meta.get("val")
        if converter is None or fake is None:
            raise Unsupported
        several = isinstance(fake, tuple | list)
        types: list[Any] = [
            x if x is None else tensor_type(x, self.symbols) for x in (fake if several else [fake])
        ]
        with self.graph.building(origin := _origin(node)):
            options = {name: x for name, x in node.kwargs.items() if name not in _SHOWN_BY_THE_RESULT}
            arguments, options = map_arg((node.args, options), self._operand)
            call = FxNodeContext(self.graph, types, self.symbols.examples, _Operands(node), origin)
            if all(tensor and 0 in tensor.shape for tensor in types):
                results: Any = [call.filled(0, tensor) for tensor in types]
            else:
                results = converter(call, *arguments, **options)
            results = [results] if isinstance(results, Value) else results
            results = [tensor and conformed(x, tensor) for x, tensor in zip(results, types, strict=True)]
        self.values[node] = results if several else results[0]

    def _operand(self, node: Any) -> Any:
        if node not in self.values:
            fake, name = node.meta.get("val"), f"input_{len(self.graph.inputs)}"
            if isinstance(fake, torch.Tensor):
                self.tensors[node] = InputBinding(self.graph, name, fake, self.symbols)
                self.values[node] = self.tensors[node].value
            elif (size := self.symbols.size_of(node)) is not None:
                self.values[node] = size
            elif type(fake) in _NUMBERS:
                self.values[node] = self.numbers[node] = self.graph.input(name, (), _NUMBERS[type(fake)])
            elif isinstance(fake, bool | float):
                self.values[node] = fake
            else:
                raise Unsupported
        return self.values[node]


class _Operands:
    """What only PyTorch knows of a node's operands."""

    def __init__(self, node: Any) -> None:
        self._node = node

    def common_dtype(self) -> DType:
        fakes = map_arg(self._node.args[:2], lambda node: node.meta["val"])
        plain = [
            torch.empty([0] * bool(x.ndim), dtype=x.dtype, device="cpu")
            if isinstance(x, torch.Tensor)
            else _PLAIN.get(type(x), x)
            for x in fakes
        ]
        if (dtype := torch.result_type(*plain)) not in DTYPES:
            raise Unsupported("on complex numbers")
        return DTYPES[dtype]

    def storage_order(self) -> list[int]:
        source = self._node.args[0]
        fresh = isinstance(source.target, torch._ops.OpOverload) and not source.target.is_view
        if not fresh or not fills_its_storage(source.meta["val"]):
            raise Unsupported("of an input or a view")
        return memory_order(source.meta["val"])


def op_name(node: Any) -> str:
    """Such as `aten.add`. A custom op that writes or has effects is an argument of its node."""
    target = next((x for x in (node.target, *node.args) if isinstance(x, torch._ops.OpOverload)), node.target)
    target = getattr(target, "overloadpacket", target)
    return str(target) if isinstance(target, torch._ops.OpOverloadPacket) else target.__name__


def _origin(node: Any) -> str:
    return " at ".join([op_name(node), *_user_line(node.meta.get("stack_trace") or "")])


@functools.lru_cache(maxsize=256)
def _user_line(trace: str) -> list[str]:
    """The innermost line outside PyTorch, if there is one."""
    frames = re.findall(r'File "(.*)", line (\d+)', trace)
    lines = [f"{os.path.basename(path)}:{n}" for path, n in frames if not path.startswith(_TORCH_FOLDER)]
    return lines[-1:]
