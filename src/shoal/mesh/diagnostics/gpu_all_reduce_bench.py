"""The all-reduce benchmark between the GPUs of one process, behind `shoal mesh bench --devices`."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from shoal.backends import find_device
from shoal.ir import Array
from shoal.mesh.collectives.all_reduce import WARMUP_ITERATIONS
from shoal.mesh.diagnostics.all_reduce_bench import (
    OUT_FEATURES,
    AllReduceBench,
    MatmulCheck,
    ShardedMatmul,
    make_operands,
    verify_all_reduce,
)
from shoal.mesh.transport.messages import AllReduceTiming

if TYPE_CHECKING:
    from shoal.backends.cuda.driver import CudaDriver
    from shoal.backends.gpu.driver import DeviceBuffer


def bench_gpus(devices: Sequence[str], width: int, repetitions: int) -> tuple[AllReduceBench, MatmulCheck]:
    """Benchmark the all-reduce and check a sharded matmul. A GPU that is named twice uses two streams."""
    indices = [int(find_device(name).name.partition(":")[2]) for name in devices]
    from shoal.backends.cuda.driver import CudaDriver

    gpus = [CudaDriver(index) for index in indices]
    return _bench_all_reduce(gpus, width, repetitions), _check_matmul(gpus)


def _bench_all_reduce(gpus: Sequence[CudaDriver], width: int, repetitions: int) -> AllReduceBench:
    """Verify and time the peer-copy all-reduce.

    The verified calls are queued with no host synchronization between them, so that the check tests the
    all-reduce's own stream ordering.
    """
    from shoal.backends.cuda.all_reduce import PeerCopyAllReduce

    rows, all_reduce = make_operands(len(gpus), width), PeerCopyAllReduce(gpus, width)
    operands = [[_upload(gpu, row) for gpu, row in zip(gpus, step)] for step in rows.swapaxes(0, 1)]
    sums = [_allocate(gpus, all_reduce.row_bytes) for _ in range(len(operands) + 1)]
    for sources, targets in zip(operands, sums):
        all_reduce(sources, targets)
    for count in (min(repetitions, WARMUP_ITERATIONS), repetitions):
        all_reduce.wait()
        started = time.perf_counter()
        for _ in range(count):
            all_reduce(operands[-1], sums[-1])
    all_reduce.wait()
    seconds = (time.perf_counter() - started) / repetitions
    results = np.stack([_download(gpus, buffers, width) for buffers in sums], 1)
    timings = [AllReduceTiming(seconds, hashlib.sha256(x.data).hexdigest()) for x in results]
    return verify_all_reduce(rows, timings, "peer copies")


def _check_matmul(gpus: Sequence[CudaDriver]) -> MatmulCheck:
    from shoal.backends.cuda.all_reduce import PeerCopyAllReduce, executable_on

    matmul, all_reduce = ShardedMatmul(len(gpus)), PeerCopyAllReduce(gpus, OUT_FEATURES)
    partials, sums = _allocate(gpus, all_reduce.row_bytes), _allocate(gpus, all_reduce.row_bytes)
    shards = []
    for rank, gpu in enumerate(gpus):
        (partial := matmul.partial_sum(rank)).graph.set_outputs(partial)
        shards.append(executable_on(gpu, partial.graph))
    for shard, buffer in zip(shards, partials):
        shard.start([shard.upload_input(0, matmul.inputs["x"])], [buffer], {})
    all_reduce(partials, sums)
    return matmul.verify(_download(gpus, sums, OUT_FEATURES))


def _allocate(gpus: Sequence[CudaDriver], nbytes: int) -> list[DeviceBuffer]:
    return [gpu.allocate(nbytes, "an all-reduce buffer") for gpu in gpus]


def _upload(gpu: CudaDriver, row: Array) -> DeviceBuffer:
    gpu.upload(buffer := gpu.allocate(row.nbytes, "an all-reduce buffer"), row)
    return buffer


def _download(gpus: Sequence[CudaDriver], buffers: Sequence[DeviceBuffer], width: int) -> Array:
    rows = np.empty((len(gpus), width), np.float32)
    for gpu, buffer, row in zip(gpus, buffers, rows):
        gpu.download([(buffer, row)])
    return rows
