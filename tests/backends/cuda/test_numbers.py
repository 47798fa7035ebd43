"""The numerical edge cases, through the stand-in for CuPy."""

import emulated_gpus
import numpy as np
import pytest
from support import run

globals().update(emulated_gpus.borrowed("ops/test_numbers.py"))


@pytest.mark.parametrize(("shape", "axis"), [((-1,), 0), ((-1, 2), 0)])
def test_the_mean_of_twenty_million_ones(cupy, shape, axis):
    """Along a row and down a column: the stand-in is too slow for every shape."""
    ones = np.ones(20_000_000, "f").reshape(shape)
    assert (run(lambda x: x.mean(axis), ones, device="cuda") == 1).all()
