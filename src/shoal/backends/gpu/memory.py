"""A plan's memory on a card."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping

from shoal.backends.gpu.driver import DeviceBuffer, GpuDriver
from shoal.compiler.buffers import Buffer
from shoal.compiler.pipeline import LaunchPlan
from shoal.errors import ShoalError
from shoal.ir import Array, Size
from shoal.ir.sizes import evaluate, names_within, product, total

MOST_ELEMENTS = 2_000_000_000
"""Kernels index with 32 bits, and need a little room to count past the end."""


class DeviceMemory:
    """States have blocks for good, and weights have blocks that programs share. The arena's slots, and any
    other block that a run needs, grow when they must."""

    def __init__(self, plan: LaunchPlan, card: GpuDriver) -> None:
        self._card = card
        self._extents = tuple(set(_extents(plan)))
        self._check(tuple(extent for extent in self._extents if isinstance(extent, int)), {})
        self.held = {x: self._allocate(x) for x in plan.states.values()}
        self.homes = {x: slot for slot in plan.slots for x in slot.occupants}
        self.working: dict[Hashable, DeviceBuffer] = {}
        self.moves = 0
        """How often a block has been replaced. Commands that were recorded before are then stale."""
        self._needs = {slot: tuple({x.nbytes for x in slot.occupants}) for slot in plan.slots}
        self._deciding = sorted(names_within(self._extents))
        self._laid_out_for: list[int] | None = None

    def upload(self, weight: Buffer, array: Array) -> DeviceBuffer:
        self._card.upload(block := self._allocate(weight), array)
        return block

    def bind(self, weight: Buffer, block: DeviceBuffer) -> None:
        self.moves += 1
        self.held[weight] = block

    def resize(self, sizes: Mapping[str, int]) -> None:
        deciding = [sizes[name] for name in self._deciding]
        if deciding != self._laid_out_for:
            self._laid_out_for = None
            self._check(self._extents, sizes)
            for slot, needs in self._needs.items():
                self.reserve(slot, max(evaluate(size, sizes) for size in needs), "an intermediate result")
            self._laid_out_for = deciding

    def reserve(self, user: Hashable, nbytes: int, purpose: str) -> DeviceBuffer:
        """The user's block, with up to an eighth to spare, so that a growing size seldom moves it."""
        if user not in self.working or self.working[user].nbytes < nbytes:
            self.moves += self.working.pop(user, None) is not None
            try:
                self.working[user] = self._card.allocate(nbytes + -nbytes % _grain(nbytes), purpose)
            except ShoalError:  # the card may still have room for just what is needed
                self.working[user] = self._card.allocate(nbytes, purpose)
        return self.working[user]

    def _allocate(self, x: Buffer) -> DeviceBuffer:
        return self._card.allocate(evaluate(x.nbytes, {}), f"a {x.role} of {x.size:,} {x.dtype}s")

    def _check(self, extents: tuple[Size, ...], sizes: Mapping[str, int]) -> None:
        if (most := max((evaluate(extent, sizes) for extent in extents), default=0)) > MOST_ELEMENTS:
            raise ShoalError(
                f"a tensor of {most:,} elements is too large for {self._card.name}: "
                f"the limit on a GPU is {MOST_ELEMENTS:,}"
            )


def _grain(nbytes: int) -> int:
    return 1 << max(nbytes.bit_length() - 4, 0)


def _extents(plan: LaunchPlan) -> Iterator[Size]:
    """Every count that a kernel's indices can reach."""
    for launch in plan.launches:
        yield product(launch.shape)
        yield from (buffer.size for buffer in launch.buffers)
        for step in getattr(launch.template, "body", ()):
            if step.op == "position":
                yield step.layout.offset
                yield total([step.layout.offset, *((run.size - 1) * run.stride for run in step.layout.runs)])
