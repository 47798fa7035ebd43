"""The compiler from end to end: a graph in, a plan of kernel launches out."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from shoal.compiler.buffers import Buffer, ExternalBuffer, TensorView
from shoal.compiler.capabilities import Capabilities
from shoal.compiler.fusion.groups import Launch
from shoal.compiler.kernel_sharing import share_kernels
from shoal.compiler.lower.loops import lower_loop, turn_dimension
from shoal.compiler.lower.lowering import Lowering
from shoal.compiler.lower.primitives import lower_node
from shoal.compiler.memory_plan import Slot, plan_arena
from shoal.compiler.passes.conv_few_filters import few_filters
from shoal.compiler.passes.decompose import decompose, reshape_work, widen
from shoal.compiler.passes.depthwise_conv import depthwise
from shoal.compiler.passes.group_norm import group_norm
from shoal.compiler.passes.inline_loops import BeginLoop, hoisted
from shoal.compiler.passes.pack_weights import PreparedWeight, pack_weights
from shoal.compiler.passes.pattern_matching import recognise
from shoal.compiler.passes.quantized_matmul import keep_quantised
from shoal.compiler.passes.simplify import simplify
from shoal.compiler.passes.winograd_conv import winograd
from shoal.ir import Array, Graph, Node, Value, verify
from shoal.ir.sizes import names_within
from shoal.kernels.lang.layout import Layout

Pass: TypeAlias = Callable[[Graph, Capabilities], Graph]

RAISING: tuple[Pass, ...] = (simplify, recognise)
"""The passes that leave a graph in the terms that users know."""
LOWERING: tuple[Pass, ...] = (
    keep_quantised,
    widen,
    group_norm,
    winograd,
    depthwise,
    few_filters,
    decompose,
    reshape_work,
    simplify,
    pack_weights,
)


@dataclass
class LaunchPlan:
    raised: Graph
    graph: Graph
    launches: list[Launch]
    inputs: list[Buffer]
    outputs: list[Buffer]
    states: dict[str, Buffer]
    caches: list[Buffer]
    """The states of which a run changes only a part."""
    slots: list[Slot]

    @property
    def weights(self) -> list[Buffer]:
        return list(
            dict.fromkeys(x for launch in self.launches for x in launch.buffers if x.role == "weight")
        )

    @property
    def external_arrays(self) -> dict[Buffer, Array]:
        buffers = (x for launch in self.launches for x in launch.buffers)
        return {x: x.array for x in buffers if isinstance(x, ExternalBuffer)}

    @property
    def is_dynamic(self) -> bool:
        shapes = (value.shape for value in [*self.graph.inputs.values(), *self.graph.results])
        return bool(names_within(tuple(shapes))) or any(node.op.dimensions for node in self.graph.nodes)

    @property
    def launches_before_state_changes(self) -> int:
        return next((n for n, launch in enumerate(self.launches) if launch.changes_state), len(self.launches))


def run_passes(graph: Graph, passes: Sequence[Pass], capabilities: Capabilities) -> Graph:
    """`SHOAL_DEBUG` lists any of `dump`, `verify`, and `no-` before the name of a pass."""
    debug = os.environ.get("SHOAL_DEBUG", "").split(",")
    given = graph
    for step in passes:
        if f"no-{step.__name__}" not in debug:
            graph = step(graph, capabilities)
            if "dump" in debug:
                print(f"after {step.__name__}: {graph}", file=sys.stderr)
            if "verify" in debug:
                verify(
                    graph,
                    names_within(tuple(given.requirements)).union(*(n.op.dimensions for n in given.nodes)),
                )
    return graph


def make_launch_plan(graph: Graph, capabilities: Capabilities) -> LaunchPlan:
    raised = run_passes(graph, RAISING, capabilities)
    graph = run_passes(raised, LOWERING, capabilities)
    to = Lowering(graph, capabilities)
    inputs = [Buffer(x.dtype, x.size, "input", x) for x in graph.inputs.values()]
    states = {name: Buffer(x.dtype, x.size, "state", x) for name, x in graph.states.items()}
    params = [Buffer(x.dtype, x.size, "weight", x) for x in graph.params.values()]
    for value, buffer in zip(graph.sources.values(), [*inputs, *params, *states.values()]):
        to.tensors[value] = TensorView(buffer, Layout.dense(value.shape))
    nodes, turn = iter(hoisted(_run_time_nodes(graph))), functools.cache(lambda: turn_dimension(graph))
    for node in nodes:
        if isinstance(node.op, BeginLoop):
            lower_loop(node, nodes, to, turn())
        else:
            lower_node(node, to)
    outputs = [_output(to, value) for value in graph.outputs.values()]
    _update_states(to, graph, states)
    launches = share_kernels(to.fuser.schedule.launches(), graph, capabilities)
    caches = [buffer for buffer in states.values() if buffer.value in to.overwritable]
    return LaunchPlan(raised, graph, launches, inputs, outputs, states, caches, plan_arena(launches))


def _run_time_nodes(graph: Graph) -> list[Node]:
    needed = set(graph.results)
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) and not isinstance(node.op, PreparedWeight):
            needed.update(node.inputs)
    return [node for node in graph.nodes if not needed.isdisjoint(node.outputs)]


def _output(to: Lowering, value: Value) -> Buffer:
    """The buffer that a run returns: the one that holds the value, if it holds it just so, or a copy."""
    source, layout = tensor = to.tensors[value]
    if (
        isinstance(source, Buffer)
        and source.role == "temporary"
        and source.size == value.size
        and layout.is_dense()
    ):
        source.role = "output"
        return source
    output = Buffer(value.dtype, value.size, "output")
    to.fuser.store(tensor, TensorView(output, Layout.dense(value.shape)), None)
    return output


def _update_states(to: Lowering, graph: Graph, states: dict[str, Buffer]) -> None:
    """Overwrite the states last. A new value that is a view of any state is copied before they change."""
    new = {}
    for name, value in graph.updates.items():
        tensor = to.tensors[value]
        if tensor != to.tensors[graph.states[name]]:
            aliased = isinstance(tensor.source, Buffer) and tensor.source.role == "state"
            new[name] = to.row_major(tensor, None) if aliased else tensor
    for name, tensor in new.items():
        to.fuser.store(tensor, to.tensors[graph.states[name]], None)
