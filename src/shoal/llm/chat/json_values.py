"""Copies a caller's messages, tools and schemas into plain built-in values, within a limit on nesting."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from shoal.errors import ShoalError

MAX_NESTING = 50


def plain(value: Any, field: str, depth: int = 0) -> Any:
    """A deep copy of a value in built-in types, so that a template cannot reach the caller's objects.

    Errors call the value `field`.
    """
    if depth > MAX_NESTING:
        raise ShoalError(f"{field}: values nest deeper than the limit of {MAX_NESTING}")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # for a string enum this gives the value, and `str` would give the name
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping):
        return {plain(key, field, depth + 1): plain(item, field, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(item, field, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic):
        return plain(value.item(), field, depth + 1)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain({x.name: getattr(value, x.name) for x in dataclasses.fields(value)}, field, depth)
    if hasattr(value, "model_dump") and not isinstance(value, type):  # a Pydantic model, as OpenAI's are
        return plain(value.model_dump(), field, depth + 1)
    raise ShoalError(f"{field} must be made of JSON objects and values, and holds a {type(value).__name__}")


def member(parent: Any, key: str, kind: type, field: str, default: Any = ...) -> Any:
    """`parent[key]`, which must be a `kind`. With a `default` it may be absent or null.

    Errors call the parent `field`.
    """
    if not isinstance(parent, dict):
        raise ShoalError(f"{field} must be an object, and it is {brief(parent)}")
    if (value := parent.get(key)) is None and default is not ...:
        return default
    if not isinstance(value, kind):
        expected = {str: "text", dict: "an object", list: "a list", bool: "true or false"}[kind]
        raise ShoalError(f"{field}.{key} must be {expected}, and it is {brief(value)}")
    return value


def brief(value: object) -> str:
    """A value as an error message shows it."""
    text = "missing" if value is None else repr(value[:60]) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
