"""Deciding which nodes Shoal computes, and gathering them into as few programs as the rest allow."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx.node import map_arg

from shoal.errors import ShoalError
from shoal.ir.sizes import names_in, names_within
from shoal.pytorch.converters import Unsupported, converter_for
from shoal.pytorch.fx_importer import ValueMap, op_name
from shoal.pytorch.symbolic_sizes import Symbols
from shoal.pytorch.tensor_bindings import fills_its_storage

aten = torch.ops.aten
_ALREADY_CHECKED = {aten._assert_tensor_metadata.default}


class Side(enum.Enum):
    PYTORCH = enum.auto()
    SHOAL = enum.auto()
    EITHER = enum.auto()
    """A view, a size or a tensor made from nothing. Whoever needs it makes it, so it is never copied."""


class Stages:
    """Every node's side and stage. PyTorch runs the even stages, and each odd one is a program."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.nodes = [node for node in module.graph.nodes if node.target not in _ALREADY_CHECKED]
        self.symbols = Symbols()
        self.sides: dict[Any, Side] = {}
        self.needs: dict[Any, list[Any]] = {}
        """The nodes that each is computed from, with those that show the dimensions that it uses."""
        self.lacking: set[str] = set()
        self._verdicts: dict[object, set[str] | Unsupported] = {}
        self.symbols.learn_from(*module.graph.find_nodes(op="placeholder"))
        for node in self.nodes:
            self.needs[node] = list(node.all_input_nodes)
            self.sides[node] = self._side(node)
            if self.sides[node] is Side.PYTORCH and node.op != "placeholder":
                self.symbols.learn_from(node)
        self.numbers = self._numbered()

    def with_free_operands(self, nodes: Iterable[Any]) -> set[Any]:
        """The nodes, and all that they need which either side can make."""
        found, pending = set(), list(nodes)
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += [x for x in self.needs[node] if self.sides[x] is Side.EITHER]
        return found

    def _side(self, node: Any) -> Side:
        if node.op != "call_function":
            return Side.PYTORCH
        if node.target is operator.getitem:
            return self.sides[node.args[0]]
        if (size := self.symbols.size_of(node)) is not None and not _has_effects(node):
            self.needs[node] = self._sources(names_in(size))
            return Side.EITHER
        verdict = self._verdict(node)
        if isinstance(verdict, Unsupported):
            if not _belongs_to_pytorch(node):
                self.lacking.add(" ".join([op_name(node), *verdict.args]))
            return Side.PYTORCH
        if _shows_its_storage(node):
            return Side.PYTORCH
        self.needs[node] += self._sources(verdict)
        reads = any(isinstance(x.meta.get("val"), torch.Tensor) for x in node.all_input_nodes)
        return Side.EITHER if _is_view(node) or not reads else Side.SHOAL

    def _verdict(self, node: Any) -> set[str] | Unsupported:
        """The dimensions that the node's translation uses, or why it has none."""
        if not converter_for(node.target):
            return Unsupported()
        # Layers repeat, and so do their nodes. Only `as_strided` and its kin see more than types.
        operands = map_arg((node, node.args, node.kwargs), lambda x: _described(x.meta.get("val")))
        key = node if _sees_storage(node) else (node.target, repr(operands))
        if key not in self._verdicts:
            self._verdicts[key] = self._try(node)
        return self._verdicts[key]

    def _try(self, node: Any) -> set[str] | Unsupported:
        trial = ValueMap(self.symbols)
        try:
            trial.add(node)
        except Unsupported as reason:
            return reason
        except (ShoalError, TypeError):  # the latter for an overload with arguments of its own
            return Unsupported("with these arguments")
        return dimensions_of(trial.graph)

    def _sources(self, dimensions: Iterable[str]) -> list[Any]:
        return [self.symbols.sources[name].node for name in dimensions]

    def _numbered(self) -> dict[Any, int]:
        """The earliest stages that keep effects in their order, and reads on their side of every write."""
        numbers: dict[Any, int] = {}
        latest = last_effect = last_write = 0
        for node in self.nodes:
            number = max([last_write, *(numbers[x] for x in self.needs[node])])
            if self.sides[node] is Side.SHOAL:
                number |= 1
            elif self.sides[node] is Side.PYTORCH:
                if _writes(node) or node.op == "output":
                    number = last_write = latest + latest % 2
                if _has_effects(node):
                    number = last_effect = max(number + number % 2, last_effect)
                number += number % 2
            numbers[node], latest = number, max(latest, number)
        return numbers


def dimensions_of(graph: Any) -> set[str]:
    shapes = tuple(value.shape for value in graph.inputs.values())
    return names_within((shapes, tuple(graph.requirements))).union(*(x.op.dimensions for x in graph.nodes))


def _described(fake: Any) -> Any:
    if isinstance(fake, tuple | list):
        return [*map(_described, fake)]
    if isinstance(fake, torch.Tensor):
        return fake.dtype, fake.device, fake.layout, fake.is_nested or fake.shape
    return type(fake), fake


def _is_view(node: Any) -> bool:
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _writes(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_random(node: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _has_effects(node: Any) -> bool:
    hidden = isinstance(node.target, torch._ops.HigherOrderOperator)
    foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    return node.op == "call_function" and (hidden or foreign or _is_random(node) or node.is_impure())


def _belongs_to_pytorch(node: Any) -> bool:
    """Views, random draws, the writing back of changed inputs, checks, and arithmetic on Python's numbers."""
    fake = node.meta.get("val")
    gives_tensors = isinstance(fake, torch.Tensor | tuple | list)
    replays_draws = "rng_state" in str(node.target)
    return _is_view(node) or _is_random(node) or replays_draws or _writes(node) or not gives_tensors


def _sees_storage(node: Any) -> bool:
    return "as_strided" in str(node.target)


def _shows_its_storage(node: Any) -> bool:
    """Whether `as_strided` could see the gaps in a result, which Shoal does not keep."""
    is_restrided = any(map(_sees_storage, node.users))
    return is_restrided and not fills_its_storage(node.meta["val"])
