"""A card: the few things that a GPU's own interface must do."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.kernels.gpu.builder import Built, Gpu
from shoal.kernels.gpu.schedule_selection import BlasGemm

ARGUMENT_ALIGNMENT = 256


@dataclass(eq=False)
class DeviceBuffer:
    """Memory on a card, aligned to 16 bytes. It is freed with its last reference."""

    handle: Any
    nbytes: int
    key: Hashable
    """Commands that were recorded for one block also serve another with the same key."""


class Dispatch(NamedTuple):
    code: Any
    """What `GpuDriver.compile` returned."""
    groups: int
    """At least one."""
    blocks: Sequence[DeviceBuffer]
    """One for each of the kernel's bindings."""
    arguments: int
    """Where its arguments begin in their block, in bytes."""


class BlasCall(NamedTuple):
    gemm: BlasGemm
    blocks: Sequence[DeviceBuffer]
    """Those that hold the left operand, the right operand and the result."""


class GpuDriver(abc.ABC):
    """Calls take effect in the order that they are made, and only `download` need wait for them."""

    reentrant = False
    """Whether a signal handler may use it in the middle of another call."""

    def __init__(self, name: str, gpu: Gpu) -> None:
        self.name, self.gpu = name, gpu
        self.kernels: dict[str, Any] = {}
        """Those that any program has compiled for it."""
        self._process = os.getpid()

    def refuse_a_fork(self) -> None:
        if os.getpid() != self._process:
            raise ShoalError("a GPU cannot be used after a fork: use multiprocessing's 'spawn'")

    @abc.abstractmethod
    def allocate(self, nbytes: int, purpose: str) -> DeviceBuffer:
        """Zeros, or a ShoalError that names the purpose and the limit."""

    @abc.abstractmethod
    def upload(self, block: DeviceBuffer, array: Array) -> None:
        """Copy an array's elements, in row-major order, to the start of a block."""

    @abc.abstractmethod
    def download(self, parts: Sequence[tuple[DeviceBuffer, Array]]) -> None:
        """Fill each row-major array from the start of its block."""

    @abc.abstractmethod
    def source(self, kernel: Built) -> str: ...

    @abc.abstractmethod
    def compile(self, kernel: Built) -> Any: ...

    @abc.abstractmethod
    def record(self, commands: Sequence[Dispatch | BlasCall], arguments: DeviceBuffer) -> Callable[[], None]:
        """What starts the commands in order, as often as it is called. Their arguments may change between."""
