"""Prepacks convolution filters for inference, and checks on every call that they have not changed.

PyTorch does not record every write to a tensor: fused optimizers, `.data` and NumPy all bypass its version
counter. So a packed weight is used only after a bitwise comparison of the tensor with a snapshot of it.
For a matmul the comparison costs more than packing saves, so matmul weights are always read in place. Filters
larger than 1x1 gain more from packing, because they are reordered or transformed for Winograd convolution.

Modules of the same class share a compiled graph, so each set of filter tensors has its own cache entry. All
graphs that read a filter share one snapshot of it, and therefore one packed copy.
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
from shoal.ops.promotion import Cast
from shoal.ops.views import View
from shoal.pytorch.zero_copy import ZeroCopyProgram
from shoal.session import Session

MIN_PACKED_ELEMENTS = 1 << 15
REPACK_DELAY = 16
"""The number of calls for which changed filters must stay unchanged before they are packed again. Packing
pays for itself only after tens of calls, so filters that change often are better read in place."""

_snapshots: weakref.WeakValueDictionary[tuple[int, TensorType], Array] = weakref.WeakValueDictionary()


@dataclass
class _PackedFilters:
    """The cache entry for one module's convolution filters, with the program that has them packed, if any."""

    snapshots: dict[str, Array]
    """A copy of each filter tensor, by input name, taken when the filters were last found to have changed."""
    countdown: int
    """The number of further calls that must find the filters unchanged before they are packed."""
    weakrefs: object
    """Weak references to the filters' storages, whose callbacks evict this entry when any one is freed."""
    program: ZeroCopyProgram | None = None


class PrepackingProgram:
    """Runs a graph with prepacked filters while they are unchanged, and otherwise reads them in place.

    `weights` maps the name of each parameter or buffer input to its index in the `tensors` passed to `run`.
    """

    def __init__(self, session: Session, graph: Graph, weights: Mapping[str, int]) -> None:
        self._session, self._graph = session, graph
        self._filters = {name: weights[name] for name in _packable_filters(graph) if name in weights}
        self._unpacked = ZeroCopyProgram(session, graph)
        self._comparison = ZeroCopyProgram(session, _comparison(graph, list(self._filters)))
        self._entries: dict[tuple[int, ...], _PackedFilters] = {}
        self._delay = 0  # The filters of the very first call are packed without waiting.
        self._lock = threading.Lock()

    def run(self, inputs: dict[str, Array], tensors: Sequence[Any]) -> list[Array]:
        packed = None
        if self._filters:
            with self._lock:
                packed = self._packed_program(inputs, [tensors[i] for i in self._filters.values()])
        return (packed or self._unpacked).run(inputs)

    def _packed_program(self, inputs: Mapping[str, Array], filters: Sequence[Any]) -> ZeroCopyProgram | None:
        storages, entries = [x.untyped_storage() for x in filters], self._entries
        entry = entries.get(key := tuple(map(id, storages)))
        if entry is None or self._changed(inputs, entry.snapshots):
            snapshots = {x: _snapshot(inputs[x], self._graph.inputs[x].type) for x in self._filters}
            weakrefs = [weakref.ref(storage, lambda _: entries.pop(key, None)) for storage in storages]
            entry = entries[key] = _PackedFilters(snapshots, self._delay, weakrefs)
            self._delay = REPACK_DELAY
        if entry.countdown:
            entry.countdown -= 1
        elif entry.program is None:
            graph = rewrite(self._graph)
            for name, array in entry.snapshots.items():
                graph.params[name], graph.arrays[name] = graph.inputs.pop(name), array
            entry.program = ZeroCopyProgram(self._session, graph)
        return entry.program

    def _changed(self, inputs: Mapping[str, Array], snapshots: Mapping[str, Array]) -> bool:
        pairs = {}
        for name, before in snapshots.items():
            pairs[name], pairs[f"{name}_before"] = _bits(inputs[name]), _bits(before)
        return bool(self._comparison.run(pairs)[0])


def _snapshot(array: Array, tensor: TensorType) -> Array:
    """Return an immutable copy of an array. An earlier copy of that address is reused if its bits match."""
    copy = _snapshots.get(key := (array.ctypes.data, tensor))
    if copy is None or not np.array_equal(_bits(copy), _bits(array)):
        copy = _snapshots[key] = snapshot(array, tensor, "a convolution's filters")
    return copy


def _packable_filters(graph: Graph) -> list[str]:
    """Return the names of the large graph inputs that are convolution filters with a window above 1x1."""
    names: dict[str, None] = {}
    for node in graph.nodes:
        if isinstance(node.op, Conv) and math.prod(node.op.window) > 1:
            x = node.inputs[1]
            while isinstance(x.op, View | Cast) and x.type.is_static:
                x = x.operands[0]
            if x.name and x.type.is_static and evaluate(x.size, {}) >= MIN_PACKED_ELEMENTS:
                names[x.name] = None
    return list(names)


def _bits(array: Array) -> Array:
    """View an array as a matrix of unsigned integers, so that a NaN equals itself and 0.0 is not -0.0."""
    return array.reshape(len(array), -1).view(f"u{array.itemsize}")


def _comparison(graph: Graph, names: Sequence[str]) -> Graph:
    """Build a graph that returns whether any of the named inputs differs, bit for bit, from its snapshot."""
    comparison = Graph("torch_weights_differ")
    differ = comparison.constant(False, DType.bool)
    for name in names:
        dtype, (rows, *rest) = graph.inputs[name].type
        bits = (rows, product(rest)), DType(f"uint{8 * dtype.itemsize}")
        now, before = (comparison.input(x, *bits) for x in (name, f"{name}_before"))
        differ = differ | ((now ^ before).max(1).max() != 0)
    comparison.set_outputs(differ)
    return comparison
