"""Shuffled batches, in an order that a few numbers decide."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal.ir import Array
from shoal.ir.dtypes import as_array
from shoal.ops.operands import argument_error
from shoal.system import require_memory
from shoal.train.validation import checked_int

MAX_EPOCHS_PER_BATCH = 2**16
"""Each epoch is a shuffle of its own, however few rows it has."""
_INDEX_BYTES = 16
"""Two 64-bit numbers for each row that is shuffled or picked."""


class Batches:
    """A function from a batch's index to its rows of `data`, a dict of arrays that have as many rows each.

    Every epoch is shuffled afresh and runs on into the next, so all batches have the same size.
    """

    def __init__(self, data: Mapping[str, Any], batch_size: int, seed: int = 0) -> None:
        if not isinstance(data, Mapping):
            raise argument_error(
                "Batches", f"data must be a dict of arrays by name, and it is {type(data).__name__}"
            )
        self._data = {name: as_array(column, None, f"data {name!r}") for name, column in data.items()}
        lengths = {name: len(column) if column.ndim else 0 for name, column in self._data.items()}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise argument_error(
                "Batches", f"the arrays need as many rows each, one or more, and have {lengths}"
            )
        self._rows = max(lengths.values())
        self._size, self._seed = (
            checked_int("Batches", "batch_size", batch_size, least=1),
            checked_int("Batches", "seed", seed),
        )
        if self._size > self._rows * MAX_EPOCHS_PER_BATCH:
            raise argument_error(
                "Batches",
                f"batch_size must be at most {MAX_EPOCHS_PER_BATCH} times the {self._rows} rows of the data, "
                f"and it is {self._size}",
            )
        row_bytes = sum(column[:1].nbytes for column in self._data.values())
        require_memory(self._size * (row_bytes + _INDEX_BYTES), f"a batch_size of {self._size}")
        require_memory(self._rows * _INDEX_BYTES, f"shuffling {self._rows} rows")
        self._latest: dict[int, Array] = {}

    @property
    def order(self) -> dict[str, int]:
        """All that decides which rows a batch has."""
        return {"rows": self._rows, "batch_size": self._size, "seed": self._seed}

    def __call__(self, index: int) -> dict[str, Array]:
        start = checked_int("Batches", "an index", index) * self._size
        epochs = range(start // self._rows, (start + self._size - 1) // self._rows + 1)
        parts = [
            self._shuffled(n)[max(start - n * self._rows, 0) : start + self._size - n * self._rows]
            for n in epochs
        ]
        rows = np.concatenate(parts)
        return {name: column[rows] for name, column in self._data.items()}

    def _shuffled(self, epoch: int) -> Array:
        if epoch not in self._latest:
            # NumPy keeps a bit generator's raw stream the same in every release, and not its shuffles.
            draws = np.random.PCG64([self._seed, epoch]).random_raw(self._rows)
            self._latest = {epoch: np.argsort(draws, kind="stable")}
        return self._latest[epoch]
