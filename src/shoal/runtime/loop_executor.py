"""Runs a `Loop` on a device that can run many iterations of the body without returning to Python."""

from __future__ import annotations

import numpy as np

from shoal.backends.base import RunIterations
from shoal.ir import Array
from shoal.ops.control_flow import RunSubgraph
from shoal.ops.loop_op import Loop, StackedOutputs

_MAX_CHUNK_ITERATIONS = 4096
_MAX_CHUNK_BYTES = 16 << 20


def run_loop(op: Loop, run: RunSubgraph, run_chunk: RunIterations, *operands: Array) -> list[Array | None]:
    """Returns the same results as `Loop.reference`, but runs most iterations natively, in chunks.

    A chunk follows each iteration that leaves the shapes of the carried values unchanged. An iteration that
    fails inside a chunk is not counted, so it then runs again alone, and raises its error in Python.
    """
    flag, (carried, scanned, invariants) = operands[1], op.parts(operands)
    i, end, outputs = 0, min([int(operands[0]), *map(len, scanned)]), StackedOutputs(op)
    while flag and i < end:
        flag, *results = run(op.body, [np.array(i), *carried, *(x[i, ...] for x in scanned), *invariants])
        keeps_shapes = all(x.shape == y.shape for x, y in zip(carried, results))
        i, carried, rows = i + 1, results[: op.carried], results[op.carried :]
        outputs.append([row[None] for row in rows])
        count = min(end - i, _MAX_CHUNK_ITERATIONS, _MAX_CHUNK_BYTES // (1 + sum(row.nbytes for row in rows)))
        if flag and keeps_shapes and count > 1:
            # Carried values are double-buffered: an iteration reads one row of a pair and writes the other.
            pairs = [np.broadcast_to(x, (2, *x.shape)).copy() for x in carried]
            flags = np.ones(1 + count, bool)
            blocks = [np.empty((count, *row.shape), row.dtype) for row in rows]
            others = [*(x[i : i + count] for x in scanned), *(x[None] for x in invariants)]
            inputs = [np.arange(i, i + count), *pairs, *others]
            done = run_chunk(inputs, [flags[1:], *(pair[::-1] for pair in pairs), *blocks], count)
            i, flag, carried = i + done, flags[done], [pair[done % 2, ...] for pair in pairs]
            outputs.append([block[:done] for block in blocks])
    return [*carried, *outputs.concatenated()]
