"""Constant folding, identities and pattern matching preserve a graph's results, even for extreme values."""

import math

import numpy as np
import pytest
from testing_utils import assert_close, random_array, run, trace

import shoal as sh
from shoal import ops
from shoal.backends.cpu import capabilities
from shoal.compiler.pipeline import make_launch_plan
from shoal.kernels.lang.target import AVX2
from shoal.ops.loop_op import scan

EXTREMES = np.float32([0, -0.0, 1e-30, -1e-30, 0.3, -2, 1e20, -1e20, 1e38, -1e38, np.inf, -np.inf, np.nan])


def assert_matches_unoptimised(function, *arrays, device):
    """Compare a device's results with those of the reference device, which runs no compiler passes."""
    actual, expected = (run(function, *arrays, device=name) for name in (device, "reference"))
    np.testing.assert_allclose(actual.astype("d"), expected.astype("d"), rtol=1e-4, atol=1e-35)


@pytest.mark.every_device(but=["reference"])
@pytest.mark.parametrize(
    ("query", "key", "q_scale", "k_scale", "scale"),
    [
        (1e20, 1e20, 1e-4, 1e-4, 1),
        (1e20, 1e20, 1e-8, 1, 1),
        (1e20, 1e20, 1, 1e-8, 1),
        (1e36, 1e-36, 1, 1e4, 1e-4),
        (1e-36, 1e36, 1e4, 1e-4, 1),
        (1e30, 1e-30, 1e8, 1e-8, 1),
    ],
)
def test_attention_scales_queries_and_keys_before_their_matmul(query, key, q_scale, k_scale, scale, device):
    def attend(q, k, v):
        return ops.softmax((q * q_scale) @ (k * k_scale) * scale) @ v

    arrays = np.float32([[query]] * 2), np.float32([[key, -key]]), np.float32([[1], [2]])
    assert_matches_unoptimised(attend, *arrays, device=device)
    assert (
        make_launch_plan(trace(attend, *arrays)[0], capabilities(AVX2)).high_level.results[0].op.name
        == "attention"
    )


def test_the_scales_that_exporters_write_cost_no_kernel_even_with_a_kv_cache():
    rng = np.random.default_rng(0)
    weights, x, past = (
        random_array(rng, shape, low=-1, high=1) for shape in [(3, 32, 32), (3, 32), (2, 9, 16)]
    )

    def launches(q_scale, k_scale, scale):
        def layer(x, past):
            q, k, v = ((x @ w).reshape(3, 2, 16).swapaxes(0, 1) for w in weights)
            k, v = (ops.concatenate([past, new], 1) for new in (k, v))
            return ops.softmax((q * q_scale) @ (k.swapaxes(1, 2) * k_scale) * scale) @ v

        assert_close(run(layer, x, past), run(layer, x, past, device="reference"))
        plan = make_launch_plan(trace(layer, x, past)[0], capabilities(AVX2))
        return [(launch.template.name, launch.shape) for launch in plan.launches]

    assert launches(0.5, 0.5, 1) == launches(1, 1, 0.25)


# WebGPU is left out because WGSL lets a driver reassociate the arithmetic of the last two cases.
@pytest.mark.every_device(but=["reference", "webgpu"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (ops.erf(x / 2**0.5) + 1) * 0.5,
        lambda x: (0.5 * x) * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        lambda x: (x * 2.0**100) * (ops.erf(x / 2**0.5) + 1) * 2.0**-101,
        lambda x: 0.5 * x * (ops.erf((x + 2.0**30 + -(2.0**30)) / 2**0.5) + 1),
    ],
)
def test_gelu(function, device):
    assert_matches_unoptimised(function, EXTREMES, device=device)


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("size", [1e-30, 1e15, 1e20, 1e30, np.inf, np.nan])
def test_norms(size, centre):
    def norm(x):
        x = x - x.mean(-1, keepdims=True) if centre else x
        return x / ops.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    assert_matches_unoptimised(norm, np.float32([[1, 3, -2.3, 0.7, 5.1]]) * np.float32(size), device="cpu")


@pytest.mark.parametrize("exponent", [0.5, -1, 1, 2, 3, 4])
def test_constant_powers(exponent):
    actual = run(lambda x: x**exponent, EXTREMES)
    with np.errstate(all="ignore"):
        expected = np.power(EXTREMES, np.full_like(EXTREMES, exponent))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert np.signbit(actual[:2]).tolist() == np.signbit(expected[:2]).tolist()


def bad_index(x):
    return ops.take(x.graph.constant(np.ones(3, "f")), [9])


def negative_size(x):
    return ops.arange(x.graph, x.shape[0] - 9).sum(keepdims=True).astype("float32")


CONTROL_FLOW = {
    "cond": lambda x, failing: ops.cond(x.sum() > 0, lambda: failing(x), lambda: x[:1]),
    "while": lambda x, failing: ops.while_loop(lambda y: y.sum() > 0, lambda y: y - failing(x), x[:1]),
    "nested": lambda x, failing: ops.cond(
        x.sum() < 9, lambda: ops.cond(x.sum() > 0, lambda: failing(x), lambda: x[:1]), lambda: x[:1]
    ),
}


@pytest.mark.every_device
@pytest.mark.parametrize(("failing", "message"), [(bad_index, "index 9"), (negative_size, "negative size")])
@pytest.mark.parametrize("control", CONTROL_FLOW.values(), ids=CONTROL_FLOW)
def test_an_error_waits_until_its_code_runs(control, failing, message, device):
    graph = sh.Graph()
    graph.set_outputs(control(graph.input("x", ("n",)), failing))
    program = sh.Session(device).compile(graph)
    assert program.run({"x": -np.ones(4)})[0].tolist() == [-1]
    with pytest.raises(sh.ShoalError, match=message):
        program.run({"x": np.ones(4)})


@pytest.mark.parametrize("failing", [bad_index, negative_size])
def test_a_counted_loop_of_no_iterations_raises_nothing(failing, device):
    graph = sh.Graph()
    x, rows = graph.input("x", ("n",)), graph.input("rows", ("count", 1))
    graph.set_outputs(*scan(lambda _, total, row: [total + row + failing(x)], [x[:1]], [rows]))
    program = sh.Session(device).compile(graph)
    assert program.run({"x": np.ones(4), "rows": np.ones((0, 1))})[0].tolist() == [1]
    with pytest.raises(sh.ShoalError):
        program.run({"x": np.ones(4), "rows": np.ones((2, 1))})
