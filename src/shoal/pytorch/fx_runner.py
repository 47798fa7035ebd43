"""The function that PyTorch calls: its own nodes, with a call of a program for each stage of Shoal's."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch

from shoal.ir import Size
from shoal.ir.sizes import evaluate, names_in
from shoal.pytorch.compiled_partition import CompiledPartition
from shoal.pytorch.partitioner import Side, Stages


def build_runner(stages: Stages, weights: Collection[Any]) -> Callable[[list[Any]], Any]:
    """`weights` are the placeholders whose tensors seldom change."""
    written = {x.args[0] for x in stages.nodes if x.target is torch.ops.aten.copy_.default}
    graph = _Builder(stages, set(weights) - written).graph
    # The arguments come in a list that the function empties, so that each is freed after its last use.
    graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    forward = torch.fx.GraphModule(stages.module, graph).forward

    def run(arguments: list[Any]) -> Any:
        return forward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


class _Builder:
    def __init__(self, stages: Stages, weights: Collection[Any]) -> None:
        self.graph = torch.fx.Graph()
        self._stages, self._weights = stages, weights
        self._copies: dict[Any, Any] = {}
        sides, numbers = stages.sides, stages.numbers
        own = defaultdict(list)
        for node in stages.nodes:
            if sides[node] is not Side.EITHER:
                own[numbers[node] if sides[node] is Side.SHOAL else 0].append(node)
        work = {number: stages.with_free_operands(nodes) for number, nodes in own.items()}
        self._shared = {
            x for nodes in work.values() for node in nodes for x in stages.needs[node] if x not in nodes
        }
        """The results that are needed outside the program that computes them."""
        in_pytorch, members = work.pop(0), defaultdict(list)
        for node in stages.nodes:
            if node in in_pytorch:
                members[numbers[node] + numbers[node] % 2].append(node)
            for number in (number for number, nodes in work.items() if node in nodes):
                members[number].append(node)
        for number, nodes in sorted(members.items()):
            if number % 2:
                self._call_program(nodes)
            else:
                self._copies.update((node, self._copy(node)) for node in nodes)

    def _copy(self, node: Any) -> Any:
        size = self._stages.symbols.size_of(node) if self._stages.sides[node] is Side.EITHER else None
        return self.graph.node_copy(node, self._copies.__getitem__) if size is None else self._compute(size)

    def _compute(self, size: Size) -> Any:
        """A size from the symbols. The graph's own way to it may start at a tensor that is never stored."""
        names = sorted(names_in(size))

        def compute_size(*values: int) -> int:
            return evaluate(size, dict(zip(names, values)))

        return self.graph.call_function(compute_size, tuple(map(self._dimension, names))) if names else size

    def _dimension(self, name: str) -> Any:
        node, axis = self._stages.symbols.sources[name]
        source = self._copies[node]
        return source if axis is None else self.graph.call_method("size", (source, axis))

    def _call_program(self, nodes: list[Any]) -> None:
        stages = self._stages
        results = [node for node in nodes if node in self._shared and stages.sides[node] is Side.SHOAL]
        if not results:
            return
        computed = [node for node in nodes if stages.symbols.size_of(node) is None]
        segment = CompiledPartition(computed, results, stages.symbols, self._weights)

        def run_on_shoal(*arguments: Any) -> list[Any]:
            return segment.run(*arguments)

        arguments = (
            [self._dimension(name) for name in segment.dimensions],
            [self._copies[node] for node in segment.numbers],
            [self._copies[node] for node in segment.tensors],
        )
        call = self.graph.call_function(run_on_shoal, arguments)
        for place, node in enumerate(results):
            self._copies[node] = self.graph.call_function(operator.getitem, (call, place))
