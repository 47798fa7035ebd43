"""The spec of the in-place scatter kernel."""

from __future__ import annotations

from dataclasses import dataclass

from shoal.ir import DType, Size
from shoal.ir.sizes import product
from shoal.kernels.specs.template import Access, Template

LONGEST_PLAIN_SUM = 4096
"""A float32 scatter-add of more updates along its axis guards against rounding errors that build up."""


@dataclass(frozen=True)
class ScatterSpec(Template):
    """The domain is that of the updates, [outer, count, inner]. The destination is seen at index 0 of the
    scattered axis, which has this `size` and `stride`."""

    destination: Access
    size: Size
    stride: Size
    indices: Access
    updates: Access
    mode: str

    name = "scatter"

    @property
    def flops(self) -> Size:
        return 0 if self.mode == "set" else product(self.updates.layout.shape)

    @property
    def can_drift(self) -> bool:
        """Whether it is a float32 sum that may be longer than `LONGEST_PLAIN_SUM`."""
        count = self.updates.layout.shape[1]
        is_short = isinstance(count, int) and count <= LONGEST_PLAIN_SUM
        return self.mode == "add" and self.buffers[self.destination.buffer] is DType.float32 and not is_short
