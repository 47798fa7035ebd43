import numpy as np
import pytest
from plans import device
from support import SAMPLES, trace

import shoal as sh
from shoal import ops
from shoal.ops.control_flow import HostOp
from shoal.plan.cost.cost_model import CostModel, UnknownCost, rate, seconds


def work_of(build, *shapes, sizes=None):
    graph = sh.Graph()
    result = build(*(graph.input(f"x{n}", shape) for n, shape in enumerate(shapes)))
    (work,) = CostModel(graph, sizes or {}).works(result.node)
    return work


@pytest.mark.parametrize(
    ("build", "shapes", "each", "shape"),
    [
        (ops.matmul, [(5, 7), (7, 3)], 14, (5, 7, 3)),
        (ops.matmul, [(4, 5, 7), (7, 3)], 14, (20, 7, 3)),
        (ops.matmul, [(4, 5, 7), (4, 7, 3)], 14, (5, 7, 3)),
        (ops.conv, [(2, 6, 9, 9), (4, 6, 3, 2)], 2 * 6 * 6, (2 * 7 * 8, 36, 4)),
        (lambda x, w: ops.conv(x, w, groups=2), [(1, 6, 9, 9), (4, 3, 3, 3)], 2 * 3 * 9, (49, 27, 2)),
        (ops.conv, [(1, 5, 4, 4, 4), (8, 5, 2, 3, 4)], 2 * 5 * 24, (6, 120, 8)),
    ],
)
def test_flops_for_each_element_and_the_shape_of_the_matmul(build, shapes, each, shape):
    work = work_of(build, *shapes)
    assert (work.flops_each, work.shape) == (each, shape)


def test_a_rate_follows_from_arithmetic_or_from_bandwidth_where_that_binds():
    square, row = (work_of(ops.matmul, (m, 1000), (1000, 1000)) for m in (1000, 1))
    assert rate(square, device(100, 20)) == pytest.approx(100e9 / 2000)
    assert rate(row, device(100, 20)) == pytest.approx(20e9 / 4008)
    assert seconds(square, device(100, 20, dispatch_seconds=0.5)) == pytest.approx(0.52)


@pytest.mark.parametrize(
    ("dtype", "format", "kind", "each"),
    [("bfloat16", None, "half", 2), ("uint8", "Q8_0", "int8", 34 / 32), ("uint8", "Q4_0", "int4", 18 / 32)],
)
def test_weights_are_read_as_they_are_stored(dtype, format, kind, each):
    graph = sh.Graph()
    stored = graph.param("w", (128, int(256 * each) if format else 256), dtype)
    weights = ops.dequantize(stored, format) if format else stored.astype("float32")
    graph.set_outputs(graph.input("x", (1, 256)) @ weights.T)
    pricer = CostModel(graph, {})
    (work,) = [work for node in graph.nodes for work in pricer.works(node)]
    assert (work.kind, work.nbytes) == (kind, 128 * 256 * each + 4 * (256 + 128))


def test_what_would_be_a_guess_is_declined():
    with pytest.raises(UnknownCost, match="the dynamic size 'rows' has no hint"):
        work_of(ops.matmul, ("rows", 4), (4, 4))
    assert work_of(ops.matmul, ("rows", 4), (4, 4), sizes={"rows": 3}).elements == 12
    with pytest.raises(UnknownCost, match="cond is a host op"):
        work_of(lambda x: ops.cond(x.sum() > 0, ops.exp, ops.sin, x), (4,))
    with pytest.raises(UnknownCost, match="not finite and positive"):
        rate(work_of(ops.exp, (4,)), device(float("inf")))


def test_every_op_has_a_finite_price_or_is_left_to_the_host():
    for (sample,) in (each.values for each in SAMPLES):
        graph, _ = trace(sample.build, *(np.zeros(shape, sample.dtypes[0].numpy) for shape in sample.shapes))
        pricer = CostModel(graph, {})
        if not any(isinstance(node.op, HostOp) for node in graph.nodes):
            assert 0 <= sum(seconds(x, device()) for node in graph.nodes for x in pricer.works(node)) < 1e-2
