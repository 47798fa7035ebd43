"""Typed records as JSON and back. msgspec converts them and checks their types.

The text itself goes through the standard library, because msgspec's JSON cannot keep the stored form: it
writes infinity and NaN as null, and refuses the lone surrogates by which Python spells some file names.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np

from shoal.errors import ShoalError

Record = TypeVar("Record")

_TEXT_FOR_FLOAT = re.compile(r"Expected `[^`]*float[^`]*`, got `str`")
_compact = json.JSONEncoder(separators=(",", ":")).encode


def plain_value(item: Any) -> Any:
    """The Python number or text in a NumPy scalar. This is the default `enc_hook`."""
    if not isinstance(item, np.number | np.bool_ | np.str_):
        raise ShoalError(f"a {type(item).__name__} cannot be stored")
    return item.item()


def encode(record: object) -> Any:
    """The record's stored form, as lists and dicts."""
    return json.loads(dumps(record))


def decode(kind: type[Record], data: Any, dec_hook: Callable[[type, Any], Any] | None = None) -> Record:
    """The inverse of `encode`. A field that has a default may be absent."""
    try:
        try:
            record = msgspec.convert(data, kind, dec_hook=dec_hook)
        except msgspec.ValidationError as error:
            if not _TEXT_FOR_FLOAT.match(str(error)):
                raise
            # Only the lax mode reads "inf" and "nan". It coerces other types too, so it is the last resort.
            record = msgspec.convert(data, kind, strict=False, dec_hook=dec_hook)
    except (msgspec.ValidationError, UnicodeError) as error:
        advice = ": a newer Shoal may have written it" * str(error).startswith("Object contains unknown")
        raise ShoalError(f"{error}{advice}") from None
    # msgspec can forbid unknown fields only in its own Structs.
    if dataclasses.is_dataclass(record) and (unknown := data.keys() - record.__dataclass_fields__.keys()):
        raise ShoalError(f"the field {min(unknown)!r} is unknown: a newer Shoal may have written it")
    return record


def dumps(record: object, enc_hook: Callable[[Any], Any] = plain_value) -> str:
    """Floats that JSON lacks are written as the strings "inf", "-inf" and "nan"."""
    text = _compact(msgspec.to_builtins(record, enc_hook=enc_hook))
    if "Infinity" in text or "NaN" in text:
        text = _compact(json.loads(text, parse_constant=lambda name: str(float(name))))
    return text


def loads(
    kind: type[Record], text: str | bytes | bytearray, dec_hook: Callable[[type, Any], Any] | None = None
) -> Record:
    try:
        data = json.loads(text, parse_int=parse_int)
    except (ValueError, RecursionError):
        raise ShoalError("its record is not JSON") from None
    return decode(kind, data, dec_hook)


def parse_int(text: str) -> float:
    """An integer of more than 64 bits is read as a float, so that a field of type int refuses it."""
    return number if -(2**63) <= (number := int(text)) < 2**64 else float(text)
