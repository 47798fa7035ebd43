"""Tests of ONNX's Backend interface. `formats/test_onnx_node_cases.py` runs ONNX's node cases through it."""

import numpy as np
import onnx
import pytest

import shoal as sh
from shoal import onnx_backend

X = np.float32([1, -2, 3])


def model(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')


DIFFERENCE = model("g (float[n] a, float[n] b) => (float[n] d, float[n] s) { d = Sub(a, b)  s = Add(a, b) }")


def test_inputs_and_outputs_are_accessible_by_position_or_name():
    prepared = onnx_backend.prepare(DIFFERENCE, threads=1)
    for inputs in ([2 * X, X], {"b": X, "a": 2 * X}):
        outputs = prepared.run(inputs)
        assert outputs[0].tolist() == outputs["d"].tolist() == X.tolist()
        assert outputs.s.tolist() == (3 * X).tolist()
    assert onnx_backend.run_model(DIFFERENCE, [X, X], "reference")[0].tolist() == [0, 0, 0]


def test_run_node_in_an_old_opset():
    node = onnx.helper.make_node("Clip", ["x"], ["y"], min=-1.0, max=2.0)
    assert onnx_backend.run_node(node, [X], opset_version=7)[0].tolist() == [1, -1, 2]


def test_a_sequence_input_is_compiled_for_each_length_and_shape():
    text = (
        "g (seq(float[]) xs) => (y, seq(float[]) rest) { y = SequenceLength(xs)  rest = SequenceErase(xs) }"
    )
    prepared = onnx_backend.prepare(model(text))
    for elements in ([X, X[:2]], [X[None], X, X], [X]):
        count, rest = prepared.run([elements])
        assert (count, [x.tolist() for x in rest]) == (len(elements), [x.tolist() for x in elements[:-1]])


def test_supports_device_and_is_compatible():
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("TPU")
    assert onnx_backend.is_compatible(DIFFERENCE)
    assert not onnx_backend.is_compatible(model("g (string[1] x) => (y) { y = Identity(x) }"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: onnx_backend.prepare("model.onnx"), "takes an onnx.ModelProto"),
        (lambda: onnx_backend.prepare(DIFFERENCE, speed=11), "'speed' is not supported"),
        (lambda: onnx_backend.prepare(model("g (seq(float[]) x) => (y) { y = Pack(x) }")), "ops: Pack"),
        (lambda: onnx_backend.run_model(DIFFERENCE, [X]), "takes the inputs"),
        (lambda: onnx_backend.run_model(DIFFERENCE, {"a": X, "c": X}), "unknown input 'c'"),
        (lambda: onnx_backend.run_model(DIFFERENCE, {"a": X}), "missing input"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(sh.ShoalError, match=message):
        call()
