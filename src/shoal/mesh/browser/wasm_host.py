"""A browser tab as the host of WebAssembly modules, by RPC to `page/worker.js`.

A message is the length of a JSON header, the header, and a binary payload. A request gets a reply, and a
command does not.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import struct
import weakref
from dataclasses import dataclass

from shoal.backends.wasm.module import STACK_TOP
from shoal.backends.wasm.wasm_runtime import MAX_MEMORY, Instance, WasmHost
from shoal.errors import ShoalError
from shoal.mesh.browser.connection import TabConnection, parse_record
from shoal.system import format_bytes
from shoal.terminal import LogFn, escape

_BLOCK_BYTES = 4 << 20
"""Weights are sent and cached in blocks of this size, so a tab never holds a second copy of more than one."""
_MIN_CACHED_BYTES = 16 << 10
"""Smaller blocks bypass the tab's weight cache, since sending them is quicker than a look-up."""
_LENGTH = struct.Struct("<I")


@dataclass
class TabReply:
    """The JSON header of a tab's reply.

    `found` answers a cache look-up, and `seconds` is the time of a run.
    """

    error: str | None = None
    found: bool = False
    seconds: float = 0.0


class Tab(WasmHost):
    """A `WasmHost` whose module instances live in a browser tab, within that tab's memory budget."""

    def __init__(self, connection: TabConnection, memory: int, log: LogFn) -> None:
        self._connection, self.memory, self.log = connection, max(min(memory, MAX_MEMORY), 0), log
        self._handles = itertools.count()
        self._sizes: dict[int, int] = {}
        self._dropped: list[int] = []

    def instantiate(self, name: str, module: bytes, memory: int, weight_bytes: int) -> Instance:
        handle = next(self._handles)
        self.reserve(handle, memory, "holding the weights and state")
        instance = _TabInstance(self, handle, weight_bytes)
        weakref.finalize(instance, self._dropped.append, handle)
        self.request("open", handle, module, name=name, memory=memory, stack=STACK_TOP, total=weight_bytes)
        return instance

    def require_memory(self, size: int, purpose: str) -> None:
        if size > self.memory:
            needed, available = format_bytes(size), format_bytes(self.memory)
            raise ShoalError(f"{purpose} needs {needed} of memory, and this browser has {available}")

    def reserve(self, handle: int, memory: int, purpose: str) -> None:
        """Account for an instance growing to `memory` bytes, and raise if the tab's budget cannot hold it.

        Instances that Python has dropped are freed in the tab first.
        """
        while self._dropped:
            del self._sizes[dropped := self._dropped.pop()]
            self.command("close", dropped)
        if memory > (current := self._sizes.get(handle, 0)):
            self.require_memory(sum(self._sizes.values()) - current + memory, purpose)
            self._sizes[handle] = memory

    def command(self, method: str, handle: int, data: bytes | memoryview = b"", **fields: object) -> None:
        """Send the tab a command, which has no reply."""
        self._connection.send(_encode({"method": method, "id": handle, **fields}, data))

    def request(
        self, method: str, handle: int | None, data: bytes = b"", size: int = 0, **fields: object
    ) -> tuple[TabReply, bytearray]:
        """Send the tab a request, and return its reply's header and its payload of `size` bytes."""
        header = {"method": method, "id": handle, "size": size, **fields}
        message = self._connection.exchange(_encode(header, data), size)
        end = _LENGTH.size + int.from_bytes(message[: _LENGTH.size], "little")
        reply = parse_record(TabReply, message[_LENGTH.size : end])
        if reply.error is not None:
            raise ShoalError(f"the browser failed: {escape(reply.error)}")
        if len(message) != end + size:
            raise ShoalError("the browser's message is malformed: it has the wrong size")
        return reply, message[end:]


class _TabInstance(Instance):
    """A handle on one WebAssembly module instance, and its memory, in a browser tab."""

    def __init__(self, tab: Tab, handle: int, weight_bytes: int) -> None:
        self._tab, self._id, self._weight_bytes = tab, handle, weight_bytes
        self._written = self._downloaded = 0

    def write(self, address: int, data: memoryview) -> None:
        for start in range(0, data.nbytes, _BLOCK_BYTES):
            block = data[start : start + _BLOCK_BYTES]
            self._tab.command("write", self._id, block, address=address + start)

    def write_weight(self, address: int, data: memoryview) -> None:
        """Write weights block by block, sending only the blocks that the tab's cache lacks."""
        tab = self._tab
        for start in range(0, data.nbytes, _BLOCK_BYTES):
            block, target = data[start : start + _BLOCK_BYTES], address + start
            digest = hashlib.sha256(block).hexdigest() if block.nbytes >= _MIN_CACHED_BYTES else None
            if not (digest and tab.request("load_cached", self._id, address=target, digest=digest)[0].found):
                tab.command("write_weight", self._id, block, address=target, digest=digest)
                self._downloaded += block.nbytes
        self._written += data.nbytes
        if self._written == self._weight_bytes >= _MIN_CACHED_BYTES:
            total, downloaded = map(format_bytes, (self._written, self._downloaded))
            tab.log(f"holds {total} of weights, and downloaded {downloaded}")

    def read(self, address: int, size: int) -> bytearray:
        return self._tab.request("read", self._id, size=size, address=address)[1]

    def run(self, memory: int, address: int, data: bytes, size: int) -> tuple[bytearray, float]:
        self._tab.reserve(self._id, memory, "a run with these inputs")
        reply, results = self._tab.request("run", self._id, data, size, address=address, memory=memory)
        return results, reply.seconds


def _encode(header: dict[str, object], data: bytes | memoryview) -> bytes:
    text = json.dumps(header).encode()
    return b"".join([_LENGTH.pack(len(text)), text, data])
