"""Packing convolutions' filters once, and checking in every call that they have not changed.

PyTorch does not record every write to a tensor: fused optimizers, `.data` and NumPy all bypass its version
counter. So a packed weight can be trusted only after all its bits are compared with those that were packed.
For a matmul that costs more than packing saves, and its weights are always read in place. Filters of more
than one pixel gain more, since they are reordered or transformed for Winograd's method.

The filters of a call may belong to another module of the same class, so each set of them has its own record.
All the graphs that read a filter share one snapshot of it, and so one packed copy.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.ir import Array, DType, Graph, TensorType
from shoal.ir.graph import snapshot
from shoal.ir.rewrite import rewrite
from shoal.ir.sizes import evaluate, product
from shoal.ops.convolution import Conv
from shoal.ops.operands import Cast
from shoal.ops.views import View
from shoal.pytorch.zero_copy import InPlaceProgram
from shoal.session import Session

LEAST_PACKED_ELEMENTS = 1 << 15
PATIENCE = 16
"""Packing takes as long as it saves in some tens of calls, so filters that often change are left alone."""

_snapshots: weakref.WeakValueDictionary[tuple[int, TensorType], Array] = weakref.WeakValueDictionary()


@dataclass
class _Packing:
    """What is known of one set of filters."""

    snapshots: dict[str, Array]
    """Copies of them as they were last seen."""
    wait: int
    """How many more calls must find them unchanged before they are packed."""
    watchers: object
    """Weak references, which forget the set as soon as the memory of any filter is freed."""
    program: InPlaceProgram | None = None


class Programs:
    """Runs a graph. `weights` names the inputs that seldom change, each with its place among the tensors."""

    def __init__(self, session: Session, graph: Graph, weights: Mapping[str, int]) -> None:
        self._session, self._graph = session, graph
        self._filters = {name: weights[name] for name in _worth_packing(graph) if name in weights}
        self._unpacked = InPlaceProgram(session, graph)
        self._comparison = InPlaceProgram(session, _comparison(graph, list(self._filters)))
        self._packings: dict[tuple[int, ...], _Packing] = {}
        self._is_new = True
        self._lock = threading.Lock()

    def run(self, inputs: dict[str, Array], tensors: Sequence[Any]) -> list[Array]:
        packed = None
        if self._filters:
            with self._lock:
                packed = self._packed(inputs, [tensors[place] for place in self._filters.values()])
        return (packed or self._unpacked).run(inputs)

    def _packed(self, inputs: Mapping[str, Array], filters: Sequence[Any]) -> InPlaceProgram | None:
        storages, packings = [each.untyped_storage() for each in filters], self._packings
        packing = packings.get(key := tuple(map(id, storages)))
        if packing is None or self._differ(inputs, packing.snapshots):
            snapshots = {
                name: _snapshot(inputs[name], self._graph.inputs[name].type) for name in self._filters
            }
            watchers = [weakref.ref(storage, lambda _: packings.pop(key, None)) for storage in storages]
            packing = packings[key] = _Packing(snapshots, 0 if self._is_new else PATIENCE, watchers)
            self._is_new = False
        if packing.wait:
            packing.wait -= 1
        elif packing.program is None:
            graph = rewrite(self._graph)
            for name, array in packing.snapshots.items():
                graph.params[name], graph.arrays[name] = graph.inputs.pop(name), array
            packing.program = InPlaceProgram(self._session, graph)
        return packing.program

    def _differ(self, inputs: Mapping[str, Array], snapshots: Mapping[str, Array]) -> bool:
        pairs = {}
        for name, before in snapshots.items():
            pairs[name], pairs[f"{name}_before"] = _bits(inputs[name]), _bits(before)
        return bool(self._comparison.run(pairs)[0])


def _snapshot(array: Array, tensor: TensorType) -> Array:
    """An immutable copy: the last that was taken of this memory, if it still has the same bits."""
    found = _snapshots.get(key := (array.ctypes.data, tensor))
    if found is None or not np.array_equal(_bits(found), _bits(array)):
        found = _snapshots[key] = snapshot(array, tensor, "a convolution's filters")
    return found


def _worth_packing(graph: Graph) -> list[str]:
    """The large inputs that are a convolution's filters of more than one pixel."""
    found: dict[str, None] = {}
    for node in graph.nodes:
        if isinstance(node.op, Conv) and math.prod(node.op.window) > 1:
            x = node.inputs[1]
            while isinstance(x.op, View | Cast) and x.type.is_static:
                x = x.operands[0]
            if x.name and x.type.is_static and evaluate(x.size, {}) >= LEAST_PACKED_ELEMENTS:
                found[x.name] = None
    return list(found)


def _bits(array: Array) -> Array:
    """Rows of integers. As floats, a NaN would differ from itself, and the two zeros would not differ."""
    return array.reshape(len(array), -1).view(f"u{array.itemsize}")


def _comparison(graph: Graph, names: Sequence[str]) -> Graph:
    """A graph that tells whether the `_bits` of any of these inputs differ from those of its snapshot."""
    comparison = Graph("torch_weights_differ")
    differ = comparison.constant(False, DType.bool)
    for name in names:
        dtype, (rows, *rest) = graph.inputs[name].type
        bits = (rows, product(rest)), DType(f"uint{8 * dtype.itemsize}")
        now, before = (comparison.input(each, *bits) for each in (name, f"{name}_before"))
        differ = differ | ((now ^ before).max(1).max() != 0)
    comparison.set_outputs(differ)
    return comparison
