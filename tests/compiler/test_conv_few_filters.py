"""The rewrite for convolutions with few output channels gives the same results as the reference device."""

import numpy as np
import pytest
from testing_utils import assert_close, random_array, run, trace

import shoal as sh
from shoal import ops
from shoal.runtime import profiling

CASES = {
    "RGB": ((2, 16, 9, 11), (3, 16, 3, 3), {"padding": 1}),
    "dilated and strided": ((1, 12, 13, 17), (2, 12, 3, 5), {"dilation": (2, 3), "stride": (2, 1)}),
    "uneven padding": ((1, 32, 4, 2), (2, 32, 1, 4), {"padding": [(0, 1), (3, 6)]}),
    "one axis": ((3, 33, 50), (2, 33, 7), {"padding": 3}),
    "three axes": ((1, 8, 4, 5, 6), (2, 8, 2, 2, 3), {}),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("shape", "filters", "options"), CASES.values(), ids=CASES)
def test_few_filters_conv_matches_the_reference(shape, filters, options, dynamic):
    x, weights = (random_array(np.random.default_rng(0), each, "float32", -1, 1) for each in (shape, filters))
    graph, inputs = trace(lambda x: ops.conv(x, weights, **options), x, dynamic=dynamic)
    program = sh.Session("cpu").compile(graph)
    assert_close(program.run(inputs), sh.Session("reference").compile(graph).run(inputs))
    launches = [x.kernel for x in profiling.time_kernels(program, inputs, 1)]
    assert [x.shape[2] for x in launches if x.name.startswith("matmul")] == [filters[0] * filters[-1]]


def test_an_infinity_reaches_only_its_own_windows():
    x = np.ones((1, 32, 20), "f")
    x[0, 5, 10] = np.inf
    actual = run(lambda x: ops.conv(x, np.ones((2, 32, 3), "f")), x)
    assert actual[0].tolist() == [[96] * 8 + [np.inf] * 3 + [96] * 7] * 2
