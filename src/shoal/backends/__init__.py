"""Back ends, by the name of their device. Each is imported only when it is asked for."""

import dataclasses
import importlib
import importlib.util
import sys
from typing import NamedTuple

from shoal.backends.base import Backend, Device
from shoal.errors import ShoalError


class DeviceTraits(NamedTuple):
    """What a kind of device can do. Code outside `backends` asks this, and never tests a device's name."""

    is_host: bool = False
    """Its kernels run on the host's cores and in the host's memory, so inputs and outputs are not copied."""
    is_reference: bool = False
    """The other devices' answers are checked against its own."""
    native_all_reduce: bool = False
    """It runs an all-reduce as one of its kernels, without returning to Python."""
    gpu_collectives: bool = False
    """Its arrays can go from GPU to GPU, by NCCL or by peer copies."""


class _Family(NamedTuple):
    """The devices that share a name, such as `cuda:0` and `cuda:1`."""

    module: str
    backend: str
    library: str = ""
    """The optional package that the back end imports."""
    extra: str = ""
    """The extra of Shoal's that installs it."""
    traits: DeviceTraits = DeviceTraits()


_FAMILIES = {
    "cuda": _Family("cuda", "CudaBackend", "cupy", "cuda", DeviceTraits(gpu_collectives=True)),
    "rocm": _Family("cuda", "CudaBackend", "cupy", "rocm", DeviceTraits(gpu_collectives=True)),
    "mlx": _Family("mlx", "MlxBackend", "mlx", "mlx"),
    "webgpu": _Family("webgpu", "WebGpuBackend", "wgpu", "webgpu"),
    "metal": _Family("webgpu", "WebGpuBackend", "wgpu", "webgpu"),
    "vulkan": _Family("webgpu", "WebGpuBackend", "wgpu", "webgpu"),
    "cpu": _Family("cpu", "CpuBackend", traits=DeviceTraits(is_host=True, native_all_reduce=True)),
    "reference": _Family("reference", "ReferenceBackend", traits=DeviceTraits(is_reference=True)),
}


def devices() -> list[Device]:
    """Every device that Shoal knows, best first. The description of an unavailable one says why it is."""
    found = [device for family in _FAMILIES for device in _members(family)]
    return sorted(found, key=lambda device: (not device.available, device.software))


def find_device(name: str) -> Device:
    """The available device of this name. A family's name means its first device.

    `auto` is where a Session starts: on the host, with no accelerator's library imported.
    """
    if name == "auto":
        (cpu,) = _members("cpu")
        return cpu if cpu.available else find_device("reference")
    if not isinstance(name, str) or (family := name.partition(":")[0]) not in _FAMILIES:
        raise ShoalError(f"device {name!r} is not available: choose from auto, {', '.join(_FAMILIES)}")
    members = _members(family)
    device = next((member for member in members if member.name == name), members[0])
    if not device.available:
        raise ShoalError(f"device {name!r} is not available: {device.description}")
    if name not in (family, device.name):
        names = ", ".join(member.name for member in members)
        raise ShoalError(f"device {name!r} is not available: this machine has {names}")
    return device


def device_traits(name: str) -> DeviceTraits:
    """It opens nothing, so it also answers for another machine's device. An unknown device has no traits."""
    family = _FAMILIES.get(name.partition(":")[0])
    return family.traits if family else DeviceTraits()


def open_backend(name: str, threads: int) -> Backend:
    device = find_device(name)
    return _backend_class(device.family)(threads, device)


def _members(name: str) -> list[Device]:
    """A family's devices, or one unavailable device that says why there are none."""
    family = _FAMILIES[name]
    if not family.library:
        return _backend_class(name).devices(name)
    install = f'pip install ".[{family.extra}]"'
    try:
        members = _backend_class(name).devices(name)
    except ImportError as error:
        problem = f"cannot be loaded ({error})" if _is_installed(family.library) else "is not installed"
        members = [Device(name, f"{family.library} {problem}. Run {install}", available=False)]
    except Exception as error:  # each driver's library fails in its own way, and the list must go on
        members = [Device(name, str(error) or type(error).__name__, available=False)]
    return [x if x.available else dataclasses.replace(x, install=install) for x in members]


def _is_installed(library: str) -> bool:
    return sys.modules.get(library) is not None or importlib.util.find_spec(library) is not None


def _backend_class(name: str) -> type[Backend]:
    family = _FAMILIES[name]
    found: type[Backend] = getattr(importlib.import_module(f"{__name__}.{family.module}"), family.backend)
    return found
