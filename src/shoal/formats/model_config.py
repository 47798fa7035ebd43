"""Typed access to a model's configuration (config.json or GGUF metadata), which detects unknown keys."""

from __future__ import annotations

import fnmatch
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from shoal.errors import ShoalError

T = TypeVar("T")

MAX_COUNT = 2**31 - 1

_TYPE_DESCRIPTIONS = {bool: "true or false", str: "text", list: "a list", dict: "an object"}


class ConfigReader:
    """Typed access to the configuration keys that begin with `prefix`.

    Each getter validates one key and marks it as read. A key whose value is null counts as absent, and an
    absent key is an error unless the getter is given a default.
    """

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = {
            k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix) and v is not None
        }
        self._prefix = prefix
        self._read_keys: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._read(key, default)
        if not isinstance(value, kind):
            raise self._invalid(key, f"it must be {_TYPE_DESCRIPTIONS.get(kind, 'an array of numbers')}")
        return value

    def count(self, key: str, default: int | None = None, low: int = 1, high: int = MAX_COUNT) -> int:
        """Read an integer from `low` to `high` inclusive."""
        value = self._read(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self._invalid(key, f"it must be a whole number from {low} to {high}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        """Read a positive number that is within float32's range."""
        value = self._read(key, default)
        if type(value) not in (int, float) or not 1e-38 < value < 1e38:
            raise self._invalid(key, "it must be a positive number")
        return float(value)

    def choice(self, key: str, supported: Iterable[T], default: T | None = None) -> T:
        """Read a value that must equal one of `supported`, and return that element of `supported`."""
        value, choices = self._read(key, default), list(supported)
        if not isinstance(value, str | int | float) or value not in choices:
            raise self._invalid(key, f"Shoal supports only {', '.join(map(repr, choices))}")
        return choices[choices.index(value)]

    def require(self, values: Mapping[str, object]) -> None:
        """Check that each of these keys is absent or has the given value, the only one implemented."""
        for key, value in values.items():
            self.choice(key, [value], value)

    def reject_unknown_keys(self, ignored: Iterable[str] = ()) -> None:
        """Raise for a key that no getter has read and that matches no glob pattern in `ignored`.

        An unknown key may change what the model computes.
        """
        unknown = self._values.keys() - self._read_keys
        for pattern in ignored:
            unknown -= set(fnmatch.filter(unknown, pattern))
        if unknown:
            raise self._invalid(
                min(unknown),
                "Shoal does not know that key, which may change what the model computes. "
                "If it does not, load a copy without it",
            )

    def _read(self, key: str, default: object) -> Any:
        self._read_keys.add(key)
        if key not in self._values and default is None:
            raise ShoalError(f"the key {self._prefix}{key} is missing")
        return self._values.get(key, default)

    def _invalid(self, key: str, requirement: str) -> ShoalError:
        return ShoalError(f"{self._prefix}{key} is {reprlib.repr(self._values.get(key))}, and {requirement}")
