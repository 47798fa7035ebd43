"""Fusion and layout choice: deciding which kernel does each piece of work, and in which order it walks.

Work arrives in the graph's order. It joins the group that computes one of its operands if it can read that
operand *in step*, meaning the very element that the group has in registers at that point. Its result then
lies in the group's order. That is how layouts are chosen: a convolution's result has its channels last, and
so has everything computed from it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from shoal.compiler.buffers import Buffer, IterationOrder, TensorView, typical
from shoal.compiler.fusion.groups import Anchor, FusedOp, FusionGroup
from shoal.compiler.fusion.launch_order import LaunchOrder
from shoal.compiler.passes.decompose import composite_of
from shoal.ir import DType, Graph, Node, Shape, Size
from shoal.ir.rewrite import use_counts
from shoal.ir.sizes import exact_quotient, product
from shoal.kernels.lang.layout import Layout, SubAxis, memoized
from shoal.kernels.specs.body import WRITES
from shoal.ops.reductions import Reduction

MOST_FUSED_STEPS = 64
_ROWS_SUMMED_TOGETHER = (*range(32, 3, -1), *range(33, 65))
_MOST_ROWS_SUMMED = 256
_LEAST_BANDED_SPAN, _MOST_BANDED_COLUMNS = 256, 8192
_BAND_ROWS = range(8, 129)


def _reduction_prologues(graph: Graph) -> dict[Node, Size]:
    """Nodes such as the square in sum(x * x), with the length of the rows that are reduced.

    Only the reduction wants their result, and their operand is stored anyway. Fused into the kernel before,
    they would be stored too.
    """
    uses, found = use_counts(graph), {}
    for node in graph.nodes:
        if isinstance(node.op, Reduction) and (x := node.inputs[0]).node and x.ndim - 1 in node.op.axes:
            shared = any(y.shape == x.shape and uses[y] > sum(z is y for z in x.operands) for y in x.operands)
            if uses[x] == 1 and shared:
                found[x.node] = node.op.count(x)
    return found


class Fuser:
    def __init__(self, graph: Graph) -> None:
        self.schedule = LaunchOrder()
        self._reduced_over = _reduction_prologues(graph)
        self._parts: dict[Node, dict[FusionGroup, None]] = defaultdict(dict)
        """The groups that have work from each composite op."""

    def elementwise(
        self, op: str, dtype: DType, operands: Sequence[TensorView], shape: Shape, node: Node
    ) -> TensorView:
        """Compute from operands that all have `shape`."""
        work = FusedOp(op, operands, _flat(Buffer(dtype, product(shape))), node)
        return self._computed(work, shape, [x.layout for x in operands])

    def gather(
        self, first: TensorView, indices: TensorView, axis: SubAxis, like: Layout, node: Node
    ) -> TensorView:
        """Read from `first`, moved along an axis, in the order of the indices or else of `like`."""
        result = _flat(Buffer(first.dtype, product(like.shape)))
        work = FusedOp("gather", [first, indices], result, node, tuple(axis))
        return self._computed(work, like.shape, [indices.layout, like])

    def _computed(self, work: FusedOp, shape: Shape, leaders: Sequence[Layout]) -> TensorView:
        return TensorView(work.target.source, self._place(work, shape, leaders).dense())

    def store(
        self, source: TensorView, target: TensorView, node: Node | None, *, ahead: bool = False
    ) -> None:
        """Copy into part or all of a buffer, if need be `ahead` of the loop that has begun."""
        if 0 not in (shape := target.layout.shape):
            self._place(
                FusedOp("store", [source], target, node), shape, [target.layout, source.layout], ahead
            )

    def store_if_free(self, source: TensorView, target: TensorView, node: Node) -> bool:
        """Copy, but only if the kernel that computes `source` can write `target` too, in whole vectors."""
        found = self._find_host(FusedOp("store", [source], target, node), target.layout.shape, [])
        if found is None or not found[2].target.layout.is_contiguous(0, 1):
            return False
        self._join(found[0], found[2])
        return True

    def reduce(self, combine: str, x: TensorView, domain: Shape, node: Node) -> Buffer:
        """Reduce a flat tensor over the middle axis of `domain`."""
        if combine == "add" and (partial := self._sum_rows_in_passing(x, domain, node)):
            x, domain = _flat(partial[0]), partial[1]
            if domain[1] == 1:
                return partial[0]
        elif (bands := self._best_domain(combine, x, domain, node)) != domain:
            banded = self._reduce(combine, x, bands, node)
            x, domain = _flat(banded), (domain[0], domain[1] // bands[1], domain[2])
        return self._reduce(combine, x, domain, node)

    def _best_domain(self, combine: str, x: TensorView, domain: Shape, node: Node) -> Shape:
        """Bands are better than none, but not at the price of storing the operand."""
        if not (choices := [bands for bands in _bands(domain, node) if x.layout.reshape(bands)]):
            return domain
        hosted = (
            each for each in [*choices, domain] if self._reducer(_reduction(combine, x, each, node), each)
        )
        return next(hosted, choices[0])

    def _reduce(self, combine: str, x: TensorView, domain: Shape, node: Node) -> Buffer:
        work = _reduction(combine, x, domain, node)
        host = self._reducer(work, domain) or self.schedule.new_group(product(domain))
        host.domain = domain
        self._join(host, work)
        assert isinstance(work.target.source, Buffer)
        return work.target.source

    def _reducer(self, work: FusedOp, domain: Shape) -> FusionGroup | None:
        for host in self._hosts(work):
            alike = host.size == product(domain) and not host.anchor and host.domain in (None, domain)
            if alike and self._takes(host, [work], domain):
                return host
        return None

    def _sum_rows_in_passing(self, x: TensorView, domain: Shape, node: Node) -> tuple[Buffer, Shape] | None:
        """A sum down the columns can join a kernel that reduces along the rows, as sums of a few rows.

        Returns those, and the domain that is left to reduce.
        """
        outer, span, inner = domain
        if not isinstance(span, int) or x.dtype.kind != "f":
            return None
        rows = next((rows for rows in _ROWS_SUMMED_TOGETHER if span % rows == 0), span)
        partial = Buffer(x.dtype, outer * (span // rows) * inner)
        work = FusedOp("accumulate", [x], _spread_over(partial, (outer * (span // rows), rows, inner)), node)
        along_rows = (outer * span, inner, 1)
        for host in self._hosts(work) if rows <= _MOST_ROWS_SUMMED else ():
            if not host.anchor and host.domain == along_rows and self._takes(host, [work], along_rows):
                self._join(host, work)
                return partial, (outer, span // rows, inner)
        return None

    def anchor(self, anchor: Anchor, domain: Shape, dtype: DType) -> Buffer:
        """Start a group whose template computes a row-major result over `domain`."""
        result = Buffer(dtype, product(domain))
        group = self.schedule.new_anchored(anchor, domain)
        self._join(group, FusedOp("result", [], _flat(result), None))
        return result

    def _place(
        self, work: FusedOp, shape: Shape, leaders: Sequence[Layout], ahead: bool = False
    ) -> IterationOrder:
        """Find the work a group, and return the order in which that walks the work's shape."""
        orders = [
            *filter(None, (IterationOrder.of(layout, shape) for layout in leaders)),
            IterationOrder.row_major(shape),
        ]
        found = None if ahead else self._find_host(work, shape, orders)
        begin = self.schedule.new_group_ahead if ahead else self.schedule.new_group
        host, order, walked = found or next(
            (begin(product(shape)), order, walked) for order in orders if (walked := _in_order(work, order))
        )
        self._join(host, walked)
        return order

    def _find_host(
        self, work: FusedOp, shape: Shape, orders: list[IterationOrder]
    ) -> tuple[FusionGroup, IterationOrder, FusedOp] | None:
        size = product(shape)
        span = self._reduced_over.get(work.node) if work.node and work.op not in WRITES else None
        for host in self._hosts(work):
            if span is not None and host.domain and (host.anchor or host.domain[1] != span):
                continue
            own = [IterationOrder.of(x.layout, shape) for x in work.operands if x.source in host.results]
            for order in [*filter(None, own), *orders]:
                walked = _in_order(work, order)
                if walked and size != host.size:
                    walked = _once_per_span(walked, size, host)
                if walked and self._takes(host, [walked], host.domain):
                    return host, order, walked
        return None

    def _hosts(self, work: FusedOp) -> list[FusionGroup]:
        """The groups worth asking to take the work, best first."""
        related = dict.fromkeys([*self.schedule.producers(work.operands), *self._siblings(work)])
        hosts = self.schedule.open_to(work, related)
        return sorted(hosts, key=lambda group: (group.domain is not None, group.position), reverse=True)

    def _siblings(self, work: FusedOp) -> Iterator[FusionGroup]:
        """Groups with other parts of the same composite op, which read one of the work's operands too."""
        sources = {x.source for x in work.operands if isinstance(x.source, Buffer)}
        for group in self._parts.get(composite_of(work.node), ()) if work.node else ():
            reads = (x.source for each in group.works for x in each.operands)
            if group in self.schedule.groups and not group.anchor and not sources.isdisjoint(reads):
                yield group

    def _takes(self, host: FusionGroup, works: Sequence[FusedOp], domain: Shape | None) -> bool:
        if len(host.works) + len(works) > MOST_FUSED_STEPS:
            return False
        if not all(self.schedule.in_step(host, work) for work in works):
            return False
        unchecked = works if host.domain else [*host.works, *works]
        return domain is None or all(_fits(work, domain, host.anchor) for work in unchecked)

    def _join(self, host: FusionGroup, work: FusedOp) -> None:
        """Add the work to a group, with any other groups that only lead up to it."""
        for other in self.schedule.producers(work.operands):
            if other is not host and self.schedule.is_open(other) and self._absorbs(host, other, work):
                self.schedule.merge(host, other)
        self.schedule.add(host, work)
        if work.node and (composite := composite_of(work.node)) is not work.node:
            self._parts[composite][host] = None

    def _absorbs(self, host: FusionGroup, other: FusionGroup, work: FusedOp) -> bool:
        if other.awaited or other.anchor or other.size != host.size or not self.schedule.in_step(other, work):
            return False
        if other.domain and (host.anchor or other.domain != host.domain):
            return False
        writes = any(each.op in WRITES for each in other.works)
        return not writes and self._takes(host, other.works, host.domain)


def _reduction(combine: str, x: TensorView, domain: Shape, node: Node) -> FusedOp:
    return FusedOp("reduce", [x], _spread_over(Buffer(x.dtype, domain[0] * domain[2]), domain), node, combine)


def _flat(buffer: Buffer) -> TensorView:
    return TensorView(buffer, Layout.dense([buffer.size]))


def _bands(domain: Shape, node: Node) -> list[Shape]:
    """For a reduction down a few long columns, the domains of those that reduce bands of rows, best first.

    Threads can share the bands, and each band lies together in memory. If no fixed height divides the
    span, a band is as high as a dynamic axis is long.
    """
    outer, span, inner = domain
    if inner == 1 or typical(span) < _LEAST_BANDED_SPAN or typical(outer * inner) > _MOST_BANDED_COLUMNS:
        return []
    root = math.sqrt(typical(span))
    heights: list[Size] = [*sorted(_BAND_ROWS, key=lambda rows: abs(math.log(rows / 2 / root)))]
    if isinstance(node.op, Reduction) and len(node.op.axes) > 1:
        last = node.inputs[0].shape[max(node.op.axes)]
        heights += [] if isinstance(last, int) or last == span else [last]
    return [(outer * count, rows, inner) for rows in heights if (count := exact_quotient(span, rows))]


def _in_order(work: FusedOp, order: IterationOrder) -> FusedOp | None:
    """The work with its layouts flattened. A new result is dense in any order, so it is flat already."""
    flat = order.flatten_all(work.tensors if work.op == "store" else work.operands)
    if flat is None:
        return None
    if work.op == "store":
        return work._replace(operands=flat[:-1], target=flat[-1])
    return work._replace(operands=flat)


def _once_per_span(work: FusedOp, size: Size, host: FusionGroup) -> FusedOp | None:
    """Work on the results of a group's reduction, restated over the group's whole domain."""
    domain = host.domain
    if host.anchor or not domain or size != domain[0] * domain[2]:
        return None
    if not all(x.layout.reshape(domain[::2]) for x in work.tensors):
        return None
    *operands, target = (TensorView(x.source, _spread(x.layout, domain)) for x in work.tensors)
    return work._replace(operands=operands, target=target)


def _spread_over(reduced: Buffer, domain: Shape) -> TensorView:
    return TensorView(reduced, _spread(Layout.dense([reduced.size]), domain))


@memoized
def _spread(layout: Layout, domain: Shape) -> Layout:
    """A flat layout over the outer and the inner axis, repeated along the reduced one."""
    kept = layout.reshape((domain[0], 1, domain[2]))
    assert kept is not None
    return Layout((kept.axes[0], Layout.dense([domain[1]], 0).axes[0], kept.axes[2]), kept.offset).flat()


def _fits(work: FusedOp, domain: Shape, anchor: Anchor | None) -> bool:
    """Whether the work can be walked over a domain: after an anchor, only in whole vectors or long pieces."""
    layouts = [layout for x in work.tensors if (layout := x.layout.reshape(domain))]
    if len(layouts) < len(work.tensors) or anchor is None:
        return len(layouts) == len(work.tensors)
    *operands, target = layouts
    whole = all(not layout.varies(2) or layout.is_contiguous(2, anchor.lanes) for layout in operands)
    return whole and target.contiguous_piece(2, anchor.lanes) >= min(anchor.lanes, 8)
