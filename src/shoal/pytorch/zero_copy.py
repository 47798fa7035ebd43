"""Programs that read weights in PyTorch's own memory, whatever their alignment."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from shoal.compiler.buffers import Buffer, TensorView
from shoal.compiler.lower.lowering import Lowering
from shoal.compiler.lower.primitives import lower
from shoal.ir import Array, Checks, DType, Graph, Node, Op, TensorType, Value, apply
from shoal.ir.rewrite import ValueMap, clone_interface, live_nodes, replay, rewrite
from shoal.kernels.lang.layout import Layout
from shoal.ops.linalg import Matmul
from shoal.ops.operands import Cast
from shoal.ops.views import Transpose, View
from shoal.runtime.program import Program
from shoal.session import Session

_SLAB = 8
_LEAST_SPLIT_ELEMENTS = 1 << 16


class InPlaceProgram:
    """Compiles on its first run, and again if an input turns out to be unaligned.

    `from_pretrained` maps a safetensors file, whose tensors may start at any byte. A `Program` would copy
    such an input in every run, so this one passes it as bytes, which have no alignment.
    """

    def __init__(self, session: Session, graph: Graph) -> None:
        self._session, self._graph = session, _split_gemvs(graph)
        self._names = list(graph.inputs)
        self._static = [name for name, x in graph.inputs.items() if x.type.is_static]
        self._compiled: tuple[set[str], Program | None] = set(), None

    def run(self, given: dict[str, Array]) -> list[Array]:
        inputs, (as_bytes, program) = {name: given[name] for name in self._names}, self._compiled
        unaligned = {name for name in self._static if not inputs[name].flags.aligned}
        if program is None or not unaligned <= as_bytes:
            as_bytes = as_bytes | unaligned
            program = self._session.compile(_taking_bytes(self._graph, as_bytes))
            self._compiled = as_bytes, program
        for name in as_bytes:
            inputs[name] = inputs[name].ravel().view(np.uint8)
        return program.run(inputs)


@dataclass(frozen=True)
class FromBytes(Op):
    """An input of bytes, which nothing else reads, as the tensor that they hold."""

    held: TensorType

    moves_data = True

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        return self.held

    def reference(self, x: Array) -> Array:
        return x.view(self.held.dtype.numpy).reshape(self.held.shape_at({}))


@lower.register
def _lower_from_bytes(op: FromBytes, node: Node, to: Lowering) -> TensorView:
    buffer = to.tensors[node.inputs[0]].source
    assert isinstance(buffer, Buffer)
    buffer.dtype, buffer.size = op.held.dtype, node.outputs[0].size
    return TensorView(buffer, Layout.dense(op.held.shape))


def _taking_bytes(graph: Graph, names: Collection[str]) -> Graph:
    if not names:
        return graph
    new, translation = clone_interface(graph)
    for name, x in graph.inputs.items():
        if name in names:
            new.inputs[name] = Value(new, TensorType(DType.uint8, (x.type.nbytes,)), name=name)
            translation[x] = apply(FromBytes(x.type), new.inputs[name])
    replay(live_nodes(graph.nodes, graph.results), new, translation)
    new.outputs = {name: translation[x] for name, x in graph.outputs.items()}
    return new


def _split_gemvs(graph: Graph) -> Graph:
    """One row times a large row-major input, as partial sums over slabs of its rows (split-K).

    A single sum would walk down the columns and read one cache line from each row. This reads the matrix in
    the order in which it lies, and gives each thread a contiguous part.
    """

    def rule(new: Graph, node: Node, translation: ValueMap) -> Value | None:
        x, y = (translation[each] for each in node.inputs)
        if x.ndim != 2 or x.shape[0] != 1 or y.ndim != 2 or not _is_row_major_input(y):
            return None
        if not (x.type.is_static and y.type.is_static):
            return None
        depth, columns = y.type.shape_at({})
        if depth % _SLAB or depth * columns < _LEAST_SPLIT_ELEMENTS or columns == 1:
            return None
        terms = x.reshape(-1, _SLAB, 1) * y.reshape(-1, _SLAB, columns)
        return terms.sum(1).sum(0, keepdims=True).astype(x.dtype)

    return rewrite(graph, rule, Matmul)


def _is_row_major_input(matrix: Value) -> bool:
    """Whether it is an input, or casts and views of one that leave its last axis last."""
    last = matrix.ndim - 1
    while isinstance(matrix.op, View | Cast):
        if isinstance(matrix.op, Transpose):
            last = matrix.op.axes[last]
        elif last == matrix.ndim - 1:
            last = matrix.operands[0].ndim - 1
        matrix = matrix.operands[0]
    return matrix.node is None and last == matrix.ndim - 1
