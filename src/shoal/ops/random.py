"""Random numbers in a graph, as pure functions of a key.

`random_bits` is the generator, and `derive_keys` makes its keys. New code should use those two. `Draw` exists
because saved ONNX graphs depend on its exact numbers.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from shoal.ir import Array, Checks, DType, Sample, Shape, TensorType, Value, apply
from shoal.ir.op import RuleName
from shoal.ir.sizes import evaluate, product
from shoal.ops.control_flow import HostOp
from shoal.ops.creation import arange
from shoal.ops.views import fixed
from shoal.system import require_memory


def derive_keys(seed: int, indices: int | Array) -> Array:
    """Derives an int64 random key from a seed for each of these indices, like JAX's `fold_in`."""
    if isinstance(indices, np.ndarray):
        return np.array([derive_keys(seed, index) for index in indices.tolist()], np.int64)
    digest = hashlib.blake2b(b"%d %d" % (seed, indices), digest_size=8).digest()
    return np.array(int.from_bytes(digest, "little", signed=True), np.int64)


def random_bits(key: Value, stream: int, shape: Shape, bits: int) -> Value:
    """Random int32 values below `2**bits`. `key` is int64: a scalar, or one for each index of the leading
    axes.

    The generator is counter-based: each value is a hash of the key, the stream's number and its own position,
    in 32-bit integer ops. So it fuses with its neighbours, and gives the same bits on every device.
    """
    own = shape[key.ndim :] or (1,)
    key = key.reshape(key.shape + (1,) * len(own))
    low = _mix(key.astype(DType.uint32) ^ int(derive_keys(stream, 0)) % 2**32)
    high = _mix((key >> 32).astype(DType.uint32) + low)
    # Hash the row and column indices separately, so that only one round of mixing is done per element.
    rows = arange(key.graph, product(own[:-1])).astype(DType.uint32).reshape(*own[:-1], 1)
    columns = arange(key.graph, own[-1]).astype(DType.uint32)
    hashed = _mix(_mix(_mix(rows ^ low) + high) ^ _mix(columns + high))
    return (hashed >> (32 - bits)).astype(DType.int32).reshape(shape)


def _mix(x: Value) -> Value:
    """MurmurHash3's finalizer: a permutation of uint32 in which each bit affects all the others."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@dataclass(frozen=True)
class Draw(HostOp, stored_as="draw"):
    """float32 from [0, 1), or from the standard normal distribution. The key is a vector of int64.

    ONNX's random ops import as this op, and `.shoal` files store it, so its numbers must not change. They are
    those of NumPy's PCG64 seeded with the key. `random_bits` cannot give them: PCG64 has a 128-bit sequential
    state, and its normal draws use rejection sampling, so a value is no function of its position alone.
    """

    distribution: Literal["uniform", "normal"]
    shape: Shape

    samples = (Sample(lambda key: apply(Draw("normal", (2, 5)), key), [(3,)], (DType.int64,)),)
    missing_rules: ClassVar[Mapping[RuleName, str]] = {"batch": "it takes one key"}

    def infer(self, check: Checks, key: TensorType) -> TensorType:
        check.that(key.dtype is DType.int64 and key.ndim == 1, "the key must be a vector of int64")
        return TensorType(DType.float32, self.shape)

    def reference(self, key: Array) -> Array:
        require_memory(evaluate(product(self.shape), {}) * DType.float32.itemsize, "a draw")
        generator = np.random.default_rng(key.astype(np.uint64))
        draw = generator.random if self.distribution == "uniform" else generator.standard_normal
        return np.asarray(draw(fixed(self.shape), np.float32))
