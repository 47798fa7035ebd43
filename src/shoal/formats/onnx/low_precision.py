"""The dtypes of 8 bits and fewer that Shoal lacks. They can be cast, quantised to and dequantised from.

`ml_dtypes` says what each code means, and the graph looks that up in tables.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from shoal import ops
from shoal.formats.onnx.values import LowPrecision
from shoal.ir import Array, DType, Value
from shoal.ops.creation import Constant

FORMATS = {
    # ONNX's name: that of ml_dtypes, and the bits of an element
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
_POWERS = "float8e8m0"


def numpy_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, FORMATS[name][0]))
    return dtype


@functools.cache
def meanings(name: str) -> Array:
    """The number that each byte stands for."""
    codes = np.arange(256, dtype=np.uint8) & (2 ** FORMATS[name][1] - 1)
    return np.asarray(codes.view(numpy_dtype(name)), np.int8 if "int" in name else np.float32)


def unpacked(data: Array, name: str, count: int) -> Array:
    """The codes of a tensor whose elements lie end to end in bytes, lowest bits first."""
    if (bits := FORMATS[name][1]) == 8:
        return data
    stream = np.unpackbits(data, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(count, bits), axis=1, bitorder="little")


def decode(x: LowPrecision) -> Value:
    """As int8 or float32."""
    table = meanings(x.dtype)
    if isinstance(x.codes.op, Constant):
        return x.codes.graph.constant(table[x.codes.op.value.array])
    return ops.take(x.codes.graph.constant(table), x.codes, 0)


def encode(x: Value, name: str, saturate: bool = True, round_mode: str = "up") -> LowPrecision:
    """Integers wrap. Floats go to the nearest, with ties to the even code, but see `_encode_power`."""
    if "int" in name:
        return LowPrecision(x.astype(DType.int32).astype(DType.uint8) & (2 ** FORMATS[name][1] - 1), name)
    x = x.astype(DType.float64 if x.dtype is DType.float64 else DType.float32)
    if name == _POWERS:
        return LowPrecision(_encode_power(x, saturate, round_mode), name)
    steps = meanings(name)[: 2 ** (FORMATS[name][1] - 1)]
    steps = steps[np.isfinite(steps)].astype(x.dtype.numpy)
    above = np.append(steps[1:], 2 * steps[-1] - steps[-2])
    halfway = (steps + above) / 2
    thresholds = np.where(np.arange(len(steps)) % 2, halfway, np.nextafter(halfway, np.inf))
    sizes = np.append(steps, [steps[-1] if saturate else np.inf, np.nan])
    codes = np.concatenate([sizes, -sizes]).astype(np.float32).astype(numpy_dtype(name)).view(np.uint8)
    place = ops.where(ops.isnan(x), len(sizes) - 1, _passed(abs(x), thresholds))
    return LowPrecision(
        ops.take(x.graph.constant(codes), place + ((x < 0) | (1 / x < 0)) * len(sizes), 0), name
    )


def _encode_power(x: Value, saturate: bool, round_mode: str) -> Value:
    """A power of two, rounded `up`, `down` or to the `nearest`. The last code is NaN."""
    powers = meanings(_POWERS)[:-1].astype(x.dtype.numpy)
    with np.errstate(over="ignore"):
        thresholds = {"up": np.nextafter(powers, np.inf), "down": powers * 2, "nearest": powers * 1.5}
    code = _passed(abs(x), thresholds[round_mode][: -1 if saturate else None])
    return ops.where(ops.isfinite(x), code, 255).astype(DType.uint8)


def _passed(x: Value, thresholds: Array) -> Value:
    return (x[..., None] >= thresholds).astype(DType.int32).sum(-1)
