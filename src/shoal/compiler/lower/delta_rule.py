"""Lowers the gated delta rule to one kernel, which updates a recurrent state in place."""

from __future__ import annotations

from collections.abc import Sequence

from shoal.compiler.buffers import TensorView
from shoal.compiler.lower.lowering import Lowering
from shoal.compiler.lower.operand_constraints import any_layout
from shoal.ir import DType, Node
from shoal.kernels.specs.base import Access, Template
from shoal.kernels.specs.delta_rule import DeltaRuleSpec
from shoal.kernels.specs.fused_ops import Body
from shoal.ops.delta_rule import DeltaOperands


def lower_delta_rule(node: Node, ctx: Lowering) -> None:
    x = DeltaOperands(*node.inputs)
    outputs, states = TensorView.empty(*x.values.type), ctx.tensors[x.states]
    if x.states not in ctx.updated_in_place:
        states = TensorView.empty(*x.states.type)
        ctx.fuser.store(ctx.tensors[x.states], states, node)
    ctx.tensors.update(zip(node.outputs, (outputs, states)))
    shared = [ctx.broadcast(each, (*x.values.shape[:-1], each.shape[-1])) for each in (x.queries, x.keys)]
    per_head = [states, outputs, *shared, *(ctx.tensors[each] for each in (x.values, x.log_decay, x.beta))]
    heads = range(1, x.values.ndim - 1)
    operands = [y.merge_axes([0], heads, *([n] for n in range(heads.stop, len(y.shape)))) for y in per_head]
    operands += [ctx.tensors[each] for each in (x.starts, x.slots, x.sources)]

    def make_spec(dtypes: tuple[DType, ...], accesses: Sequence[Access], body: Body) -> Template:
        return DeltaRuleSpec(dtypes, *accesses)

    anchor = ctx.anchor(node, make_spec, 1, *((each, any_layout) for each in operands))
    ctx.fuser.schedule.add_in_place(anchor, operands[1].shape, can_fail=True, writes=2)
