"""Runs a compiled graph as the body of a loop, without returning to Python between iterations."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from shoal.backends.cpu.entry_point import CallField, LaunchLoop
from shoal.backends.cpu.runtime_codegen import NativeBuilder, native, words
from shoal.ir import Array, DType
from shoal.kernels.lang.builder import memory_at

_ROW_WORDS = 4
"""The loop describes each input and output by four words: its index in the frame, and the address, row stride
and row count of its array."""


def run_iterations(
    call: Array, frame_indices: Sequence[int], inputs: Sequence[Array], outputs: Sequence[Array], count: int
) -> int:
    """Implement `RunIterations` for a call struct. `frame_indices` lists the inputs and then the outputs."""
    arrays, flag = zip(frame_indices, [*inputs, *outputs]), frame_indices[len(inputs)]
    table = words([(index, x.ctypes.data, x.strides[0], len(x)) for index, x in arrays])
    loop = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 6)(native(iteration_loop))
    return int(loop(call.ctypes.data, table.ctypes.data, len(table), flag, count))


def iteration_loop(k: NativeBuilder) -> None:
    """Emit the native function that runs a loop's iterations, and returns how many of them finished.

    If a kernel reports a fault or a signal handler raises, the loop ends and that iteration is not counted.
    """
    call, table = k.pointer_parameter(), k.pointer_parameter()
    array_count, flag, count = (k.scalar_parameter() for _ in range(3))
    frame, fault = call.deref(CallField.FRAME), call.deref(CallField.FAULT)
    with k.loop(0, count) as iteration:
        with k.loop(0, array_count) as number:
            index, address, stride, rows = (table[number * _ROW_WORDS + word] for word in range(_ROW_WORDS))
            frame[index] = address + iteration % rows * stride
        k.return_if(LaunchLoop(k, call).emit() | fault[0].ne(0), iteration)
        k.return_if(k.call_int("PyErr_CheckSignals").ne(0), iteration)
        k.return_if(~k.load(memory_at(frame[flag], DType.bool)), iteration + 1)
    k.ret(count)
