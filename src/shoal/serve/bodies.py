"""Reads a request's JSON body within limits, and refuses the options that the server cannot honour."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeAlias, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from shoal.serve.errors import ApiError, unsupported

MAX_BODY_BYTES = 8 << 20
MAX_NESTING = 128
BODY_TIMEOUT_SECONDS = 60.0

Json: TypeAlias = dict[str, Any]
TextInputs: TypeAlias = str | list[str | int | list[int]]
"""A text or its token ids, or a list of either."""


class Body(msgspec.Struct, kw_only=True):
    """A request, whose fields are the options that the server honours. Any `model` is accepted."""

    ignored: ClassVar[Collection[str]] = {"user", "metadata"}
    """The further fields that are accepted with any value, because they do not change the result."""
    neutral: ClassVar[Mapping[str, Any]] = {}
    """The options that are not implemented, each with the one value that asks for nothing."""

    model: str = ""


BodyT = TypeVar("BodyT", bound=Body)


async def read_body(request: Request) -> bytearray:
    data = bytearray()
    _check_size(int(request.headers.get("content-length", 0)))
    if request.headers.get("content-encoding", "identity") != "identity":
        raise ApiError("a compressed body is not supported: send it without Content-Encoding", 415)
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                data += chunk
                _check_size(len(data))
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {BODY_TIMEOUT_SECONDS:g} seconds", 408) from None
    return data


def parse_body(data: bytearray, kind: type[BodyT]) -> BodyT:
    """Decode and validate a body. A field that is null counts as absent."""
    fields = {name: value for name, value in _decode(data).items() if value is not None}
    for name, value in fields.items():
        if name in kind.__struct_fields__ or name in kind.ignored:
            continue
        if name not in kind.neutral:
            raise unsupported(name[:100])
        if value != kind.neutral[name]:
            raise unsupported(name, f"leave it out, or give {json_text(kind.neutral[name])}")
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).rpartition(" - at ")
        place = re.search(r"\$\.([^`]+)", path) if problem else None
        raise ApiError(
            f"{place[1]}: {problem}" if place else str(error), param=place[1] if place else None
        ) from None


def text_inputs(name: str, value: TextInputs) -> list[str | list[int]]:
    """The field `name` as a list of inputs, each of which is a text or token ids."""
    if isinstance(value, str):
        return [value]
    if not value:
        raise ApiError(f"{name} is an empty list", param=name)
    ids, inputs = [x for x in value if isinstance(x, int)], [x for x in value if not isinstance(x, int)]
    if ids and inputs:
        raise ApiError(f"{name} mixes token ids with texts or lists", param=name)
    return inputs or [ids]


def json_text(value: object) -> str:
    """JSON as chat templates write it, on one line with a space after each comma and colon."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB", 413)


def _decode(data: bytearray) -> Json:
    too_deep = f"the body is nested deeper than the limit of {MAX_NESTING} levels"
    try:
        fields = msgspec.json.decode(data, type=Json)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"the body is not a JSON object: {error}") from None
    except RecursionError:
        raise ApiError(too_deep) from None
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        children = (child for each in level for child in (each.values() if type(each) is dict else each))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return fields
    raise ApiError(too_deep)
