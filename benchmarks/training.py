"""A training step, against PyTorch and JAX: a stack of six DiT sublayers, and then the whole model."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import dit_sublayers
from benchmarks.dit import compare
from benchmarks.report import Table
from benchmarks.timing import Pace


def run(pace: Pace) -> Iterator[Table]:
    yield dit_sublayers.table(pace)
    yield from compare.tables(pace)
