"""The Winograd kernel matches direct convolution, and is chosen only where it pays off."""

import numpy as np
import pytest
from testing_utils import assert_close, random_array, trace

import shoal as sh
from shoal import ops
from shoal.runtime import profiling


def block(shape, filters, padding=1):
    """A graph of two convolutions, each with an epilogue to fuse. The second one's input is channels-last."""
    rng, graph = np.random.default_rng(0), sh.Graph()
    x = graph.input("x", shape)
    for number, count in enumerate((32, filters)):
        weights = random_array(rng, (count, x.shape[1], 3, 3)) / 30
        x = ops.conv(
            x, graph.param(f"w{number}", weights.shape, value=weights), np.arange(count), padding=padding
        )
        x = ops.maximum(x, -1)
    graph.set_outputs(x)
    return graph


def kernels(program, **sizes):
    return [kernel.name.rpartition("_")[0] for kernel in profiling.kernels(program, sizes)]


@pytest.mark.parametrize("schedule", ["", "avx512"])
@pytest.mark.parametrize("padding", [1, [(0, 2), (0, 0)]])
def test_winograd_matches_the_reference_at_any_size_with_the_same_bits_on_any_threads(
    padding, schedule, schedule_for
):
    schedule_for(schedule)
    graph = block(("batch", 48, "height", "width"), 41, padding)
    programs = [sh.Session("cpu", threads).compile(graph) for threads in (1, 2, 3)]
    assert kernels(programs[0], batch=1, height=8, width=8).count("winograd") == 2
    for shape in [(1, 48, 1, 5), (2, 48, 7, 10), (0, 48, 6, 6), (3, 48, 31, 29)]:
        inputs = {"x": random_array(np.random.default_rng(1), shape)}
        results = [program.run(inputs)[0] for program in programs]
        assert_close(results[0], sh.Session("reference").compile(graph).run(inputs)[0], 1e-6)
        assert len({result.tobytes() for result in results}) == 1


def test_infinities_and_nans_propagate_as_in_direct_convolution():
    rng, graph = np.random.default_rng(0), sh.Graph()
    x, weights = random_array(rng, (1, 32, 12, 12)), random_array(rng, (32, 32, 3, 3))
    x[0, 3, 1, 2], x[0, 5, 6, 7], x[0, 0, 11, 0], weights[9, 4, 0, 1] = np.inf, np.nan, -np.inf, np.inf
    graph.set_outputs(ops.conv(graph.input("x", x.shape), graph.param("w", weights.shape), padding=1))
    programs = [sh.Session(device).compile(graph) for device in ("cpu", "reference")]
    for program in programs:
        program.set_param("w", weights)
    assert "winograd" in kernels(programs[0])
    assert_close(*(program.run({"x": x}) for program in programs))


@pytest.mark.parametrize(("batch", "expected"), [(1, 0), (4, 2)])
def test_changing_filters_use_winograd_only_with_enough_pixels(batch, expected):
    def with_gradient(x, weights):
        return ops.conv(x, weights, padding=1), sh.grad(
            lambda x: ops.conv(x, weights, padding=1).max(1).sum()
        )(x)

    rng = np.random.default_rng(0)
    graph, inputs = trace(
        with_gradient, random_array(rng, (batch, 32, 12, 13)), random_array(rng, (48, 32, 3, 3))
    )
    program = sh.Session("cpu").compile(graph)
    assert kernels(program).count("winograd") == expected
    for last in (1, np.inf):
        inputs["x1"][5, 6, 1, 1] = last
        assert_close(program.run(inputs)[0], sh.Session("reference").compile(graph).run(inputs)[0])
    inputs["x1"][5, 6, 1, 1] = 0
    assert_close(program.run(inputs), sh.Session("reference").compile(graph).run(inputs))


@pytest.mark.parametrize("shape", [(1, 32, 4, 4), (1, 3, 8, 8)])
def test_few_pixels_or_channels_stay_direct(shape):
    assert "matmul" in kernels(sh.Session("cpu").compile(block(shape, 32)))
