"""What a back end tells the compiler about itself. Passes ask this, and never a device's name."""

from collections.abc import Callable
from dataclasses import dataclass

from shoal.ir import DType, Node
from shoal.kernels.lang.target import ByteProducts


@dataclass(frozen=True)
class Capabilities:
    claims: Callable[[Node], bool]
    """Whether the back end has a kernel of its own for a composite op."""
    panel_width: Callable[[DType], int]
    """How many columns of a matmul's weights its kernel wants side by side. Blocks are `uint8`."""
    rearranges_operands: bool = True
    """Whether a matmul gains from copying its operands in each run. One that stages tiles does not."""
    int8_dot: ByteProducts | None = None
    """How its integer matmul kernel sums products of bytes, if it has such a kernel."""
    has_convolutions: bool = False
    """Whether it has the Winograd and depthwise kernels, and runs its vectors along any other's filters."""
    calls_blas: bool = False
    """Whether a matmul may go to a vendor's library, for which the host must know the operands' offsets."""
