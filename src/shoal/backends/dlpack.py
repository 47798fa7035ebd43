"""Finds which device holds any library's array through DLPack, without importing that library."""

from __future__ import annotations

from typing import Any

_GPU_DEVICE_TYPES = (2, 10, 13)
"""DLPack's device type codes for CUDA, ROCm and CUDA managed memory."""


def gpu_index_of(data: Any) -> int | None:
    """The index of the NVIDIA or AMD GPU that holds an array, or None if the array is not on such a GPU."""
    try:
        device_type, index = data.__dlpack_device__()
    except (AttributeError, BufferError, TypeError, ValueError):
        return None
    return int(index) if device_type in _GPU_DEVICE_TYPES else None
