"""The specs of the matmul kernels: float, int8 and block-quantised."""

from __future__ import annotations

from dataclasses import dataclass, field

from shoal.ir import DType, Size
from shoal.ir.block_formats import BLOCK_FORMATS, BlockFormat
from shoal.kernels.specs.body import Body
from shoal.kernels.specs.template import Access, Template


@dataclass(frozen=True)
class MatmulSpec(Template):
    """`left` is [batch, rows, depth]. `right` is [batch, depth, columns], or if it is `packed`, [batch,
    panels, depth, tile width] with each panel dense."""

    dtype: DType
    columns: Size
    left: Access
    right: Access
    packed: bool
    body: Body
    cached: bool = field(default=False, kw_only=True)
    """Whether `right` is likely to be in a cache. Fetching it ahead would then only hold a low tile back."""

    name = "matmul"

    @property
    def flops(self) -> Size:
        batch, rows, depth = self.left.layout.shape
        return 2 * batch * rows * depth * self.columns


@dataclass(frozen=True)
class Int8MatmulSpec(MatmulSpec):
    """The innermost run of the depth of `left` is dense, and a whole number of words."""

    name = "byte_matmul"


@dataclass(frozen=True)
class QuantizedMatmulSpec(MatmulSpec):
    """`left` is int8 and dense along the depth. For each of its groups, `scales` has the factor that restores
    it, and `totals` the sum of what it stands for. Both are [batch, rows, groups]."""

    format: str
    scales: Access
    totals: Access

    name = "quantised_matmul"

    @property
    def block(self) -> BlockFormat:
        return BLOCK_FORMATS[self.format]
