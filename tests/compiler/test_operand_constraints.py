"""A kernel gets its operands in the layouts that it requires, whatever views the graph takes of them."""

import numpy as np
import pytest
from random_graphs import OPERAND_LAYOUTS
from testing_utils import assert_close, random_array, run, trace

import shoal as sh
from shoal.backends.cpu import capabilities, target_machine
from shoal.compiler.passes.pack_weights import PackedMatmul
from shoal.compiler.pipeline import make_launch_plan
from shoal.ir import DType, apply
from shoal.kernels.lang.target import AVX2
from shoal.ops.int8 import integer_matmul


@pytest.mark.every_device
@pytest.mark.parametrize("weight", [1, 0, -128])
def test_int8_weights_that_are_all_equal(weight, device):
    x, weights = np.uint8([[1, 2, 3, 250]]), np.full((4, 16), weight, np.int8)

    def matmul(x):
        return integer_matmul(x, *map(x.graph.constant, (weights, np.uint8(0), np.int8(0))))

    assert_close(run(matmul, x, device=device), x.astype(np.int32) @ weights)


def test_weights_that_are_all_equal_are_still_prepacked():
    def matmul(x):
        return integer_matmul(
            x, *map(x.graph.constant, (np.ones((32, 16), np.int8), np.uint8(0), np.int8(0)))
        )

    plan = make_launch_plan(trace(matmul, np.ones((1, 32), np.uint8))[0], capabilities(AVX2))
    (launch,) = (launch for launch in plan.launches if launch.template.name == "byte_matmul")
    assert launch.buffers[launch.template.right.buffer].role == "weight"


@pytest.mark.parametrize("arrange", OPERAND_LAYOUTS.values(), ids=OPERAND_LAYOUTS)
def test_panels_that_are_not_dense_are_copied(arrange):
    rng, width = np.random.default_rng(0), target_machine.host_machine().target.tile_width(DType.float32)
    x, data = random_array(rng, (3, 5, 7)), random_array(rng, (3, 2, 7, width))
    graph, inputs = sh.Graph(), {"x": x}

    def declare(array):
        inputs["panels"] = np.array(array, order="C")
        return graph.input("panels", np.shape(array))

    panels = arrange(data, declare)
    graph.set_outputs(apply(PackedMatmul(2 * width), graph.input("x", x.shape), panels), panels)
    actual, panel_values = sh.Session("cpu").compile(graph).run(inputs)
    assert_close(actual, x @ panel_values.swapaxes(1, 2).reshape(3, 7, -1))
