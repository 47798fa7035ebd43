"""Tensors in and out of a program, in the memory where they lie and with the strides that they have."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false

from shoal import ops
from shoal.errors import ShoalError
from shoal.ir import Array, DType, Graph, TensorType, Value
from shoal.pytorch.converters import Unsupported
from shoal.pytorch.converters.shapes import span_of, strided
from shoal.pytorch.symbolic_sizes import Symbols

DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}
_ANY_SIZE = 1009
"""Stands for every symbol when strides are put in order."""


def tensor_type(fake: Any, symbols: Symbols) -> TensorType:
    if fake.device.type != "cpu":
        raise Unsupported(f"on {fake.device.type}")
    if fake.layout != torch.strided or fake.is_nested:
        raise Unsupported("on sparse or nested tensors")
    if fake.dtype not in DTYPES:
        raise Unsupported(f"on {str(fake.dtype).removeprefix('torch.')}")
    return TensorType(DTYPES[fake.dtype], tuple(map(symbols.size, fake.shape)))


def fills_its_storage(fake: Any) -> bool:
    return _typical(fake.storage_offset()) == 0 and is_non_overlapping_and_dense_or_false(fake)


def memory_order(fake: Any) -> list[int]:
    """A tensor's axes, outermost first."""
    shape, strides = ([_typical(number) for number in numbers] for numbers in (fake.shape, fake.stride()))
    return sorted(range(fake.ndim), key=lambda axis: (-strides[axis], shape[axis] == 1))


def _typical(number: Any) -> int:
    return number if isinstance(number, int) else _at_any_size(number.node.expr)


@functools.lru_cache(maxsize=1024)
def _at_any_size(expression: Any) -> int:
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _ANY_SIZE)))


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


class InputBinding:
    """A program's input for tensors like `fake`. The input is their memory, and `value` is a view of it."""

    def __init__(self, graph: Graph, name: str, fake: Any, symbols: Symbols) -> None:
        self.name = name
        self._dtype, shape = tensor_type(fake, symbols)
        self._order = memory_order(fake)
        self._repeated = [_typical(stride) == 0 for stride in fake.stride()]
        self._last: tuple[object, Any] = (None, None)
        self._gapped: tuple[int, ...] | None = None
        """The strides, if they leave gaps or overlap."""
        static = all(isinstance(number, int) for number in (*fake.shape, *fake.stride()))
        if static and not fake.is_contiguous() and not is_non_overlapping_and_dense_or_false(fake):
            self._gapped = fake.stride()
            memory = graph.input(name, span_of(fake.shape, fake.stride()), self._dtype)
            self.value = strided(memory, fake.shape, fake.stride())
        else:
            held = [1 if self._repeated[axis] and shape[axis] != 0 else shape[axis] for axis in self._order]
            memory = graph.input(name, held, self._dtype)
            self.value = ops.broadcast_to(ops.transpose(memory, _inverse(self._order)), shape)

    def array(self, tensor: Any) -> Array:
        """The input for a tensor, which must outlive it. Only unexpected strides cost a copy."""
        place, last = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.is_neg()), self._last
        if place == last[0]:
            array: Array = last[1]
            return array
        array = self._arranged(tensor)
        if array.ctypes.data == place[0]:
            self._last = place, array
        return array

    def _arranged(self, tensor: Any) -> Array:
        if tensor.is_neg() or tensor._is_zerotensor():
            plain = tensor.clone()
            return self._arranged(plain).copy()
        if self._gapped is None:
            whole = _borrowed(tensor, self._dtype, tensor.shape, tensor.stride())
            once = whole[(*(slice(1 if repeated else None) for repeated in self._repeated), ...)]
            return np.asarray(once.transpose(self._order), order="C")
        span = span_of(tensor.shape, self._gapped)
        if tensor.stride() == self._gapped:
            return _borrowed(tensor, self._dtype, (span,), (1,))
        memory = np.empty(span, self._dtype.numpy)
        steps = [stride * memory.itemsize for stride in self._gapped]
        places = np.ndarray(tensor.shape, memory.dtype, memory.view(np.uint8).data, strides=steps)
        places[...] = _borrowed(tensor, self._dtype, tensor.shape, tensor.stride())
        return memory


def _borrowed(tensor: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """An array on a tensor's memory. `Tensor.numpy` would forbid resizing the tensor from then on."""
    if 0 in shape:
        return np.empty(shape, dtype.numpy)
    if not tensor.data_ptr():
        raise ShoalError(f"a tensor of shape {tuple(tensor.shape)} has no memory: its storage was freed")
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"=u{dtype.itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype.numpy)


class OutputBinding:
    """A program's output that becomes a tensor with the strides of `fake`."""

    def __init__(self, value: Value, fake: Any) -> None:
        order = memory_order(fake)
        self.value = ops.transpose(value, order)
        self._axes = None if order == sorted(order) else _inverse(order)
        self._is_bfloat16 = value.dtype is DType.bfloat16

    def tensor(self, array: Array) -> Any:
        if self._axes:
            array = array.transpose(self._axes)
        if self._is_bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
