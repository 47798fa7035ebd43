"""How much a node computes and reads, whatever the device, and what that takes on one."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from shoal.compiler.passes.pack_weights import invariant_values
from shoal.errors import ShoalError
from shoal.ir import Graph, Node, Size, Value
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.ir.dtypes import HALF_FLOATS
from shoal.ir.sizes import evaluate, names_within, product, total
from shoal.ops.block_quantization import Dequantize
from shoal.ops.concat import Concat
from shoal.ops.control_flow import HostOp
from shoal.ops.convolution import Conv
from shoal.ops.dot_product_attention import Attention
from shoal.ops.elementwise import Elementwise
from shoal.ops.indexing import Gather, Scatter
from shoal.ops.int8 import IntegerMatmul
from shoal.ops.linalg import Matmul
from shoal.ops.operands import Cast
from shoal.ops.reductions import Reduction
from shoal.ops.views import Pad, View
from shoal.ops.window import WindowOp
from shoal.plan.cost.hardware import GIGA, DeviceProfile, Kind, why_unusable

_STEPS = {"divide": 4, "sqrt": 4, "layer_norm": 12, "rms_norm": 8, "softmax": 32, "log_softmax": 32} | (
    dict.fromkeys(["exp", "log", "log1p", "tanh", "sigmoid", "erf", "gelu", "sin", "cos"], 24)
    | dict.fromkeys(["power", "softplus"], 48)
)
"""The arithmetic for each element, of the ops that take more than a step or two."""
_WIDE = 32
_STORAGE: tuple[tuple[Kind, float], ...] = (("int4", 0.6), ("int6", 0.9), ("int8", 1.5), ("half", 2))
"""By the most bytes that a weight takes."""


class UnknownCost(ShoalError):
    """Something has no price. The message says why."""


class OpCost(NamedTuple):
    elements: int
    flops_each: float
    nbytes: float
    """Read from memory, or written to it."""
    launches: int = 1
    kind: Kind | None = None
    """For a product, whose `shape` is its m, k and n."""
    shape: tuple[int, int, int] = (1, 1, 1)


def rate(work: OpCost, device: DeviceProfile) -> float:
    """Elements a second: what the device computes at this shape, or what its memory feeds, if less."""
    if reason := why_unusable(device):
        raise UnknownCost(f"{device.name} {reason}")
    if work.kind:
        gflops = device.gflops_at(*work.shape, work.kind)
    else:
        gflops = device.elementwise_gflops or device.gflops / 2
    seconds_each = max(
        work.flops_each / gflops, work.nbytes / max(work.elements, 1) / device.gigabytes_per_second
    )
    return GIGA / seconds_each if seconds_each else math.inf


def seconds(work: OpCost, device: DeviceProfile) -> float:
    return work.launches * device.dispatch_seconds + work.elements / rate(work, device)


def flops_per_element(node: Node) -> Size:
    """Exact for products. A view counts none, and any other op one."""
    match node.op:
        case Matmul() | IntegerMatmul():
            return 2 * node.inputs[0].shape[-1]
        case Conv():
            return 2 * product(node.inputs[1].shape[1:])
        case Attention():
            return 4 * node.inputs[1].shape[-2]
    return 0 if isinstance(node.op, View) else 1


def flops(node: Node, sizes: Mapping[str, int]) -> int:
    return evaluate(flops_per_element(node) * total(value.size for value in node.outputs), sizes)


def is_dense_3x3(node: Node) -> bool:
    """Whether it is the kind of convolution for which a back end may have a faster method than a matmul."""
    op = node.op
    if not isinstance(op, Conv) or op.window != (3, 3) or max(*op.strides, *op.dilations, op.groups) > 1:
        return False
    return all(isinstance(size, int) and size >= _WIDE for size in node.inputs[1].shape[:2])


def stored(value: Value) -> Value:
    """What a kernel reads for this value: views, casts and unpacking happen on the way."""
    while isinstance(value.op, View | Cast | Dequantize):
        value = value.operands[0]
    return value


class CostModel:
    """The work of a graph's nodes at some sizes."""

    def __init__(self, graph: Graph, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self._prepared = invariant_values(graph)
        for node in graph.nodes:
            if isinstance(node.op, View | Dequantize) and node.inputs[0] in self._prepared:
                self._prepared.update(node.outputs)

    def count(self, size: Size) -> int:
        try:
            return evaluate(size, self.sizes)
        except KeyError:
            missing = min(names_within(size) - self.sizes.keys())
            raise UnknownCost(f"the dynamic size {missing!r} has no hint") from None

    def is_weight(self, value: Value) -> bool:
        """Whether it is ready before any run."""
        return value in self._prepared

    def stored_bytes(self, value: Value) -> float:
        """Of a weight in the form that it is kept in. A broadcast adds none."""
        source = stored(value)
        elements = self.count(value.size)
        if self.is_weight(value):
            return min(elements * self._bytes_each(value), self.count(source.type.nbytes))
        return min(elements, self.count(source.size)) * value.dtype.itemsize

    def works(self, node: Node) -> list[OpCost]:
        """Raises `UnknownCost` rather than guess."""
        op = node.op
        if isinstance(op, HostOp):
            raise UnknownCost(f"{op.name} is a host op, which has no price ({node.origin})")
        elements = sum(self.count(value.size) for value in node.outputs)
        if isinstance(op, View) or not elements or all(map(self.is_weight, node.outputs)):
            return []
        if isinstance(op, Matmul | IntegerMatmul | Conv | Attention):
            return [self._product(node, elements)]
        if (
            op.is_composite
            and op.name not in _STEPS
            and not isinstance(op, Elementwise | WindowOp | Dequantize)
        ):
            return self._decomposed(node)
        return [self._sweep(node, elements)]

    def _product(self, node: Node, elements: int) -> OpCost:
        op, (x, y, *_), (result,) = node.op, node.inputs, node.outputs
        each: float = self.count(flops_per_element(node))
        nbytes = sum(map(self.stored_bytes, node.inputs)) + self.count(result.type.nbytes)
        kind: Kind
        if isinstance(op, Attention):
            kind, (m, k, n) = "attention", map(self.count, (*x.shape[-2:], y.shape[-2]))
            if op.diagonal is not None and n:
                each *= min(max(self.count(op.diagonal) + (m + 1) / 2, 1) / n, 1)
        elif isinstance(op, Conv):
            k, n = int(each) // 2, self.count(y.shape[0]) // op.groups
            kind, m = "convolution" if is_dense_3x3(node) else "float32", elements // (n * op.groups)
            if y.shape[1] == 1 and op.groups > 1:
                return OpCost(elements, each, nbytes)  # a depthwise convolution is no matmul
        else:
            kind = "integer" if isinstance(op, IntegerMatmul) else self._storage(y)
            k, n = map(self.count, y.shape[-2:])
            m = elements // (n * self.count(product(y.shape[:-2])))
        launches = 2 if kind in ("int8", "int6", "int4") else 1  # the activations are quantised first
        return OpCost(elements, each, nbytes, launches, kind, (max(m, 1), max(k, 1), max(n, 1)))

    def _sweep(self, node: Node, elements: int) -> OpCost:
        op, written = node.op, sum(self.count(value.type.nbytes) for value in node.outputs)
        steps = _STEPS.get(op.name, 2)
        if isinstance(op, Elementwise | Cast | Concat | Pad) and any(map(self._is_computed, node.inputs)):
            # It joins the kernel that computes an operand, and reads only the others.
            others = sum(self.stored_bytes(x) for x in node.inputs if not self._is_computed(x))
            return OpCost(elements, steps, others, launches=0)
        if isinstance(op, Scatter):
            changed = node.inputs[-1]
            in_place = node.inputs[0].name in node.inputs[0].graph.states
            return OpCost(
                self.count(changed.size), steps, 2 * (self.stored_bytes(changed) if in_place else written)
            )
        read = written if isinstance(op, Gather) else sum(map(self.stored_bytes, node.inputs))
        if isinstance(op, WindowOp):
            steps *= math.prod(op.window)
        elif isinstance(op, Reduction):
            elements = self.count(node.inputs[0].size)
        return OpCost(elements, steps, max(read, written), launches=1 if node.inputs else 0)

    def _decomposed(self, node: Node) -> list[OpCost]:
        parts = Graph()
        operands = [
            (parts.param if self.is_weight(x) else parts.input)(f"x{position}", x.shape, x.dtype)
            for position, x in enumerate(node.inputs)
        ]
        with parts.building(node.origin):
            node.op.decompose(*operands)
        pricer = CostModel(parts, self.sizes)
        return [work for part in parts.nodes for work in pricer.works(part)]

    def _is_computed(self, value: Value) -> bool:
        return stored(value).node is not None and not self.is_weight(value)

    def _bytes_each(self, value: Value) -> float:
        """Kernels unpack blocks and widen 16-bit floats. Any other conversion is made ahead."""
        while self.is_weight(value) and (
            isinstance(value.op, View)
            or (isinstance(value.op, Cast) and value.operands[0].dtype in HALF_FLOATS)
        ):
            value = value.operands[0]
        if isinstance(value.op, Dequantize) and self.is_weight(value):
            block = BLOCK_FORMATS[value.op.format]
            return block.nbytes / block.size
        return value.dtype.itemsize

    def _storage(self, weights: Value) -> Kind:
        each = self._bytes_each(weights)
        return next((kind for kind, most in _STORAGE if each <= most), "float32")
