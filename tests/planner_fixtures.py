"""Hardware profiles and models for the planner's tests.

A model's weights need no values, so it can be huge.
"""

import itertools

import numpy as np

import shoal as sh
from shoal import ops
from shoal.plan.cost.hardware import Cluster, DeviceProfile, LinkProfile, Machine

MIB = 1 << 20
FAST = LinkProfile(2e-6, 25.0, "measured")
ETHERNET = LinkProfile(2e-4, 0.11, "measured")
DIAL_UP = LinkProfile(0.05, 1e-5, "measured")


def device(gflops=100.0, bandwidth=20.0, calibration="measured", **fields):
    return DeviceProfile(fields.pop("name", "cpu"), calibration, gflops, bandwidth, **fields)


def machine(gflops=100.0, memory=1 << 40, calibration="measured", **fields):
    return Machine("machine", memory, device(gflops, gflops / 5, calibration), **fields)


def cluster(*machines, link=FAST):
    return Cluster(machines, dict.fromkeys(itertools.combinations(range(len(machines)), 2), link))


def identical(count, link=FAST, **fields):
    """A cluster of `count` identical machines."""
    return cluster(*[machine(**fields)] * count, link=link)


def normal_param(graph, name, shape, rng, scale=1.0):
    """Declare a param with normally distributed values, or with no values if `rng` is None."""
    return graph.param(name, shape, value=rng and rng.normal(0, scale, shape))


def blocks(count, width=1024, rng=None):
    """A graph of `count` residual MLP blocks, each with 8 * width**2 bytes of weights."""
    graph, shape = sh.Graph(), (width, width)
    x = graph.input("x", ("batch", width))
    for layer in range(count):
        up, down = (normal_param(graph, f"{x}{layer}", shape, rng, width**-0.5) for x in ("up", "down"))
        x = x + ops.relu(x @ up) @ down
    graph.set_outputs(y=x)
    return graph


def stage_runner(stages, device="reference"):
    """A function that runs pipeline stages one after another, passing outputs on to inputs by name."""
    programs = [sh.Session(device).compile(stage) for stage in stages]

    def run(inputs):
        values = dict(inputs)
        for program in programs:
            outputs = program.run({name: values[name] for name in program.inputs if name in values})
            values |= dict(zip(program.outputs, outputs))
        return outputs

    return run


def check_stages(graph, stages, inputs, tolerance=1e-6):
    """Check that pipeline stages compute a graph, over several runs so that its state is checked too."""
    pipeline, whole = stage_runner(stages), sh.Session("reference").compile(graph)
    for _ in range(3):
        for actual, expected in zip(pipeline(inputs), whole.run(inputs), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
