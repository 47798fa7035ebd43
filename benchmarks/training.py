"""The `training` suite: six DiT sublayers against PyTorch and JAX, and a whole DiT step against PyTorch."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import dit_sublayers
from benchmarks.dit import compare
from benchmarks.report import Table
from benchmarks.timing import TimingConfig


def run(config: TimingConfig) -> Iterator[Table]:
    yield dit_sublayers.table(config)
    yield from compare.tables(config)
