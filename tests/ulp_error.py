"""Test helpers that measure a float32 function's error in units in the last place (ULP)."""

import numpy as np
from testing_utils import run

EDGES = np.array(
    [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, -1e-40, 3.4e38, -3.4e38, 88.7, -103.9], "f"
)


def numbers(count=400_000):
    """Return float32 test inputs: random bit patterns, values typical of models, and the edge cases."""
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 2**32, count, np.uint32).view(np.float32)
    return np.concatenate(
        [any_bits, rng.normal(0, 3, count).astype("f"), rng.uniform(-90, 90, count).astype("f"), EDGES]
    )


def ulps(actual, exact):
    """Return the largest error in ULP. Where the exact result is not finite, `actual` must equal it."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        return (np.abs(actual - exact)[finite] / np.spacing(np.minimum(np.abs(rounded[finite]), 3e38))).max()


def exactly(function, *arrays):
    """Evaluate `function` in float64 on the reference device, as the ground truth for float32 results."""
    with np.errstate(invalid="ignore"):
        return run(function, *(x.astype(np.float64) for x in arrays), device="reference")
