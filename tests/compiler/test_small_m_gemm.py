"""Matmuls whose right operand is an input, which the kernel reads in place or packs as it goes."""

import numpy as np
import pytest

import shoal as sh


def compile_matmul(rows, weights, *, transposed=False, packed=False, threads=1):
    graph = sh.Graph()
    x = graph.input("x", (rows, weights.shape[transposed]), "float32")
    w = (graph.param if packed else graph.input)("w", weights.shape, "float32")
    graph.set_outputs(sh.ops.relu(x @ (w.T if transposed else w)))
    program = sh.Session("cpu", threads).compile(graph)
    if packed:
        program.set_param("w", weights)
    return lambda x: program.run({"x": x} if packed else {"x": x, "w": weights})[0]


@pytest.mark.parametrize(("transposed", "shape"), [(False, (72, 1184)), (True, (37, 300))])
def test_any_number_of_rows_gives_the_bits_that_packed_weights_give(transposed, shape):
    random = np.random.default_rng(0)
    weights = random.standard_normal(shape, np.float32)
    packed = compile_matmul("rows", weights, transposed=transposed, packed=True)
    dynamic = [compile_matmul("rows", weights, transposed=transposed, threads=threads) for threads in (1, 3)]
    for rows in (0, 1, 2, 7, 13, 16, 17, 40):
        x = random.standard_normal((rows, shape[transposed]), np.float32)
        static = [compile_matmul(rows, weights, transposed=transposed)] if rows == 13 else []
        expected = np.maximum(x @ (weights.T if transposed else weights), 0)
        for run in dynamic + static:
            np.testing.assert_allclose(run(x), expected, atol=1e-4)
            np.testing.assert_array_equal(run(x), packed(x))
