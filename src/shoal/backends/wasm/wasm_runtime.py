"""The interface to a WebAssembly runtime, like a browser tab, which holds memory and calls one function."""

from __future__ import annotations

import abc

MAX_MEMORY = (4 << 30) - (1 << 20)
"""The largest memory of an instance, just under the 4 GiB that 32-bit addresses reach."""


class Instance(abc.ABC):
    """An instantiated WebAssembly module. Its memory starts as zeros, and is freed with this object."""

    @abc.abstractmethod
    def write(self, address: int, data: memoryview) -> None: ...

    @abc.abstractmethod
    def write_weight(self, address: int, data: memoryview) -> None:
        """Write a weight's bytes. The host may take them from its cache, and so avoid the transfer."""

    @abc.abstractmethod
    def read(self, address: int, size: int) -> bytearray: ...

    @abc.abstractmethod
    def run(self, memory: int, address: int, data: bytes, size: int) -> tuple[bytearray, float]:
        """Grow the memory to `memory` bytes, write `data` at `address`, and call the module's `run(address)`.

        Returns the `size` bytes that follow the data, and the seconds that all this took in the host.
        """


class WasmHost(abc.ABC):
    """A WebAssembly runtime. It raises ShoalError if an instance would need more memory than it has."""

    @abc.abstractmethod
    def instantiate(self, name: str, module: bytes, memory: int, weight_bytes: int) -> Instance:
        """Instantiate a module with `memory` bytes. `name` and `weight_bytes` are only for display."""
