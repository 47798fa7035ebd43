"""Matrix multiplication."""

from __future__ import annotations

import numpy as np

from shoal.ir import Array, Checks, Factor, Node, RuleContext, Sample, TensorType, Value, apply
from shoal.ir.dtypes import NUMBERS
from shoal.ir.sizes import product
from shoal.ops.promotion import Operand, promoted
from shoal.ops.transform_rules import Bilinear, Broadcasting, needed_gradients
from shoal.ops.views import expand_dims, squeeze


class Matmul(Broadcasting, Bilinear, stored_as="matmul"):
    """Multiplies [..., m, k] by [..., k, n], broadcasting the leading axes."""

    core_ndim = 2
    samples = (
        Sample(lambda x, y: x @ y, [(13, 7), (7, 19)], NUMBERS),
        Sample(lambda x, y: x @ y, [(2, 1, 5, 9), (3, 9, 33)]),
        Sample(lambda x, y: x.T @ y.T, [(9, 8), (17, 9)]),
        Sample(lambda x, y: [x @ y, y @ x.T, y @ y], [(5, 21), (21,)]),
    )

    def infer(self, check: Checks, x: TensorType, y: TensorType) -> TensorType:
        check.that(x.ndim >= 2 and y.ndim >= 2, "a scalar is not a matrix")
        check.equal(x.shape[-1], y.shape[-2], "inner sizes differ")
        batch = check.broadcast(x.shape[:-2], y.shape[:-2])
        return TensorType(check.dtype(NUMBERS, x, y), (*batch, x.shape[-2], y.shape[-1]))

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray(x @ y)

    def vjp(self, at: RuleContext, d: Value) -> list[Value | None]:
        x, y = at.operands

        def by_x() -> Value:
            if x.shape[:-2] == d.shape[:-2]:
                return d @ y.swapaxes(-1, -2)
            return _contract_rows(d.swapaxes(-1, -2), y.swapaxes(-1, -2), x)

        return needed_gradients(at, by_x, lambda: _contract_rows(x, d, y))

    def sharding(self, node: Node) -> list[Factor]:
        x, y, result = (value.ndim for value in (*node.inputs, *node.outputs))
        return [
            *super().sharding(node),
            Factor(result - 2, (x - 2, None), name="rows"),
            Factor(result - 1, (None, y - 1), name="columns"),
            Factor(None, (x - 1, y - 2), name="k"),
        ]


def _contract_rows(a: Value, b: Value, operand: Value) -> Value:
    """The gradient a.T @ b for a matmul `operand`. Batch axes along which the operand was broadcast are
    folded into the contraction, so that one matmul also sums over them."""
    ndim = max(a.ndim, b.ndim)
    sizes = (1,) * (ndim - operand.ndim) + operand.shape
    kept = [axis for axis in range(ndim - 2) if sizes[axis] != 1]
    rows = [axis for axis in range(ndim - 1) if axis not in kept]

    def stacked(x: Value) -> Value:
        x = expand_dims(x, range(ndim - x.ndim)).transpose([*kept, *rows, ndim - 1])
        return x.reshape(*x.shape[: len(kept)], product(x.shape[len(kept) : -1]), x.shape[-1])

    return (stacked(a).swapaxes(-1, -2) @ stacked(b)).reshape(operand.shape)


def matmul(x: Operand, y: Operand) -> Value:
    """NumPy's matmul: leading axes broadcast, and a vector is a row on the left or a column on the right."""
    left, right = promoted(x, y)
    row, column = left.ndim == 1, right.ndim == 1
    result = apply(
        Matmul(), expand_dims(left, 0) if row else left, expand_dims(right, 1) if column else right
    )
    return squeeze(result, [-2] * row + [-1] * column)
