"""What is settled before any node is converted: that every op is supported, and the order of the nodes."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from shoal.errors import ShoalError
from shoal.formats.onnx import schema
from shoal.formats.onnx.registry import CONVERTERS, require

OLDEST_OPSET = 7
NEWEST_OPSET = 29
MAX_NODES = 1_000_000
MAX_NESTING = 32

FunctionKey: TypeAlias = tuple[str, str, str]
Functions: TypeAlias = Mapping[FunctionKey, schema.Function]

_STANDARD_DOMAINS = ("", "ai.onnx")
_CHANGED_BY_OPSET_7 = frozenset(["BatchNormalization", "Concat", "Dropout", "PRelu", "Tile", "Upsample"])
"""Other ops of the opsets before 7 mean what they do in it, or else have attributes that are refused."""


def standard_opset(opsets: Sequence[schema.Opset]) -> int | None:
    """The version of the standard ops, which the converters must know. Of several, the highest binds."""
    version = max((opset.version for opset in opsets if opset.domain in _STANDARD_DOMAINS), default=None)
    if version is not None and not 1 <= version <= NEWEST_OPSET:
        raise _unsupported(version)
    return version


def converter_name(node: schema.Node) -> str:
    return node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def check_opset(node: schema.Node, version: int) -> None:
    if version < OLDEST_OPSET and node.op_type in _CHANGED_BY_OPSET_7:
        raise _unsupported(version)


def _unsupported(version: int) -> ShoalError:
    return ShoalError(
        f"opset {version} is not supported, only {OLDEST_OPSET} to {NEWEST_OPSET}: "
        "export the model again, or convert it with onnx.version_converter"
    )


def function_key(node: schema.Node) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def check_support(graph: schema.Graph, functions: Functions) -> None:
    """Refuse all the unsupported ops at once, and a model that is too large with its functions inlined."""
    unsupported: Counter[str] = Counter()
    function_sizes: dict[FunctionKey, int] = {}

    def count(nodes: Sequence[schema.Node], depth: int) -> int:
        check_nesting(depth)
        total = len(nodes)
        for node in nodes:
            total += sum(count(subgraph.nodes, depth + 1) for subgraph in node.subgraphs)
            if (key := function_key(node)) in functions:
                if key not in function_sizes:
                    function_sizes[key] = count(functions[key].nodes, depth + 1)
                total += function_sizes[key]
            elif (name := converter_name(node)) not in CONVERTERS:
                unsupported[name] += 1
        return total

    total = count(graph.nodes, 0)
    listed = [name + (f" ({uses} nodes)" if uses > 1 else "") for name, uses in sorted(unsupported.items())]
    require(not listed, f"unsupported ONNX ops: {', '.join(listed)}")
    require(total <= MAX_NODES, f"it has more than {MAX_NODES} nodes, with its functions inlined")


def check_nesting(depth: int) -> None:
    require(
        depth <= MAX_NESTING, f"its subgraphs and functions nest more than {MAX_NESTING} deep, or recurse"
    )


def in_order(nodes: Sequence[schema.Node]) -> list[schema.Node]:
    """The nodes with each after those that it reads, and otherwise as in the file."""
    writers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = []
    for index, node in enumerate(nodes):
        sources = {writers[name] for name in _names_read(node) if name in writers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(index)
    ready, ordered = [index for index, count in enumerate(waiting) if not count], []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting) if count)
        raise ShoalError(f"its nodes form a cycle, which {describe(stuck)} depends on")
    return ordered


def describe(node: schema.Node) -> str:
    return f"ONNX {node.op_type} {node.name or next(iter(node.outputs), '')!r}"


def _names_read(node: schema.Node) -> set[str]:
    names = set(node.inputs)
    for graph in node.subgraphs:
        read = {output.name for output in graph.outputs}.union(*map(_names_read, graph.nodes))
        own = {each.name for each in graph.inputs} | {each.name for each in graph.initializers}
        names |= read.difference(own, *(inner.outputs for inner in graph.nodes))
    return names
