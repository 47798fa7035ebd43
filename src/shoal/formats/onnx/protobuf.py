"""Protobuf's wire format, read in place: bytes and packed numbers stay views of the file."""

from __future__ import annotations

import struct
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.system import require_memory

MAX_DEPTH = 100
MAX_FIELDS = 2**23

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_WIRE_TYPES = {
    "integer": _VARINT,
    "float": _FIXED32,
    "varints": _VARINT,
    "fixed32s": _FIXED32,
    "fixed64s": _FIXED64,
}
_BULK_KINDS = ("varints", "fixed32s", "fixed64s")


class Field(NamedTuple):
    number: int
    kind: str
    default: Any
    name: str = ""


def field(number: int, kind: str, default: Any = None) -> Any:
    """Declare a field, which a default of `()` makes repeated.

    The kind is `integer`, `float`, `text`, `bytes` or the name of a Message. The bulk kinds `varints`,
    `fixed32s` and `fixed64s` give the encoded elements end to end, whether or not the file packs them.
    """
    return Field(number, kind, default)


class Message:
    """A subclass declares the fields that it wants, and the reader skips the rest.

    Where a field occurs several times, lists are joined, messages are merged, and the last scalar wins.
    """

    fields: ClassVar[dict[int, Field]]
    is_oneof: ClassVar[bool] = False
    """Whether the fields are the members of one `oneof`, so that setting one clears the others."""
    by_name: ClassVar[dict[str, type[Message]]] = {}

    def __init_subclass__(cls) -> None:
        Message.by_name[cls.__name__] = cls
        declared = [each._replace(name=name) for name, each in vars(cls).items() if isinstance(each, Field)]
        cls.fields = {each.number: each for each in declared}
        for each in declared:
            setattr(cls, each.name, each.default)


AnyMessage = TypeVar("AnyMessage", bound=Message)


def decode(schema: type[AnyMessage], data: memoryview) -> AnyMessage:
    try:
        return _Reader(data).message(schema(), 0, len(data), 0)
    except IndexError:
        raise ShoalError("the file is cut short") from None
    except UnicodeDecodeError:
        raise ShoalError("the file is corrupt: a name is not UTF-8") from None


def decode_varints(data: memoryview) -> Array:
    """The contents of a `varints` field, as uint64."""
    require_memory(len(data) * 48, "a list of integers")
    octets = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(octets < 0x80)
    lengths = np.diff(ends, prepend=-1)
    if lengths.sum() != len(octets) or lengths.max(initial=0) > 10:
        raise ShoalError("the file is corrupt: a list of integers is malformed")
    numbers = octets[ends].astype(np.uint64)
    for back in range(1, lengths.max(initial=0)):
        longer = lengths > back
        numbers[longer] = numbers[longer] << 7 | octets[ends[longer] - back] & 0x7F
    return numbers


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.fields_left = MAX_FIELDS

    def message(self, message: AnyMessage, position: int, end: int, depth: int) -> AnyMessage:
        """Merge the fields from `position` to `end` into `message`."""
        if depth > MAX_DEPTH:
            raise ShoalError(f"its messages nest more than {MAX_DEPTH} deep")
        data, fields = self.data, message.fields
        while position < end:
            self.spend(1)
            key, start = self.varint(position)
            wire_type, number = key & 7, 0
            if wire_type == _DELIMITED:
                length, start = self.varint(start)
                position = start + length
            elif wire_type == _VARINT:
                number, position = self.varint(start)
            elif wire_type in (_FIXED32, _FIXED64):
                position = start + (4 if wire_type == _FIXED32 else 8)
            else:
                raise _corrupt(position)
            if position > end and not depth:
                raise ShoalError(f"the file is cut short: it has {end} bytes of at least {position}")
            if position > end or key < 8:
                raise _corrupt(start)
            if (wanted := fields.get(key >> 3)) is None:
                continue
            _, kind, default, name = wanted
            value: Any
            if kind in _BULK_KINDS and wire_type in (_DELIMITED, _WIRE_TYPES[kind]):
                value = _joined(getattr(message, name), data[start:position])
            elif wire_type != _WIRE_TYPES.get(kind, _DELIMITED):
                if wire_type != _DELIMITED or default != ():
                    raise _corrupt(start)
                vars(message).setdefault(name, []).extend(self.packed(kind, start, position))
                continue
            elif kind == "text":
                value = str(data[start:position], "utf-8")
            elif kind == "integer":
                value = (number + 2**63) % 2**64 - 2**63
            elif kind == "float":
                (value,) = struct.unpack_from("<f", data, start)
            elif kind == "bytes":
                value = data[start:position]
            else:
                earlier = getattr(message, name) if default is None else None
                value = self.message(earlier or Message.by_name[kind](), start, position, depth + 1)
            if message.is_oneof:
                vars(message).clear()
            if default == ():
                vars(message).setdefault(name, []).append(value)
            else:
                setattr(message, name, value)
        return message

    def packed(self, kind: str, start: int, end: int) -> Any:
        self.spend(end - start)
        if kind == "integer":
            return decode_varints(self.data[start:end]).view(np.int64).tolist()
        if (end - start) % 4:
            raise _corrupt(start)
        return struct.unpack_from(f"<{(end - start) // 4}f", self.data, start)

    def varint(self, position: int) -> tuple[int, int]:
        """The number at `position`, and the position after it."""
        if (number := self.data[position]) < 0x80:
            return number, position + 1
        number &= 0x7F
        for index in range(1, 10):
            octet = self.data[position + index]
            number |= (octet & 0x7F) << 7 * index
            if octet < 0x80:
                return number, position + index + 1
        raise _corrupt(position)

    def spend(self, fields: int) -> None:
        self.fields_left -= fields
        if self.fields_left < 0:
            raise ShoalError(f"it has more than {MAX_FIELDS} fields")


def _joined(earlier: memoryview | bytearray | None, more: memoryview) -> memoryview | bytearray:
    if earlier is None:
        return more
    joined = earlier if isinstance(earlier, bytearray) else bytearray(earlier)
    joined += more
    return joined


def _corrupt(position: int) -> ShoalError:
    return ShoalError(f"the file is corrupt at byte {position}")
