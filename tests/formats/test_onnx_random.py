"""Tests of the operands and attributes that ONNX's random ops accept."""

import numpy as np
import pytest

import shoal as sh


@pytest.mark.parametrize("op", ["RandomUniform", "RandomNormal"])
def test_the_shape_and_dtype_come_from_the_attributes_or_from_the_operand(op, onnx_file):
    nodes = f"a = {op}<shape=[3]>() b = {op}<shape=[3], dtype=11>() c = {op}Like(x) d = {op}Like<dtype=1>(x)"
    graph = sh.load(onnx_file(f"g (float16[2] x) => (a, b, c, d) {{ {nodes} }}"))
    drawn = sh.Session("reference").compile(graph).run({"x": np.zeros(2, np.float16)})
    assert [(len(x), x.dtype) for x in drawn] == [(3, "f4"), (3, "f8"), (2, "f2"), (2, "f4")]


@pytest.mark.parametrize(
    "node", ["RandomUniform()", "RandomUniform(x)", "RandomNormalLike()", "RandomNormalLike<shape=[2]>(x)"]
)
def test_a_missing_or_a_surplus_shape_is_refused(node, onnx_file):
    with pytest.raises(sh.ShoalError, match=r"it takes .*attribute 'shape'"):
        sh.load(onnx_file(f"g (float[2] x) => (y) {{ y = {node} }}"))
