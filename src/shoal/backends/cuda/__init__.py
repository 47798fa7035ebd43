"""The `cuda` and `rocm` devices: kernels rendered as C++, and run through CuPy, which is built for either."""

from __future__ import annotations

import functools
import os

from shoal.backends.base import Device, Executable
from shoal.backends.cuda.arrays import CudaArrays
from shoal.backends.cuda.driver import CudaDriver, installed_family, runtime
from shoal.backends.gpu import GpuBackend
from shoal.errors import ShoalError
from shoal.ir import Graph

_MAKERS = {"cuda": "NVIDIA", "rocm": "AMD"}
_NO_DRIVER, _NO_DEVICE = 35, 100


class CudaBackend(GpuBackend):
    arrays: CudaArrays

    def __init__(self, threads: int, device: Device) -> None:
        super().__init__(threads, device)
        if (tf32 := os.environ.get("SHOAL_TF32") or "0") not in ("0", "1"):
            raise ShoalError(f"SHOAL_TF32 must be 0 or 1, and it is {tf32!r}")
        self.arrays = arrays_on(int(device.name.partition(":")[2]), tf32 == "1")

    @classmethod
    def devices(cls, family: str) -> list[Device]:
        if family != installed_family():
            raise ShoalError(f"the CuPy that is installed is for {_MAKERS[installed_family()]} cards")
        return [
            Device(f"{family}:{index}", card["name"].decode(errors="replace"), memory=card["totalGlobalMem"])
            for index, card in enumerate(
                map(runtime.getDeviceProperties, range(_count_cards(_MAKERS[family])))
            )
        ]

    def card(self) -> CudaDriver:
        return self.arrays.card

    def compile(self, graph: Graph) -> Executable:
        executable = super().compile(graph)
        executable.arrays = self.arrays
        return executable


@functools.cache
def arrays_on(index: int, tf32: bool) -> CudaArrays:
    return CudaArrays(CudaDriver(index, tf32=tf32))


def _count_cards(maker: str) -> int:
    try:
        count: int = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DRIVER:
            raise ShoalError(f"{maker}'s driver is missing, or is older than this CuPy needs") from None
        if error.status != _NO_DEVICE:
            raise ShoalError(f"{maker}'s driver failed: {error}") from None
        count = 0
    if not count:
        raise ShoalError(f"no {maker} card was found")
    return count
