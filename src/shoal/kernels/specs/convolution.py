"""The specs of the depthwise and Winograd convolution kernels. Other convolutions lower to a matmul."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from shoal.ir import Size
from shoal.ir.sizes import ceil_divide
from shoal.kernels.lang.expr import Index
from shoal.kernels.specs.body import Body
from shoal.kernels.specs.template import Access, Template

POINTS, TAPS = 16, 9
FILTER_TRANSFORM = ((1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1))
"""Along one axis, from a filter's three taps to the four points."""


class Slide(NamedTuple):
    """How the window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    before: Size
    results: Size

    def inputs(self, results: Index) -> Index:
        """How many padded inputs lie under so many results."""
        return (results - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class DepthwiseSpec(Template):
    """The image is [batch, height, width, channels], and is not padded. The filters are [taps, channels].
    The domain is [1, pixels, channels]."""

    image: Access
    filters: Access
    down: Slide
    along: Slide
    body: Body

    name = "depthwise"

    @property
    def flops(self) -> Size:
        batch, _, _, channels = self.image.layout.shape
        return (
            2 * batch * self.down.results * self.along.results * channels * self.down.taps * self.along.taps
        )


@dataclass(frozen=True)
class WinogradSpec(Template):
    """The image is [batch, height, width, channels], with whole vectors of channels, and is not padded. The
    filters are dense: [panels, points or taps, channels, tile width]. The domain is [1, pixels, filters]."""

    image: Access
    transformed: int
    direct: int
    before: tuple[Size, Size]
    height: Size
    width: Size
    filters: int
    body: Body

    name = "winograd"

    @property
    def patches(self) -> Size:
        return self.image.layout.shape[0] * ceil_divide(self.height, 2) * ceil_divide(self.width, 2)

    @property
    def flops(self) -> Size:
        return 2 * POINTS * self.patches * self.image.layout.shape[3] * self.filters
