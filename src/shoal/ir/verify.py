"""The graph verifier, which checks every graph before it reaches a back end."""

from collections.abc import Iterable, Iterator

from shoal.errors import ShoalError
from shoal.ir.graph import Graph, Node, infer_types
from shoal.ir.sizes import names_within
from shoal.ir.types import Mismatch
from shoal.system import require_unchanged

_MAX_FAULTS_SHOWN = 20


def verify(graph: Graph, outer_dimensions: Iterable[str] = ()) -> None:
    """Raises one error that lists every problem in the graph. A graph cut out of a larger one may also use
    the larger one's `outer_dimensions`."""
    require_unchanged(graph.arrays.values())
    faults = list(_faults(graph, input_dimensions(graph).union(outer_dimensions)))
    if len(faults) > _MAX_FAULTS_SHOWN:
        faults[_MAX_FAULTS_SHOWN:] = [f"and {len(faults) - _MAX_FAULTS_SHOWN} more"]
    if faults:
        raise ShoalError("\n  ".join([f"graph {graph.name!r} is not valid:", *faults]))


def input_dimensions(graph: Graph) -> set[str]:
    """The names of the dynamic dimensions that appear in the shapes of the graph's inputs."""
    return names_within(tuple(value.shape for value in graph.inputs.values()))


def _faults(graph: Graph, dimensions: set[str]) -> Iterator[str]:
    if not graph.results:
        yield "it has no outputs: call set_outputs"
    for name, array in graph.arrays.items():
        holder = graph.params.get(name, graph.states.get(name))
        if holder is None or (array.dtype, array.shape) != (holder.dtype.numpy, holder.shape):
            yield f"the array bound to {name!r} does not match any param or state"
    for name in sorted(graph.defaults.keys() - graph.inputs.keys()):
        yield f"{name!r} has a default, and is not an input"
    defined = set(graph.sources.values())
    for node in graph.nodes:
        dimensions = dimensions.union(node.op.defined_dims) if node.op.defined_dims else dimensions
        problems = list(_node_faults(graph, node, dimensions))
        if not defined.issuperset(node.inputs):
            problems.append("an operand is used before it is defined")
        yield from (f"{node.op.name}: {problem} ({node.origin})" for problem in problems)
        defined.update(node.outputs)
    for name, value in [*graph.outputs.items(), *graph.updates.items()]:
        if value not in defined:
            yield f"{name!r} is not computed by this graph"
    for name, value in graph.updates.items():
        if name not in graph.states or graph.states[name].type != value.type:
            yield f"the update of {name!r} does not match any state"
    for unknown in sorted(names_within(tuple(graph.requirements)) - dimensions):
        yield f"no input has the dimension {unknown!r}"


def _node_faults(graph: Graph, node: Node, dimensions: set[str]) -> Iterator[str]:
    try:
        types, deferred = infer_types(node.op, [value.type for value in node.inputs])
    except Mismatch as mismatch:
        yield str(mismatch)
        return
    if types != tuple(value.type for value in node.outputs):
        yield f"its results should be {', '.join(map(str, types))}"
    for requirement in deferred.keys() - graph.requirements.keys():
        yield f"the graph does not require {requirement}"
    for attribute in node.op.attributes.values():
        if isinstance(attribute, Graph):
            yield from _faults(attribute, dimensions | input_dimensions(attribute))
        for unknown in sorted(names_within(attribute) - dimensions):
            yield f"no input has the dimension {unknown!r}"
