"""Groups: the work of one kernel, and its translation into a template."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from shoal.compiler.buffers import Buffer, Immediate, TensorView
from shoal.compiler.passes.decompose import composite_of
from shoal.ir import DType, Node, Shape, Size
from shoal.ir.sizes import exact_quotient, minimum
from shoal.kernels.lang.layout import Layout
from shoal.kernels.specs.body import WRITES, Body, Step
from shoal.kernels.specs.map_reduce import MapReduceSpec
from shoal.kernels.specs.template import Access, Template

START = (-1, 0)
"""A position before that of any group."""
MakeTemplate: TypeAlias = Callable[[tuple[DType, ...], Sequence[Access], Body], Template]


class FusedOp(NamedTuple):
    """One step of a kernel's body. In a group, every layout is one axis, walked in the group's order.

    A `store` or an `accumulate` takes its operand to `target`. Any other step fills a new buffer, in the
    order of the walk.
    """

    op: str
    operands: Sequence[TensorView]
    target: TensorView
    node: Node | None
    detail: Any = None

    @property
    def tensors(self) -> list[TensorView]:
        return [*self.operands, self.target]

    @property
    def changes_state(self) -> bool:
        return isinstance(self.target.source, Buffer) and self.target.source.role == "state"


class Anchor(NamedTuple):
    """The heavy op at the head of a group. It reads its operands from memory, in its own way."""

    operands: Sequence[TensorView]
    make: MakeTemplate
    lanes: int
    """How many consecutive results it hands to the fused steps at a time."""
    node: Node


class CountedLoop(NamedTuple):
    """A loop, whose launches run so many `times`, with the `dimension` counting up from 0."""

    number: int
    dimension: str
    times: Size


class Launch(NamedTuple):
    template: Template
    buffers: list[Buffer]
    shape: Shape
    nodes: list[Node]
    """The graph's nodes whose work it does."""
    fault_origins: dict[int, Node]
    """The node behind each step that can meet a bad index."""
    traffic: list[Size]
    """The bytes that it reads or writes in each buffer."""
    changes_state: bool
    loop: CountedLoop | None


@dataclass(eq=False)
class FusionGroup:
    size: Size
    position: tuple[int, int]
    """Kernels run in the order of their positions."""
    loop: CountedLoop | None
    domain: Shape | None = None
    """The template's three axes, once an anchor or a reduction has decided them."""
    anchor: Anchor | None = None
    works: list[FusedOp] = field(default_factory=list)
    results: dict[Buffer, Layout] = field(default_factory=dict)
    """The buffers that the works fill, each with the layout through which it is read in step."""
    after: tuple[int, int] = START
    """The position of the last group that must run before this one."""
    awaited: bool = False
    """Whether another group must run after this one, which can then no longer move."""

    def reads_only_in_place(self, target: TensorView) -> bool:
        """Whether the group reads the target's buffer only at the element that it would be writing."""
        indirect = [*(self.anchor.operands if self.anchor else ())]
        indirect += [work.operands[0] for work in self.works if work.op == "gather"]
        direct = [x.layout for work in self.works for x in work.operands if x.source is target.source]
        return all(x.source is not target.source for x in indirect) and set(direct) <= {target.layout}

    def launch(self, needed: Collection[Buffer]) -> Launch:
        """The group as a kernel that stores those of its results that are `needed`."""
        domain = self.domain or self._map_axes()
        builder = _BodyBuilder(domain)
        operands = self.anchor.operands if self.anchor else ()
        accesses = [Access(builder.slot(x), x.layout) for x in operands]
        for work in self.works:
            builder.add(work, self.results, needed)
        body, dtypes = tuple(builder.steps), tuple(buffer.dtype for buffer in builder.buffers)
        nodes = [work.node for work in self.works if work.node]
        if self.anchor:
            template, nodes = self.anchor.make(dtypes, accesses, body), [self.anchor.node, *nodes]
        else:
            template = MapReduceSpec(dtypes, domain[0], domain[1], domain[2], body)
        whole = {x.source for x in operands}
        touched = [x.size if x in whole else minimum(x.size, self.size) for x in builder.buffers]
        return Launch(
            template,
            list(builder.buffers),
            domain,
            nodes=list(dict.fromkeys(map(composite_of, nodes))),
            fault_origins=builder.fault_origins if self.works else {0: nodes[0]},
            traffic=[count * dtype.itemsize for count, dtype in zip(touched, dtypes)],
            changes_state=any(work.changes_state for work in self.works),
            loop=self.loop,
        )

    def _map_axes(self) -> tuple[Size, Size, Size]:
        """The longest inner axis along which every operand has one stride."""
        inner = self.size
        for runs in (x.layout.axes[0] for work in self.works for x in work.tensors):
            if len(runs) > 1 and exact_quotient(run := runs[-1].size, inner) is None:
                if exact_quotient(inner, run) is not None:
                    inner = run
                else:
                    inner = math.gcd(inner, run) if isinstance(inner, int) and isinstance(run, int) else 1
        return self.size // inner, 1, inner


class _BodyBuilder:
    def __init__(self, domain: Shape) -> None:
        self.domain = domain
        self.steps: list[Step] = []
        self.buffers: dict[Buffer, int] = {}
        self.fault_origins: dict[int, Node] = {}
        self._results: dict[Buffer | Immediate, int] = {}
        self._leaves: dict[str, int] = {}

    def slot(self, tensor: TensorView) -> int:
        assert isinstance(tensor.source, Buffer)
        return self.buffers.setdefault(tensor.source, len(self.buffers))

    def add(self, work: FusedOp, results: Collection[Buffer], needed: Collection[Buffer]) -> None:
        if work.op == "gather":
            table, indices = work.operands
            detail = (self.slot(table), *work.detail)
            number = self._step(
                Step("gather", table.dtype, (self._read(indices),), self._layout(table), detail)
            )
            assert work.node is not None
            self.fault_origins[number] = work.node
        elif work.op in WRITES:
            number = self._read(work.operands[0])
        else:
            args = tuple(map(self._read, work.operands))
            number = self._step(Step(work.op, work.target.dtype, args, detail=work.detail))
        if work.target.source in results:
            self._results[work.target.source] = number
        if work.target.source in needed:
            target, op = work.target, work.op if work.op in WRITES else "store"
            self._step(Step(op, target.dtype, (number,), self._layout(target), self.slot(target)))

    def _read(self, tensor: TensorView) -> int:
        source = tensor.source
        if source in self._results:
            return self._results[source]
        if isinstance(source, Buffer):
            step = Step("load", source.dtype, (), self._layout(tensor), self.slot(tensor))
        else:
            layout = self._layout(tensor) if source.op == "position" else None
            step = Step(source.op, source.dtype, (), layout, source.detail)
        key = repr(step)  # 0.0 equals -0.0, and NaN does not equal itself
        if key not in self._leaves:
            self._leaves[key] = self._step(step)
        return self._leaves[key]

    def _layout(self, tensor: TensorView) -> Layout:
        layout = tensor.layout.reshape(self.domain)
        assert layout is not None
        return layout

    def _step(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1
