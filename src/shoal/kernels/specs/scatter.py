"""The spec of the in-place scatter kernel."""

from __future__ import annotations

from dataclasses import dataclass

from shoal.ir import DType, Size
from shoal.ir.sizes import product
from shoal.kernels.lang.layout import Axis
from shoal.kernels.specs.base import Access, Template

MAX_PLAIN_SUM = 4096
"""A float32 scatter-add with more updates than this along its axis limits its accumulated rounding error, by
float64 totals on the CPU and by Kahan summation on a GPU."""


@dataclass(frozen=True)
class ScatterSpec(Template):
    """An in-place scatter over the updates' domain, [outer, count, inner]. `destination` addresses index 0 of
    the scattered axis, which has `size` elements and the layout `axis`."""

    destination: Access
    size: Size
    axis: Axis
    indices: Access
    updates: Access
    mode: str

    name = "scatter"

    @property
    def flops(self) -> Size:
        return 0 if self.mode == "set" else product(self.updates.shape)

    @property
    def may_be_long_sum(self) -> bool:
        """Whether this is a float32 scatter-add that may have more than `MAX_PLAIN_SUM` updates."""
        count = self.updates.shape[1]
        is_short = isinstance(count, int) and count <= MAX_PLAIN_SUM
        return self.mode == "add" and self.buffers[self.destination.buffer] is DType.float32 and not is_short
