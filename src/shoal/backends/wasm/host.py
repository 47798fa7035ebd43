"""What runs a module. It knows nothing of graphs: it has only to hold memory and to call one function."""

from __future__ import annotations

import abc

MAX_MEMORY = (4 << 30) - (1 << 20)
"""Addresses have 32 bits."""


class Instance(abc.ABC):
    """A module with a memory of its own, which starts as zeros and is freed with this object."""

    @abc.abstractmethod
    def write(self, address: int, data: memoryview) -> None: ...

    @abc.abstractmethod
    def write_weight(self, address: int, data: memoryview) -> None:
        """Write bytes that a host may have kept from an earlier time."""

    @abc.abstractmethod
    def read(self, address: int, size: int) -> bytearray: ...

    @abc.abstractmethod
    def run(self, memory: int, address: int, data: bytes, size: int) -> tuple[bytearray, float]:
        """Grow to `memory` bytes, write `data`, and call the module's `run(address)`.

        Returns the `size` bytes that follow the data, and the seconds that all this took in the host.
        """


class WasmHost(abc.ABC):
    """It refuses, with a ShoalError, to make or to grow an instance beyond the memory that it has."""

    @abc.abstractmethod
    def instantiate(self, name: str, module: bytes, memory: int, weight_bytes: int) -> Instance:
        """`name` and `weight_bytes` are for a person to see."""
