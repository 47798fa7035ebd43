"""Converting the nodes of one ONNX graph, branch or function body."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shoal.errors import ShoalError
from shoal.formats.onnx import schema, validate
from shoal.formats.onnx import values as items
from shoal.formats.onnx.importer import Importer
from shoal.formats.onnx.registry import CONVERTERS, Attributes, bind, require
from shoal.formats.onnx.values import Item
from shoal.ir import Array, Graph, Size, Value
from shoal.ir.sizes import surely_at_least
from shoal.ir.types import Requirement


def convert_model(importer: Importer) -> Graph:
    body = importer.body
    validate.check_support(body, importer.functions)
    standard = any(validate.converter_name(node) == node.op_type for node in body.nodes)
    has_opset = importer.opset or importer.functions or not standard
    require(has_opset, "it does not say which standard opset it uses")
    require(body.outputs, "it has no outputs")
    scope = Scope(importer, importer.root, importer.opset or validate.NEWEST_OPSET)
    for name, item in importer.declare_inputs():
        scope.define(name, item)
    return importer.finish(scope.run(body))


@dataclass
class Scope:
    """ONNX's names with their values, and the graph that new nodes go into."""

    importer: Importer
    graph: Graph
    opset: int
    values: ChainMap[str, Item | None] = field(default_factory=ChainMap)
    """None stands for an optional operand that the caller of a function left out."""
    attributes: Mapping[str, schema.Attribute] = field(default_factory=dict)
    """Those of the call, inside a function."""
    depth: int = 0
    turns: tuple[Value, ...] = ()
    """The counters of the loops around this scope."""

    def branch(self, body: schema.Graph, graph: Graph, arguments: Sequence[Item] = ()) -> list[Item]:
        """Build a subgraph, which sees this scope's names, into `graph`. Returns its outputs."""
        require(len(body.inputs) == len(arguments), f"the subgraph must have {len(arguments)} inputs")
        inner = replace(self, graph=graph, values=self.values.new_child(), depth=self.depth + 1)
        for declared, argument in zip(body.inputs, arguments):
            inner.define(declared.name, argument)
        return inner.run(body)

    def run(self, body: schema.Graph) -> list[Item]:
        require(not body.sparse_initializers, "sparse initializers are not supported")
        for tensor in body.initializers:
            self.define(tensor.name, self.importer.initializer(tensor, self.graph))
        return self._run_nodes(body.nodes, [output.name for output in body.outputs])

    def define(self, name: str, value: Item | None) -> None:
        if name in self.values.maps[0]:
            raise ShoalError(f"{name!r} is defined twice")
        self.values[name] = value

    def _run_nodes(self, nodes: Sequence[schema.Node], outputs: Sequence[str]) -> list[Item]:
        validate.check_nesting(self.depth)
        for node in validate.in_order(nodes):
            origin = validate.describe(node)
            try:
                with self.graph.building(origin):
                    self._run_node(node, origin)
            except ShoalError as error:
                raise ShoalError(
                    error if origin in str(error) else f"{error} ({origin})"
                ) from error.__cause__
            except (ArithmeticError, LookupError, RecursionError, ValueError) as error:
                raise ShoalError(f"the operands or attributes are malformed: {error} ({origin})") from error
        with self.graph.building("an ONNX output"):
            results = [value for name in outputs if (value := self._look_up(name)) is not None]
        require(len(results) == len(outputs), "an output has no value")
        return results

    def _run_node(self, node: schema.Node, origin: str) -> None:
        first = len(self.graph.nodes)
        self.importer.count_node()
        operands = [self._look_up(name) for name in node.inputs]
        attributes = {
            each.name: self.attributes[each.reference] if each.reference else each
            for each in node.attributes
            if not each.reference or each.reference in self.attributes
        }
        if function := self.importer.functions.get(validate.function_key(node)):
            results: Sequence[Item] = self._inline(function, operands, attributes)
        else:
            validate.check_opset(node, self.opset)
            call = NodeContext(self, validate.converter_name(node), len(node.outputs), origin)
            found = bind(call, CONVERTERS[call.op_type], attributes, *operands)
            results = found if isinstance(found, Sequence) else [found]
            self.importer.folder.follow(self.graph.nodes[first:])
        for position, name in enumerate(node.outputs):
            if name:
                require(position < len(results), f"output {position + 1} is not supported")
                item = results[position]
                self.define(
                    name,
                    self.importer.with_short_sizes(item, node.op_type) if isinstance(item, Value) else item,
                )

    def _look_up(self, name: str) -> Item | None:
        try:
            item = self.values[name] if name else None
        except KeyError:
            raise ShoalError(f"nothing defines {name!r}") from None
        within = functools.partial(self.importer.folder.within, self.graph)
        return None if item is None else items.with_values(item, within)

    def _inline(
        self,
        function: schema.Function,
        operands: Sequence[Item | None],
        attributes: Mapping[str, schema.Attribute],
    ) -> list[Item]:
        defaults = {attribute.name: attribute for attribute in function.defaults}
        require(len(operands) <= len(function.inputs), f"the function takes {len(function.inputs)} operands")
        for name, attribute in attributes.items():
            declared = name in defaults or name in function.attribute_names
            require(declared and attribute.graph is None, f"the attribute {name!r} is not supported")
        require(not any(each.graph for each in function.defaults), "a function cannot take a graph")
        values = dict.fromkeys(function.inputs) | dict(zip(function.inputs, operands))
        opset = validate.standard_opset(function.opsets) or self.opset
        given = defaults | dict(attributes)
        inner = replace(self, opset=opset, values=ChainMap(values), attributes=given, depth=self.depth + 1)
        return inner._run_nodes(function.nodes, function.outputs)


class NodeContext(NamedTuple):
    """The node that is being converted, and its surroundings."""

    scope: Scope
    op_type: str
    output_count: int
    origin: str

    @property
    def graph(self) -> Graph:
        return self.scope.graph

    @property
    def opset(self) -> int:
        return self.scope.opset

    def results_of(self, op_type: str, attributes: Attributes, *operands: Value | None) -> list[Value]:
        """Convert another ONNX op, of which this one is a fused or a quantised form."""
        found = bind(self._replace(op_type=op_type), CONVERTERS[op_type], attributes, *operands)
        return [items.tensor(x, "a result") for x in (found if isinstance(found, Sequence) else [found])]

    def as_op(self, op_type: str, attributes: Attributes, *operands: Value | None) -> Value:
        return self.results_of(op_type, attributes, *operands)[0]

    def known(self, value: Value) -> list[Any]:
        """The elements of a small tensor: numbers, sizes, and None for those known only at run time."""
        return self.scope.importer.known(value)

    def is_known(self, *values: Value | None) -> bool:
        return all(value is None or None not in self.known(value) for value in values)

    def sizes(self, value: Value) -> list[Size]:
        """The elements of a small tensor, which must not be negative. A host step reads those not known."""
        return self.scope.importer.measured(value, self.op_type)

    def constant(self, array: Array) -> Value:
        return self.scope.importer.constant(array, self.graph)

    def vector(self, listed: Sequence[Size]) -> Value:
        return self.scope.importer.folder.from_sizes(self.graph, listed)

    def new_dimension(self) -> str:
        return self.scope.importer.new_dimension(self.op_type)

    def require_zero(self, size: Size, problem: str) -> None:
        """Checked at each run."""
        self.graph.requirements.setdefault(Requirement(size, "==", 0), f"{problem} ({self.origin})")

    def require_nonnegative(self, size: Size, problem: str) -> None:
        """Check now if the size is fixed, and at each run if it is dynamic."""
        if isinstance(size, int):
            require(size >= 0, problem)
        elif not surely_at_least(size, 0):
            self.graph.requirements.setdefault(Requirement(size, ">=", 0), f"{problem} ({self.origin})")
