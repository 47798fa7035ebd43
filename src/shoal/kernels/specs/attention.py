"""The spec of a fused attention kernel."""

from __future__ import annotations

from dataclasses import dataclass

from shoal.ir import DType, Size
from shoal.kernels.specs.body import Body
from shoal.kernels.specs.template import Access, Template


@dataclass(frozen=True)
class AttentionSpec(Template):
    """Operands are [batch, length, features], and the mask [batch, queries, keys]. Keys and values have at
    most one run along their length. The domain is [batch, queries, the values' features]."""

    dtype: DType
    queries: Access
    keys: Access
    values: Access
    mask: Access | None
    scale: float
    diagonal: Size | None
    zero_rows: str
    body: Body

    name = "attention"

    @property
    def flops(self) -> Size:
        batch, queries, depth = self.queries.layout.shape
        _, keys, features = self.values.layout.shape
        return 2 * batch * queries * keys * (depth + features)
