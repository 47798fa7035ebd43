"""The spec of a kernel made of elementwise steps and reductions."""

from __future__ import annotations

from dataclasses import dataclass

from shoal.ir import Size
from shoal.kernels.specs.body import Body, arithmetic_steps
from shoal.kernels.specs.template import Template

SPAN, INNER = 1, 2


@dataclass(frozen=True)
class MapReduceSpec(Template):
    outer: Size
    span: Size
    inner: Size
    body: Body

    name = "sweep"

    @property
    def flops(self) -> Size:
        return self.outer * self.span * self.inner * arithmetic_steps(self.body)
