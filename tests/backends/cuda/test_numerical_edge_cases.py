"""Runs the tests of numerical edge cases on the CuPy stand-in."""

import emulated_gpus
import numpy as np
import pytest
from testing_utils import run

globals().update(emulated_gpus.tests_on_cuda("ops/test_numerical_edge_cases.py"))


@pytest.mark.parametrize(("shape", "axis"), [((-1,), 0), ((-1, 2), 0)])
def test_the_mean_of_twenty_million_ones(cupy, shape, axis):
    """Only a row and a column reduction are tried, since the stand-in is too slow for every shape."""
    ones = np.ones(20_000_000, "f").reshape(shape)
    assert (run(lambda x: x.mean(axis), ones, device="cuda") == 1).all()
