"""Element types, under NumPy's names."""

from __future__ import annotations

import enum
import functools
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shoal.errors import ShoalError

Array: TypeAlias = NDArray[Any]
Scalar: TypeAlias = bool | int | float


class DType(enum.StrEnum):
    """An element type. It equals its name, so `value.dtype == "float32"` holds."""

    bool = "bool"
    int8 = "int8"
    int16 = "int16"
    int32 = "int32"
    int64 = "int64"
    uint8 = "uint8"
    uint16 = "uint16"
    uint32 = "uint32"
    uint64 = "uint64"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    float64 = "float64"

    def __repr__(self) -> str:
        return self.value

    @functools.cached_property
    def kind(self) -> str:
        """NumPy's kind code for the dtype: `b` (bool), `i` (signed), `u` (unsigned) or `f` (float)."""
        return "f" if "float" in self.value else self.value[0]

    @functools.cached_property
    def itemsize(self) -> int:
        return int("".join(filter(str.isdigit, self.value)) or 8) // 8

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.bfloat16:
            import ml_dtypes  # slow to import, so only programs with bfloat16 pay for it

            brain_float: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return brain_float
        return np.dtype(self.value)

    @property
    def widened(self) -> DType:
        """The dtype that arithmetic is done in: float32 for the 16-bit floats, which are only for storage."""
        return DType.float32 if self in HALF_FLOATS else self

    @property
    def limits(self) -> tuple[Scalar, Scalar]:
        """The lowest and the highest value of the dtype. For floats those are the infinities."""
        if self.kind in "iu":
            return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)
        return (False, True) if self is DType.bool else (-math.inf, math.inf)


HALF_FLOATS = (DType.float16, DType.bfloat16)
FLOATS = (DType.float32, DType.float64, *HALF_FLOATS)
INTEGERS = tuple(dtype for dtype in DType if dtype.kind in "iu")
NUMBERS = FLOATS + INTEGERS
ALL = (*NUMBERS, DType.bool)

_NOT_NUMBERS = {"U": "text", "S": "bytes", "O": "an object such as None, or an integer of over 64 bits"}


def as_dtype(spec: Any) -> DType:
    """The DType for a name, a NumPy dtype or a scalar type."""
    try:
        return DType(spec if isinstance(spec, str) and spec in DType.__members__ else np.dtype(spec).name)
    except (TypeError, ValueError, SyntaxError):
        raise ShoalError(f"unsupported dtype {spec!r}: use one of {', '.join(DType)}") from None


def promote(a: DType, b: DType) -> DType:
    """The common dtype of two operands. Unlike in NumPy, an integer operand never widens a float one."""
    if a is b:
        return a
    if a.kind == b.kind == "f":
        return DType.float64 if DType.float64 in (a, b) else DType.float32
    if "f" in (a.kind, b.kind):
        return a if a.kind == "f" else b
    return as_dtype(np.promote_types(a.numpy, b.numpy))


def rounds_twice(source: DType, wanted: DType) -> bool:
    """Whether casting through float32 risks double rounding, and so the wrong 16-bit float."""
    if source is DType.float64:
        return wanted in HALF_FLOATS
    return wanted is DType.bfloat16 and source.kind in "iu" and source.itemsize >= 4


def converted(array: Array, dtype: DType) -> Array:
    """Like `array.astype(dtype, copy=False)`, without the double rounding of ml_dtypes' cast to bfloat16."""
    if dtype is not DType.bfloat16 or not rounds_twice(as_dtype(array.dtype), dtype):
        return array.astype(dtype.numpy, copy=False)
    nearest = array.astype(np.float32)
    bits = nearest.view(np.uint32)
    # Where rounding to float32 made a tie for bfloat16, step one ulp toward the exact value to break it.
    ties = (bits & 0xFFFF) == 0x8000
    exact, tied = np.abs(array[ties]), np.abs(nearest[ties]).astype(array.dtype)
    bits[ties] = bits[ties] + (exact > tied) - (exact < tied)
    return nearest.astype(dtype.numpy)


def as_array(data: Any, dtype: DType | None, what: str) -> Array:
    """User data as an array of `dtype`. Floats may round; integers must keep their exact values.

    Without a dtype, arrays keep their own and Python floats become float32.
    """
    if dtype is not None and type(data) is np.ndarray and data.dtype == dtype.numpy:
        return data
    try:
        array = np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ShoalError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.name not in DType.__members__:
        held = _NOT_NUMBERS.get(array.dtype.kind, array.dtype)
        raise ShoalError(f"{what} must hold real numbers, and it holds {held}")
    given = DType(array.dtype.name)
    typed = isinstance(data, np.ndarray | np.generic)
    if dtype is None:
        dtype = DType.float32 if given is DType.float64 and not typed else given
    if array.dtype == dtype.numpy:
        return array
    if given.kind == "f" and dtype.kind != "f":
        # NumPy reads a list that mixes signed and unsigned 64-bit integers as floats, which loses digits.
        array = array if typed else np.array(data, object)
        if typed or not all(isinstance(x, int | np.integer) for x in array.flat):
            raise ShoalError(f"{what} must be {dtype}, and it is {given}")
    if dtype.kind != "f" and array.size:
        low, high = dtype.limits
        for extreme in (int(array.min()), int(array.max())):
            if not low <= extreme <= high:
                raise ShoalError(f"{what} must be {dtype}, which cannot hold {extreme}")
    with np.errstate(all="ignore"):
        return converted(array, dtype)
