"""Each block format against the `gguf` package's dequantisation."""

import gguf
import numpy as np
import pytest
from testing_utils import assert_close, run

import shoal as sh
from shoal import ops
from shoal.ir.block_formats import BLOCK_FORMATS


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_random_bytes_dequantise_as_gguf_has_it(format, device):
    packed = np.random.default_rng(0).integers(0, 256, (67, 3 * BLOCK_FORMATS[format].nbytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(packed, gguf.GGMLQuantizationType[format])
    actual = run(lambda x: ops.dequantize(x, format), packed, device=device)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-37)  # a GPU may flush subnormal scales


def test_rows_may_be_dynamic_or_absent(device):
    graph = sh.Graph()
    graph.set_outputs(ops.dequantize(graph.input("x", ("rows", 36), "uint8"), "Q4_0"))
    program = sh.Session(device).compile(graph)
    for rows in (0, 1, 5):
        packed = np.random.default_rng(rows).integers(0, 100, (rows, 36), np.uint8)
        expected = run(lambda x: ops.dequantize(x, "Q4_0"), packed, device="reference")
        assert_close(program.run({"x": packed})[0], expected)


@pytest.mark.parametrize(
    ("shape", "dtype", "format", "message"),
    [
        ((2, 34), "uint8", "Q9_9", "must be one of Q8_0"),
        ((2, 35), "uint8", "Q8_0", "blocks of 34 bytes"),
        ((2, "n"), "uint8", "Q8_0", "a fixed number of blocks"),
        ((), "uint8", "Q8_0", "the last axis"),
        ((2, 34), "int8", "Q8_0", "int8 is not supported"),
    ],
)
def test_what_is_not_whole_blocks_is_refused(shape, dtype, format, message):
    with pytest.raises(sh.ShoalError, match=message):
        ops.dequantize(sh.Graph().input("x", shape, dtype), format)
