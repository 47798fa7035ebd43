"""Samplers, which choose the rows of the data that go into each batch.

A checkpoint stores only a sampler's `order` and the number of batches used. So the rows that a sampler gives
for those must never change, or a resumed run would see different data.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from shoal.ir import Array
from shoal.ops.promotion import argument_error


class RandomSampler:
    """A function from a batch's index to its row numbers. Each epoch has every row once, in a new order.

    A batch may span two epochs, so all batches have the same size.
    """

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self.order = {"rows": rows, "batch_size": batch_size, "seed": seed}
        """The settings that determine which examples each batch draws from the data set. Resuming from a
        checkpoint requires the same ones."""
        self._cached_epoch: dict[int, Array] = {}

    def __call__(self, index: int) -> Array:
        rows, start, stop = self._rows, index * self._batch_size, (index + 1) * self._batch_size
        epochs = range(start // rows, (stop - 1) // rows + 1)
        return np.concatenate([self._shuffled(n)[max(start - n * rows, 0) : stop - n * rows] for n in epochs])

    def _shuffled(self, epoch: int, *strata: Array) -> Array:
        """The row numbers in one epoch's order.

        Given each row's stratum, rows move only within their stratum.
        """
        if epoch not in self._cached_epoch:
            # Sorting raw random bits is reproducible across NumPy releases, and NumPy's own shuffle is not.
            keys = np.random.PCG64([self._seed, epoch]).random_raw(self._rows)
            self._cached_epoch = {epoch: np.lexsort((keys, *strata))}
        return self._cached_epoch[epoch]


class DistributedSampler(RandomSampler):
    """The sampler for data parallelism: a batch takes one row from each of `batch_size` contiguous strata.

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
    """The length that all the arrays of a data set share. Unequal or empty arrays are an error."""
    lengths = {name: len(column) if column.ndim else 0 for name, column in columns.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise argument_error(owner, f"each array needs as many rows as the others, at least 1: got {lengths}")
    return max(lengths.values())
