"""The stand-in for NCCL. Processes exchange data through files, in a folder whose path is the unique id."""

import functools
import itertools
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path

import numpy as np

from . import memory, streams

available = True
_ID_BYTES = 128
_TYPES = {1: np.uint8, 2: np.int32, 3: np.uint32, 4: np.int64, 5: np.uint64, 7: np.float32, 8: np.float64}
_SUM, _MEAN = 0, 4


class NcclError(RuntimeError):
    pass


def get_unique_id():
    weakref.finalize(get_unique_id, shutil.rmtree, folder := tempfile.mkdtemp(prefix="nccl-"), True)
    return os.fsencode(folder).ljust(_ID_BYTES, b"\0")


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert type(commId) is bytes and len(commId) == _ID_BYTES
        self._folder, self._world, self._rank = Path(os.fsdecode(commId.rstrip(b"\0"))), ndev, rank
        self._calls, self._aborted, self._device_id = itertools.count(), False, streams.current.device
        while (gpus := self._exchange("gpus", bytes([self._device_id]))) is None:
            time.sleep(0.001)
        if len(set(gpus)) < ndev:
            raise NcclError("NCCL_ERROR_INVALID_USAGE: Duplicate GPU detected")

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._enqueue(sendbuf, recvbuf, count, datatype, stream, functools.partial(_reduced, op))

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        def own_part(rows):
            return _reduced(op, rows).reshape(self._world, recvcount)[self._rank]

        self._enqueue(sendbuf, recvbuf, recvcount * self._world, datatype, stream, own_part)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._enqueue(sendbuf, recvbuf, count, datatype, stream, np.ravel)

    def check_async_error(self):
        pass

    def abort(self):
        self._aborted = True

    def _enqueue(self, sendbuf, recvbuf, count, datatype, stream, combine):
        assert streams.by_pointer(stream).device_id == self._device_id
        call, dtype = next(self._calls), np.dtype(_TYPES[datatype])

        def work():
            if self._aborted or not count:
                return True
            if (parts := self._exchange(call, memory.bytes_at(sendbuf, count * dtype.itemsize))) is None:
                return False
            result = combine(np.stack([np.frombuffer(part, dtype) for part in parts]))
            memory.bytes_at(recvbuf, result.nbytes)[:] = result.view(np.uint8)
            return True

        streams.counts["collectives"] += 1
        streams.by_pointer(stream).enqueue(work)

    def _exchange(self, call, data):
        """Publish this rank's bytes for a call. Return all ranks' bytes, or None while some are missing."""
        paths = [self._folder / f"{call}-{rank}" for rank in range(self._world)]
        if not (own := paths[self._rank]).exists():
            own.with_suffix(".partial").write_bytes(data)
            own.with_suffix(".partial").rename(own)
        return [path.read_bytes() for path in paths] if all(map(Path.exists, paths)) else None


def _reduced(op, rows):
    total = rows.sum(0, rows.dtype)
    return {_SUM: lambda: total, _MEAN: lambda: total / len(rows)}[op]()
