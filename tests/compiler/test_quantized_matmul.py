"""Matmuls by block-quantised weights match the same matmuls by the dequantised weights."""

import numpy as np
import pytest
from quantized_weights import exactly_representable, linear, random_blocks
from testing_utils import assert_close, trace

import shoal as sh
from shoal.ir.block_formats import BLOCK_FORMATS


@pytest.mark.parametrize("schedule", ["", "avx512"])
@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_packed_kernels_match_dequantised_weights(name, schedule, schedule_for):
    schedule_for(schedule)
    rng = np.random.default_rng(0)
    weights = random_blocks(rng, name, 41, 512)
    graph = sh.Graph()
    graph.set_outputs(linear(name, weights)(graph.input("x", (1 if schedule else "rows", 512))))
    cpu, reference = (sh.Session(device).compile(graph) for device in ("cpu", "reference"))
    assert cpu.stats.kernels == 2
    assert cpu.stats.weight_bytes < 2 * weights.nbytes
    for rows in [1] if schedule else [1, 2, 3, 4, 9, 30]:
        inputs = {"x": exactly_representable(rng, rows, 512)}
        assert_close(cpu.run(inputs), reference.run(inputs))


def test_the_largest_products_do_not_saturate():
    for name, block in BLOCK_FORMATS.items():
        weights = np.full(
            (16, 256 // block.size, block.nbytes), 0x80 if block.highest is None else 0xFF, np.uint8
        )
        for byte in block.halves:
            weights[..., byte : byte + 2] = np.float16([1]).view(np.uint8)
        if block.exponent_scale:
            weights[..., 0], weights[..., 1:] = 128, 0x77
        graph, inputs = trace(linear(name, weights.reshape(16, -1)), np.float32([[127] * 256, [-127] * 256]))
        assert_close(*(sh.Session(device).compile(graph).run(inputs) for device in ("cpu", "reference")))


def test_any_activations_are_within_int8_rounding_and_nan_is_kept():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 256)).astype("f")
    x[1], x[2, 7] = 0, np.nan
    graph, inputs = trace(linear("Q4_K", random_blocks(rng, "Q4_K", 20, 256)), x)
    assert_close(*(sh.Session(device).compile(graph).run(inputs) for device in ("cpu", "reference")), 2e-2)
