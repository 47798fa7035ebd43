"""Typed access to a model's configuration (config.json or GGUF metadata), which detects unknown keys."""

from __future__ import annotations

import fnmatch
import reprlib
import textwrap
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from shoal.errors import ShoalError

T = TypeVar("T")

MAX_COUNT = 2**31 - 1
_MAX_LISTED_CHARACTERS = 1000

_TYPE_DESCRIPTIONS = {bool: "true or false", str: "text", list: "a list", dict: "an object"}


class ConfigReader:
    """Typed access to the configuration keys that begin with `prefix`.

    Each getter validates one key and marks it as read. A key whose value is null counts as absent, and an
    absent key is an error unless the getter is given a default.
    """

    def __init__(
        self, values: Mapping[str, Any], prefix: str = "", aliases: Mapping[str, str] | None = None
    ) -> None:
        """`aliases` maps the name by which a key is asked for to the name under which it is stored."""
        self._values = {
            k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix) and v is not None
        }
        self._prefix, self._aliases = prefix, aliases or {}
        self._unread = set(self._values)
        self._unsupported: list[str] = []
        self._sections: list[ConfigReader] = []
        self.read_values: dict[str, Any] = {}
        """What each key was last read as, by the name that it was asked for. Defaults are included."""

    def __contains__(self, key: str) -> bool:
        return self._aliases.get(key, key) in self._values

    def section(self, key: str) -> ConfigReader:
        """A reader for the object under `key`, which may be absent. `finish` covers its keys too."""
        prefix = f"{self._stored(key)}."
        self._sections.append(
            ConfigReader({prefix + k: v for k, v in self.get(key, dict, {}).items()}, prefix)
        )
        return self._sections[-1]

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
        self.read_values[key] = float(value)
        return float(value)

    def choice(self, key: str, supported: Iterable[T], default: T | None = None) -> T:
        """Read a value that must equal one of `supported`, and return that element of `supported`."""
        value, choices = self._read(key, default), list(supported)
        if not isinstance(value, str | int | float) or value not in choices:
            raise self._invalid(key, f"Shoal supports only {', '.join(map(repr, choices))}")
        return choices[choices.index(value)]

    def feature(self, key: str, supported: Iterable[T], default: T) -> T:
        """Like `choice`, but an unsupported value gives `default` for now, and `finish` reports it."""
        try:
            return self.choice(key, supported, default)
        except ShoalError as error:
            self._unsupported.append(str(error))
            return default

    def require(self, values: Mapping[str, object]) -> None:
        """Check that each of these keys is absent or has the given value, the only one implemented."""
        for key, value in values.items():
            self.feature(key, [value], value)

    def ignore(self, *keys: str) -> None:
        """Mark keys as known to have no effect."""
        self._unread -= {self._aliases.get(key, key) for key in keys}

    def is_unread(self, key: str) -> bool:
        return key in self._unread

    def finish(self, ignored: Iterable[str] = ()) -> None:
        """Raise one error for all the unsupported features, or else give one warning for all unknown keys.

        A key is unknown if no getter has read it and it matches no glob pattern in `ignored`.
        """
        readers = [self]
        for reader in readers:
            readers += reader._sections
        if unsupported := [problem for reader in readers for problem in reader._unsupported]:
            raise ShoalError("; ".join(dict.fromkeys(unsupported)))
        for pattern in ignored:
            self.ignore(*fnmatch.filter(self._unread, pattern))
        if unknown := sorted(reader._prefix + key for reader in readers for key in reader._unread):
            listed = textwrap.shorten(", ".join(map(repr, unknown)), _MAX_LISTED_CHARACTERS)
            warnings.warn(
                f"the model's configuration has unknown keys, which are ignored: {listed}", stacklevel=1
            )

    def _read(self, key: str, default: object) -> Any:
        self.ignore(key)
        if key not in self and default is None:
            raise ShoalError(f"the key {self._stored(key)} is missing")
        self.read_values[key] = self._values.get(self._aliases.get(key, key), default)
        return self.read_values[key]

    def _stored(self, key: str) -> str:
        """A key's full name in the file."""
        return self._prefix + self._aliases.get(key, key)

    def _invalid(self, key: str, requirement: str) -> ShoalError:
        value = reprlib.repr(self._values.get(self._aliases.get(key, key)))
        return ShoalError(f"{self._stored(key)} is {value}, and {requirement}")
