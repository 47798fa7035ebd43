"""Machines that a JSON file describes. An entry has the form in which `shoal calibrate --json` prints one."""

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
from shoal.formats import records
from shoal.formats.files import PathLike, as_text, error_context, map_file
from shoal.plan.cost.hardware import MAX_MACHINES, Cluster, DeviceProfile, LinkProfile, Machine

MAX_FILE_BYTES = 16 << 20

_SIZE = re.compile(r"\s*(\d{1,19}(?:\.\d{1,2})?)\s*(?:([kmgt])(i?))?b\s*", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?", re.IGNORECASE)
_TEXT_KEYS = ("name", "device", "host", "description")
_LEAST_PLAIN_BYTES = 1 << 12
"""A smaller number was surely meant as gigabytes."""
_MACHINE_KEYS = ("name", "memory", "device", "host", "cores", "teams", "count", "link")


def read_machines(path: PathLike) -> Cluster:
    with error_context(f"cannot read the machines in {as_text(path)}"):
        if len(data := map_file(path)) > MAX_FILE_BYTES:
            raise ShoalError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        try:
            document = json.loads(
                bytes(data), object_pairs_hook=_object, parse_float=_number, parse_int=records.parse_int
            )
        except (ValueError, RecursionError) as error:
            raise ShoalError(f"it is not valid JSON: {error}") from None
        return _cluster({"machines": document} if isinstance(document, list) else document)


def describe(machine: Machine) -> dict[str, Any]:
    """The entry that reads back as this machine."""
    figures = {key: x for key, x in records.encode(machine.device).items() if key != "name"}
    return {"name": machine.name, "memory": machine.memory, "device": machine.device.name} | figures


def _cluster(document: Any) -> Cluster:
    _check_keys(document, ("machines", "link", "links"))
    if not isinstance(entries := document.get("machines"), list) or not entries:
        raise ShoalError("it needs a list of one or more machines, under the key 'machines'")
    with error_context("link"):
        usual = _link(document["link"]) if "link" in document else None
    machines: list[Machine] = []
    ports: list[LinkProfile | None] = []
    for number, entry in enumerate(entries, 1):
        with error_context(f"machine {number}"):
            machines += (copies := _machines(entry, len(machines)))
            with error_context("link"):
                ports += [_link(entry["link"]) if "link" in entry else usual] * len(copies)
    ranks = {machine.name: rank for rank, machine in enumerate(machines)}
    if repeated := [x.name for rank, x in enumerate(machines) if ranks[x.name] != rank]:
        raise ShoalError(f"two machines are called {repeated[0]!r}")
    pairs = itertools.combinations(range(len(machines)), 2)
    links = {(a, b): link for a, b in pairs if (link := _between(ports[a], ports[b]))}
    links |= _named_links(document.get("links", []), ranks)
    if strays := [x.name for rank, x in enumerate(machines) if rank and (0, rank) not in links]:
        raise ShoalError(f"nothing links {strays[0]!r} to {machines[0].name!r}: give it or the file a 'link'")
    return Cluster(tuple(machines), links)


def _machines(entry: Any, first_rank: int) -> list[Machine]:
    _check_keys(entry, [*_MACHINE_KEYS, *(field.name for field in dataclasses.fields(DeviceProfile))])
    figures = {key: x for key, x in entry.items() if key not in _MACHINE_KEYS}
    with error_context("device"):
        device_name = records.decode(str, entry.get("device", "cpu"))
    device = records.decode(DeviceProfile, {"name": device_name, "calibration": "default"} | figures)
    own = {key: entry[key] for key in ("name", "host", "cores", "teams") if key in entry}
    given = {"name": f"rank {first_rank}", "memory": _bytes(entry.get("memory"))} | own
    machine = records.decode(Machine, given | {"device": records.encode(device)})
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
            pair = sorted(_rank_of(name, ranks) for name in ends)
            if (pair[0], pair[1]) in links:
                raise ShoalError(f"an earlier one is also between {reprlib.repr(ends)}")
            links[pair[0], pair[1]] = link
    return links


def _rank_of(name: Any, ranks: dict[str, int]) -> int:
    if not isinstance(name, str) or name.strip() not in ranks:
        raise ShoalError(f"no machine is called {reprlib.repr(name)}: there are {reprlib.repr(list(ranks))}")
    return ranks[name.strip()]


def _link(entry: Any, *others: str) -> LinkProfile:
    _check_keys(entry, [*others, *(field.name for field in dataclasses.fields(LinkProfile))])
    return records.decode(
        LinkProfile, {"calibration": "default"} | {k: x for k, x in entry.items() if k not in others}
    )


def _between(a: LinkProfile | None, b: LinkProfile | None) -> LinkProfile | None:
    """The worse of what each machine's own link gives."""
    if not a or not b or a is b:
        return a or b
    both = a.then(b)
    return (
        both
        if both in (a, b)
        else dataclasses.replace(both, latency_seconds=max(a.latency_seconds, b.latency_seconds))
    )


def _bytes(memory: Any) -> int:
    if isinstance(memory, str) and (found := _SIZE.fullmatch(memory)):
        power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
        memory = min(int(float(found[1]) * (1024 if found[3] else 1000) ** power), 2**63 - 1)
    elif type(memory) is not int or not _LEAST_PLAIN_BYTES <= memory < 2**63:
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


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A null counts as absent, spaces around text do not count, and a number may stand in quotes."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ShoalError(f"the key {reprlib.repr(key)} stands twice in one object")
        if isinstance(value, str):
            value = value.strip()
            value = _number(value) if key not in _TEXT_KEYS and _NUMBER.fullmatch(value) else value
        found[key] = value
    return {key: value for key, value in found.items() if value is not None}


def _number(text: str) -> float:
    """JSON has one kind of number, so 8.0 will do for a count, and 16e9 for bytes."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**63 else number
