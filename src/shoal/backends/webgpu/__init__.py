"""The `webgpu` device: kernels rendered as WGSL and run by wgpu. `metal` and `vulkan` pin it to that API."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator

import wgpu

from shoal.backends.base import Device
from shoal.backends.gpu import GpuBackend
from shoal.backends.webgpu.driver import INT64, WebGpuDriver, is_software
from shoal.errors import ShoalError
from shoal.ir import DType
from shoal.kernels.gpu.builder import THREADS

_RUNTIME_FOLDER = "XDG_RUNTIME_DIR"
_KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_APIS = ("Metal", "Vulkan", "D3D12")
"""Best first. wgpu's OpenGL has no 64-bit integers."""


class WebGpuBackend(GpuBackend):
    @classmethod
    def devices(cls, family: str) -> list[Device]:
        adapter = _best_adapter(family)
        info = adapter.info
        return [
            Device(
                family,
                f"{info['device']} on {info['backend_type']}, {info['description']}".rstrip(", "),
                software=is_software(adapter),
                lacks=(DType.float64,),
                alias_of="webgpu" if family != "webgpu" and adapter is _best_adapter("webgpu") else None,
            )
        ]

    def card(self) -> WebGpuDriver:
        return _card(_best_adapter(self.device().family))


@functools.cache
def _adapters() -> list[wgpu.GPUAdapter]:
    with _runtime_folder():
        found = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] in _APIS]
    return sorted(
        found, key=lambda x: (_KINDS.index(x.info["adapter_type"]), _APIS.index(x.info["backend_type"]))
    )


@contextlib.contextmanager
def _runtime_folder() -> Iterator[None]:
    """Drivers look in it for a Wayland display, and print errors if there is none to look in."""
    if _RUNTIME_FOLDER in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as os.environ[_RUNTIME_FOLDER]:
        try:
            yield
        finally:
            del os.environ[_RUNTIME_FOLDER]


@functools.cache
def _card(adapter: wgpu.GPUAdapter) -> WebGpuDriver:
    return WebGpuDriver(adapter)


def _best_adapter(family: str) -> wgpu.GPUAdapter:
    adapters = [x for x in _adapters() if family in ("webgpu", x.info["backend_type"].lower())]
    if not adapters:
        raise ShoalError(
            "no GPU was found, and Metal is only on a Mac"
            if family == "metal"
            else "no GPU was found: install its Vulkan driver, such as Debian's mesa-vulkan-drivers"
        )
    for adapter in adapters:
        if INT64 in adapter.features and adapter.limits["max-compute-invocations-per-workgroup"] >= THREADS:
            return adapter
    raise ShoalError(
        f"{adapters[0].info['device']} lacks 64-bit integers, or workgroups of {THREADS} threads"
    )
