"""Where an array of any library lies. This imports none of them."""

from __future__ import annotations

from typing import Any

_ON_A_CARD = (2, 10, 13)
"""DLPack's numbers for CUDA, ROCm and CUDA's managed memory."""


def gpu_index_of(data: Any) -> int | None:
    """The number of the NVIDIA or AMD card that holds an array, if one does."""
    try:
        kind, index = data.__dlpack_device__()
    except (AttributeError, BufferError, TypeError, ValueError):
        return None
    return int(index) if kind in _ON_A_CARD else None
