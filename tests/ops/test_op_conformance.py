"""Every op's samples, on every device and dtype, against the reference."""

import numpy as np
import pytest
from random_graphs import OPERAND_LAYOUTS
from testing_utils import CHOSEN_DEVICES, SAMPLES, assert_close, trace

import shoal as sh
from shoal import ops
from shoal.backends import open_backend
from shoal.ir import REGISTRY, DType
from shoal.ir.rewrite import as_values, rewrite
from shoal.runtime import op_conformance
from shoal.runtime.op_conformance import operands

THOROUGH = ["cpu", "mlx"]
"""Devices other than these compile slowly, so they run a subset of the samples unless SHOAL_TEST_DEVICES
names them."""
DIFFERENTIABLE = [
    case
    for case in op_conformance.cases()
    if DType.float32 in case.sample.dtypes
    and "vjp" not in REGISTRY[case.name.partition("-")[0]].missing_rules
]


@pytest.mark.parametrize("name", REGISTRY)
def test_every_op_has_samples_that_use_it(name):
    op = REGISTRY[name]
    graphs = [trace(sample.build, *operands(sample, sample.dtypes[0]))[0] for sample in op.samples]
    assert any(type(node.op) is op for graph in graphs for node in graph.nodes)


@pytest.mark.parametrize("sample", SAMPLES)
def test_decomposition_matches_the_reference(sample):
    def expand(new, node, translation):
        return node.op.decompose(*(translation[x] for x in node.inputs)) if node.op.is_composite else None

    for dtype in {DType.float64, DType.int32, DType.uint8} & set(sample.dtypes):
        graph, inputs = trace(sample.build, *operands(sample, dtype))
        expected, actual = (
            sh.Session("reference").compile(g).run(inputs) for g in (graph, rewrite(graph, expand))
        )
        assert [(x.dtype, x.shape) for x in expected] == [(x.dtype.numpy, x.shape) for x in graph.results]
        assert_close(actual, expected)


@pytest.mark.every_device(but=["reference"])
@pytest.mark.parametrize("case", op_conformance.cases(), ids=lambda case: case.name)
def test_device_matches_the_reference(case, device):
    thorough = device in THOROUGH or device in CHOSEN_DEVICES
    dtypes = case.sample.dtypes if thorough else case.quick_dtypes
    outcomes = op_conformance.check(open_backend(device, 2), case, dtypes)
    assert [outcome for outcome in outcomes if outcome.verdict == "failed"] == []
    assert {outcome.dtype for outcome in outcomes} == set(dtypes)


@pytest.mark.parametrize("number", range(len(SAMPLES)), ids=[each.id for each in SAMPLES])
def test_operands_may_be_uniform_constant_broadcast_or_transposed(number):
    """Each sample is tested with one combination of operand kinds, and the combinations rotate across
    samples."""
    (sample,), graph, inputs = SAMPLES[number].values, sh.Graph(), {}
    arrangements, arrays = [*OPERAND_LAYOUTS.values()], operands(sample, sample.dtypes[0])

    def as_input(array):
        inputs[name := f"x{len(inputs)}"] = np.array(array, order="C")
        return graph.input(name, np.shape(array), array.dtype)

    def arranged(place, array):
        declare = graph.constant if place and (number + place) % 2 else as_input
        arrange = arrangements[(number + 4 * place) % len(arrangements)]
        return arrange(array, declare) if array.ndim and array.size else declare(array)

    graph.set_outputs(*as_values(sample.build(*(arranged(*pair) for pair in enumerate(arrays)))))
    results = (sh.Session(device).compile(graph).run(inputs) for device in ("cpu", "reference"))
    for actual, expected in zip(*results, strict=True):
        if expected.dtype.kind == "f" and np.all(abs(expected) < 1e-12):
            # Uniform operands can cancel exactly, which leaves rounding errors at the operands' scale.
            np.testing.assert_allclose(actual, expected, atol=2e-6, strict=True)
        else:
            assert_close(actual, expected)


@pytest.mark.every_device(but=["cpu", "reference"])
@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=lambda case: case.name)
def test_gradients_match_the_reference_in_float32(case, device):
    """Checks gradients on accelerators, which lack the float64 that the CPU's gradients are tested in."""
    if device not in (*THOROUGH, *CHOSEN_DEVICES):
        pytest.skip(f"set SHOAL_TEST_DEVICES={device}")

    def loss(*xs):
        results = [xs[0], *(y for y in as_values(case.sample.build(*xs)) if y.dtype == "float32")]
        return sum((y * ops.cos(ops.arange(y.graph, y.size)).reshape(y.shape)).sum() for y in results)

    gradients = case.sample._replace(build=sh.grad(loss, range(len(case.sample.shapes))))
    (outcome,) = op_conformance.check(
        open_backend(device, 2), case._replace(sample=gradients), [DType.float32]
    )
    assert outcome.verdict != "failed", outcome.problem


def test_the_short_table_has_every_dtype_and_each_op_in_its_first():
    cases = op_conformance.cases()
    assert {dtype for case in cases for dtype in case.quick_dtypes} == set(DType)
    assert all(case.quick_dtypes[0] == case.sample.dtypes[0] for case in cases)
