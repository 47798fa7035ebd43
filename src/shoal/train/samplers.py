"""Samplers: which rows of the data each batch takes.

A checkpoint stores only a sampler's `order` and the number of batches used, so neither order may change.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping

import numpy as np

from shoal.ir import Array
from shoal.ops.operands import argument_error


class BatchSampler(abc.ABC):
    """A function from a batch's index to its row numbers. Each epoch has every row once, in a new order."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self.order = {"rows": rows, "batch_size": batch_size, "seed": seed}
        """All that decides which rows a batch has."""
        self._latest: dict[int, Array] = {}

    @abc.abstractmethod
    def __call__(self, index: int) -> Array: ...

    def _shuffled(self, epoch: int, *strata: Array) -> Array:
        """The rows in this epoch's order. Given each row's stratum, it shuffles only within each stratum."""
        if epoch not in self._latest:
            # NumPy keeps a bit generator's raw stream the same in every release, and not its shuffles.
            draws = np.random.PCG64([self._seed, epoch]).random_raw(self._rows)
            self._latest = {epoch: np.lexsort((draws, *strata))}
        return self._latest[epoch]


class RandomSampler(BatchSampler):
    """Shuffles all the rows. An epoch runs on into the next, so all batches have the same size."""

    def __call__(self, index: int) -> Array:
        rows, start, stop = self._rows, index * self._batch_size, (index + 1) * self._batch_size
        epochs = range(start // rows, (stop - 1) // rows + 1)
        return np.concatenate([self._shuffled(n)[max(start - n * rows, 0) : stop - n * rows] for n in epochs])


class DistributedSampler(BatchSampler):
    """Splits the rows into `batch_size` contiguous strata, and takes one row from each for a batch.

    So a rank that holds a range of the rows has a proportional part of every batch, to within a row or two,
    and the batches do not depend on the number of ranks. The last batch of an epoch may be short.
    """

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        super().__init__(rows, batch_size, seed)
        self.order["stratified"], count = 1, min(batch_size, rows)
        self._bounds = np.arange(count + 1) * rows // count
        self._strata = np.repeat(np.arange(count, dtype=np.min_scalar_type(count)), np.diff(self._bounds))
        self.steps_per_epoch = -(-rows // count)

    def __call__(self, index: int) -> Array:
        epoch, offset = divmod(index, self.steps_per_epoch)
        positions = self._bounds[:-1] + offset
        return self._shuffled(epoch, self._strata)[positions[positions < self._bounds[1:]]]


def row_count(owner: str, columns: Mapping[str, Array]) -> int:
    lengths = {name: len(column) if column.ndim else 0 for name, column in columns.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise argument_error(owner, f"the arrays need as many rows each, one or more, and have {lengths}")
    return max(lengths.values())
