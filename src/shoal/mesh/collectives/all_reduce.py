"""The persistent join: each rank pushes its row, waits for the others', and adds them in rank order."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import hashlib
import itertools
import struct
import time
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shoal.backends.cpu.all_reduce import (
    MAILBOX_BYTES,
    AllReduceStatus,
    ControlBlock,
    Mailbox,
    shared_memory_all_reduce,
)
from shoal.backends.cpu.entry_point import words
from shoal.backends.cpu.thread_pool import native
from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.kernels.lang.target import CACHE_LINE
from shoal.mesh.collectives.process_group import Lost, ProcessGroup, explanation
from shoal.mesh.transport import messages as m
from shoal.mesh.transport.doorbell import swap_function
from shoal.system.shared_memory import SharedMemory
from shoal.terminal import plain_lines

LONGEST_ROW_BYTES = 256 << 10
"""The staging of longer rows would not stay in a core's cache, so they are joined a piece at a time."""
WARM_UP = 200
DEADLINE_SECONDS = 60.0
"""For a rank that still sends heartbeats. One that is lost ends the wait as soon as that is known."""

_LOOKS_WITH_A_CORE, _LOOKS_WITHOUT = 1 << 15, 1
_LISTENING_NANOSECONDS = 5_000_000
_RUNG = -1
"""Or a bell holds the start of the run after which its rank listens, or minus that of a cue by message."""
_ROW = struct.Struct("<qqq8x")
"""Before a row in a message: the ring, the turn, and the bytes of an element. If that is 0, the rest is why
the rank gave up the run that began at that turn."""
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class Abandoned(ShoalError):
    """Another rank of the team gave the run up. The message names it, and its reason."""


class PersistentAllReduce(abc.ABC):
    """One rank's end of it. Compiled programs reach it through `control`, and Python through `bound`."""

    def __init__(self, group: ProcessGroup, ranks: Sequence[int], function: int) -> None:
        self.group, self.ranks, self.place = group, list(ranks), list(ranks).index(group.rank)
        self.control = words([0] * len(ControlBlock))
        self.control[ControlBlock.FUNCTION] = function

    @property
    def turn(self) -> int:
        return int(self.control[ControlBlock.SEQUENCE])

    @property
    def start(self) -> int:
        return int(self.control[ControlBlock.START])

    @contextlib.contextmanager
    def running(self, turn: int) -> Iterator[None]:
        """A run, whose error reaches the other ranks too. All give one turn, above any that they took."""
        self.control[ControlBlock.SEQUENCE] = self.control[ControlBlock.START] = turn
        self.control[ControlBlock.OUTCOME] = AllReduceStatus.DONE
        try:
            try:
                yield
            except ShoalError:
                if self.control[ControlBlock.OUTCOME] != AllReduceStatus.DONE:
                    self._raise_failure()  # a compiled program knows only that a join failed
                raise
        except BaseException as error:
            own = "" if isinstance(error, Abandoned | Lost) else f"{self.group.name_of(self.group.rank)}: "
            with contextlib.suppress(ShoalError):
                self._abandon(own + explanation(error))
            raise

    def bound(self, source: Array, target: Array) -> Callable[[], None]:
        """A function that joins one row-major array into another, in a run, until this is called again."""
        control, function = self.control, _FUNCTION(int(self.control[ControlBlock.FUNCTION]))
        control[ControlBlock.SOURCE : ControlBlock.OUTCOME] = (
            *(source.ctypes.data, target.ctypes.data),
            *(source.size, source.itemsize),
        )
        address, self._bound = ctypes.c_void_p(control.ctypes.data), (source, target)

        def join() -> None:
            if function(address):
                raise ShoalError("a join failed")

        return join

    def __call__(self, source: Array) -> Array:
        self.bound(source, target := np.empty_like(source))()
        return target

    def ring_bells(self, last: int, cue: bytes | None) -> list[int]:
        """On the first rank, as a run begins: leave a cue for each rank that has listened since the run that
        started at `last`. Returns the others, who need a message."""
        return self.ranks[1:]

    def listen(self) -> bytes | None:
        """After a run: the next cue, if it comes soon and not as a message."""
        return None

    @abc.abstractmethod
    def _raise_failure(self) -> None:
        """Raise the cause of the last join's failure."""

    @abc.abstractmethod
    def _abandon(self, reason: str) -> None:
        """Make the other ranks' joins of this run fail, rather than wait for this one."""


class SharedMemoryAllReduce(PersistentAllReduce):
    """For ranks on one host. With `crowded` there are too few cores for all, so a rank that waits yields."""

    def __init__(
        self,
        group: ProcessGroup,
        ranks: Sequence[int],
        memory: SharedMemory,
        *,
        crowded: bool,
        deadline: float = DEADLINE_SECONDS,
    ) -> None:
        super().__init__(group, ranks, native(shared_memory_all_reduce))
        self._memory, self._deadline, world = memory, deadline, len(ranks)
        row_bytes = (memory.bytes.size // world - MAILBOX_BYTES) // (2 * CACHE_LINE) * CACHE_LINE
        if row_bytes <= 0:
            raise ShoalError(f"the shared memory is too small for a team of {world}")
        self._swap = swap_function()
        self._desks = memory.bytes[: world * MAILBOX_BYTES].view(np.int64).reshape(world, -1)
        for field, value in {
            ControlBlock.RANK: self.place,
            ControlBlock.WORLD: world,
            ControlBlock.MEMORY: memory.bytes.ctypes.data,
            ControlBlock.ROW_BYTES: row_bytes,
            ControlBlock.ALARM: group.alarm.ctypes.data,
            ControlBlock.SPIN_COUNT: _LOOKS_WITHOUT if crowded else _LOOKS_WITH_A_CORE,
            ControlBlock.DEADLINE: int(deadline * 1e9),
        }.items():
            self.control[field] = value

    @staticmethod
    def memory_for(world: int, row_bytes: int = LONGEST_ROW_BYTES) -> int:
        row_bytes = min(max(row_bytes, 1), LONGEST_ROW_BYTES)
        return world * (MAILBOX_BYTES + 2 * (row_bytes + -row_bytes % CACHE_LINE))

    def ring_bells(self, last: int, cue: bytes | None) -> list[int]:
        """A message wakes three threads, which can take a tenth of a token's time."""
        deaf = []
        for rank, desk in zip(self.ranks[1:], self._desks[1:]):
            room, ring = desk[Mailbox.REQUEST :].data.cast("B"), -self.start
            if cue and 0 < last == desk[Mailbox.DOORBELL] and len(cue) <= len(room):
                desk[Mailbox.REQUEST_BYTES], room[: len(cue)], ring = len(cue), cue, _RUNG
            if self._swap(desk[Mailbox.DOORBELL :].ctypes.data, ring, 0) != last or ring != _RUNG:
                deaf.append(rank)
        return deaf

    def listen(self) -> bytes | None:
        desk, last = self._desks[self.place], self.start
        bell = desk[Mailbox.DOORBELL :].ctypes.data
        posted = self._swap(bell, last, 0) < -last
        if self._swap(bell, 0, 0 if posted else _LISTENING_NANOSECONDS) != _RUNG:
            return None
        return bytes(desk[Mailbox.REQUEST :].data.cast("B")[: desk[Mailbox.REQUEST_BYTES]])

    def _raise_failure(self) -> None:
        awaited = int(self.control[ControlBlock.AWAITED])
        match self.control[ControlBlock.OUTCOME]:
            case AllReduceStatus.ALARMED:
                self.group.heed_alarm()
            case AllReduceStatus.ABANDONED:
                text = self._desks[awaited, Mailbox.REASON : Mailbox.DOORBELL].tobytes().rstrip(b"\0")
                raise Abandoned(text.decode(errors="replace"))
            case AllReduceStatus.LATE:
                late = self.group.name_of(self.ranks[awaited])
                raise ShoalError(f"{late} did not come to a join within {self._deadline:g} s")

    def _abandon(self, reason: str) -> None:
        desk = self._desks[self.place]
        text = desk[Mailbox.REASON : Mailbox.DOORBELL].view(np.uint8)
        text[:] = np.frombuffer(
            reason.encode(errors="replace")[: text.size].ljust(text.size, b"\0"), np.uint8
        )
        desk[Mailbox.ABANDONED] = self.start


class MessageAllReduce(PersistentAllReduce):
    """For ranks on several hosts. Rows are messages, and those of an earlier `ring` or run are skipped.

    They leave from two stagings that take turns, and arrive in recycled memory, so only a row longer than any
    before it allocates. A rank that has sent one row has taken the last, whose staging is then free.
    """

    def __init__(self, group: ProcessGroup, ranks: Sequence[int], ring: int) -> None:
        join = weakref.proxy(self)  # or the callback would keep it, and its stagings, in a cycle
        self._callback = _FUNCTION(lambda control: join._called())
        self._ring, self._others = ring, [rank for rank in ranks if rank != group.rank]
        self._error: BaseException | None = None
        self._stagings: list[Array] = []
        super().__init__(group, ranks, ctypes.cast(self._callback, ctypes.c_void_p).value or 0)

    def _raise_failure(self) -> None:
        try:
            if self._error:
                raise self._error
        finally:
            self._error = None  # its traceback refers to this object, and to the program that was running

    def _abandon(self, reason: str) -> None:
        self._stagings = []  # they may still be under way
        note = _ROW.pack(self._ring, self.start, 0) + reason.encode(errors="replace")
        self.group.post_bytes(self._others, m.Channel.JOIN, note)

    def _called(self) -> int:
        """No exception can pass through native code, so it is kept for later."""
        try:
            self._join(self._array_at(ControlBlock.SOURCE), self._array_at(ControlBlock.TARGET))
        except BaseException as error:
            self._error, self.control[ControlBlock.OUTCOME] = error, AllReduceStatus.FAILED
            return AllReduceStatus.FAILED
        self.control[ControlBlock.OUTCOME] = AllReduceStatus.DONE
        return AllReduceStatus.DONE

    def _array_at(self, field: ControlBlock) -> Array:
        address, count, size = self.control[[field, ControlBlock.COUNT, ControlBlock.ITEM_BYTES]].tolist()
        return np.frombuffer((ctypes.c_char * (count * size)).from_address(address), f"f{size}")

    def _join(self, source: Array, target: Array) -> None:
        if not source.size:
            return
        self.control[ControlBlock.SEQUENCE] += 1
        self.group.post_bytes(self._others, m.Channel.JOIN, self._staged(source))
        with np.errstate(all="ignore"):
            for place, rank in enumerate(self.ranks):
                message = None if rank == self.group.rank else self._message_from(rank, source)
                row = source if message is None else np.frombuffer(message, source.dtype, offset=_ROW.size)
                if place:
                    target += row
                else:
                    target[:] = row
                if message is not None:
                    self.group.recycle(message)

    def _staged(self, row: Array) -> memoryview:
        size = _ROW.size + row.nbytes
        if not self._stagings or len(self._stagings[0]) < size:
            self._stagings = [np.empty(size, np.uint8) for _ in range(2)]
        self._stagings.reverse()
        staging = self._stagings[0][:size]
        _ROW.pack_into(staging.data, 0, self._ring, self.turn, row.itemsize)
        staging[_ROW.size :] = row.view(np.uint8)
        return staging.data

    def _message_from(self, rank: int, like: Array) -> memoryview:
        """The one with the rank's row for this turn."""
        while len(message := self.group.next_message(m.Channel.JOIN, rank)[1]) >= _ROW.size:
            ring, turn, item_bytes = _ROW.unpack_from(message)
            if ring != self._ring or turn < self.start:
                self._stagings = []  # a rank that gave a run up may not have taken its last row
            elif not item_bytes:
                raise Abandoned(plain_lines(str(message[_ROW.size :], errors="replace")))
            elif (turn, item_bytes, len(message)) == (self.turn, like.itemsize, _ROW.size + like.nbytes):
                return message
            else:
                break
        raise ShoalError(f"{self.group.name_of(rank)} made another join than this rank did")


def open_join(
    group: ProcessGroup, team: m.Team, ring: int, memory: SharedMemory | None
) -> PersistentAllReduce:
    if group.rank not in team.ranks or len(set(team.ranks) & set(range(group.world))) < len(team.ranks):
        raise ShoalError(f"rank {group.rank} cannot be in a team of the ranks {list(team.ranks)}")
    if not team.shares_memory:
        return MessageAllReduce(group, team.ranks, ring)
    if memory is None:
        raise ShoalError("the team's memory was never shared")
    return SharedMemoryAllReduce(group, team.ranks, memory, crowded=team.crowded)


def time_joins(join: PersistentAllReduce, rows: Array, repetitions: int) -> m.JoinTime:
    """Join each row in turn, warm up, and then time the join of the last row."""
    if rows.ndim != 2 or rows.dtype != np.float32 or not len(rows) or repetitions < 1:
        raise ShoalError("a join is timed on rows of float32, once or more")
    source, target, digest = np.empty_like(rows[0]), np.empty_like(rows[0]), hashlib.sha256()
    with join.running(2):
        once = join.bound(source, target)
        for source[:] in rows:
            once()
            digest.update(target.data)
        target.fill(0)
        for count in (min(repetitions, WARM_UP), repetitions):
            started = time.perf_counter()
            for _ in itertools.repeat(None, count):
                once()
        seconds = (time.perf_counter() - started) / repetitions
    digest.update(target.data)
    return m.JoinTime(seconds, digest.hexdigest())
