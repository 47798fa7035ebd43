"""Reads a cluster file, which lists machines in JSON, in the form that `shoal calibrate --json` prints."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import json
import re
import reprlib
from collections.abc import Collection
from typing import Any

from shoal.errors import ShoalError
from shoal.formats import json_structs
from shoal.formats.file_io import PathLike, error_context, map_file, path_str
from shoal.plan.cost.hardware import MAX_MACHINES, Cluster, DeviceProfile, LinkProfile, Machine

MAX_FILE_BYTES = 16 << 20

_SIZE = re.compile(r"\s*(\d{1,19}(?:\.\d{1,2})?)\s*(?:([kmgt])(i?))?b\s*", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?", re.IGNORECASE)
_TEXT_KEYS = ("name", "device", "host", "description")
_MIN_PLAIN_BYTES = 1 << 12
"""A memory size below this with no unit is refused, since its author surely meant gigabytes."""
_MACHINE_KEYS = ("name", "memory", "device", "host", "cores", "teams", "count", "link")


def read_machines(path: PathLike) -> Cluster:
    with error_context(f"cannot read the machines in {path_str(path)}"):
        if len(data := map_file(path)) > MAX_FILE_BYTES:
            raise ShoalError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        try:
            document = json.loads(
                bytes(data),
                object_pairs_hook=_parse_object,
                parse_float=_parse_number,
                parse_int=json_structs.parse_int,
            )
        except (ValueError, RecursionError) as error:
            raise ShoalError(f"it is not valid JSON: {error}") from None
        return _cluster({"machines": document} if isinstance(document, list) else document)


def describe(machine: Machine) -> dict[str, Any]:
    """The entry for a machine in a cluster file, which `read_machines` reads back as the same machine."""
    profile = {key: x for key, x in json_structs.encode(machine.device).items() if key != "name"}
    return {"name": machine.name, "memory": machine.memory, "device": machine.device.name} | profile


def _cluster(document: Any) -> Cluster:
    _check_keys(document, ("machines", "link", "links"))
    if not isinstance(entries := document.get("machines"), list) or not entries:
        raise ShoalError("it needs a list of one or more machines, under the key 'machines'")
    with error_context("link"):
        default_link = _link(document["link"]) if "link" in document else None
    machines: list[Machine] = []
    uplinks: list[LinkProfile | None] = []
    for number, entry in enumerate(entries, 1):
        with error_context(f"machine {number}"):
            machines += (copies := _machines(entry, len(machines)))
            with error_context("link"):
                uplinks += [_link(entry["link"]) if "link" in entry else default_link] * len(copies)
    ranks = {machine.name: rank for rank, machine in enumerate(machines)}
    if repeated := [x.name for rank, x in enumerate(machines) if ranks[x.name] != rank]:
        raise ShoalError(f"two machines are called {repeated[0]!r}")
    pairs = itertools.combinations(range(len(machines)), 2)
    links = {(a, b): link for a, b in pairs if (link := _slower_link(uplinks[a], uplinks[b]))}
    links |= _named_links(document.get("links", []), ranks)
    if unlinked := [x.name for rank, x in enumerate(machines) if rank and (0, rank) not in links]:
        raise ShoalError(
            f"nothing links {unlinked[0]!r} to {machines[0].name!r}: give it or the file a 'link'"
        )
    return Cluster(tuple(machines), links)


def _machines(entry: Any, first_rank: int) -> list[Machine]:
    """The machines that one entry describes, which are several if it has a `count`."""
    _check_keys(entry, [*_MACHINE_KEYS, *DeviceProfile.__annotations__])
    profile = {key: x for key, x in entry.items() if key not in _MACHINE_KEYS}
    with error_context("device"):
        device_name = json_structs.decode(str, entry.get("device", "cpu"))
    device = json_structs.decode(DeviceProfile, {"name": device_name, "calibration": "default"} | profile)
    optional = {key: entry[key] for key in ("name", "host", "cores", "teams") if key in entry}
    fields = {"name": f"rank {first_rank}", "memory": parse_memory(entry.get("memory"))} | optional
    machine = json_structs.decode(Machine, fields | {"device": json_structs.encode(device)})
    if type(count := entry.get("count", 1)) is not int or not 1 <= count <= MAX_MACHINES - first_rank:
        raise ShoalError(f"count is {reprlib.repr(count)}, and a file has from 1 to {MAX_MACHINES} machines")
    if count == 1:
        return [machine]
    names = (f"{machine.name} {n + 1}" if "name" in entry else f"rank {first_rank + n}" for n in range(count))
    return [dataclasses.replace(machine, name=name) for name in names]


def _named_links(entries: Any, ranks: dict[str, int]) -> dict[tuple[int, int], LinkProfile]:
    if not isinstance(entries, list):
        raise ShoalError(f"links must be a list, and it is {reprlib.repr(entries)}")
    links = {}
    for number, entry in enumerate(entries, 1):
        with error_context(f"link {number}"):
            link, ends = _link(entry, "between"), entry.get("between")
            if not (isinstance(ends, list) and len(ends) == 2 and ends[0] != ends[1]):
                raise ShoalError(f"between must name two machines, and it is {reprlib.repr(ends)}")
            a, b = sorted(_rank_of(name, ranks) for name in ends)
            if (a, b) in links:
                raise ShoalError(f"an earlier link is also between {reprlib.repr(ends)}")
            links[a, b] = link
    return links


def _rank_of(name: Any, ranks: dict[str, int]) -> int:
    if not isinstance(name, str) or name.strip() not in ranks:
        raise ShoalError(f"no machine is called {reprlib.repr(name)}: there are {reprlib.repr(list(ranks))}")
    return ranks[name.strip()]


def _link(entry: Any, *others: str) -> LinkProfile:
    _check_keys(entry, [*others, *LinkProfile.__annotations__])
    fields = {key: x for key, x in entry.items() if key not in others}
    return json_structs.decode(LinkProfile, {"calibration": "default"} | fields)


def _slower_link(a: LinkProfile | None, b: LinkProfile | None) -> LinkProfile | None:
    """The link between two machines, which has the worse latency and bandwidth of their own two links."""
    if not a or not b or a is b:
        return a or b
    if (both := a.followed_by(b)) in (a, b):  # an invalid profile is passed on unchanged, to be reported
        return both
    return dataclasses.replace(both, latency_seconds=max(a.latency_seconds, b.latency_seconds))


def parse_memory(memory: Any) -> int:
    if isinstance(memory, str) and (match := _SIZE.fullmatch(memory)):
        power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
        memory = min(int(float(match[1]) * (1024 if match[3] else 1000) ** power), 2**63 - 1)
    elif type(memory) is not int or not _MIN_PLAIN_BYTES <= memory < 2**63:
        problem = "missing" if memory is None else reprlib.repr(memory)
        raise ShoalError(f'memory is {problem}: write it with its unit, as in "16 GiB", or in bytes')
    return int(memory)


def _check_keys(entry: Any, known: Collection[str]) -> None:
    if not isinstance(entry, dict):
        raise ShoalError(f"expected an object in braces, and found {reprlib.repr(entry)}")
    if unknown := [key for key in entry if key not in known]:
        close = difflib.get_close_matches(unknown[0][:64], known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(dict.fromkeys(known))}"
        raise ShoalError(f"the key {reprlib.repr(unknown[0])} is unknown: {hint}")


def _parse_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object leniently: drop nulls, strip spaces around text, and accept numbers in quotes."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ShoalError(f"the key {reprlib.repr(key)} appears twice in one object")
        if isinstance(value, str):
            value = value.strip()
            value = _parse_number(value) if key not in _TEXT_KEYS and _NUMBER.fullmatch(value) else value
        fields[key] = value
    return {key: value for key, value in fields.items() if value is not None}


def _parse_number(text: str) -> float:
    """Parse a number, as an int if it is whole, so that 8.0 is valid for a count and 16e9 for bytes."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**63 else number
