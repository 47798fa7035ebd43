"""How training deals things out: rows of data to steps, and elements of params to owners."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np

from shoal.ir import Array, DType, TensorType
from shoal.ir.sizes import evaluate

_LARGEST_BUCKET = 1 << 20


class DistributedSampler:
    """Which rows each step takes. It does not depend on the ranks, so any world sees the same batches.

    The rows fall into `batch_size` runs of neighbours, each shuffled afresh in every epoch, and a batch takes
    one row from each. So a rank's part of every batch is in proportion to its range, to within a row or two.
    """

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._seed, runs = seed, min(batch_size, rows)
        self._bounds = np.arange(runs + 1) * rows // runs
        self.steps_per_epoch = -(-rows // runs)
        self._latest: dict[int, Array] = {}

    def __call__(self, step: int) -> Array:
        epoch, place = divmod(step, self.steps_per_epoch)
        places = self._bounds[:-1] + place
        return self._shuffled(epoch)[places[places < self._bounds[1:]]]

    def _shuffled(self, epoch: int) -> Array:
        if epoch not in self._latest:
            runs = np.repeat(np.arange(len(self._bounds) - 1), np.diff(self._bounds))
            draws = np.random.PCG64([self._seed, epoch]).random_raw(len(runs))
            self._latest = {epoch: np.lexsort((draws, runs))}
        return self._latest[epoch]


class GradientBuckets:
    """Tensors end to end in an array of [rounds, world, bucket], of which rank r owns `[:, r]`."""

    def __init__(self, types: Mapping[str, TensorType], world: int) -> None:
        self._shapes = {name: tensor.shape_at({}) for name, tensor in types.items()}
        self._ends = list(itertools.accumulate(evaluate(tensor.size, {}) for tensor in types.values()))
        self.dtype = DType.float64 if any(x.dtype is DType.float64 for x in types.values()) else DType.float32
        rounds = max(-(-self._ends[-1] // (world * _LARGEST_BUCKET)), 1)
        self.shape = rounds, world, max(-(-self._ends[-1] // (world * rounds)), 1)

    def packed(self, arrays: Mapping[str, Array]) -> Array:
        flat = np.zeros(self.shape, self.dtype.numpy)
        for name, view in self.views(flat).items():
            view[...] = arrays[name]
        return flat

    def views(self, flat: Array) -> dict[str, Array]:
        parts = np.split(flat.reshape(-1), self._ends)
        return {name: part.reshape(shape) for (name, shape), part in zip(self._shapes.items(), parts)}
