"""Tests of the block quantiser, with the `gguf` package as the reference."""

import gguf
import numpy as np
import pytest

import shoal as sh
from shoal.formats.quantizer import format_for_row_length, quantize
from shoal.formats.weight_conversion import QUANTIZABLE_FORMATS
from shoal.ir import DType

WEIGHTS = np.random.default_rng(0).normal(0, 0.05, (40, 512)).astype(np.float32)


def round_trip(weights, format):
    return gguf.dequantize(quantize(weights, format), gguf.GGMLQuantizationType[format])


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0", "Q5_0"])
def test_simple_formats_match_the_gguf_package_byte_for_byte(format):
    for weights in (WEIGHTS, WEIGHTS.astype(DType.bfloat16.numpy).astype(np.float32)):  # bfloat16 gives ties
        expected = gguf.quantize(weights, gguf.GGMLQuantizationType[format])
        np.testing.assert_array_equal(quantize(weights, format), expected)


@pytest.mark.parametrize(("format", "error"), [("Q4_K", 0.082), ("Q5_K", 0.041), ("Q6_K", 0.02)])
def test_k_quant_error_is_within_its_bound(format, error):
    assert np.linalg.norm(round_trip(WEIGHTS, format) - WEIGHTS) < error * np.linalg.norm(WEIGHTS)


@pytest.mark.parametrize("format", QUANTIZABLE_FORMATS)
def test_constant_and_subnormal_rows_round_trip(format):
    weights = np.float32([0, 1e-42, 3, -3]).repeat(256).reshape(4, 256)
    np.testing.assert_allclose(round_trip(weights, format), weights, rtol=2e-3, atol=1e-30)


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("format", QUANTIZABLE_FORMATS)
def test_non_finite_and_huge_values_are_refused(format, number):
    with pytest.raises(sh.ShoalError, match="too large to quantise"):
        quantize(np.float32([[0] * 255 + [number]]), format)


def test_a_row_length_that_is_not_whole_blocks_falls_back_to_another_format():
    assert [format_for_row_length(format, 576) for format in ("Q4_K", "Q5_K", "Q6_K")] == [
        "Q4_0",
        "Q5_0",
        "Q8_0",
    ]
    assert (format_for_row_length("Q4_K", 512), format_for_row_length("Q4_0", 48)) == ("Q4_K", None)
