"""A browser's tab as a WebAssembly host. `page/worker.js` is the other end.

A message is the length of a JSON record, the record, and then bytes. Some are asked, and have a reply.
The rest are commands.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import struct
import weakref
from dataclasses import dataclass

from shoal.backends.wasm.host import MAX_MEMORY, Instance, WasmHost
from shoal.backends.wasm.module import STACK_TOP
from shoal.errors import ShoalError
from shoal.mesh.browser.connection import TabConnection, parse
from shoal.system import format_bytes
from shoal.terminal import Say, plain

_BLOCK = 4 << 20
"""Weights go in blocks, which a tab keeps by their digests. It never holds a second copy of more than one."""
_LEAST_KEPT = 16 << 10
"""Fewer bytes are quicker to send than to ask about."""
_LENGTH = struct.Struct("<I")


@dataclass
class Reply:
    error: str | None = None
    found: bool = False
    seconds: float = 0.0


class Tab(WasmHost):
    def __init__(self, line: TabConnection, memory: int, say: Say) -> None:
        self._line, self.memory, self.say = line, max(min(memory, MAX_MEMORY), 0), say
        self._numbers = itertools.count()
        self._sizes: dict[int, int] = {}
        self._dropped: list[int] = []

    def instantiate(self, name: str, module: bytes, memory: int, weight_bytes: int) -> Instance:
        number = next(self._numbers)
        self.reserve(number, memory, "holding the weights and state")
        instance = _Instance(self, number, weight_bytes)
        weakref.finalize(instance, self._dropped.append, number)
        self.ask("open", number, module, name=name, memory=memory, stack=STACK_TOP, weights=weight_bytes)
        return instance

    def require_memory(self, size: int, purpose: str) -> None:
        if size > self.memory:
            raise ShoalError(
                f"{purpose} needs {format_bytes(size)} of memory, "
                f"and this browser has {format_bytes(self.memory)}"
            )

    def reserve(self, number: int, memory: int, purpose: str) -> None:
        """Let an instance grow to this size, if there is room beside the others."""
        while self._dropped:
            del self._sizes[dropped := self._dropped.pop()]
            self.command("close", dropped)
        if memory > (held := self._sizes.get(number, 0)):
            self.require_memory(sum(self._sizes.values()) - held + memory, purpose)
            self._sizes[number] = memory

    def command(self, verb: str, number: int, data: bytes | memoryview = b"", **fields: object) -> None:
        self._line.send(_message({"verb": verb, "id": number, **fields}, data))

    def ask(
        self, verb: str, number: int | None, data: bytes = b"", size: int = 0, **fields: object
    ) -> tuple[Reply, bytearray]:
        """The reply, and the `size` bytes that come with it."""
        message = self._line.exchange(
            _message({"verb": verb, "id": number, "size": size, **fields}, data), size
        )
        end = _LENGTH.size + int.from_bytes(message[: _LENGTH.size], "little")
        reply = parse(Reply, message[_LENGTH.size : end])
        if reply.error is not None:
            raise ShoalError(f"the browser failed: {plain(reply.error)}")
        if len(message) != end + size:
            raise ShoalError("the browser's message is malformed: it has the wrong size")
        return reply, message[end:]


class _Instance(Instance):
    def __init__(self, tab: Tab, number: int, weight_bytes: int) -> None:
        self._tab, self._number, self._weight_bytes = tab, number, weight_bytes
        self._written = self._downloaded = 0

    def write(self, address: int, data: memoryview) -> None:
        for start in range(0, data.nbytes, _BLOCK):
            self._tab.command("write", self._number, data[start : start + _BLOCK], at=address + start)

    def write_weight(self, address: int, data: memoryview) -> None:
        tab = self._tab
        for start in range(0, data.nbytes, _BLOCK):
            block, at = data[start : start + _BLOCK], address + start
            digest = hashlib.sha256(block).hexdigest() if block.nbytes >= _LEAST_KEPT else None
            if not (digest and tab.ask("recall", self._number, at=at, digest=digest)[0].found):
                tab.command("weight", self._number, block, at=at, digest=digest)
                self._downloaded += block.nbytes
        self._written += data.nbytes
        if self._written == self._weight_bytes >= _LEAST_KEPT:
            held, downloaded = map(format_bytes, (self._written, self._downloaded))
            tab.say(f"holds {held} of weights, and downloaded {downloaded}")

    def read(self, address: int, size: int) -> bytearray:
        return self._tab.ask("read", self._number, size=size, at=address)[1]

    def run(self, memory: int, address: int, data: bytes, size: int) -> tuple[bytearray, float]:
        self._tab.reserve(self._number, memory, "a run with these inputs")
        reply, results = self._tab.ask("run", self._number, data, size, at=address, memory=memory)
        return results, reply.seconds


def _message(record: dict[str, object], data: bytes | memoryview) -> bytes:
    text = json.dumps(record).encode()
    return b"".join([_LENGTH.pack(len(text)), text, data])
