"""An ONNX model as a Graph: its inputs, weights and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shoal import ops
from shoal.errors import ShoalError
from shoal.formats.onnx import low_precision, model_io, schema, validate, values
from shoal.formats.onnx.qdq import Dequantized
from shoal.formats.onnx.registry import require
from shoal.formats.onnx.shape_folding import MAX_FOLDED_ELEMENTS, ShapeFolder, is_small, is_unwieldy
from shoal.formats.onnx.tensors import Locate, TensorReader, dtype_name
from shoal.formats.onnx.values import Item, LowPrecision
from shoal.ir import Array, Dim, DType, Graph, Size, Value
from shoal.ir.dtypes import as_dtype
from shoal.ir.graph import unused_name
from shoal.ir.rewrite import live_nodes, use_counts
from shoal.ops.creation import size_of
from shoal.ops.dynamic_shape import values_to_dims
from shoal.ops.views import narrow as view_along
from shoal.system import require_memory


class Importer:
    """What all the scopes of one model share. For `given`, see `model_io`."""

    def __init__(self, model: schema.Model, locate: Locate, given: Mapping[str, Any] | None = None) -> None:
        if model.graph is None or not model.opsets:
            raise ShoalError("the file is cut short, or is not a model: it lacks a graph or an opset")
        self.body, self.opset = model.graph, validate.standard_opset(model.opsets)
        self.functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self.root = Graph(model.graph.name or "graph")
        self.tensors = TensorReader(locate)
        self.folder = ShapeFolder()
        self.outputs: list[Item] = []
        self.dequantised: dict[Value, Dequantized] = {}
        self.decided: set[str] = set()
        """The dimensions that depend on values."""
        self.nodes_converted = 0
        self._takes_apart = given is not None
        self._inputs = model_io.Inputs(self.root, model_io.free_inputs(self.body), given)
        self._params: dict[schema.Tensor, Value] = {}
        self._settings: set[str] = set()
        """The params that decided a shape. They are dropped unless they are used as data too."""
        self._settings_folder = ShapeFolder()
        self._measured: dict[Value, list[Size]] = {}
        self._renamed: dict[tuple[Graph, Size], Dim] = {}
        self._runs: Value | None = None
        self._copied_bytes = 0

    def declare_inputs(self) -> list[tuple[str, Item]]:
        free = model_io.free_inputs(self.body)
        return [(each.name, self._inputs.declare(each.name, each.type)) for each in free]

    def finish(self, outputs: list[Item]) -> Graph:
        """The model's graph, with these outputs and without what they do not need."""
        graph, self.outputs = self.root, outputs
        if self._takes_apart:
            graph.set_outputs(*(x for item in self.outputs for x in model_io.tensors_in(item)))
        else:
            names = [output.name for output in self.body.outputs]
            graph.outputs = {
                name: values.tensor(x, f"output {name!r}") for name, x in zip(names, self.outputs)
            }
        graph.nodes = live_nodes(graph.nodes, graph.results)
        used = use_counts(graph) if self._settings else {}
        for name in self._settings:
            if graph.params[name] not in used:
                del graph.params[name], graph.arrays[name]
        return graph

    def count_node(self) -> None:
        """A loop's body may be converted several times, until the shapes of its values are settled."""
        self.nodes_converted += 1
        require(self.nodes_converted <= validate.MAX_NODES, f"it takes more than {validate.MAX_NODES} nodes")

    def initializer(self, tensor: schema.Tensor, graph: Graph) -> Item:
        """A param of the whole model if it is a weight, and otherwise a constant of `graph`."""
        if tensor not in self._params:
            array = self.tensors.read(tensor)
            if (dtype := as_dtype(array.dtype)).kind != "f" or not array.ndim:
                with graph.building(f"ONNX initializer {tensor.name!r}"):
                    return self.typed(self.constant(array, graph), tensor.data_type)
            name = tensor.name
            if name in self.root.params or name in self.root.inputs:  # branches may reuse one another's names
                name = unused_name(f"{name}_{len(self.root.params)}", self.root.params)
            self._params[tensor] = self.root.param(name, array.shape, dtype)
            self.root.arrays[name] = array
        return self._params[tensor]

    @staticmethod
    def typed(value: Value, data_type: int) -> Value | LowPrecision:
        """What a tensor of the file stands for, given what was read from it."""
        return (
            LowPrecision(value, name) if (name := dtype_name(data_type)) in low_precision.FORMATS else value
        )

    def constant(self, array: Array, graph: Graph) -> Value:
        if array.size <= MAX_FOLDED_ELEMENTS:
            return self.folder.build(graph, array, as_dtype(array.dtype))
        self._copied_bytes += array.nbytes
        require_memory(self._copied_bytes, "copying the constants")
        return graph.constant(array)

    def known(self, value: Value) -> list[Any]:
        small = f"an operand that decides a shape must have a fixed size up to {MAX_FOLDED_ELEMENTS}"
        require(is_small(value.type), f"{small}, and it is {value.type}")
        needs_settings = value not in self.folder.contents and self._fold_with_settings(value)
        return list((self._settings_folder if needs_settings else self.folder).known(value).flat)

    def measured(self, value: Value, op_type: str) -> list[Size]:
        if value not in self._measured:
            numbers = self.known(value)
            if places := [place for place, number in enumerate(numbers) if number is None]:
                flat = value.reshape(len(numbers))
                wanted = flat if len(places) == len(numbers) else ops.take(flat, places, 0)
                for place, size in zip(
                    places, values_to_dims(wanted, [self.new_dimension(op_type) for _ in places])
                ):
                    numbers[place] = size
            self._measured[value] = [x if isinstance(x, Dim) else int(x) for x in numbers]
        return self._measured[value]

    def new_dimension(self, op_type: str) -> str:
        self.decided.add(name := self._inputs.new_dimension(op_type))
        return name

    def with_short_sizes(self, x: Value, op_type: str) -> Value:
        """`x`, with a dimension of its own in the place of each size whose formula is unwieldy."""
        for axis, size in enumerate(x.shape):
            if is_unwieldy(size):
                if (key := (x.graph, size)) not in self._renamed:
                    name = self._inputs.new_dimension(op_type)
                    (self._renamed[key],) = values_to_dims(size_of(x.graph, size), [name])
                x = view_along(x, axis, 0, self._renamed[key])
        return x

    def runs(self) -> Value:
        """How many runs have gone before this one: a state, so that each run draws new random numbers."""
        if self._runs is None:
            self._runs = self.root.state(unused_name("runs", self.root.sources), (), DType.int64)
            self.root.update(self._runs, self._runs + 1)
        return self._runs

    def _fold_with_settings(self, wanted: Value) -> bool:
        """Fold with small params too, since Resize's scales and their like only look like weights."""
        folder = self._settings_folder
        pending = [wanted]
        while pending:
            value = pending[-1]
            outer = None if value.node else {inner: x for x, inner in value.graph.captures.items()}.get(value)
            needed = value.operands if outer is None else (outer,)
            if value in folder.contents:
                pending.pop()
            elif not is_small(value.type):
                return False
            elif missing := [x for x in needed if x not in folder.contents]:
                pending += missing
            elif value.node:
                folder.follow([value.node])
                if value not in folder.contents:
                    return False
            elif outer is not None:
                folder.contents[value] = folder.contents[outer]
                folder.assumptions[value] = folder.assumptions[outer]
            elif self.root.params.get(value.name) is value:
                self._settings.add(value.name)
                folder.contents[value] = self.root.arrays[value.name]
            else:
                return False
        return True
