"""The time and memory that one compilation or rendering of a chat template may use."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Iterable, Iterator, MappingView
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from jinja2.utils import Namespace

from shoal.errors import ShoalError
from shoal.system import format_bytes

T = TypeVar("T")

MAX_SECONDS = 2.0
"""Of the calling thread's CPU time, so a busy machine does not cause a refusal."""
SECONDS_PER_MESSAGE = 0.005
MAX_SIZE = 1 << 24
"""Of one value, in the units of `Budget.size`. Four times the size of the messages is added to it."""
MAX_DEPTH = 100
MAX_INTEGER_BITS = 1 << 14
MAX_COMPARISONS = 1 << 31
"""In one call of a built-in function, which cannot be interrupted. About a second's worth."""
ITEM_SIZE = 16

_WRITTEN_PER_SIZE, _BYTES_PER_SIZE = 4, 16
_ENTRY_BYTES, _SWEEP_BYTES = 200, 1 << 22
_COLLECTIONS = (list, tuple, set, frozenset, MappingView)

_current: ContextVar[Budget] = ContextVar("budget")
current = _current.get


class _Entry(NamedTuple):
    value: object
    size: int
    depth: int
    nbytes: int


class Budget:
    """Counts what a template uses, and raises a ShoalError that names the limit when it is too much."""

    def __init__(self) -> None:
        self._started, self._seconds = time.thread_time(), MAX_SECONDS
        self._max_size = MAX_SIZE
        self._written = 0
        self._live: dict[int, _Entry] = {}
        """By `id`. Holding each value keeps its id unique, and the sandbox keeps it from changing."""
        self._live_bytes, self._next_sweep = 0, _SWEEP_BYTES

    @classmethod
    @contextlib.contextmanager
    def applied(cls, messages: list[Any]) -> Iterator[None]:
        """Make a fresh budget this thread's `current` one. It grows with the messages to be rendered."""
        budget = cls()
        budget._seconds += SECONDS_PER_MESSAGE * len(messages)
        budget._max_size = sys.maxsize  # no limit applies to the caller's own data
        budget._max_size = MAX_SIZE + 4 * budget.size(messages)
        token = _current.set(budget)
        try:
            yield
        finally:
            _current.reset(token)
            budget._live.clear()

    def check_time(self, comparisons: int = 0) -> None:
        """`comparisons` estimates the work of a call that is about to be made."""
        if comparisons > MAX_COMPARISONS or time.thread_time() - self._started > self._seconds:
            raise _exceeded(f"it needs more than its time limit of {self._seconds:.3g} s")

    def check_size(self, size: int) -> None:
        if size > self._max_size:
            raise _exceeded(f"it needs more than its memory limit of {self._max_size} characters in a value")

    def check_bits(self, bits: int) -> None:
        if bits > MAX_INTEGER_BITS:
            raise _exceeded(f"it needs more than its memory limit of {MAX_INTEGER_BITS} bits in an integer")

    def count_output(self, size: int) -> None:
        """Output is counted wherever it goes: to the prompt, a macro's result or a `set` block."""
        self._written += size
        if self._written > (limit := _WRITTEN_PER_SIZE * self._max_size):
            raise _exceeded(f"it wrote over {limit} characters, which is its memory limit")

    def track(self, value: T, hidden_bytes: int = 0) -> T:
        """Account for a new value. `hidden_bytes` is what an opaque object, such as a namespace, may hold."""
        self.check_time()
        self._measure(value, hidden_bytes)
        return value

    def size(self, value: object) -> int:
        """About the length of the value in print, so an item that a list holds twice counts twice."""
        return self._measure(value)[0]

    def depth(self, value: object) -> int:
        return self._measure(value)[1]

    def _measure(self, value: Any, hidden_bytes: int = 0) -> tuple[int, int]:
        if entry := self._live.get(id(value)):
            return entry.size, entry.depth
        if isinstance(value, int):
            self.check_bits(value.bit_length())
            return value.bit_length() // 3, 0
        depth = 0
        if isinstance(value, str | bytes):
            size, hidden_bytes = len(value), 0
        elif isinstance(value, dict | MappingProxyType):
            size, depth = self._measure_items(itertools.chain.from_iterable(value.items()))
        elif isinstance(value, _COLLECTIONS):
            size, depth = self._measure_items(value)  # type: ignore[arg-type]
        elif isinstance(value, range):
            size = len(value) * (ITEM_SIZE + self.size(value.start) + self.size(value.stop))
        else:  # a namespace can change, so it is measured when it is printed
            size = ITEM_SIZE if isinstance(value, Namespace) else len(repr(value))
        self.check_size(size)
        nbytes = _ENTRY_BYTES + sys.getsizeof(value) + (0 if depth else hidden_bytes)
        self._live[id(value)] = _Entry(value, size, depth, nbytes)
        self._live_bytes += nbytes
        if self._live_bytes > self._next_sweep:
            self._sweep()
        return size, depth

    def _measure_items(self, items: Iterable[object]) -> tuple[int, int]:
        total = deepest = 0
        for index, item in enumerate(items):
            size, depth = self._measure(item)
            total, deepest = total + ITEM_SIZE + size, max(deepest, depth)
            if index % 1024 == 1023:
                self.check_size(total)
                self.check_time()
        if deepest >= MAX_DEPTH:  # hashing a very deep tuple would overflow the C stack
            raise _exceeded(f"it nests values deeper than its limit of {MAX_DEPTH}")
        return total, deepest + 1

    def _sweep(self) -> None:
        """Forget the values that the template has dropped, each container ahead of its items."""
        for key in reversed(list(self._live)):
            if sys.getrefcount(self._live[key].value) <= 2:  # the entry's reference and the argument's
                self._live_bytes -= self._live.pop(key).nbytes
        if self._live_bytes > (limit := _BYTES_PER_SIZE * self._max_size):
            raise _exceeded(f"it needs more than its memory limit of {format_bytes(limit)}")
        self._next_sweep = min(2 * self._live_bytes, limit) + _SWEEP_BYTES


class MeteredIterator:
    """Checks the time at each item, and limits the items' total size as if they were in a list."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items, self._size = iter(items), 0

    def __iter__(self) -> MeteredIterator:
        return self

    def __next__(self) -> Any:
        budget, item = current(), next(self._items)
        self._size += ITEM_SIZE + budget.size(item)
        budget.check_size(self._size)
        budget.check_time()
        return item


def _exceeded(reason: str) -> ShoalError:
    return ShoalError(f"the model's chat template was stopped: {reason}")
