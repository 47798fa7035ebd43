"""Computing the packed weights that kernels read from the params, once for all the programs on a device."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.compiler.buffers import Buffer
from shoal.ir import Array, Graph, Value
from shoal.ops.evaluate import evaluate_values
from shoal.system import release_pages, require_unchanged
from shoal.system.immutable_arrays import is_immutable


@dataclass
class _Weight:
    memory: Any
    """What `upload` returned. Nothing writes to it again."""
    params: list[Array]
    """The cache's key has their addresses, which no other array can take while they are held."""


_cache: weakref.WeakValueDictionary[Hashable, _Weight] = weakref.WeakValueDictionary()


class WeightPreparer:
    """Calls `upload` with a weight's contents whenever they are new: at once if it needs no param.

    Given a `device`, `upload` must return new memory there, and `bind` makes the program read it. Programs
    that compute a weight by the same ops from the same immutable arrays are bound to the same memory.
    """

    def __init__(
        self,
        graph: Graph,
        buffers: Sequence[Buffer],
        upload: Callable[[Buffer, Array], Any],
        bind: Callable[[Buffer, Any], None] = lambda buffer, memory: None,
        device: Hashable = None,
    ) -> None:
        self._upload, self._bind, self._device = upload, bind, device
        self._params = graph.params
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._given: dict[Value, Array] = {}
        self._users: dict[Value, list[Buffer]] = defaultdict(list)
        self._ancestors = {buffer: _ancestors(buffer.value) for buffer in buffers if buffer.value is not None}
        self._bound: dict[Buffer, _Weight] = {}
        for buffer, values in self._ancestors.items():
            for param in (x for x in values if not x.node):
                self._users[param].append(buffer)
            self._refresh(buffer)

    def set(self, name: str, array: Array) -> None:
        param = self._params[name]
        self._given[param] = array
        for buffer in self._users[param]:
            self._refresh(buffer)

    def _refresh(self, buffer: Buffer) -> None:
        values = self._ancestors[buffer]
        if not all(x.node or x in self._given for x in values):
            return
        known = {x: self._given[x] for x in values if not x.node}
        params = list(known.values())
        require_unchanged(params)
        key: Hashable = object()
        if self._device is not None and all(map(is_immutable, params)):
            views = ((x.ctypes.data, x.dtype, x.shape, x.strides) for x in params)
            key = (self._device, buffer.dtype, _structure(values), *views)
        if (weight := _cache.get(key)) is None:
            nodes = sorted({x.node for x in values if x.node}, key=self._order.__getitem__)
            memory = self._upload(buffer, evaluate_values(nodes, values[:1], known, {})[0])
            weight = _cache.setdefault(key, _Weight(memory, params))
            for array in params:
                release_pages(array)
        self._bind(buffer, weight.memory)
        self._bound[buffer] = weight


def _ancestors(value: Value) -> list[Value]:
    """A value and all that it is computed from, in an order that depends on nothing else in the graph."""
    seen, pending = {value: None}, [value]
    while pending:
        fresh = dict.fromkeys(operand for operand in pending.pop().operands if operand not in seen)
        seen.update(fresh)
        pending += fresh
    return list(seen)


def _structure(values: Sequence[Value]) -> Hashable:
    """Equal for the `_ancestors` of one computation in any graph. Attributes as text tell 0.0 from -0.0."""
    numbers = {x: number for number, x in enumerate(values)}
    return tuple(
        (x.node.op, repr(x.node.op.attributes), *map(numbers.get, (*x.node.inputs, *x.node.outputs)))
        if x.node
        else x.type
        for x in values
    )
