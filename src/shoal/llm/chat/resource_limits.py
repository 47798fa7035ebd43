"""Limits on the time and memory that one compilation or rendering of a chat template may use."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Iterable, MappingView
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from jinja2.utils import Namespace

from shoal.errors import ShoalError
from shoal.system import format_bytes

T = TypeVar("T")

MAX_SECONDS = 2.0
"""A chat template's time limit. It counts the calling thread's CPU time, so a busy machine does not trip
it."""
SECONDS_PER_MESSAGE = 0.005
MAX_SIZE = 1 << 24
"""The limit on one value in a chat template, in characters as `Budget.size` counts them. Four times the size
of the messages is added to it."""
MAX_DEPTH = 100
MAX_INTEGER_BITS = 1 << 14
MAX_COMPARISONS = 1 << 31
"""The most character comparisons, about a second's worth, in one call of a built-in function. Such a call
cannot be interrupted, so its work is estimated beforehand."""
ITEM_SIZE = 16
"""The size, in characters, that each item of a container counts for on top of its contents."""

_OUTPUT_PER_SIZE, _BYTES_PER_SIZE = 4, 16
_ENTRY_BYTES, _COLLECT_BYTES = 200, 1 << 22
_COLLECTIONS = (list, tuple, set, frozenset, MappingView)

_current: ContextVar[Budget] = ContextVar("budget")
current = _current.get


class _TrackedValue(NamedTuple):
    value: object
    size: int
    depth: int
    nbytes: int


class Budget:
    """Tracks a chat template's use of time and memory, and raises a ShoalError when it exceeds a limit.

    The limits grow with the messages to be rendered. In a `with` block, the budget is the thread's `current`
    one.
    """

    def __init__(self, messages: list[Any]) -> None:
        self._started, self._seconds = time.thread_time(), MAX_SECONDS + SECONDS_PER_MESSAGE * len(messages)
        self._output_size = 0
        self._live: dict[int, _TrackedValue] = {}
        """The values measured so far, by `id`. Keeping a reference to each stops its id from being reused,
        and the sandbox stops it from being mutated."""
        self._live_bytes, self._next_collection = 0, _COLLECT_BYTES
        self._max_size = sys.maxsize  # the caller's own messages are measured with no limit
        self._max_size = MAX_SIZE + 4 * self.size(messages)

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)
        self._live.clear()

    def check_time(self, comparisons: int = 0) -> None:
        """Enforce the time limit. `comparisons` estimates the work of a call that is about to be made."""
        if comparisons > MAX_COMPARISONS or time.thread_time() - self._started > self._seconds:
            raise _exceeded(f"it needs more than its time limit of {self._seconds:.3g} s")

    def check_size(self, size: int) -> None:
        if size > self._max_size:
            raise _exceeded(f"it needs more than its memory limit of {self._max_size} characters in a value")

    def check_bits(self, bits: int) -> None:
        if bits > MAX_INTEGER_BITS:
            raise _exceeded(f"it needs more than its memory limit of {MAX_INTEGER_BITS} bits in an integer")

    def count_output(self, size: int) -> None:
        """Charge for text that a template writes to the prompt, to a macro's result or to a `set` block."""
        self._output_size += size
        if self._output_size > (limit := _OUTPUT_PER_SIZE * self._max_size):
            raise _exceeded(f"it wrote over {limit} characters, which is its memory limit")

    def track(self, value: T, hidden_bytes: int = 0) -> T:
        """Charge a new value to the budget, and return it.

        `hidden_bytes` is the memory that an opaque object, such as a namespace, may keep alive.
        """
        self.check_time()
        self._measure(value, hidden_bytes)
        return value

    def size(self, value: object) -> int:
        """The approximate printed length of a value, so an item that a list holds twice counts twice."""
        return self._measure(value)[0]

    def depth(self, value: object) -> int:
        return self._measure(value)[1]

    def _measure(self, value: Any, hidden_bytes: int = 0) -> tuple[int, int]:
        """A value's size and nesting depth.

        A value that has not been seen before is charged to the budget.
        """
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
        else:  # a Jinja namespace is mutable, so its contents are measured only when it is printed
            size = ITEM_SIZE if isinstance(value, Namespace) else len(repr(value))
        self.check_size(size)
        nbytes = _ENTRY_BYTES + sys.getsizeof(value) + (0 if depth else hidden_bytes)
        self._live[id(value)] = _TrackedValue(value, size, depth, nbytes)
        self._live_bytes += nbytes
        if self._live_bytes > self._next_collection:
            self._collect_garbage()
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

    def _collect_garbage(self) -> None:
        """Release the values that the template has dropped, and enforce the limit on total memory.

        The newest values go first, so that releasing a container also frees its items in the same pass.
        """
        for key in reversed(list(self._live)):
            if sys.getrefcount(self._live[key].value) <= 2:  # only `_live` and this call refer to it
                self._live_bytes -= self._live.pop(key).nbytes
        if self._live_bytes > (limit := _BYTES_PER_SIZE * self._max_size):
            raise _exceeded(f"it needs more than its memory limit of {format_bytes(limit)}")
        self._next_collection = min(2 * self._live_bytes, limit) + _COLLECT_BYTES


class MeteredIterator:
    """An iterator that checks the time limit at each item, and limits total size as if it were a list."""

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
