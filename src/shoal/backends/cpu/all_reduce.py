"""Joins inside a compiled program, and the join through shared memory, written in the kernel language.

A join's kernel calls the function that its control block names. For ranks on one host that is
`shared_memory_all_reduce`, and a run never leaves native code. Each rank copies its row to its own place in
the staging, raises its counter, waits for the others' counters, and adds all the rows in the order of the
ranks. Turns alternate between two sets of places: a rank can be only one turn ahead of another, so it never
overwrites a row that is still being read.

Between cores that share a cache, a row travels fastest through it. Between others, which is what a virtual
machine may get at any moment, it is twice as fast through memory. So the ranks try both now and then, and
keep the better.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shoal.backends.cpu.target_machine import host_machine
from shoal.backends.cpu.thread_pool import nanoseconds
from shoal.compiler.buffers import Buffer, ExternalBuffer, TensorView
from shoal.compiler.fusion.groups import Anchor
from shoal.compiler.lower.lowering import Lowering
from shoal.compiler.lower.primitives import lower
from shoal.errors import ShoalError
from shoal.ir import Array, Checks, DType, Node, Op, Size, TensorType
from shoal.kernels.cpu.builder import KernelBuilder, Schedule
from shoal.kernels.cpu.schedule_selection import cpu_schedule
from shoal.kernels.lang.builder import Builder, Memory, address_of, memory_at
from shoal.kernels.lang.expr import Expr, Index, as_expr, least, select
from shoal.kernels.lang.layout import Layout
from shoal.kernels.lang.target import CACHE_LINE
from shoal.kernels.specs.body import Body
from shoal.kernels.specs.template import Access, Template
from shoal.ops.all_reduce import ALL_REDUCE_DTYPES

MAILBOX_BYTES = 64 << 10
"""The shared memory begins with a desk for each rank. The staging follows."""

_NAP_AFTER_NANOSECONDS, _NAP_MICROSECONDS = 5_000_000, 50
_LONGEST_GAP_NANOSECONDS = 100_000_000
"""More of a gap than this does not count toward the deadline, so suspending all the ranks does no harm."""
_VECTORS_AT_ONCE = 4
_TRIAL_TURNS, _TURNS_BETWEEN_TRIALS = 8, 1024
_UNTRIED = 1 << 62


class Mailbox(enum.IntEnum):
    SEQUENCE = 0
    """The last turn for which the rank's row is in place."""
    ABANDONED = 16
    """The `ControlBlock.START` of the last run that it gave up."""
    REASON = 32
    """Why it did, as text."""
    DOORBELL = 512
    """This and the rest are for a cue, which the team's first rank leaves here if the rank is listening."""
    REQUEST_BYTES = 513
    REQUEST = 514


class ControlBlock(enum.IntEnum):
    """The words of a rank's own control block. No address is ever read from shared memory."""

    FUNCTION = 0
    SOURCE = 1
    TARGET = 2
    COUNT = 3
    ITEM_BYTES = 4
    OUTCOME = 5
    AWAITED = 6
    """The rank that a failed join was waiting for."""
    RANK = 7
    WORLD = 8
    MEMORY = 9
    ROW_BYTES = 10
    """A longer operand takes several turns."""
    SEQUENCE = 11
    START = 12
    """The turn before this run's first."""
    ALARM = 13
    """The address of two words, which differ while the process group has bad news."""
    SPIN_COUNT = 14
    """How many times to look before yielding the core."""
    DEADLINE = 15
    CACHED_COST = 16
    """The least time for a KiB in the last trial through the caches."""
    STREAMED_COST = 17


class AllReduceStatus(enum.IntEnum):
    DONE = 0
    FAILED = 1
    ABANDONED = 2
    ALARMED = 3
    LATE = 4


@dataclass(frozen=True)
class NativeAllReduce(Op):
    """All-reduces its first operand in a kernel. Any other operands only have to be computed before it.

    It is not registered, so no graph from a file or a wire can hold one.
    """

    control: ExternalBuffer
    """The rank's `ControlBlock`, which the kernel shares with the Python code that set it up."""

    def infer(self, check: Checks, x: TensorType, *others: TensorType) -> TensorType:
        return x

    def reference(self, *operands: Array) -> Array:
        """Refusing keeps the op from being folded when this rank's operand is a constant."""
        raise ShoalError("an all-reduce needs the other ranks, so it can be computed only during a run")


@dataclass(frozen=True)
class AllReduceKernel(Template):
    """Its buffers are the result, the operand and the control block."""

    count: Size
    offset: Size

    name = "join"

    @property
    def flops(self) -> Size:
        return self.count


@cpu_schedule.register(AllReduceKernel)
class _AllReduceSchedule(Schedule[AllReduceKernel]):
    def write(self, k: KernelBuilder) -> None:
        k.task(1)
        target, source, control = k.buffers
        for field, value in {
            ControlBlock.SOURCE: address_of(source + k.size(self.op.offset)),
            ControlBlock.TARGET: address_of(target),
            ControlBlock.COUNT: k.size(self.op.count),
            ControlBlock.ITEM_BYTES: target.dtype.itemsize,
            ControlBlock.OUTCOME: int(AllReduceStatus.FAILED),
        }.items():
            k.store(control, field, value)
        k.call(k.load(control, ControlBlock.FUNCTION), address_of(control))
        with k.when(k.load(control, ControlBlock.OUTCOME).ne(AllReduceStatus.DONE)):
            k.report(0, 0, 0)


@lower.register
def _lower(op: NativeAllReduce, node: Node, to: Lowering) -> TensorView:
    """Like a scatter it takes no fused work, so it never moves, and all ranks join in one order."""
    x, control = to.tensors[node.inputs[0]], TensorView(op.control, Layout.dense([op.control.size]))
    if not isinstance(x.source, Buffer) or not Layout(x.layout.axes).is_dense():
        x = to.row_major(x, node)
    value = node.outputs[0]
    result = TensorView(Buffer(value.dtype, value.size), Layout.dense(value.shape))

    def make(dtypes: tuple[DType, ...], accesses: Sequence[Access], body: Body) -> Template:
        return AllReduceKernel(dtypes, value.size, x.layout.offset)

    to.fuser.schedule.modify(Anchor([result, x, control], make, 1, node), value.shape, can_fail=False)
    return result


def shared_memory_all_reduce(k: Builder) -> None:
    """Takes a control block, and returns the outcome that it also leaves there."""
    code = _SharedJoin(k, memory_at(k.scalar_parameter()))
    for dtype in ALL_REDUCE_DTYPES:
        with k.when(code.get(ControlBlock.ITEM_BYTES).eq(dtype.itemsize)):
            code.write(dtype)
    code.end(AllReduceStatus.DONE)


def swap(k: Builder) -> None:
    """Exchange a word, once it is no longer positive or so many nanoseconds have passed."""
    word, value, patience = memory_at(k.scalar_parameter()), k.scalar_parameter(), k.scalar_parameter()
    started = k.let(nanoseconds(k))
    with k.repeat():
        with k.when((k.atomic("load", word, 0) <= 0) | (nanoseconds(k) - started >= patience)):
            k.finish(k.atomic("exchange", word, 0, value))
        k.call("sched_yield", returns=DType.int32)


class _SharedJoin:
    def __init__(self, k: Builder, control: Memory) -> None:
        self.k, self.control = k, control
        self.world, self.row_bytes = self.get(ControlBlock.WORLD), self.get(ControlBlock.ROW_BYTES)
        self.memory = self.get(ControlBlock.MEMORY)

    def get(self, field: ControlBlock) -> Expr:
        return self.k.load(self.control, field)

    def end(self, outcome: AllReduceStatus) -> None:
        self.k.store(self.control, ControlBlock.OUTCOME, int(outcome))
        self.k.finish(int(outcome))

    def write(self, dtype: DType) -> None:
        k, total, rank = self.k, self.get(ControlBlock.COUNT), self.get(ControlBlock.RANK)
        source, target = (
            memory_at(self.get(field), dtype) for field in (ControlBlock.SOURCE, ControlBlock.TARGET)
        )
        with k.loop(0, total, most := self.row_bytes // dtype.itemsize) as first:
            count, turn = k.pin(least(total - first, most)), k.let(self.get(ControlBlock.SEQUENCE) + 1)
            k.store(self.control, ControlBlock.SEQUENCE, turn)
            staging = k.let(self.memory + self.world * (MAILBOX_BYTES + (turn & 1) * self.row_bytes))
            trial = _Trial(k, self.control + ControlBlock.CACHED_COST, turn)
            with trial.timing():
                own = memory_at(staging + rank * self.row_bytes, dtype)
                self._push(source + first, own, count, trial.streams)
                k.atomic("exchange", self._desk(rank), Mailbox.SEQUENCE, turn)
            with k.loop(0, self.world) as other:
                self._await(other, turn)
            with trial.timing():
                self._add(source + first, staging, target + first, count)
            trial.note(count * dtype.itemsize)

    def _push(self, source: Memory, place: Memory, count: Index, streams: Expr) -> None:
        k, line = self.k, CACHE_LINE // source.dtype.itemsize
        streamed = k.let(select(streams, count - count % line, 0))
        with k.loop(0, streamed, line) as first:
            k.emit("stream", place.base, as_expr(first), k.load(source, first, line))
        rest = (count - streamed) * source.dtype.itemsize
        k.call("memcpy", address_of(place + streamed), address_of(source + streamed), rest)

    def _desk(self, rank: Index) -> Memory:
        return memory_at(self.memory + rank * MAILBOX_BYTES)

    def _await(self, rank: Index, turn: Expr) -> None:
        """Look often at first, then yield the core between looks, and at last nap between them."""
        k, desk = self.k, self._desk(rank)
        looks, waited, before = k.variable(0), k.variable(0), k.variable(0)
        with k.repeat():
            with k.when(k.atomic("load", desk, Mailbox.SEQUENCE) >= turn):
                k.leave()
            looks.set(looks.get() + 1)
            with k.when(looks.get() >= self.get(ControlBlock.SPIN_COUNT)):
                now = k.let(nanoseconds(k))
                gap = select(before.get().eq(0), 0, now - before.get())
                waited.set(waited.get() + least(gap, _LONGEST_GAP_NANOSECONDS))
                before.set(now)
                self._give_up_if_hopeless(rank, waited.get())
                with k.when(waited.get() > _NAP_AFTER_NANOSECONDS):
                    k.call("usleep", _NAP_MICROSECONDS, returns=DType.int32)
                with k.otherwise():
                    k.call("sched_yield", returns=DType.int32)

    def _give_up_if_hopeless(self, rank: Index, waited: Expr) -> None:
        k, alarm = self.k, memory_at(self.get(ControlBlock.ALARM))
        for outcome, condition in (
            (AllReduceStatus.ALARMED, k.atomic("load", alarm, 0).ne(k.atomic("load", alarm, 1))),
            (
                AllReduceStatus.ABANDONED,
                k.atomic("load", self._desk(rank), Mailbox.ABANDONED) >= self.get(ControlBlock.START),
            ),
            (AllReduceStatus.LATE, waited > self.get(ControlBlock.DEADLINE)),
        ):
            with k.when(condition):
                k.store(self.control, ControlBlock.AWAITED, rank)
                self.end(outcome)

    def _add(self, own: Memory, staging: Expr, target: Memory, count: Index) -> None:
        k, me = self.k, self.get(ControlBlock.RANK)
        width = _VECTORS_AT_ONCE * host_machine().target.lanes(own.dtype)

        def row(rank: Index) -> Memory:
            return memory_at(select(me.eq(rank), address_of(own), staging + rank * self.row_bytes), own.dtype)

        even = as_expr(count - count % width)
        for lanes, start, stop in ((width, as_expr(0), even), (1, even, count)):
            with k.loop(start, stop, lanes) as place:
                total = k.variable(k.load(row(0), place, lanes))
                with k.loop(1, self.world) as rank:
                    total.set(total.get() + k.load(row(rank), place, lanes))
                k.store(target, place, total.get())


class _Trial:
    """Whether a turn `streams` its row to memory. By its number, all ranks try each way together."""

    def __init__(self, k: Builder, costs: Memory, turn: Expr) -> None:
        self.k, self.costs, self.phase = k, costs, k.let(turn % _TURNS_BETWEEN_TRIALS)
        self.trying, self.way = self.phase < 2 * _TRIAL_TURNS, self.phase // _TRIAL_TURNS
        self.streams = k.let(select(self.trying, self.way.eq(1), k.load(costs, 1) < k.load(costs, 0)))
        self.spent = k.variable(0)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        with self.k.when(self.trying):
            self.spent.set(self.spent.get() - nanoseconds(self.k))
        yield
        with self.k.when(self.trying):
            self.spent.set(self.spent.get() + nanoseconds(self.k))

    def note(self, nbytes: Index) -> None:
        """A trial's first half does not count, since the rows still lie where the other way left them."""
        k = self.k
        with k.when(self.trying):
            best = least(k.load(self.costs, self.way), (self.spent.get() << 10) // nbytes)
            settled = self.phase % _TRIAL_TURNS >= _TRIAL_TURNS // 2
            k.store(self.costs, self.way, select(settled, best, _UNTRIED))
