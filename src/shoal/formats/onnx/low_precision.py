"""ONNX's dtypes of 8 bits or fewer that Shoal lacks, such as float8 and int4.

They are supported only in casts, QuantizeLinear and DequantizeLinear. `ml_dtypes` gives each code's value,
and the graph converts through lookup tables.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from shoal import ops
from shoal.formats.onnx.value_kinds import LowPrecision
from shoal.ir import Array, DType, Value
from shoal.ops.creation import Constant

FORMATS = {
    # ONNX's name: (the name in ml_dtypes, bits per element)
    "float8e4m3fn": ("float8_e4m3fn", 8),
    "float8e4m3fnuz": ("float8_e4m3fnuz", 8),
    "float8e5m2": ("float8_e5m2", 8),
    "float8e5m2fnuz": ("float8_e5m2fnuz", 8),
    "float8e8m0": ("float8_e8m0fnu", 8),
    "float6e2m3": ("float6_e2m3fn", 6),
    "float6e3m2": ("float6_e3m2fn", 6),
    "float4e2m1": ("float4_e2m1fn", 4),
    "int4": ("int4", 4),
    "uint4": ("uint4", 4),
    "int2": ("int2", 2),
    "uint2": ("uint2", 2),
}
_E8M0 = "float8e8m0"


def numpy_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, FORMATS[name][0]))
    return dtype


@functools.cache
def decode_table(name: str) -> Array:
    """Return the value of each of the 256 possible bytes, as int8 or float32."""
    codes = np.arange(256, dtype=np.uint8) & (2 ** FORMATS[name][1] - 1)
    return np.asarray(codes.view(numpy_dtype(name)), np.int8 if "int" in name else np.float32)


def unpack(data: Array, name: str, count: int) -> Array:
    """Unpack `count` bit-packed elements, stored lowest bits first, into one uint8 code each."""
    if (bits := FORMATS[name][1]) == 8:
        return data
    stream = np.unpackbits(data, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(count, bits), axis=1, bitorder="little")


def decode(x: LowPrecision) -> Value:
    """Convert a low-precision tensor to int8 or float32. A constant is converted at import time."""
    table = decode_table(x.dtype)
    if isinstance(x.codes.op, Constant):
        return x.codes.graph.constant(table[x.codes.op.value.array])
    return ops.take(x.codes.graph.constant(table), x.codes, 0)


def encode(x: Value, name: str, saturate: bool = True, round_mode: str = "up") -> LowPrecision:
    """Convert to a low-precision dtype. Integers wrap, and floats round to nearest with ties to even.

    `round_mode` applies only to float8e8m0.
    """
    if "int" in name:
        return LowPrecision(x.astype(DType.int32).astype(DType.uint8) & (2 ** FORMATS[name][1] - 1), name)
    x = x.astype(DType.float64 if x.dtype is DType.float64 else DType.float32)
    if name == _E8M0:
        return LowPrecision(_encode_e8m0(x, saturate, round_mode), name)
    levels = decode_table(name)[: 2 ** (FORMATS[name][1] - 1)]
    levels = levels[np.isfinite(levels)].astype(x.dtype.numpy)
    next_levels = np.append(levels[1:], 2 * levels[-1] - levels[-2])
    halfway = (levels + next_levels) / 2
    thresholds = np.where(np.arange(len(levels)) % 2, halfway, np.nextafter(halfway, np.inf))
    magnitudes = np.append(levels, [levels[-1] if saturate else np.inf, np.nan])
    codes = np.append(magnitudes, -magnitudes).astype(np.float32).astype(numpy_dtype(name)).view(np.uint8)
    index = ops.where(ops.isnan(x), len(magnitudes) - 1, _bucketize(abs(x), thresholds))
    table, is_negative = x.graph.constant(codes), (x < 0) | (1 / x < 0)  # 1 / x detects the sign of -0.0
    return LowPrecision(ops.take(table, index + is_negative * len(magnitudes), 0), name)


def _encode_e8m0(x: Value, saturate: bool, round_mode: str) -> Value:
    """Encode as a power of two, rounded `up`, `down` or to the `nearest`. The code 255 is NaN."""
    powers = decode_table(_E8M0)[:-1].astype(x.dtype.numpy)
    with np.errstate(over="ignore"):
        thresholds = {"up": np.nextafter(powers, np.inf), "down": powers * 2, "nearest": powers * 1.5}
    code = _bucketize(abs(x), thresholds[round_mode][: -1 if saturate else None])
    return ops.where(ops.isfinite(x), code, 255).astype(DType.uint8)


def _bucketize(x: Value, thresholds: Array) -> Value:
    """Count, for each element, the thresholds that it is greater than or equal to."""
    return (x[..., None] >= thresholds).astype(DType.int32).sum(-1)
