"""Test helpers to trace and run a function, compare arrays, and skip when a device or program is missing."""

import os
import shutil

import numpy as np
import pytest

import shoal as sh
from shoal.backends import find_device
from shoal.ir import REGISTRY
from shoal.ir.rewrite import as_values
from shoal.runtime.op_conformance import TOLERANCE
from shoal.runtime.op_conformance import random_array as random_array

ACCELERATORS = ["mlx", "webgpu", "cuda", "rocm"]
"""A device name for each accelerator back end. `metal` and `vulkan` are left out as aliases of `webgpu`."""
EMULATED_IN_CI = ["mlx", "webgpu"]
CHOSEN_DEVICES = os.environ.get("SHOAL_TEST_DEVICES", "").replace(",", " ").split()
"""The devices named in SHOAL_TEST_DEVICES. If any are, tests that take a `device` run only on those."""

SAMPLES = [
    pytest.param(sample, id=f"{name}-{position}")
    for name, op in REGISTRY.items()
    for position, sample in enumerate(op.samples)
]


def require_program(name):
    """Skip the test if an executable is not installed. In CI, fail it instead."""
    if shutil.which(name) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def require_device(name):
    """Return a device, or skip the test if it is missing. Fail if the user chose it or CI should have it."""
    try:
        return find_device(name)
    except sh.ShoalError as error:
        needed = name in CHOSEN_DEVICES or (os.environ.get("CI") and name in EMULATED_IN_CI)
        (pytest.fail if needed else pytest.skip)(str(error))


def trace(function, *arrays, dynamic=False):
    """Trace `function` into a graph with inputs typed like `arrays`. Return the graph and its input dict.

    With `dynamic`, every size above 1 is a dynamic dimension, named after its value so equal sizes match.
    """
    graph = sh.Graph()
    inputs = {f"x{position}": np.asarray(array) for position, array in enumerate(arrays)}
    values = [
        graph.input(name, [f"n{size}" if dynamic and size > 1 else size for size in x.shape], x.dtype)
        for name, x in inputs.items()
    ]
    graph.set_outputs(*as_values(function(*values)))
    return graph, inputs


def run(function, *arrays, device="cpu", threads=2, dynamic=False):
    """Compile `function` for a device and run it on `arrays`. Return one array, or a list of several."""
    graph, inputs = trace(function, *arrays, dynamic=dynamic)
    outputs = sh.Session(device, threads).compile(graph).run(inputs)
    return outputs[0] if len(outputs) == 1 else outputs


def assert_close(actual, expected, tolerance=None):
    """Assert equal dtypes, shapes and integers, and floats within a tolerance of the largest element."""
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_close(*pair, tolerance)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.name not in TOLERANCE:
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = TOLERANCE[actual.dtype.name] if tolerance is None else tolerance
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
