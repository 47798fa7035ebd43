"""A data loader for arrays in memory, whose shuffled batches depend only on the seed and the batch index."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shoal.ir import Array
from shoal.ir.dtypes import as_array
from shoal.ops.promotion import argument_error
from shoal.system import require_memory
from shoal.train.argument_checks import checked_int, require_type
from shoal.train.data_samplers import RandomSampler, row_count

MAX_EPOCHS_PER_BATCH = 2**16
"""The most epochs that one batch may span, since every epoch costs a shuffle however few rows it has."""
_INDEX_BYTES = 16
"""The working memory for each row that is shuffled or put in a batch, which is two 64-bit numbers."""


class Batches:
    """A function from a batch's index to its rows of `data`, a dict of arrays of equal length.

    Every epoch is shuffled afresh, and a batch may span two epochs, so all batches have the same size.
    """

    def __init__(self, data: Mapping[str, Any], batch_size: int, seed: int = 0) -> None:
        require_type("Batches", "data", data, Mapping, "a dict of arrays by name")
        self._data = {name: as_array(column, None, f"data {name!r}") for name, column in data.items()}
        rows = row_count("Batches", self._data)
        size = checked_int("Batches", "batch_size", batch_size, least=1)
        self._sampler = RandomSampler(rows, size, checked_int("Batches", "seed", seed))
        self.order = self._sampler.order
        if size > rows * MAX_EPOCHS_PER_BATCH:
            limit = f"{MAX_EPOCHS_PER_BATCH} times the {rows} rows of the data"
            raise argument_error("Batches", f"batch_size must be at most {limit}, and it is {size}")
        row_bytes = sum(column[:1].nbytes for column in self._data.values())
        require_memory(size * (row_bytes + _INDEX_BYTES), f"a batch_size of {size}")
        require_memory(rows * _INDEX_BYTES, f"shuffling {rows} rows")

    def __call__(self, index: int) -> dict[str, Array]:
        rows = self._sampler(checked_int("Batches", "an index", index))
        return {name: column[rows] for name, column in self._data.items()}
