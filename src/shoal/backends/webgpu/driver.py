"""A WebGPU adapter as a card. A run is one command buffer."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import wgpu

from shoal.backends.gpu.driver import BlasCall, DeviceBuffer, Dispatch, GpuDriver
from shoal.backends.webgpu.codegen import argument_vectors, own_bindings, wgsl
from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.kernels.gpu.builder import WIDEST, Built, Gpu
from shoal.system import format_bytes, require_memory

INT64 = "shader-int64"
_USAGE = (
    wgpu.BufferUsage.STORAGE
    | wgpu.BufferUsage.UNIFORM
    | wgpu.BufferUsage.COPY_SRC
    | wgpu.BufferUsage.COPY_DST
)
_UPLOAD_PIECE = 16 << 20
"""wgpu keeps a copy of what is written until the next submission."""


class _Pipeline(NamedTuple):
    kernel: Built
    pipeline: wgpu.GPUComputePipeline
    layout: wgpu.GPUBindGroupLayout


class _Copy(NamedTuple):
    source: wgpu.GPUBuffer
    source_offset: int
    destination: wgpu.GPUBuffer
    destination_offset: int
    size: int


class _Launch(NamedTuple):
    pipeline: wgpu.GPUComputePipeline
    bound: wgpu.GPUBindGroup
    grid: tuple[int, int]


def is_software(adapter: wgpu.GPUAdapter) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


class WebGpuDriver(GpuDriver):
    """`limits` may lower some of the adapter's own."""

    def __init__(self, adapter: wgpu.GPUAdapter, limits: Mapping[str, int] | None = None) -> None:
        super().__init__(adapter.info["device"], Gpu())
        self._device = adapter.request_device_sync(
            required_features=[INT64], required_limits=dict(limits or {})
        )
        self._limits = self._device.limits
        self._uses_host_memory = adapter.info["adapter_type"] != "DiscreteGPU"
        self._keys, self._lock = itertools.count(), threading.RLock()
        self._blocks: weakref.WeakSet[DeviceBuffer] = weakref.WeakSet()
        self._readable: wgpu.GPUBuffer | None = None
        self._unsent = 0
        # Before version 24, Mesa's software driver ends a thread's loops after 65,535 turns in all.
        self._alarm = self.allocate(4, "an alarm") if "llvmpipe" in self.name else None
        self._most_buffers = self._limits["max-storage-buffers-per-shader-stage"] - (self._alarm is not None)

    def allocate(self, nbytes: int, purpose: str) -> DeviceBuffer:
        self.refuse_a_fork()
        limit = min(self._limits["max-storage-buffer-binding-size"], self._limits["max-buffer-size"])
        if (size := _padded(nbytes)) > limit:
            raise ShoalError(
                f"{purpose} needs {format_bytes(nbytes)}, and {self.name} binds at most "
                f"{format_bytes(limit)} at a time (its max-storage-buffer-binding-size)"
            )
        with self._lock:
            if self._uses_host_memory and size > _UPLOAD_PIECE:
                require_memory(
                    size + sum(block.nbytes for block in self._blocks), f"{purpose}, with the rest,"
                )
            self._blocks.add(
                block := DeviceBuffer(self._buffer(size, _USAGE, purpose), size, next(self._keys))
            )
        return block

    def upload(self, block: DeviceBuffer, array: Array) -> None:
        self.refuse_a_fork()
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, data.size, _UPLOAD_PIECE):
            piece = data[start : start + _UPLOAD_PIECE]
            words = np.pad(piece, (0, -piece.size % 4)) if piece.size % 4 else piece
            self._device.queue.write_buffer(block.handle, start, words)
            self._unsent += piece.size
            if self._unsent >= _UPLOAD_PIECE:
                self._read([(block, np.empty(1, np.uint8))])

    def download(self, parts: Sequence[tuple[DeviceBuffer, Array]]) -> None:
        self.refuse_a_fork()
        alarm = np.zeros(1, np.uint32)
        self._read([*parts, (self._alarm, alarm)] if self._alarm else parts)
        if self._alarm and alarm[0]:
            self.upload(self._alarm, np.zeros_like(alarm))
            raise ShoalError(
                f"{self.name} cut a loop short after 65,535 turns: use a newer Mesa, or smaller sizes"
            )

    def source(self, kernel: Built) -> str:
        return wgsl(kernel, self._most_buffers, lavapipe=self._alarm is not None)

    def compile(self, kernel: Built) -> _Pipeline:
        self.refuse_a_fork()
        own, device = own_bindings(kernel, self._most_buffers), self._device
        kinds = ["uniform", *("storage" if x.writes else "read-only-storage" for x in kernel.bindings[:own])]
        kinds += ["storage"] * ((own < len(kernel.bindings)) + (self._alarm is not None))
        layout = device.create_bind_group_layout(
            entries=[
                {"binding": n, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for n, kind in enumerate(kinds)
            ]
        )
        pipeline = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": device.create_shader_module(code=self.source(kernel)), "entry_point": "main"},
        )
        return _Pipeline(kernel, pipeline, layout)

    def record(self, commands: Sequence[Dispatch | BlasCall], arguments: DeviceBuffer) -> Callable[[], None]:
        """A command buffer can be submitted only once, so what is kept is the bind groups."""
        steps = [step for x in commands if isinstance(x, Dispatch) for step in self._steps(x, arguments)]
        return lambda: self._submit(steps)

    def _steps(self, dispatch: Dispatch, arguments: DeviceBuffer) -> list[_Copy | _Launch]:
        kernel, pipeline, layout = dispatch.code
        own = own_bindings(kernel, self._most_buffers)
        blocks, before, after = list(dispatch.blocks[:own]), [], []
        if others := dispatch.blocks[own:]:
            starts = np.cumsum([_padded(4 * len(others)), *(block.nbytes for block in others)]).tolist()
            blocks.append(
                bundle := self.allocate(starts[-1], f"a bundle of {len(others)} of a kernel's buffers")
            )
            self.upload(bundle, np.array(starts[:-1], np.uint32) // 4)
            for block, binding, start in zip(others, kernel.bindings[own:], starts):
                before.append(_Copy(block.handle, 0, bundle.handle, start, block.nbytes))
                after += [_Copy(bundle.handle, start, block.handle, 0, block.nbytes)] * bool(binding.writes)
        ranges = [(arguments, dispatch.arguments, 16 * argument_vectors(kernel))]
        ranges += [(block, 0, block.nbytes) for block in (*blocks, self._alarm) if block]
        bound = self._device.create_bind_group(
            layout=layout,
            entries=[
                {"binding": n, "resource": {"buffer": block.handle, "offset": offset, "size": size}}
                for n, (block, offset, size) in enumerate(ranges)
            ],
        )
        rows = -(-dispatch.groups // self._limits["max-compute-workgroups-per-dimension"])
        return [*before, _Launch(pipeline, bound, (-(-dispatch.groups // rows), rows)), *after]

    def _submit(self, steps: Sequence[_Copy | _Launch]) -> None:
        self.refuse_a_fork()
        encoder = self._device.create_command_encoder()
        for copies, run in itertools.groupby(steps, lambda step: isinstance(step, _Copy)):
            compute = None if copies else encoder.begin_compute_pass()
            for step in run:
                if isinstance(step, _Copy):
                    encoder.copy_buffer_to_buffer(*step)
                elif compute:
                    compute.set_pipeline(step.pipeline)
                    compute.set_bind_group(0, step.bound)
                    compute.dispatch_workgroups(*step.grid)
            if compute:
                compute.end()
        self._device.queue.submit([encoder.finish()])

    def _read(self, parts: Sequence[tuple[DeviceBuffer, Array]]) -> None:
        starts = [0, *itertools.accumulate(_padded(array.nbytes) for _, array in parts)]
        if starts[-1] > self._limits["max-buffer-size"]:
            for part in parts:
                self._read([part])
            return
        with self._lock:
            if self._readable is None or self._readable.size < starts[-1]:
                usage = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
                self._readable = self._buffer(starts[-1], usage, "reading the outputs")
            readable, self._readable, self._unsent = self._readable, None, 0  # Ctrl-C may leave it mapped
            spans = zip(parts, starts, starts[1:])
            self._submit(
                [_Copy(block.handle, 0, readable, start, end - start) for (block, _), start, end in spans]
            )
            try:
                readable.map_sync("READ_NOSYNC", 0, starts[-1])  # plain READ submits once more
            except RuntimeError as error:
                raise ShoalError(f"{self.name} stopped responding: {error}") from None
            data = np.frombuffer(readable.read_mapped(0, starts[-1], copy=False), np.uint8)
            for (_, array), start in zip(parts, starts):
                array.reshape(-1).view(np.uint8)[:] = data[start : start + array.nbytes]
            del data
            readable.unmap()
            self._readable = readable

    def _buffer(self, size: int, usage: int, purpose: str) -> wgpu.GPUBuffer:
        try:
            return self._device.create_buffer(size=size, usage=usage)
        except wgpu.GPUError:
            raise ShoalError(
                f"{self.name} has too little memory: {purpose} needs {format_bytes(size)}"
            ) from None


def _padded(nbytes: int) -> int:
    return max(nbytes + -nbytes % WIDEST, WIDEST)
