"""Converting dataclasses and Structs to JSON and back, for saved files and mesh messages.

msgspec does the conversion and the type checks. The JSON text is left to the standard library, because
`msgspec.json` cannot keep the stored form: it writes infinity and NaN as null, and it rejects the lone
surrogates that Python uses for undecodable file names.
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

_STR_FOR_FLOAT_ERROR = re.compile(r"Expected `[^`]*float[^`]*`, got `str`")
_compact_json = json.JSONEncoder(separators=(",", ":")).encode


def encode_numpy_scalar(item: Any) -> Any:
    """Convert a NumPy scalar, which msgspec does not know, to Python's. This is the default `enc_hook`."""
    if not isinstance(item, np.number | np.bool_ | np.str_):
        raise ShoalError(f"a {type(item).__name__} cannot be stored")
    return item.item()


def encode(record: object) -> Any:
    """Return a record's stored form as lists and dicts.

    `msgspec.to_builtins` alone would leave tuples and non-finite floats in it, which the stored form lacks.
    """
    return json.loads(dumps(record))


def decode(cls: type[Record], data: Any, dec_hook: Callable[[type, Any], Any] | None = None) -> Record:
    """Build a `cls` from lists and dicts, checking every type. A field that has a default may be absent."""
    try:
        try:
            record = msgspec.convert(data, cls, dec_hook=dec_hook)
        except msgspec.ValidationError as error:
            if not _STR_FOR_FLOAT_ERROR.match(str(error)):
                raise
            # Only msgspec's lax mode reads the strings "inf" and "nan" as floats. It also accepts "1" as an
            # int, so it is tried only after the strict mode has met a string in a float field.
            record = msgspec.convert(data, cls, strict=False, dec_hook=dec_hook)
    except (msgspec.ValidationError, UnicodeError) as error:
        advice = ": a newer Shoal may have written it" * str(error).startswith("Object contains unknown")
        raise ShoalError(f"{error}{advice}") from None
    # msgspec rejects unknown fields only in its own Structs, so a dataclass's are checked here.
    if dataclasses.is_dataclass(record) and (unknown := data.keys() - record.__dataclass_fields__.keys()):
        raise ShoalError(f"the field {min(unknown)!r} is unknown: a newer Shoal may have written it")
    return record


def dumps(record: object, enc_hook: Callable[[Any], Any] = encode_numpy_scalar) -> str:
    """Serialise a record as JSON. Non-finite floats, which JSON lacks, become "inf", "-inf" and "nan".

    msgspec calls no hook for floats, so the text is parsed and written again if it has any of these.
    """
    text = _compact_json(msgspec.to_builtins(record, enc_hook=enc_hook))
    if "Infinity" in text or "NaN" in text:
        text = _compact_json(json.loads(text, parse_constant=lambda name: str(float(name))))
    return text


def loads(
    cls: type[Record], text: str | bytes | bytearray, dec_hook: Callable[[type, Any], Any] | None = None
) -> Record:
    """Parse JSON text into a `cls`, checking every type."""
    try:
        data = json.loads(text, parse_int=parse_int)
    except (ValueError, RecursionError):
        raise ShoalError("its record is not JSON") from None
    return decode(cls, data, dec_hook)


def parse_int(text: str) -> float:
    """Parse a JSON integer. One that exceeds 64 bits becomes a float, so that an `int` field rejects it.

    msgspec itself accepts an int of any size, unless each field is annotated with bounds.
    """
    return number if -(2**63) <= (number := int(text)) < 2**64 else float(text)
