"""`.shoal` files: safetensors, with the graph as JSON in the metadata.

The records below are the format. A file opens in every later release, so a field may be added only with a
default, and any other change needs a new version and a reader for the old one.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import msgspec

from shoal.errors import ShoalError
from shoal.formats import records, safetensors
from shoal.formats.files import PathLike, detached_copy, error_context
from shoal.ir import REGISTRY, Array, Dim, DType, Graph, Node, Op, Scalar, Size, Value, sizes, verify
from shoal.ir.graph import unused_name
from shoal.ir.types import Requirement
from shoal.ops.creation import ConstantData
from shoal.ops.loops import apply_while

VERSION = 1
VERSION_KEY = "shoal.version"
GRAPH_KEY = "shoal.graph"

if TYPE_CHECKING:
    StoredSize: TypeAlias = Size
else:
    # msgspec allows no custom class in a union such as `int | Dim`, so one abstract class stands for both.
    StoredSize = abc.ABCMeta("Size", (), {})
    StoredSize.register(int)
    StoredSize.register(Dim)


class SourceRecord(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    dtype: DType
    shape: tuple[StoredSize, ...]
    tensor: str | None = None
    """The tensor of the file that is bound to a param, or that a state starts as."""


class NodeRecord(msgspec.Struct, forbid_unknown_fields=True):
    op: str
    attributes: dict[str, Any]
    inputs: tuple[int, ...]
    origin: str


class GraphRecord(msgspec.Struct, forbid_unknown_fields=True):
    """Values are numbered from 0: the inputs, params and states, and then each node's results."""

    name: str
    inputs: tuple[SourceRecord, ...]
    params: tuple[SourceRecord, ...]
    states: tuple[SourceRecord, ...]
    nodes: tuple[NodeRecord, ...]
    outputs: dict[str, int]
    updates: dict[str, int]
    requirements: tuple[tuple[StoredSize, Literal["==", ">="], StoredSize, str], ...]
    defaults: dict[str, Scalar] = msgspec.field(default_factory=dict)


def write(graph: Graph, path: PathLike) -> None:
    text, tensors = serialize(graph)
    safetensors.write(path, tensors, {VERSION_KEY: str(VERSION), GRAPH_KEY: text})


def read(data: memoryview) -> Graph:
    tensors, metadata = safetensors.read(data)
    if VERSION_KEY not in metadata:
        raise ShoalError("it is a safetensors file of weights alone, with no graph")
    if (version := metadata[VERSION_KEY]) != str(VERSION):
        raise ShoalError(
            f"it has format version {version[:20]}, and this release reads up to {VERSION}: "
            "upgrade Shoal to open it"
        )
    return deserialize(metadata.get(GRAPH_KEY, ""), tensors)


def serialize(graph: Graph) -> tuple[str, dict[str, Array]]:
    """The graph as JSON, and the tensors that the JSON names."""
    verify(graph)
    writer = _Writer()
    return records.dumps(graph, writer.encode), writer.tensors


def deserialize(text: str, tensors: dict[str, Array]) -> Graph:
    """The verified graph of these parts, which may have come from anywhere."""
    with error_context("its graph is malformed"):
        try:
            reader = _Reader(tensors)
            graph = reader.graph(records.loads(GraphRecord, text, reader.decode), None)
            verify(graph)
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ShoalError(str(error)) from error
    return graph


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, Array] = {}
        self._constants: dict[ConstantData, str] = {}

    def encode(self, item: Any) -> Any:
        """msgspec's `enc_hook`: the stored form of a type that it does not know."""
        match item:
            case Graph():
                return self._graph(item)
            case ConstantData():
                return self._constant(item)
            case Dim():
                return item.text
        return records.encode_numpy_scalar(item)

    def _graph(self, graph: Graph) -> GraphRecord:
        values = [*graph.sources.values(), *(value for node in graph.nodes for value in node.outputs)]
        numbers = {value: number for number, value in enumerate(values)}
        inputs, params, states = (
            tuple(self._source(name, value, graph.arrays.get(name)) for name, value in table.items())
            for table in (graph.inputs, graph.params, graph.states)
        )
        nodes = tuple(self._node(node, numbers) for node in graph.nodes)
        outputs, updates = (
            {name: numbers[value] for name, value in table.items()}
            for table in (graph.outputs, graph.updates)
        )
        needs: Any = tuple((*requirement, error) for requirement, error in graph.requirements.items())
        return GraphRecord(graph.name, inputs, params, states, nodes, outputs, updates, needs, graph.defaults)

    def _source(self, name: str, value: Value, array: Array | None) -> SourceRecord:
        return SourceRecord(
            name, value.dtype, value.shape, None if array is None else self._keep(name, array)
        )

    def _node(self, node: Node, numbers: Mapping[Value, int]) -> NodeRecord:
        if REGISTRY.get(node.op.name) is not type(node.op):
            raise ShoalError(
                f"the op {node.op.name} is not registered, so it cannot be saved ({node.origin})"
            )
        return NodeRecord(
            node.op.name, node.op.attributes, tuple(numbers[x] for x in node.inputs), node.origin
        )

    def _constant(self, contents: ConstantData) -> str:
        if contents not in self._constants:
            self._constants[contents] = self._keep(f"constant.{len(self._constants)}", contents.array)
        return self._constants[contents]

    def _keep(self, name: str, array: Array) -> str:
        name = unused_name(name + "_" * (name == safetensors.METADATA), self.tensors)
        self.tensors[name] = array
        return name


class _Reader:
    """Rebuilds a graph through the builder, so that every op checks its operands as it would a user's."""

    def __init__(self, tensors: dict[str, Array]) -> None:
        self._tensors = tensors
        self._constants: dict[str, ConstantData] = {}

    def decode(self, kind: Any, data: Any, parent: Graph | None = None) -> Any:
        """msgspec's `dec_hook`. It adds the field's path to a ValueError."""
        try:
            if kind is Graph:
                return self.graph(records.decode(GraphRecord, data, self.decode), parent)
            if kind is ConstantData:
                return self._constant(records.decode(str, data))
            if kind is StoredSize:
                return sizes.parse(data) if isinstance(data, str) else records.decode(int, data)
        except ShoalError as error:
            raise ValueError(error) from None
        return data

    def graph(self, record: GraphRecord, parent: Graph | None) -> Graph:
        graph = Graph(record.name, parent=parent)
        for declare, sources in zip(
            (graph.input, graph.param, graph.state), (record.inputs, record.params, record.states)
        ):
            for source in sources:
                declare(source.name, source.shape, source.dtype)
                if source.tensor is not None:
                    graph.arrays[source.name] = self._tensor(source.tensor)
        graph.arrays |= {name: detached_copy(x) for name, x in graph.arrays.items() if name in graph.states}
        graph.defaults = record.defaults
        graph.requirements = {Requirement(*need[:3]): need[3] for need in record.requirements}
        values = list(graph.sources.values())
        for node in record.nodes:
            with graph.building(node.origin):
                values += self._apply(node, graph, [_pick(values, x) for x in node.inputs])
        graph.outputs = {name: _pick(values, number) for name, number in record.outputs.items()}
        graph.updates = {name: _pick(values, number) for name, number in record.updates.items()}
        return graph

    def _apply(self, node: NodeRecord, graph: Graph, operands: Sequence[Value]) -> Sequence[Value]:
        """Append a stored node to the graph. A stored `while` op is read as the equivalent `Loop`."""
        if node.op == "while" and node.attributes.keys() == {"body"}:
            return apply_while(graph, self.decode(Graph, node.attributes["body"], graph), operands)
        return graph.apply(self._op(node, graph), *operands)

    def _op(self, node: NodeRecord, graph: Graph) -> Op:
        with error_context(f"{node.op} ({node.origin})"):
            if node.op not in REGISTRY:
                raise ShoalError("the op is unknown: a newer Shoal may have written it")
            if not _takes(REGISTRY[node.op].infer, len(node.inputs)):
                raise ShoalError(f"it cannot take {len(node.inputs)} operands")
            kind, hook = REGISTRY[node.op], functools.partial(self.decode, parent=graph)
            attributes = records.decode(_attributes_record(kind), node.attributes, hook)  # type: ignore[arg-type]
            return kind(**{name: getattr(attributes, name) for name in node.attributes})

    def _constant(self, name: str) -> ConstantData:
        if name not in self._constants:
            self._constants[name] = ConstantData(detached_copy(self._tensor(name)))
        return self._constants[name]

    def _tensor(self, name: str) -> Array:
        if name not in self._tensors:
            raise ShoalError(f"the file has no tensor {name!r}")
        return self._tensors[name]


@functools.cache
def _attributes_record(op: Any) -> type[msgspec.Struct]:
    """A Struct with the op's fields. msgspec would read the op itself, but ignore unknown attributes."""
    fields = []
    for field in dataclasses.fields(op):
        # One at a time, since a class's other annotations may use names that exist only for type checkers.
        owner = next(base for base in op.__mro__ if field.name in inspect.get_annotations(base))
        holder = types.SimpleNamespace(__annotations__={field.name: field.type})
        hint = typing.get_type_hints(holder, vars(sys.modules[owner.__module__]))[field.name]
        is_required = field.default is field.default_factory is dataclasses.MISSING
        fields.append((field.name, _with_stored_sizes(hint), msgspec.NODEFAULT if is_required else None))
    return msgspec.defstruct(op.__name__, fields, kw_only=True, forbid_unknown_fields=True)


def _with_stored_sizes(hint: Any) -> Any:
    """The type hint with `StoredSize` in place of each `Size`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        others = (each for each in arguments if each is not int or Dim not in arguments)
        return typing.Union[tuple(map(_with_stored_sizes, others))]  # noqa: UP007
    if origin in (tuple, dict):
        return origin[tuple(map(_with_stored_sizes, arguments))]
    return StoredSize if hint is Dim else hint


def _pick(values: Sequence[Value], number: int) -> Value:
    if not 0 <= number < len(values):
        raise ShoalError(f"value {number} is used before it is defined")
    return values[number]


@functools.lru_cache(maxsize=1024)
def _takes(infer: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(infer).bind("self", "check", *range(count))
    except TypeError:
        return False
    return True
