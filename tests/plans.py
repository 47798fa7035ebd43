"""Machines and models for the tests of planning. The models' weights have no values, so they can be huge."""

import itertools

import shoal as sh
from shoal import ops
from shoal.plan.cost.hardware import Cluster, DeviceProfile, LinkProfile, Machine

MIB = 1 << 20
FAST = LinkProfile(2e-6, 25.0, "measured")
ETHERNET = LinkProfile(2e-4, 0.11, "measured")
DIAL_UP = LinkProfile(0.05, 1e-5, "measured")


def device(gflops=100.0, bandwidth=20.0, calibration="measured", **figures):
    return DeviceProfile(figures.pop("name", "cpu"), calibration, gflops, bandwidth, **figures)


def machine(gflops=100.0, memory=1 << 40, calibration="measured", **fields):
    return Machine("machine", memory, device(gflops, gflops / 5, calibration), **fields)


def cluster(*machines, link=FAST):
    return Cluster(machines, dict.fromkeys(itertools.combinations(range(len(machines)), 2), link))


def blocks(count, width=1024, rng=None):
    """Residual MLPs. Each has 8 * width**2 bytes of weights."""
    graph = sh.Graph()
    x = graph.input("x", ("batch", width))
    for layer in range(count):
        up, down = (
            graph.param(
                f"{name}{layer}", (width, width), value=rng and rng.normal(0, width**-0.5, (width, width))
            )
            for name in ("up", "down")
        )
        x = x + ops.relu(x @ up) @ down
    graph.set_outputs(y=x)
    return graph
