"""Programs that read weights directly from PyTorch's memory, without a copy, even at unaligned addresses."""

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
from shoal.ops.promotion import Cast
from shoal.ops.views import Transpose, View
from shoal.runtime.program import Program
from shoal.session import Session

_SPLIT_K_ROWS = 8
_MIN_SPLIT_K_ELEMENTS = 1 << 16


class ZeroCopyProgram:
    """A program that is compiled on its first run, and again when another input turns out to be unaligned.

    `from_pretrained` memory-maps a safetensors file, whose tensors may start at any byte. A `Program` would
    copy an unaligned input on every run, so this class passes it as a uint8 array, which needs no alignment.
    """

    def __init__(self, session: Session, graph: Graph) -> None:
        self._session, self._graph = session, _split_gemvs(graph)
        self._names = list(graph.inputs)
        self._static = [name for name, x in graph.inputs.items() if x.type.is_static]
        self._compiled: tuple[set[str], Program | None] = set(), None

    def run(self, arrays: dict[str, Array]) -> list[Array]:
        inputs, (as_bytes, program) = {name: arrays[name] for name in self._names}, self._compiled
        unaligned = {name for name in self._static if not inputs[name].flags.aligned}
        if program is None or not unaligned <= as_bytes:
            as_bytes = as_bytes | unaligned
            program = self._session.compile(_with_byte_inputs(self._graph, as_bytes))
            self._compiled = as_bytes, program
        for name in as_bytes:
            inputs[name] = inputs[name].ravel().view(np.uint8)
        return program.run(inputs)


@dataclass(frozen=True)
class FromBytes(Op):
    """Reinterprets a uint8 graph input as a tensor of `result_type`. No other op may read that input."""

    result_type: TensorType

    moves_data = True

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        return self.result_type

    def reference(self, x: Array) -> Array:
        return x.view(self.result_type.dtype.numpy).reshape(self.result_type.shape_at({}))


@lower.register
def _lower_from_bytes(op: FromBytes, node: Node, to: Lowering) -> TensorView:
    buffer = to.tensors[node.inputs[0]].source
    assert isinstance(buffer, Buffer)
    buffer.dtype, buffer.size = op.result_type.dtype, node.outputs[0].size
    return TensorView(buffer, Layout.dense(op.result_type.shape))


def _with_byte_inputs(graph: Graph, names: Collection[str]) -> Graph:
    if not names:
        return graph
    new, value_map = clone_interface(graph)
    for name, x in graph.inputs.items():
        if name in names:
            new.inputs[name] = Value(new, TensorType(DType.uint8, (x.type.nbytes,)), name=name)
            value_map[x] = apply(FromBytes(x.type), new.inputs[name])
    replay(live_nodes(graph.nodes, graph.results), new, value_map)
    new.outputs = {name: value_map[x] for name, x in graph.outputs.items()}
    return new


def _split_gemvs(graph: Graph) -> Graph:
    """Rewrite each GEMV on a large row-major input matrix as partial sums over blocks of rows (split-K).

    A single reduction over K would walk down the columns and use one cache line of each row at a time. The
    split reads the matrix sequentially, and gives each thread a contiguous part.
    """

    def rule(new: Graph, node: Node, value_map: ValueMap) -> Value | None:
        x, y = (value_map[value] for value in node.inputs)
        if x.ndim != 2 or x.shape[0] != 1 or y.ndim != 2 or not _is_row_major_input(y):
            return None
        if not (x.type.is_static and y.type.is_static):
            return None
        k, n = y.type.shape_at({})
        if k % _SPLIT_K_ROWS or k * n < _MIN_SPLIT_K_ELEMENTS or n == 1:
            return None
        products = x.reshape(-1, _SPLIT_K_ROWS, 1) * y.reshape(-1, _SPLIT_K_ROWS, n)
        return products.sum(1).sum(0, keepdims=True).astype(x.dtype)

    return rewrite(graph, rule, Matmul)


def _is_row_major_input(matrix: Value) -> bool:
    """Return whether a matrix is a graph input, seen only through casts and views that keep it row-major."""
    last = matrix.ndim - 1
    while isinstance(matrix.op, View | Cast):
        if isinstance(matrix.op, Transpose):
            last = matrix.op.axes[last]
        elif last == matrix.ndim - 1:
            last = matrix.operands[0].ndim - 1
        matrix = matrix.operands[0]
    return matrix.node is None and last == matrix.ndim - 1
