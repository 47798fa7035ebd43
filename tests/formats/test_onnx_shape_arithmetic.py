"""Tests that folding shape arithmetic at import time gives the same results as running the nodes."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from testing_utils import assert_close

import shoal as sh
from shoal.ir.sizes import parse

INT32, INT64, FLOAT = TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT
CONSTANTS = [-7, -4, -2, -1, 0, 1, 2, 3, 5, 2**16 + 1, 2**24 - 1, 2**30, 2**31 - 3, -(2**31) + 1]


def empty(*sizes):
    """Returns an input with a leading axis of size 0, so that large sizes take no memory."""
    return {"x": np.zeros((0, *sizes), np.float32)}


def random_arithmetic(rng, steps):
    """Generates random arithmetic on the sizes `a` and `b`: the nodes' text, result names and constants."""
    nodes, constants, dtypes = [], {}, {"a": INT64, "b": INT64}

    def node(op, dtype, *operands):
        nodes.append(f"v{len(nodes)} = {op}({', '.join(operands)})")
        dtypes[name := f"v{len(nodes) - 1}"] = dtype
        return name

    def constant(dtype, number):
        constants[name := f"k{len(constants)}"] = np.array([number], helper.tensor_dtype_to_np_dtype(dtype))
        return name

    def cast(x, dtype):
        return node(f"Cast<to={dtype}>", dtype, x)

    def operand(dtype):
        if rng.random() < 0.5:
            return constant(dtype, rng.choice(CONSTANTS + [2**40, 2**62] * (dtype == INT64)))
        return cast(rng.choice(["a", "b"]), dtype)

    x = "a"
    for _ in range(steps):
        x, kind = x if rng.random() < 0.8 else rng.choice(["a", "b"]), rng.integers(10)
        dtype = int(dtypes[x])
        if kind < 4:
            ops = ["Add", "Sub", "Sub", "Mul", "Mul"] + ["Min", "Max"] * (dtype != INT64)
            x = node(rng.choice(ops), dtype, *rng.permutation([x, operand(dtype)]))
        elif kind == 4:
            x = node(rng.choice(["Neg", "Abs"]), dtype, x)
        elif kind == 5 and dtype != FLOAT:
            divisor = node("Add", dtype, cast("b", dtype), constant(dtype, 2))
            divisor = rng.choice(
                [divisor, node("Neg", dtype, divisor), constant(dtype, rng.choice([-3, 2, 7]))]
            )
            x = node(rng.choice(["Div", "Mod", *["Mod<fmod=1>"] * (dtype == INT32)]), dtype, x, divisor)
        elif kind in (6, 7):
            comparison = rng.choice(["Equal", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
            x = node("Where", dtype, node(comparison, TensorProto.BOOL, x, operand(dtype)), operand(dtype), x)
        elif dtype == FLOAT:  # clamp first, as casting an out-of-range float is undefined
            x = cast(node("Min", FLOAT, node("Abs", FLOAT, x), constant(FLOAT, 2**40)), INT64)
        else:
            narrow = [TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT16]
            x = cast(cast(x, rng.choice([INT32, INT64, *narrow])), rng.choice([INT32, INT32, INT64, FLOAT]))
    return " ".join(nodes), list(dtypes)[2:], constants


@pytest.mark.parametrize("seed", range(12))
def test_random_arithmetic(onnx_file, seed):
    nodes, results, constants = random_arithmetic(np.random.default_rng(seed), 40)
    path = onnx_file(
        f"""g (float[0, m, n] x) => ({", ".join(results)}) {{
            a = Shape<start=1, end=2>(x)  b = Shape<start=2>(x)  {nodes} }}""",
        **constants,
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    program, session = (
        sh.Session("reference").compile(sh.load(path)),
        onnxruntime.InferenceSession(path, options),
    )
    for sizes in [(0, 0), (1, 2), (3, 1), (4, 5), (6, 3), (70_001, 40_000), (2**24 + 1, 7)]:
        for name, actual, expected in zip(
            results, program.run(empty(*sizes)), session.run(None, empty(*sizes))
        ):
            np.testing.assert_array_equal(actual, expected, f"{name} at {sizes}", strict=True)


@pytest.mark.parametrize(
    "body",
    [
        "d = Sub(n, four)  y = Equal(d, minus)",
        "d = Sub(n, four)  e = Equal(d, minus)  f = Where(e, four, d)  g = Abs(f)  y = ConstantOfShape(g)",
        """d = Sub(n, four)  e = Equal(d, minus)  y = If(e) <
            then_branch = t () => (a) { a = Neg(n) }, else_branch = f () => (b) { b = Abs(n) }>""",
        "m = Cast<to=6>(n)  p = Mul(m, large)  y = Cast<to=7>(p)",
        """m = Cast<to=6>(n)  p = Mul(m, large)  q = Div(p, large)  r = Abs(q)
        s = Cast<to=7>(r)  y = Tile(n, s)""",
        "p = Mul(n, huge)  y = Less(p, minus)",
    ],
)
def test_signs_and_overflow(onnx_file, matches_onnxruntime, body):
    text = f"g (float[0, n] x) => (y) {{ n = Shape<start=1>(x)  {body} }}"
    path = onnx_file(text, four=[4], minus=[-1], large=np.int32([2**30]), huge=[2**62])
    matches_onnxruntime(path, *map(empty, [1, 3, 5]))


@pytest.mark.parametrize("dtype", [INT32, FLOAT])
def test_sizes_that_a_dtype_does_not_hold(onnx_file, matches_onnxruntime, dtype):
    text = f"g (float[0, n] x) => (y) {{ n = Shape(x)  m = Cast<to={dtype}>(n)  y = Cast<to=7>(m) }}"
    matches_onnxruntime(onnx_file(text), *map(empty, [3, 2**24 + 1, 2**31 + 5]))


@pytest.mark.parametrize("dtype", [INT32, FLOAT])
def test_a_shape_from_narrow_arithmetic_folds_and_each_run_checks_it(onnx_file, device, dtype):
    text = f"""g (float[0, m, n] x) => (y) {{ shape = Shape<start=1>(x)  a = Cast<to={dtype}>(shape)
        b = ReduceProd(a)  c = Cast<to=7>(b)  target = Concat<axis=0>(zero, c)  y = Reshape(x, target) }}"""
    graph = sh.load(onnx_file(text, zero=[0]))
    assert [node.op.name for node in graph.nodes] == ["reshape"]
    program = sh.Session(device).compile(graph)
    assert program.run(empty(3, 5))[0].shape == (0, 15)
    with pytest.raises(sh.ShoalError, match="arithmetic on shapes is exact in its dtype only while"):
        program.run(empty(2**16, 2**16))


@pytest.mark.parametrize("count", ["Shape(rest)", "Sub(n, one)"])
def test_replacing_minus_one_in_a_shape_leaves_no_nodes(onnx_file, device, count):
    rest = "rest = Slice(x, one, n)" if "rest" in count else ""
    text = f"""g (float[n] x, float[1] z) => (y) {{ n = Shape(x)  {rest}  count = {count}
        unset = Equal(count, minus)  target = Where(unset, one, count)  y = Expand(z, target) }}"""
    path = onnx_file(text, one=[1], minus=[-1])
    graph, session = sh.load(path), onnxruntime.InferenceSession(path)
    assert [node.op.name for node in graph.nodes] == ["broadcast_to"]
    assert not rest or graph.outputs["y"].shape == (parse("n - 1"),)
    program = sh.Session(device).compile(graph)
    for n in (1, 4) if rest else (0, 1, 4):
        inputs = {"x": np.zeros(n, np.float32), "z": np.float32([7])}
        assert_close(program.run(inputs), session.run(None, inputs))
