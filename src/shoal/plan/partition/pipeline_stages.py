"""Cutting a graph into stages: where it can be cut, which cuts are cheapest, and the stages' graphs."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from shoal import ops
from shoal.compiler.capabilities import Capabilities
from shoal.compiler.pipeline import RAISING, run_passes
from shoal.ir import Array, Graph, Node, Value, verify
from shoal.ir.graph import unused_name
from shoal.ir.rewrite import ValueMap, replay
from shoal.ir.sizes import evaluate, named, names_within
from shoal.ir.verify import input_dimensions
from shoal.ops.elementwise import Elementwise
from shoal.ops.operands import Cast, argument_error, integer
from shoal.ops.views import View
from shoal.plan import checked_sizes
from shoal.plan.cost.cost_model import flops

ASSUMED_SIZE = 16
_FLOPS_PER_BYTE = 20
"""What sending a byte costs the stages at each end."""
_SPLIT_KERNEL = 4
"""How much dearer a cut is when it splits a kernel."""
_ANY_DEVICE = Capabilities(claims=lambda node: False, panel_width=lambda dtype: 1)


def cut(graph: Graph, count: int, sizes: Mapping[str, int] | None = None) -> list[Graph]:
    """`count` graphs that in turn compute `graph`, or fewer if it has too few places to cut.

    The first takes the graph's inputs, and the last gives its outputs. Any other input of a stage is an
    earlier stage's output of the same name. `sizes` has the dynamic sizes for which to balance the work.
    The stages are for equal machines, and so the same everywhere. The planner cuts for unequal ones.
    """
    if not isinstance(graph, Graph):
        raise argument_error("cut", f"it takes a Graph, and got {type(graph).__name__}: see shoal.load")
    if integer("cut", "count", count) < 1:
        raise argument_error("cut", f"it takes a count of 1 or more, and got {count}")
    line = CutPoints(raised(graph))
    assumed = dict.fromkeys(line.dimensions, ASSUMED_SIZE) | checked_sizes(sizes)
    places = line.places()
    work = np.cumsum([0.0, *(flops(node, assumed) for node in line.nodes)])[places]
    tolls = _FLOPS_PER_BYTE * line.crossing_bytes(assumed) * np.where(line.splits_kernel(), _SPLIT_KERNEL, 1)
    tolls = np.concatenate([[0], tolls[places[1:-1]], [0]])

    def squared_cost(stop: int) -> Array:
        return np.asarray((work[stop] + tolls[stop] - work[:stop] + tolls[:stop]) ** 2)

    *_, cuts = cheapest_cuts(len(places), [squared_cost] * min(count, len(places) - 1), np.add)
    return line.split([int(places[each]) for each in cuts or ()])


def raised(graph: Graph) -> Graph:
    """Once attention and the norms are single nodes, no cut can hide them from the compiler."""
    verify(graph)
    return run_passes(graph, RAISING, _ANY_DEVICE)


def cheapest_cuts(
    places: int, stages: Iterable[Callable[[int], Array]], combine: np.ufunc
) -> Iterator[list[int] | None]:
    """The best cuts for the first stage alone, the first two, and so on, or None if all cost infinity.

    Each of `stages` gives, for a place to stop, its cost from every place before that. So a stage may have
    a speed of its own, and an infinite cost where it lacks the memory. `combine` totals the costs.
    """
    least = np.full(places, np.inf)
    """For each place, the least total for the stages so far, if they end there."""
    starts: list[Array] = []
    for cost in stages:
        before, least = least, np.full(places, np.inf)
        starts.append(np.zeros(places, int))
        for stop in range(1, places):
            totals = combine(before[:stop], cost(stop)) if len(starts) > 1 else cost(stop)[:1]
            starts[-1][stop] = totals.argmin()
            least[stop] = totals[starts[-1][stop]]
        chosen = [places - 1]
        for start in reversed(starts[1:]):
            chosen.append(int(start[chosen[-1]]))
        yield chosen[:0:-1] if least[-1] < np.inf else None


class CutPoints:
    """The nodes that depend on inputs or state. A cut at place p comes just before the p-th of them.

    The other nodes depend only on weights and sizes, and every stage that needs one has a copy of it.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.born = dict.fromkeys([*graph.inputs.values(), *graph.states.values()], 0)
        self.read: defaultdict[Value, list[int]] = defaultdict(list)
        for node in graph.nodes:
            if any(value in self.born for value in node.inputs):
                self.born.update(dict.fromkeys(node.outputs, len(self.nodes)))
                for value in node.inputs:
                    self.read[value].append(len(self.nodes))
                self.nodes.append(node)
        self._decided = {name for node in graph.nodes for name in node.op.defined_dims}
        self.dimensions = input_dimensions(graph) | self._decided
        self.spans = {name: self._span(name) for name in graph.states}
        self.born.update({graph.states[name]: first for name, (first, _) in self.spans.items()})

    def places(self) -> Array:
        """The start, the places where there can be a cut, and the end."""
        allowed = np.ones(len(self.nodes), bool)
        for first, last in self.spans.values():
            allowed[first + 1 : last + 1] = False
        for place in (place for place, node in enumerate(self.nodes) if node.op.defined_dims):
            allowed[place + 1 :] = False  # a size that the data decides stays in its stage
        return np.concatenate([[0], np.flatnonzero(allowed[1:]) + 1, [len(self.nodes)]])

    def separable(self) -> list[Node]:
        """The nodes that can have a stage to themselves."""
        bound = {place for first, last in self.spans.values() for place in range(first, last + 1)}
        return [node for place, node in enumerate(self.nodes) if place not in bound]

    def lives(self) -> Iterator[tuple[Value, slice]]:
        """Each value, with the places at which a cut would have to pass it on."""
        outputs = set(self.graph.outputs.values())
        for value, first in self.born.items():
            last = len(self.nodes) if value in outputs else max(self.read[value], default=0)
            yield value, slice(first + 1, last + 1)

    def crossing_bytes(self, sizes: Mapping[str, int]) -> Array:
        """At each place from 0 to the end."""
        crossing = np.zeros(len(self.nodes) + 1)
        for value, places in self.lives():
            crossing[places] += evaluate(value.type.nbytes, sizes)
        crossing[0] = sum(evaluate(value.type.nbytes, sizes) for value in self.graph.inputs.values())
        return crossing

    def splits_kernel(self) -> Array:
        """At each place, whether the op after it would have fused with the one before."""
        return np.array([*(isinstance(x.op, Elementwise | Cast | View) for x in self.nodes), False])

    def split(self, cuts: Sequence[int]) -> list[Graph]:
        """The stages are built from the last, so that each knows what the later ones want of it."""
        stages, crossing = [], _Crossing(self.graph)
        for index, (start, stop) in reversed(
            list(enumerate(itertools.pairwise([0, *cuts, len(self.nodes)])))
        ):
            own = {x for x, place in self.born.items() if bisect.bisect_right(cuts, place) == index}
            exports = {name: x for x, name in crossing.names.items() if x in own}
            outputs = self.graph.outputs if index == len(cuts) else exports
            stages.append(self._stage(index, self.nodes[start:stop], own, outputs, crossing))
        return stages[::-1]

    def _span(self, name: str) -> tuple[int, int]:
        """The first and last place that touches a state. In one stage, its update can happen in place."""
        pending = [x for x in (self.graph.states[name], self.graph.updates.get(name)) if x in self.born]
        places = [self.born[x] for x in pending if x.node]
        if (new := self.graph.updates.get(name)) is not None and self.graph.states.get(new.name) is new:
            places.append(0)
        if any(x is self.graph.states[name] for x in self.graph.updates.values()):
            places.append(0)
        while pending:
            for place in self.read[pending.pop()]:
                places.append(place)
                pending += self.nodes[place].outputs if isinstance(self.nodes[place].op, View) else ()
        return min(places, default=0), max(places, default=0)

    def _stage(
        self,
        index: int,
        nodes: list[Node],
        own: set[Value],
        outputs: Mapping[str, Value],
        crossing: _Crossing,
    ) -> Graph:
        whole, stage = self.graph, Graph(f"{self.graph.name}, stage {index}")
        unknown = set() if outputs is whole.outputs else self._decided
        stage.requirements = {
            x: why for x, why in whole.requirements.items() if not names_within(tuple(x)) & unknown
        }
        translation: ValueMap = {}
        if index == 0:
            translation = {x: stage.input(name, x.shape, x.dtype) for name, x in whole.inputs.items()}
            stage.defaults = dict(whole.defaults)
        else:
            for name, shape in crossing.carriers.items():
                stage.input(name, shape)
            crossing.carried = True
        updates = {name: x for name, x in whole.updates.items() if whole.states[name] in own}
        needed = self._needed(
            [*(x for node in nodes for x in node.inputs), *outputs.values(), *updates.values()]
        )
        for declare, table in ((stage.param, whole.params), (stage.state, whole.states)):
            for name, x in table.items():
                if x in own or (x in needed and x not in self.born):
                    translation[x] = declare(name, x.shape, x.dtype)
        stage.arrays = {name: x for name, x in whole.arrays.items() if name in stage.params | stage.states}
        for x in needed:
            if x in self.born and x not in own:
                translation[x] = stage.input(crossing.name(x), x.shape, x.dtype)
        kept = {*nodes, *(x.node for x in needed if x not in self.born)}
        replay([node for node in whole.nodes if node in kept], stage, translation)
        stage.outputs = {name: translation[x] for name, x in outputs.items()}
        stage.updates = {name: translation[x] for name, x in updates.items()}
        if index == 0 and crossing.carried:
            with stage.building("cut"):
                zero = stage.constant(0.0)
                stage.outputs |= {name: ops.broadcast_to(zero, x) for name, x in crossing.carriers.items()}
        return stage

    def _needed(self, values: list[Value]) -> dict[Value, None]:
        """These values, and all that goes into those of them that each stage computes for itself."""
        needed: dict[Value, None] = {}
        while values:
            if (value := values.pop()) not in needed:
                needed[value] = None
                values += () if value in self.born else value.operands
        return needed


class _Crossing:
    """The names of what passes between stages. Each dynamic size passes as the rows of an empty tensor."""

    def __init__(self, graph: Graph) -> None:
        self._taken = {*graph.sources, *graph.outputs}
        self.names: dict[Value, str] = {}
        self.carriers = {
            unused_name(f"size/{name}", self._taken): (named(name), 0)
            for name in sorted(input_dimensions(graph))
        }
        self.carried = False

    def name(self, value: Value) -> str:
        return self.names.setdefault(value, unused_name(f"cut/{len(self.names)}", self._taken))
