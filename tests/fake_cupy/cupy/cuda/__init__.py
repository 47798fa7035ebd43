"""The stand-in for `cupy.cuda`. Its `cublas` is imported on first use, since that compiles a C library."""

# ruff: noqa: F401
import importlib

from . import compiler, driver, memory, nvrtc, runtime
from .compiler import Module
from .memory import MemoryPointer, UnownedMemory, alloc
from .streams import Device, Event, Stream, get_current_stream


def __getattr__(name):
    if name != "cublas":
        raise AttributeError(name)
    return importlib.import_module(".cublas", __name__)
