"""The `cuda` and `rocm` devices: kernels are rendered as C++ and run through CuPy's build for that vendor."""

from __future__ import annotations

import functools
import os

from shoal.backends.base import Device
from shoal.backends.cuda.arrays import CudaArrays
from shoal.backends.cuda.driver import CudaDriver, installed_family, runtime
from shoal.backends.gpu import GpuBackend
from shoal.errors import ShoalError

_VENDORS = {"cuda": "NVIDIA", "rocm": "AMD"}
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
            raise ShoalError(f"the installed CuPy is built for {_VENDORS[installed_family()]} GPUs")
        gpus = map(runtime.getDeviceProperties, range(_device_count(_VENDORS[family])))
        return [
            Device(f"{family}:{index}", gpu["name"].decode(errors="replace"), memory=gpu["totalGlobalMem"])
            for index, gpu in enumerate(gpus)
        ]

    def driver(self) -> CudaDriver:
        return self.arrays.driver


@functools.cache
def arrays_on(index: int, tf32: bool) -> CudaArrays:
    """The process-wide `CudaArrays`, and with it the driver, for one GPU and one TF32 setting."""
    return CudaArrays(CudaDriver(index, tf32=tf32))


def _device_count(vendor: str) -> int:
    try:
        count: int = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _NO_DRIVER:
            raise ShoalError(f"{vendor}'s driver is missing, or is older than this CuPy needs") from None
        if error.status != _NO_DEVICE:
            raise ShoalError(f"{vendor}'s driver failed: {error}") from None
        count = 0
    if not count:
        raise ShoalError(f"no {vendor} GPU was found")
    return count
