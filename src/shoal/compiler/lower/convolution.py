"""Lowering the convolutions that have a kernel of their own."""

from __future__ import annotations

from collections.abc import Sequence

from shoal.compiler.buffers import TensorView, regroup
from shoal.compiler.lower.layout_rules import dense_rows, whole_buffer
from shoal.compiler.lower.lowering import Lowering
from shoal.compiler.passes.depthwise_conv import DepthwiseConv
from shoal.compiler.passes.winograd_conv import WinogradConv
from shoal.ir import DType, Node
from shoal.ir.sizes import product
from shoal.kernels.lang.layout import Layout
from shoal.kernels.specs.body import Body
from shoal.kernels.specs.convolution import DepthwiseSpec, Slide, WinogradSpec
from shoal.kernels.specs.template import Access, Template


def lower_winograd(op: WinogradConv, node: Node, to: Lowering) -> TensorView:
    (x, *filters), (dtype, shape) = node.inputs, node.outputs[0].type
    batch, height, width, _ = shape

    def make(dtypes: tuple[DType, ...], accesses: Sequence[Access], body: Body) -> Template:
        pixels, transformed, direct = accesses
        top, left = op.conv.before
        return WinogradSpec(
            dtypes, pixels, transformed.buffer, direct.buffer, (top, left), height, width, op.filters, body
        )

    operands = [(to.tensors[x], dense_rows), *((to.tensors[each], whole_buffer) for each in filters)]
    anchor = to.anchor(node, make, to.panel_width(dtype), *operands)
    return TensorView(
        to.fuser.anchor(anchor, (1, batch * height * width, op.filters), dtype), Layout.dense(shape)
    )


def lower_depthwise(op: DepthwiseConv, node: Node, to: Lowering) -> TensorView:
    (image, filters), (dtype, shape) = (to.tensors[x] for x in node.inputs), node.outputs[0].type
    slides = list(map(Slide, op.conv.window, op.conv.strides, op.conv.dilations, op.conv.before, shape[1:-1]))
    if len(slides) == 1:
        image = TensorView(image.source, regroup(image.layout, [0], [], [1], [2]))
        slides.insert(0, Slide(1, 1, 1, 0, 1))

    def make(dtypes: tuple[DType, ...], accesses: Sequence[Access], body: Body) -> Template:
        return DepthwiseSpec(dtypes, accesses[0], accesses[1], slides[0], slides[1], body)

    anchor = to.anchor(node, make, to.panel_width(dtype), (image, dense_rows), (filters, dense_rows))
    return TensorView(
        to.fuser.anchor(anchor, (1, product(shape[:-1]), shape[-1]), dtype), Layout.dense(shape)
    )
