"""Lowering: views become layouts, and every other node becomes work for the fuser."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from shoal.compiler.buffers import Buffer, Immediate, IterationOrder, TensorView, axis_order, typical
from shoal.compiler.capabilities import Capabilities
from shoal.compiler.fusion.fuser import Fuser
from shoal.compiler.fusion.groups import Anchor, CountedLoop, MakeTemplate
from shoal.compiler.lower.layout_rules import LayoutRule
from shoal.ir import DType, Graph, Node, Scalar, Shape, Size, Value
from shoal.ir.rewrite import use_counts
from shoal.ir.sizes import product
from shoal.kernels.lang.layout import Layout, SubAxis, axis_of
from shoal.ops.indexing import Scatter
from shoal.ops.views import Windows

_MOST_CACHED_BYTES = 8 << 20


class Lowering:
    """The tensor behind each value lowered so far, and the moves that every op's lowering is made of."""

    def __init__(self, graph: Graph, capabilities: Capabilities) -> None:
        self.panel_width = capabilities.panel_width
        self.rearranges_operands = capabilities.rearranges_operands
        self.overwritable = _updated_in_place(graph)
        self.windowed = {node.inputs[0] for node in graph.nodes if isinstance(node.op, Windows)}
        self.fuser = Fuser(graph)
        self.checked_indices: set[tuple[Value, Size]] = set()
        """Indices that a gather has held to a size, so that the scatter in its gradient cannot fail."""
        self.tensors: dict[Value, TensorView] = {}
        self._copies: dict[tuple[TensorView, tuple[int, ...]], TensorView] = {}

    @contextlib.contextmanager
    def looping(self, loop: CountedLoop) -> Iterator[None]:
        """What is copied or checked in this block is forgotten after it, since a loop may take no turns."""
        outside = dict(self.tensors), dict(self._copies), set(self.checked_indices)
        self.fuser.schedule.fence(loop)
        yield
        self.fuser.schedule.fence(None)
        self.tensors, self._copies, self.checked_indices = outside

    def stays_cached(self, tensor: TensorView) -> bool:
        """Whether a loop reads it often enough, and it is small enough."""
        is_small = isinstance(tensor.source, Buffer) and typical(tensor.source.nbytes) <= _MOST_CACHED_BYTES
        return is_small and self.fuser.schedule.loop is not None

    def view(self, value: Value, change: Callable[[Layout], Layout | None]) -> TensorView:
        """`value` through another layout. If its own cannot be changed so, that of a copy can."""
        tensor = self.tensors[value]
        if (layout := change(tensor.layout)) is None:
            tensor = self.copy(tensor, axis_order(tensor.layout), value.node)
            layout = change(tensor.layout)
        assert layout is not None
        return TensorView(tensor.source, layout)

    def broadcast(self, value: Value, shape: Shape) -> TensorView:
        return self.view(value, lambda layout: layout.broadcast(shape))

    def in_memory(self, tensor: TensorView, node: Node | None) -> TensorView:
        """`tensor`, stored if it was not. What is broadcast stays broadcast."""
        if isinstance(tensor.source, Buffer):
            return tensor
        shape = tensor.layout.shape
        distinct = [size if tensor.layout.varies(axis) else 1 for axis, size in enumerate(shape)]
        axes = tuple(axis if size != 1 else () for axis, size in zip(tensor.layout.axes, distinct))
        stored = self.row_major(TensorView(tensor.source, Layout(axes, tensor.layout.offset)), node)
        stretched = stored.seen(stored.layout.broadcast(shape))
        assert stretched is not None
        return stretched

    def row_major(self, tensor: TensorView, node: Node | None) -> TensorView:
        return self.copy(tensor, tuple(range(len(tensor.layout.axes))), node)

    def copy(self, tensor: TensorView, axes: tuple[int, ...], node: Node | None) -> TensorView:
        """`tensor` with one run to an axis, and its axes in memory in this order."""
        if (key := (tensor, axes)) not in self._copies:
            shape = tensor.layout.shape
            self._copies[key] = TensorView(
                Buffer(tensor.dtype, product(shape)), IterationOrder(shape, shape, axes).dense()
            )
            self.fuser.store(tensor, self._copies[key], node, ahead=self.fuser.schedule.is_steady(tensor))
        return self._copies[key]

    def anchor(
        self, node: Node, make: MakeTemplate, lanes: int, *operands: tuple[TensorView, LayoutRule]
    ) -> Anchor:
        """A template and its operands. Each comes with the template's rule for its layout, and is made to
        satisfy that."""
        return Anchor([self._conforming(tensor, rule, node) for tensor, rule in operands], make, lanes, node)

    def _conforming(self, tensor: TensorView, rule: LayoutRule, node: Node) -> TensorView:
        if rule(tensor := self.in_memory(tensor, node)):
            return tensor
        # A matrix that is broadcast over a batch is copied only once, unless the rule forbids that too.
        batch, *rest = tensor.layout.axes
        distinct = Layout((axis_of(run for run in batch if run.stride != 0), *rest), tensor.layout.offset)
        dense = Layout.dense(distinct.shape)
        spread = Layout((_with_repeats(batch, product(distinct.shape[1:])), *dense.axes[1:]))
        if rule(TensorView(tensor.source, spread)):
            return TensorView(self.row_major(TensorView(tensor.source, distinct), node).source, spread)
        copy = self.row_major(tensor, node)
        assert rule(copy), (rule, copy)
        return copy

    def prefer_row_major(self, value: Value, node: Node) -> None:
        """Have `value` written in row-major order from the start, if that takes no extra kernel."""
        tensor, copy = (
            self.tensors[value],
            TensorView(Buffer(value.dtype, value.size), Layout.dense(value.shape)),
        )
        if self.fuser.store_if_free(tensor, copy, node):
            self.tensors[value] = copy


def filled(dtype: DType, number: Scalar, shape: Shape) -> TensorView:
    return TensorView(Immediate(dtype, "literal", number), Layout.dense(shape, 0))


def _with_repeats(runs: Sequence[SubAxis], stride: Size) -> tuple[SubAxis, ...]:
    """An axis whose distinct elements lie `stride` apart, and which repeats them wherever `runs` do."""
    packed = []
    for run in reversed(runs):
        packed.append(SubAxis(run.size, 0 if run.stride == 0 else stride))
        stride *= 1 if run.stride == 0 else run.size
    return axis_of(reversed(packed))


def _updated_in_place(graph: Graph) -> set[Value]:
    """The states whose only use is a scatter that sets some of their elements, such as a cache of keys."""
    uses = use_counts(graph)
    return {
        state
        for name, new in graph.updates.items()
        if isinstance(new.op, Scatter) and new.op.mode == "set"
        if new.operands[0] is (state := graph.states[name]) and uses[state] == 1
    }
