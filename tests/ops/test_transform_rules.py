"""Every op's derivative and batching rules, against finite differences and loops."""

import itertools

import numpy as np
import pytest
from testing_utils import SAMPLES, assert_close, random_array, run, trace

import shoal as sh
from shoal import ops
from shoal.ir import REGISTRY, DType
from shoal.ir.rewrite import as_values

STEP = 1e-6
DIFFERENTIABLE = [
    sample
    for sample in SAMPLES
    if DType.float64 in sample.values[0].dtypes and not sample.id.startswith("stop_gradient")
]
BATCHABLE = [
    sample for sample in SAMPLES if "batch" not in REGISTRY[sample.id.partition("-")[0]].missing_rules
]
EXAMPLES = 3


def static_and_dynamic(samples):
    """Windows and features must be fixed, so the ops that have them get dynamic tests of their own."""
    return [
        pytest.param(*sample.values, dynamic, id=sample.id + "-dynamic" * dynamic)
        for sample in samples
        for dynamic in (False, True)
        if not (dynamic and sample.id.startswith(("conv", "attention", "paged_attention")))
    ]


def operands(sample, seed, dtype="float64", batch=()):
    rng = np.random.default_rng(seed + 2)  # with 0, a divisor is so small that differences cross a jump
    return [random_array(rng, batch + shape, dtype, sample.low, sample.high) for shape in sample.shapes]


def smooth(sample):
    """The sample's float64 results, and its first operand so that there is always one."""
    return lambda *xs: [xs[0], *(y for y in as_values(sample.build(*xs)) if y.dtype == "float64")]


def weighted_sum(function):
    def loss(*xs):
        return sum((ops.sin(y + place) * y).sum() for place, y in enumerate(function(*xs)))

    return loss


def evaluate(function, *arrays, **options):
    results = run(function, *arrays, **{"device": "reference"} | options)
    return results if isinstance(results, list) else [results]


def differences(function, xs, directions):
    ahead, behind = (
        evaluate(function, *(x + step * d for x, d in zip(xs, directions))) for step in (STEP, -STEP)
    )
    return [np.asarray((a - b) / (2 * STEP)) for a, b in zip(ahead, behind)]


def one_at_a_time(directions):
    """Tangents for one operand at a time, with zeros for the others, so that two errors cannot cancel."""
    return [
        [d * (place == chosen) for place, d in enumerate(directions)] for chosen in range(len(directions))
    ]


@pytest.mark.parametrize("name", REGISTRY)
def test_every_op_has_each_rule_or_a_reason(name):
    op = REGISTRY[name]
    graphs = [trace(s.build, *operands(s, 0, dtype))[0] for s in op.samples for dtype in s.dtypes]
    for node in (node for graph in graphs for node in graph.nodes if type(node.op) is op and node.inputs):
        floats = all(any(x.dtype.kind == "f" for x in side) for side in (node.inputs, node.outputs))
        for rule in ("batch", "vjp", "jvp") if floats and not op.flat else ("batch",):
            assert node.op.has_rule(rule) or node.op.is_composite or op.missing_rules.get(rule), rule


@pytest.mark.parametrize(("sample", "dynamic"), static_and_dynamic(DIFFERENTIABLE))
def test_forward_derivative_matches_finite_differences(sample, dynamic):
    xs, function = operands(sample, 0), smooth(sample)
    for place, directions in enumerate(one_at_a_time(operands(sample, 1))):

        def tangents(direction, *values, place=place):
            def of_one(x):
                return function(*values[:place], x, *values[place + 1 :])

            return sh.jvp(of_one, [values[place]], [direction])[1]

        actual = evaluate(tangents, directions[place], *xs, dynamic=dynamic)
        assert_close(actual, differences(function, xs, directions), 1e-6)


@pytest.mark.parametrize(("sample", "dynamic"), static_and_dynamic(DIFFERENTIABLE))
def test_reverse_derivative_matches_finite_differences(sample, dynamic):
    xs, loss = operands(sample, 0), weighted_sum(smooth(sample))
    for place, directions in enumerate(one_at_a_time(operands(sample, 1))):
        (gradient,) = evaluate(sh.grad(loss, place), *xs, dynamic=dynamic)
        assert gradient.shape == xs[place].shape
        terms = gradient * directions[place]
        (expected,) = differences(loss, xs, directions)
        assert terms.sum() == pytest.approx(expected, abs=1e-6 * (1 + np.abs(terms).sum()))


@pytest.mark.parametrize("sample", DIFFERENTIABLE)
def test_second_derivatives_match_finite_differences(sample):
    xs, directions = operands(sample, 0), operands(sample, 1)
    gradient = sh.grad(weighted_sum(smooth(sample)), range(len(xs)))

    def slope(*values):
        return sum((g * d).sum() for g, d in zip(gradient(*values), directions))

    expected = differences(gradient, xs, directions)
    assert_close(evaluate(lambda *values: sh.jvp(gradient, values, directions)[1], *xs), expected, 1e-4)
    assert_close(evaluate(sh.grad(slope, range(len(xs))), *xs), expected, 1e-4)


@pytest.mark.parametrize("sample", BATCHABLE)
def test_batching_matches_a_loop(sample):
    dtype = DType.float64 if DType.float64 in sample.dtypes else sample.dtypes[0]
    shared, many = operands(sample, 0, dtype), operands(sample, 1, dtype, (EXAMPLES,))
    for axes in list(itertools.product([0, None], repeat=len(shared)))[:-1]:
        examples = [
            [x if a is None else xs[i] for a, x, xs in zip(axes, shared, many)] for i in range(EXAMPLES)
        ]
        expected = [np.stack(ys) for ys in zip(*(evaluate(sample.build, *example) for example in examples))]
        arguments = [x if axis is None else xs for axis, x, xs in zip(axes, shared, many)]
        assert_close(evaluate(sh.vmap(sample.build, axes), *arguments), expected)


@pytest.mark.parametrize("sample", DIFFERENTIABLE)
def test_gradients_compile(sample, device):
    if device != "reference":
        xs = operands(sample, 0)
        gradient = sh.grad(weighted_sum(smooth(sample)), range(len(xs)))
        assert_close(evaluate(gradient, *xs, device=device), evaluate(gradient, *xs), 1e-8)
