import gguf
import numpy as np
import pytest

import shoal as sh
from shoal.formats.quantizer import fitting_format, quantize
from shoal.ir import DType
from shoal.ir.block_formats import BLOCK_FORMATS

NUMBERS = np.random.default_rng(0).normal(0, 0.05, (40, 512)).astype(np.float32)


def round_trip(numbers, format):
    return gguf.dequantize(quantize(numbers, format), gguf.GGMLQuantizationType[format])


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0", "Q5_0"])
def test_simple_formats_have_the_bytes_that_gguf_makes(format):
    for numbers in (NUMBERS, NUMBERS.astype(DType.bfloat16.numpy).astype(np.float32)):  # the second has ties
        expected = gguf.quantize(numbers, gguf.GGMLQuantizationType[format])
        np.testing.assert_array_equal(quantize(numbers, format), expected)


@pytest.mark.parametrize(("format", "error"), [("Q4_K", 0.082), ("Q5_K", 0.041), ("Q6_K", 0.02)])
def test_k_formats_lose_what_their_bits_allow(format, error):
    assert np.linalg.norm(round_trip(NUMBERS, format) - NUMBERS) < error * np.linalg.norm(NUMBERS)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_constant_and_vanishing_rows_survive(format):
    numbers = np.float32([0, 1e-42, 3, -3]).repeat(256).reshape(4, 256)
    np.testing.assert_allclose(round_trip(numbers, format), numbers, rtol=2e-3, atol=1e-30)


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_what_no_scale_can_span_is_refused(format, number):
    with pytest.raises(sh.ShoalError, match="too large to quantise"):
        quantize(np.float32([[0] * 255 + [number]]), format)


def test_a_row_that_blocks_do_not_fill_takes_another_format():
    assert [fitting_format(format, 576) for format in ("Q4_K", "Q5_K", "Q6_K")] == ["Q4_0", "Q5_0", "Q8_0"]
    assert (fitting_format("Q4_K", 512), fitting_format("Q4_0", 48)) == ("Q4_K", None)
