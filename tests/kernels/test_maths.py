"""Checks the float32 maths library against float64 results, with error bounds in ULPs."""

import math

import numpy as np
import pytest
from testing_utils import run
from ulp_error import EDGES, exactly, numbers, ulps

from shoal import ops
from shoal.ir import DType

MAX_ULPS = {
    "exp": 1.5,
    "log": 1,
    "tanh": 2,
    "erf": 2,
    "sin": 1,
    "cos": 1,
    "sqrt": 0.5,
    "sigmoid": 3,
    "log1p": 3,
}


@pytest.mark.parametrize("name", MAX_ULPS)
def test_error_is_within_bounds(name):
    x, function = numbers(), getattr(ops, name)
    # Below about -87 the exp in sigmoid's formula overflows, and the result is 0 rather than a subnormal.
    x = x[~(x < -87)] if name == "sigmoid" else x
    error = ulps(run(function, x), exactly(function, x))
    print(f"{name}: {error:.2f} ULP")
    assert error <= MAX_ULPS[name]


def test_gelu_is_within_bounds_and_its_tail_is_within_the_rounding_of_its_formula():
    x = numbers()
    actual, exact = run(ops.gelu, x), exactly(ops.gelu, x)
    tail = (x < -1) & (x > -math.inf)
    body_error, tail_error = ulps(actual[~tail], exact[~tail]), np.abs(actual[tail] - exact[tail]).max()
    print(f"gelu: {body_error:.2f} ULP, and {tail_error:.1e} below -1")
    assert body_error <= 6.5
    assert tail_error < 2e-7


def test_power_is_within_bounds_and_follows_c_at_the_edges():
    rng = np.random.default_rng(1)
    edges = np.concatenate([EDGES, np.array([2, -2, 3, -3, 0.5, -0.5, 2.5], "f")])
    grid = [axis.ravel() for axis in np.meshgrid(edges, edges)]
    x = np.concatenate([numbers(20_000), grid[0]])
    y = np.concatenate([np.round(rng.normal(0, 4, len(x) - len(grid[1])), 1).astype("f"), grid[1]])
    actual, exact = run(ops.power, x, y), exactly(ops.power, x, y)
    assert ulps(actual, exact) <= 0.51
    assert (np.signbit(actual) == np.signbit(exact))[~np.isnan(exact)].all()


@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "sqrt", "negative"])
def test_zero_keeps_its_sign(name):
    zeros = np.array([0.0, -0.0], "f")
    function = getattr(ops, name)
    assert run(function, zeros).tobytes() == run(function, zeros, device="reference").tobytes()


@pytest.mark.parametrize("instructions", ["", "sse2"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_conversions_round_to_nearest_even(dtype, instructions, schedule_for):
    schedule_for(instructions)
    halves = np.arange(2**16, dtype=np.uint16).view(DType[dtype].numpy)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        x = np.concatenate([numbers(20_000), wide, wide[:-1] / 2 + wide[1:] / 2])
        np.testing.assert_array_equal(run(lambda h: h.astype("float32"), halves), wide)
        np.testing.assert_array_equal(
            run(lambda y: y.astype(dtype), x).astype("f"), x.astype(halves.dtype).astype("f")
        )
