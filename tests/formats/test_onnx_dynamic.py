"""Tests of ONNX models with data-dependent shapes, control flow and random ops."""

import re

import numpy as np
import onnxruntime
import pytest
from testing_utils import assert_close, random_array

import shoal as sh

BODY = "body = b (int64 i, bool c, {inputs}) => (go, {outputs}) {{ {nodes} }}"


def floats(*shape):
    return random_array(np.random.default_rng(sum(shape)), shape)


def integers(*numbers):
    return np.array(numbers, np.int64)


@pytest.fixture
def check_round_trip(tmp_path, device):
    """Returns a function that imports a model, saves it as `.shoal` and loads it again.

    The function checks that the model then matches ONNX Runtime, and that no run triggers a recompilation.
    """

    def check(path, *runs):
        sh.save(sh.load(path), tmp_path / "model.shoal")
        program = sh.Session(device).compile(sh.load(tmp_path / "model.shoal"))
        session, compiled = onnxruntime.InferenceSession(path), program.stats.compilations
        for inputs in runs:
            assert_close(program.run(inputs), session.run(None, inputs))
        assert program.stats.compilations == compiled
        return program

    return check


@pytest.mark.parametrize(
    ("body", "length", "cases"),
    [
        ("a = Reshape(x, s)  y = Softmax(a)", 2, [(-1, 6), (0, -1), (2, -1)]),
        ("a = Unsqueeze(x, zero)  y = Expand(a, s)", 4, [(3, 1, 1, 1), (1, 4, 2, 6), (0, 1, 1, 6)]),
        ("a, b = Split<num_outputs=2>(s)  y = Slice(x, a, b, one)", 2, [(0, 1), (-1, 99), (2, 1), (-9, -1)]),
        (
            "a, b, c, d = Split<num_outputs=4>(s)  y = Slice(x, a, b, c, d)",
            4,
            [(-1, -99, 2, -2), (1, 9, 0, 2)],
        ),
        ("a = ReduceMax(x, s)  y = Sub(x, a)", 1, [(0,), (-1,)]),
        ("a = ReduceMax(x, s)  b = Shape(x)  y = Expand(a, b)", 1, [(0,), (1,)]),
        ("y = ReduceMax<keepdims=0>(x, s)", 2, [(0, 1), (-1, 0), (1, 2)]),
        ("y = Pad(x, s, , one)", 2, [(1, 2), (-1, 3), (0, 0)]),
        ('y = Pad<mode="reflect">(x, s, , two)', 2, [(1, 2), (-2, 3)]),
        ("y, at = TopK<axis=0>(x, s)", 1, [(1,), (3,), (0,)]),
        ("n = Squeeze(s)  k = Squeeze(two)  y = Range(k, n, k)", 1, [(9,), (-4,), (2,)]),
    ],
)
def test_shape_operands_given_at_run_time(onnx_file, check_round_trip, body, length, cases):
    text = f"g (float[n, 2, 6] x, int64[{length}] s) => (y) {{ {body} }}"
    path = onnx_file(text, zero=[0], one=[1], two=[2])
    check_round_trip(path, *({"x": floats(4, 2, 6), "s": integers(*operand)} for operand in cases))


def test_a_partly_dynamic_shape_keeps_its_static_sizes(onnx_file):
    text = """g (float[n, 6] x, int64[1] rows) => (y) {
        shape = Concat<axis=0>(one, rows, three)  a = Reshape(x, shape)  y = MatMul(a, w) }"""
    graph = sh.load(onnx_file(text, one=[1], three=[3], w=floats(3, 4)))
    assert graph.outputs["y"].shape == (1, "reshape_2", 4)


def test_later_ops_use_a_data_dependent_size(onnx_file, check_round_trip):
    text = """g (float[n, 3] x) => (y, total) {
        sums = ReduceSum<keepdims=0>(x, one)  keep = Greater(sums, least)  at = NonZero(keep)
        rows = Squeeze(at, zero)  chosen = Gather(x, rows)  y = MatMul(chosen, w)  total = ReduceSum(y) }"""
    path = onnx_file(text, zero=[0], one=[1], least=np.float32(0), w=floats(3, 20))
    check_round_trip(path, {"x": floats(9, 3)}, {"x": -abs(floats(9, 3))}, {"x": floats(40, 3)})


@pytest.mark.parametrize(
    ("body", "operand", "message"),
    [
        ("y = Reshape(x, s)", (4, 2), r"with .*reshape_\d = 4.*the elements do not fill .*ONNX Reshape 'y'"),
        ("y = ConstantOfShape(s)", (2, -1), r"sizes must be from 0 .* \[2, -1\] \(ONNX ConstantOfShape 'y'"),
        ("y = ConstantOfShape(s)", (2**24, 2**23), "memory"),
        ("y = ReduceSum(x, s)", (0, 3), "index 3 is out of range"),
        ("y = Expand(x, s)", (5, 3), "does not broadcast"),
    ],
)
def test_a_bad_value_is_refused_and_the_program_stays_usable(onnx_file, device, body, operand, message):
    path = onnx_file(f"g (float[1, 2, 3] x, int64[2] s) => (y) {{ {body} }}")
    program = sh.Session(device).compile(sh.load(path))
    with pytest.raises(sh.ShoalError, match=message):
        program.run({"x": floats(1, 2, 3), "s": integers(*operand)})
    assert program.run({"x": floats(1, 2, 3), "s": integers(*((0, 1) if "Sum" in body else (2, 3)))})[0].size


def test_a_slice_of_one_from_a_dynamic_axis_broadcasts_and_squeezes(onnx_file, check_round_trip):
    text = """g (float[b, n] x) => (y, z) {
        column = Slice(x, two, three, one)  y = Mul(x, column)
        shape = Shape(x)  rows = Gather(shape, zero)  lone = Equal(rows, one)
        z = If(lone) <
            then_branch = t () => (a) { a = Squeeze(y, zero) }, else_branch = e () => (b) { b = Identity(y) }>
        }"""
    program = check_round_trip(onnx_file(text, zero=[0], one=[1], two=[2], three=[3]), {"x": floats(1, 5)})
    with pytest.raises(sh.ShoalError, match=r"with b = 2: the condition must hold.*ONNX If 'z'"):
        program.run({"x": floats(2, 5)})


def test_branches_of_different_sizes(onnx_file, check_round_trip):
    text = """g (float[n] x, bool flag) => (y) {
        z = If(flag) <
            then_branch = t () => (a) { a = Concat<axis=0>(x, x) },
            else_branch = e () => (b) { keep = Greater(x, zero)  b = Compress(x, keep) }>
        y = Exp(z) }"""
    runs = [{"x": floats(n), "flag": np.array(flag)} for n in (5, 9) for flag in (True, False)]
    check_round_trip(onnx_file(text, zero=np.float32(0)), *runs)


def test_a_loop_that_grows_its_value_until_a_condition(onnx_file, check_round_trip):
    nodes = """last = Gather(v, minus)  next = MatMul(last, w)  grown = Concat<axis=0>(v, next)
        size = ReduceSumSquare<keepdims=0>(grown)  go = Less(size, limit)"""
    body = BODY.format(inputs="float[?, 3] v", outputs="grown, size", nodes=nodes)
    text = f"""g (float[1, 3] x, int64 most, bool start, float limit) => (y, sizes) {{
        y, sizes = Loop(most, start, x) <{body}> }}"""
    cases = [(5, True, 1e9), (50, True, 1e4), (0, True, 1.0), (3, False, 1.0)]
    runs = [
        {"x": floats(1, 3), "most": np.array(most), "start": np.array(start), "limit": np.array(limit, "f")}
        for most, start, limit in cases
    ]
    program = check_round_trip(onnx_file(text, minus=[-1], w=floats(3, 3)), *runs)
    program.set_param("w", np.eye(3))
    assert_close(program.run(runs[0])[0], floats(1, 3).repeat(6, 0))


def test_nested_loops_whose_inner_count_varies(onnx_file, check_round_trip):
    inner = "body = n (int64 j, bool d, float[2] u) => (d, sum) { sum = Add(u, x) }"
    body = BODY.format(
        inputs="float[2] v", outputs="w, w", nodes=f"go = Identity(c)  w = Loop(i, c, v) <{inner}>"
    )
    body = body.replace("w, w", "w, row").replace("> }", ">  row = Neg(w) }")
    text = f"g (float[2] x, int64 n) => (y, rows) {{ y, rows = Loop(n, yes, x) <{body}> }}"
    check_round_trip(onnx_file(text, yes=True), {"x": floats(2), "n": np.array(4)})


def test_a_loop_that_reads_one_sequence_and_appends_to_another(onnx_file, check_round_trip):
    nodes = """go = Identity(c)  step = SequenceAt(steps, i)  sum = Add(h, step)  next = Tanh(sum)
        more = SequenceInsert(seen, sum)  most = SequenceInsert(more, next)  row = Neg(next)"""
    body = BODY.format(inputs="seq(float[?, 3]) seen, float[?, 3] h", outputs="most, next, row", nodes=nodes)
    text = f"""g (float[b, n, 3] x, float[b, 3] first) => (y, joined, last, rows) {{
        steps = SplitToSequence<axis=1, keepdims=0>(x)  n = SequenceLength(steps)
        list = SequenceConstruct(first)
        all, last, rows = Loop(n, yes, list, first) <{body}>
        y = ConcatFromSequence<axis=1, new_axis=1>(all)  joined = ConcatFromSequence<axis=-1>(all) }}"""
    runs = [{"x": floats(b, n, 3), "first": floats(b, 3)} for b, n in [(2, 4), (1, 1)]]
    check_round_trip(onnx_file(text, yes=True), *runs)


def test_scan_along_other_axes_and_backwards(onnx_file, check_round_trip):
    text = """g (float[2] start, float[2, n] x) => (y, rows) {
        y, rows = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[1], body = b (float[2] total, float[2] row) => (next, out) {
                scaled = Mul(total, w)  next = Add(scaled, row)  out = Tanh(next) }> }"""
    check_round_trip(onnx_file(text, w=floats(2)), *({"start": floats(2), "x": floats(2, n)} for n in (1, 7)))


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, 'activations=["Relu", "LeakyRelu"], activation_alpha=[0.3]'),
        (
            "RNN",
            1,
            'activations=["Affine", "ScaledTanh"], activation_alpha=[0.3, 2.0], activation_beta=[0.1, 0.5]',
        ),
        ("RNN", 1, 'activations=["Elu", "HardSigmoid"], activation_alpha=[0.3, 0.4], activation_beta=[0.1]'),
        ("GRU", 3, "linear_before_reset=1"),
        ("GRU", 3, "clip=0.7"),
        ("LSTM", 4, "clip=2.0"),
        ("LSTM", 4, "input_forget=1"),
    ],
)
def test_recurrent_ops_in_both_directions_on_ragged_batches(
    onnx_file, check_round_trip, op, gates, attributes
):
    text = f"""g (float[t, n, 3] x, int32[n] lengths) => (y, last) {{
        y, last = {op}<hidden_size=5, direction="bidirectional", {attributes}>(x, w, r, b, lengths) }}"""
    weights = {"w": floats(2, 5 * gates, 3) / 3, "r": floats(2, 5 * gates, 5) / 3, "b": floats(2, 10 * gates)}
    runs = [{"x": floats(t, len(n), 3), "lengths": np.int32(n)} for t, n in [(6, [6, 2, 4]), (1, [1])]]
    check_round_trip(onnx_file(text, **weights), *runs)


EARLY_EXIT_BODY = BODY.format(
    inputs="float[?, 3] v",
    outputs="next, row",
    nodes="""wide = MatMul(v, w)  next = Sin(wide)  row = Mul(next, v)  go = Less(i, two)""",
)


@pytest.mark.parametrize(
    ("body", "gates"),
    [
        ('z, h, c = LSTM<hidden_size=3, direction="bidirectional">(x, w, w, , lengths)  y = Add(z, c)', 4),
        ('y = GRU<hidden_size=3, direction="bidirectional">(x, w, w)', 3),
        (f"a = Gather(x, two)  z, rows = Loop(, yes, a) <{EARLY_EXIT_BODY}>  y = Mul(rows, z)", 0),
    ],
    ids=["LSTM", "GRU", "Loop"],
)
def test_loops_differentiate(onnx_file, tmp_path, device, body, gates):
    """Gradients, saved and loaded as `.shoal`, match finite differences in ONNX Runtime."""
    text = f"g (float[t, n, 3] x, float{[2, 3 * gates, 3] if gates else [3, 3]} w) => (y) {{ {body} }}"
    path = onnx_file(text, lengths=np.int32([4, 2]), two=2, yes=True)
    sh.save(sh.grad_with_loss(sh.load(path), ["x", "w"]), tmp_path / "gradients.shoal")
    program = sh.Session(device).compile(sh.load(tmp_path / "gradients.shoal"))
    inputs = {"x": floats(4, 2, 3) / 3, "w": floats(*program.inputs["w"].shape) / 4}
    session, step = onnxruntime.InferenceSession(path), np.float32(3e-3)
    for (name, x), gradient in zip(inputs.items(), program.run(inputs)[1:]):
        direction = np.cos(np.arange(x.size, dtype="f")).reshape(x.shape)
        ahead, behind = (session.run(None, inputs | {name: x + by * direction})[0] for by in (step, -step))
        assert np.vdot(gradient, direction) == pytest.approx((ahead - behind).sum() / (2 * step), abs=2e-3)


def test_the_gradient_of_a_result_whose_size_depends_on_values(onnx_file, device):
    path = onnx_file(
        "g (float[n] x) => (y) { keep = Greater(x, zero)  y = Compress(x, keep) }", zero=np.float32(0)
    )
    program, x = sh.Session(device).compile(sh.grad_with_loss(sh.load(path), ["x"])), np.float32([3, -1, 2])
    assert program.run({"x": x})[1].tolist() == [1, 0, 1]
    assert program.run({"x": x, "d_output": [5, 7]})[1].tolist() == [5, 0, 7]
    assert program.run({"x": -x})[1].tolist() == [0, 1, 0]
    with pytest.raises(sh.ShoalError, match="'d_output' does not broadcast to the loss"):
        program.run({"x": x, "d_output": [5, 7, 9]})


def test_a_loop_whose_value_grows_has_no_reverse_derivative(onnx_file):
    body = BODY.format(inputs="float[?] v", outputs="w", nodes="go = Identity(c)  w = Concat<axis=0>(v, v)")
    graph = sh.load(onnx_file(f"g (float[n] x) => (y) {{ y = Loop(two, , x) <{body}> }}", two=2))
    with pytest.raises(sh.ShoalError, match=r"change their sizes has no reverse derivative.*ONNX Loop 'y'"):
        sh.grad_with_loss(graph, ["x"])


def test_size_expressions_that_would_double_at_each_layer(onnx_file, check_round_trip):
    layers = (
        f"""n{i} = Shape(x{i})  short{i} = Sub(nine, n{i})  half{i} = Div(short{i}, two)
        widths{i} = Concat<axis=0>(half{i}, half{i})  x{i + 1} = Pad(x{i}, widths{i})"""
        for i in range(12)
    )
    path = onnx_file(f"g (float[n] x0) => (x12) {{ {' '.join(layers)} }}", two=[2], nine=[9])
    check_round_trip(path, *({"x0": floats(n)} for n in (2, 9, 14)))


def test_random_draws_differ_by_run_and_iteration_and_repeat_in_a_new_program(onnx_file, device):
    nodes = "go = Identity(c)  w = Identity(v)  row = RandomNormalLike<mean=2.0, scale=3.0>(x)"
    body = BODY.format(inputs="float[?] v", outputs="w, row", nodes=nodes)
    graph = sh.load(onnx_file(f"g (float[n] x) => (y) {{ z, y = Loop(two, , x) <{body}> }}", two=2))
    programs = [sh.Session(device).compile(graph) for _ in range(2)]
    first, second, again = (programs[n].run({"x": floats(9999)})[0] for n in (0, 0, 1))
    assert np.array_equal(first, again)
    rows = np.concatenate([first, second])
    assert np.allclose(rows.mean(1), 2, atol=0.15)
    assert np.allclose(np.cov(rows), 9 * np.eye(4), atol=0.6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Loop(, , x) <body = b (int64 i, bool c, float[2] v) => (c, v) {}>", "the loop never ends"),
        (
            "y = If(flag) <then_branch = t () => (x) {}, else_branch = e () => (b) { b = Flatten(x) }>",
            "the same numbers of axes",
        ),
    ],
)
def test_refusals(onnx_file, body, message):
    with pytest.raises(sh.ShoalError, match=re.escape(message)):
        sh.load(onnx_file(f"g (float[2] x, bool flag) => (y) {{ {body} }}"))
