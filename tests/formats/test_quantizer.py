"""Tests of the block quantiser, with the `gguf` package as the reference."""

import gguf
import numpy as np
import pytest

import shoal as sh
from shoal.formats.quantizer import quantize
from shoal.ir import DType
from shoal.ir.block_formats import BLOCK_FORMATS

WEIGHTS = np.random.default_rng(0).normal(0, 0.05, (40, 512)).astype(np.float32)
LLAMA_CPP_ERRORS = {
    "Q4_K": 0.0711,
    "Q5_K": 0.0362,
    "Q6_K": 0.0177,
    "Q2_K": 0.2928,
    "Q3_K": 0.1516,
    "IQ4_NL": 0.0767,
    "IQ4_XS": 0.0772,
    "MXFP4": 0.1175,
}
"""The relative RMS errors of llama.cpp's `ggml_quantize_chunk` on `WEIGHTS`."""


def round_trip(weights, format):
    return gguf.dequantize(quantize(weights, format), gguf.GGMLQuantizationType[format])


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0", "Q5_0", "Q4_1", "Q5_1"])
def test_simple_formats_match_the_gguf_package_byte_for_byte(format):
    for weights in (WEIGHTS, WEIGHTS.astype(DType.bfloat16.numpy).astype(np.float32)):  # bfloat16 gives ties
        expected = gguf.quantize(weights, gguf.GGMLQuantizationType[format])
        np.testing.assert_array_equal(quantize(weights, format), expected)


@pytest.mark.parametrize("format", LLAMA_CPP_ERRORS)
def test_a_search_is_more_accurate_than_llama_cpp(format):
    error = np.linalg.norm(round_trip(WEIGHTS, format) - WEIGHTS) / np.linalg.norm(WEIGHTS)
    assert error < LLAMA_CPP_ERRORS[format]


def test_mxfp4_values_are_encoded_exactly():
    exact = round_trip(WEIGHTS, "MXFP4")
    np.testing.assert_array_equal(round_trip(exact, "MXFP4"), exact)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_constant_and_subnormal_rows_round_trip(format):
    weights = np.float32([0, 1e-42, 3, -3]).repeat(256).reshape(4, 256)
    np.testing.assert_allclose(round_trip(weights, format), weights, rtol=2e-3, atol=1e-30)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_a_row_is_encoded_alike_among_any_others(format):
    np.testing.assert_array_equal(
        quantize(WEIGHTS[3:4, :256], format), quantize(WEIGHTS[:, :256], format)[3:4]
    )


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_non_finite_and_huge_values_are_refused(format, number):
    with pytest.raises(sh.ShoalError, match="too large to quantise"):
        quantize(np.float32([[0] * 255 + [number]]), format)
