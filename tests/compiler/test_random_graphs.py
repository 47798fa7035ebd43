"""Seeded random graphs give the same results when compiled as on the reference device."""

import numpy as np
import pytest
from random_graphs import RandomGraph, TemplateGraph
from testing_utils import assert_close


@pytest.mark.parametrize("seed", range(80))
def test_cpu_matches_the_reference_with_the_same_bits_on_any_threads(seed, monkeypatch):
    monkeypatch.setenv("SHOAL_DEBUG", "verify")
    case = RandomGraph(seed)
    one, two, three = (case.results("cpu", threads) for threads in (1, 2, 3))
    for actual, expected in zip(one, case.results("reference"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)
    assert [x.tobytes() for x in one] == [x.tobytes() for x in two] == [x.tobytes() for x in three]


@pytest.mark.every_device(but=["reference"])
@pytest.mark.parametrize("seed", range(60))
def test_templates_read_operands_in_any_layout(seed, device):
    case = TemplateGraph(seed)
    # A matmul by block-quantised weights rounds its activations to int8, which is inexact once a view has
    # rearranged them, so it needs a looser tolerance.
    tolerance = 2e-2 if case.template == "blocks" else 1e-4
    assert_close(case.results(device), case.results("reference"), tolerance)
