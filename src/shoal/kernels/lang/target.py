"""What the SIMD schedules need to know of a processor. Tile sizes follow from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from shoal.ir import DType

CACHE_LINE = 64

ByteProducts: TypeAlias = Literal["pairs", "quads", "mixed_quads"]
"""How many products of bytes one instruction sums into a lane. `quads` are of signed bytes. The other two
multiply unsigned bytes by signed ones."""


@dataclass(frozen=True)
class Target:
    name: str
    vector_bytes: int
    registers: int
    tile_vectors: int
    """How many vectors wide a matmul's register tile is."""
    converts_float16: bool = True
    int8_dot: ByteProducts | None = "pairs"
    register_constraint: str | None = None
    """Inline assembly's name for a vector register. With one, running sums keep the order that they have."""
    has_signals: bool = True
    """Whether kernels run in Python's own process, where Ctrl-C can stop them."""

    def lanes(self, dtype: DType = DType.float32) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)

    def tile_width(self, dtype: DType) -> int:
        return self.lanes(dtype) * self.tile_vectors

    @property
    def tile_height(self) -> int:
        return self.tile_height_for(self.tile_vectors)

    def tile_height_for(self, vectors: int) -> int:
        """As many rows as leave registers for one row of the right operand and one spread scalar."""
        return min((self.registers - vectors - 1) // vectors, 12)


SSE2 = Target("sse2", vector_bytes=16, registers=16, tile_vectors=2, converts_float16=False, int8_dot=None)
AVX2 = Target("avx2", vector_bytes=32, registers=16, tile_vectors=2, register_constraint="v")
AVX512 = Target("avx512", vector_bytes=64, registers=32, tile_vectors=2, register_constraint="v")
NEON = Target("neon", vector_bytes=16, registers=32, tile_vectors=4, int8_dot="quads")
WASM = Target(
    "wasm",
    vector_bytes=16,
    registers=13,
    tile_vectors=2,
    converts_float16=False,
    int8_dot="quads",
    register_constraint="r",
    has_signals=False,
)
"""A browser on x86 keeps a register of its 16 for itself, and without FMA a product needs one too."""
