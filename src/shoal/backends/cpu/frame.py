"""A plan's memory on the host, and the frame that tells kernels where it all is."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import itertools
import mmap
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Self

import numpy as np

from shoal.backends.cpu.entry_point import FrameHeader, LaunchRange, words
from shoal.backends.launch_reports import require_countable
from shoal.compiler.buffers import Buffer
from shoal.compiler.memory_plan import aligned_offsets
from shoal.compiler.pipeline import LaunchPlan
from shoal.errors import ShoalError
from shoal.ir import Array, Size
from shoal.ir.sizes import evaluate, names_within, product
from shoal.kernels.cpu.loops import POLL_ARGUMENT
from shoal.kernels.lang.target import CACHE_LINE
from shoal.system import format_bytes, require_memory

_HUGE_PAGE = 2 << 20


class Frame:
    """One int64 for all that a kernel can be given: the fault record, the thread count, the turn of a loop,
    the dimensions, the arena's slots and the other buffers. New sizes change a few, and nothing else."""

    def __init__(
        self, plan: LaunchPlan, threads: int, dimensions: Sequence[str], scratch: Collection[Size]
    ) -> None:
        self.fault = words([0] * (POLL_ARGUMENT + 1))
        weights, dense = plan.weights, [state for state in plan.states.values() if state not in plan.caches]
        self.held_bytes = sum(evaluate(x.nbytes, {}) for x in [*weights, *dense, *plan.caches])
        require_memory(self.held_bytes, "holding the weights and state")
        # A cache fills a little at a time, and huge pages would make all of it resident at once.
        self.held = _allocate(dense, huge_pages=True) | _allocate(plan.caches, huge_pages=False)
        self.held |= plan.external_arrays
        self.arena = _zeros(0)
        """Each thread's scratch memory, and then the slots."""
        self.scratch_bytes = 0
        self._threads = threads
        numbers = itertools.count(len(FrameHeader))
        counters = {launch.loop.dimension for launch in plan.launches if launch.loop}
        self._dimensions = dict(zip((name for name in dimensions if name not in counters), numbers))
        runs = [(loop, len(list(run))) for loop, run in itertools.groupby(x.loop for x in plan.launches)]
        bounds = itertools.pairwise(itertools.accumulate((length for _, length in runs), initial=0))
        self.stretches = words([(first, end, 1) for first, end in bounds])
        self._loops = {row: loop.times for row, (loop, _) in enumerate(runs) if loop}
        self._slots = [next(numbers) for _ in plan.slots]
        self.places = {x: place for slot, place in zip(plan.slots, self._slots) for x in slot.occupants}
        self.places.update(zip([*weights, *self.held, *plan.inputs, *plan.outputs], numbers))
        self.words = words([self.fault.ctypes.data, threads, 0, *[0] * (next(numbers) - len(FrameHeader))])
        for buffer, array in self.held.items():
            self.words[self.places[buffer]] = array.ctypes.data
        self._needs = [tuple(scratch), *(tuple({x.nbytes for x in slot.occupants}) for slot in plan.slots)]
        self._outputs = tuple(buffer.nbytes for buffer in plan.outputs)
        self._domains = tuple({product(launch.shape) for launch in plan.launches})
        self._deciding = sorted(names_within((*self._needs, self._outputs, self._domains)))
        self._laid_out_for: list[int] | None = None

    def arguments(self, buffers: Sequence[Buffer], dimensions: Sequence[str]) -> Array:
        """Where in the frame a launch finds its kernel's parameters."""
        sizes = (self._dimensions.get(name, FrameHeader.TURN) for name in dimensions)
        return words([FrameHeader.FAULT, FrameHeader.THREADS, *(self.places[x] for x in buffers), *sizes])

    def bind(self, buffer: Buffer, memory: Array) -> None:
        self.words[self.places[buffer]], self.held[buffer] = memory.ctypes.data, memory

    def replica(self) -> Self:
        """A frame over the same weights, with no arena yet."""
        frame = copy.copy(self)
        frame.held, frame.arena, frame._laid_out_for = dict(self.held), _zeros(0), None
        frame.fault, frame.words, frame.stretches = (
            x.copy() for x in (self.fault, self.words, self.stretches)
        )
        frame.words[FrameHeader.FAULT] = frame.fault.ctypes.data
        return frame

    def resize(self, sizes: Mapping[str, int]) -> None:
        deciding = [sizes[name] for name in self._deciding]
        if deciding != self._laid_out_for:
            self._laid_out_for = None
            self._lay_out(sizes)
            self._laid_out_for = deciding
        for name, place in self._dimensions.items():
            self.words[place] = sizes[name]
        for row, turns in self._loops.items():
            self.stretches[row, LaunchRange.TURNS] = evaluate(turns, sizes)

    def _lay_out(self, sizes: Mapping[str, int]) -> None:
        """Place the slots, and grow the arena, after checking that the whole run fits."""
        scratch, *slots = (max((evaluate(size, sizes) for size in needs), default=0) for needs in self._needs)
        offsets = aligned_offsets(0, [scratch] * self._threads + slots)
        outputs = sum(evaluate(size, sizes) for size in self._outputs)
        require_memory(offsets[-1] + outputs + self.held_bytes, "a run with these inputs")
        require_countable(self._domains, sizes)
        if offsets[-1] > self.arena.nbytes:
            self.arena = _zeros(offsets[-1])
        self.scratch_bytes = offsets[1]
        self.words[self._slots] = words(offsets[self._threads : -1]) + self.arena.ctypes.data


class WeightMemory:
    """Lays the weights that a program packs end to end, so that they fill huge pages.

    Other programs may keep any of them, so each gives its pages back by itself when its last user goes.
    """

    def __init__(self, weights: Sequence[Buffer]) -> None:
        self._unplaced = set(weights)
        self._free = _zeros(aligned_offsets(0, (evaluate(x.nbytes, {}) for x in weights))[-1])

    def upload(self, buffer: Buffer, array: Array) -> Array:
        size = evaluate(buffer.nbytes, {})
        if buffer in self._unplaced:
            self._unplaced.remove(buffer)
            block, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        else:  # a param has been set again
            block = _zeros(size, huge_pages=size >= 4 * _HUGE_PAGE)
        weight = block.view(buffer.dtype.numpy)
        np.copyto(weight.reshape(array.shape), array)
        if size >= mmap.PAGESIZE:
            weakref.finalize(weight, _discard_pages, block).atexit = False
        return weight


def _discard_pages(block: Array) -> None:
    """Free the pages that lie wholly within a block."""
    pages = block[-block.ctypes.data % mmap.PAGESIZE :]
    size = ctypes.c_size_t(len(pages) - len(pages) % mmap.PAGESIZE)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(pages.ctypes.data), size, mmap.MADV_DONTNEED)


def _allocate(buffers: Sequence[Buffer], *, huge_pages: bool) -> dict[Buffer, Array]:
    sizes = [evaluate(buffer.nbytes, {}) for buffer in buffers]
    offsets = aligned_offsets(0, sizes)
    block = _zeros(offsets[-1], huge_pages=huge_pages)
    return {x: block[at : at + size].view(x.dtype.numpy) for x, at, size in zip(buffers, offsets, sizes)}


def _zeros(count: int, *, huge_pages: bool = True) -> Array:
    """Bytes that take no memory until they are touched."""
    huge = huge_pages and count >= _HUGE_PAGE // 2
    padding = _HUGE_PAGE if huge else CACHE_LINE
    if count < _HUGE_PAGE // 8:
        block = np.zeros(count + padding, np.uint8)
    else:
        try:
            pages = mmap.mmap(-1, count + 2 * padding, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError:
            raise ShoalError(f"the system refused {format_bytes(count)} of memory") from None
        with contextlib.suppress(AttributeError, OSError):  # only some systems take this advice
            pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
        block = np.frombuffer(pages, np.uint8)
    return block[-block.ctypes.data % padding :][:count]
