"""The turns of a loop, one run after another, without a return to Python between them."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from shoal.backends.cpu.entry_point import CallField, LaunchLoop, words
from shoal.backends.cpu.thread_pool import native
from shoal.ir import Array, DType
from shoal.kernels.lang.builder import Builder, memory_at

_COURSE_WORDS = 4
"""The words for each input and output: its place in the frame, and the rows that it goes round."""
_SIGNATURE = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 6)


def run_iterations(
    call: Array, places: Sequence[int], courses: Sequence[Array], flag: int, count: int
) -> int:
    """`RunIterations` for the arrays at these places. `flag` is the place of the first output."""
    table = words([(place, x.ctypes.data, x.strides[0], len(x)) for place, x in zip(places, courses)])
    return int(_SIGNATURE(native(turns))(call.ctypes.data, table.ctypes.data, len(table), flag, count))


def turns(k: Builder) -> None:
    """It stops short of a turn that meets a bad index, or that a signal's handler interrupts."""
    call, table = (memory_at(k.scalar_parameter()) for _ in range(2))
    courses, flag, count = (k.scalar_parameter() for _ in range(3))
    frame, fault = (memory_at(k.load(call, field)) for field in (CallField.FRAME, CallField.FAULT))
    with k.loop(0, count) as turn:
        with k.loop(0, courses) as number:
            row = table + number * _COURSE_WORDS
            place, first, stride, length = (k.load(row, word) for word in range(_COURSE_WORDS))
            k.store(frame, place, first + turn % length * stride)
        with k.when(LaunchLoop(k, call).write() | k.load(fault).ne(0)):
            k.finish(turn)
        with k.when(k.call("PyErr_CheckSignals", returns=DType.int32).ne(0)):
            k.finish(turn)
        with k.when(~k.load(memory_at(k.load(frame, flag), DType.bool))):
            k.finish(turn + 1)
    k.finish(count)
