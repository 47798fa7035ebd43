"""The settings that come with a model, read so that none is misread or passed over."""

from __future__ import annotations

import fnmatch
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from shoal.errors import ShoalError

T = TypeVar("T")

MAX_COUNT = 2**31 - 1

_KINDS = {bool: "true or false", str: "text", list: "a list", dict: "an object"}


class ConfigReader:
    """Each method checks one key and notes that it is understood. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = {
            key.removeprefix(prefix): value
            for key, value in values.items()
            if key.startswith(prefix) and value is not None
        }
        self._prefix = prefix
        self._understood: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._read(key, default)
        if not isinstance(value, kind):
            raise self._wrong(key, f"it must be {_KINDS.get(kind, 'an array of numbers')}")
        return value

    def count(self, key: str, default: int | None = None, low: int = 1, high: int = MAX_COUNT) -> int:
        value = self._read(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self._wrong(key, f"it must be a whole number from {low} to {high}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._read(key, default)
        if type(value) not in (int, float) or not 1e-38 < value < 1e38:
            raise self._wrong(key, "it must be a positive number")
        return float(value)

    def choice(self, key: str, supported: Iterable[T], default: T | None = None) -> T:
        value, choices = self._read(key, default), list(supported)
        if not isinstance(value, str | int | float) or value not in choices:
            raise self._wrong(key, f"Shoal supports only {', '.join(map(repr, choices))}")
        return choices[choices.index(value)]

    def require(self, values: Mapping[str, object]) -> None:
        """Accept each of these keys only with the one value that is implemented."""
        for key, value in values.items():
            self.choice(key, [value], value)

    def refuse_others(self, harmless: Iterable[str] = ()) -> None:
        """Raise for a key that was not read and matches no pattern: it may change what the model computes."""
        others = self._values.keys() - self._understood
        for pattern in harmless:
            others -= set(fnmatch.filter(others, pattern))
        if others:
            raise self._wrong(
                min(others),
                "Shoal does not know that key, which may change what the model computes. "
                "If it does not, load a copy without it",
            )

    def _read(self, key: str, default: object) -> Any:
        self._understood.add(key)
        if key not in self._values and default is None:
            raise ShoalError(f"the key {self._prefix}{key} is missing")
        return self._values.get(key, default)

    def _wrong(self, key: str, requirement: str) -> ShoalError:
        return ShoalError(f"{self._prefix}{key} is {reprlib.repr(self._values.get(key))}, and {requirement}")
