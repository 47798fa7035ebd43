"""Tests of `jit`, `grad`, `vmap`, `jvp` and `hvp` on Python functions."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
from testing_utils import assert_close, random_array

import shoal as sh
from shoal import ops

Pair = collections.namedtuple("Pair", "first second")
X = random_array(np.random.default_rng(0), (3, 4), "float64")


def counted(function):
    def wrapper(*args, **kwargs):
        wrapper.calls += 1
        return function(*args, **kwargs)

    wrapper.calls = 0
    return wrapper


def product(x, y):
    return x * y


def test_jit_takes_and_returns_trees(device):
    def function(tree, *, scale):
        return {"sum": Pair(tree["a"][0] + tree["b"].first, None), "rest": [tree["b"].second * scale, 7]}

    result = sh.jit(function, device=device)({"a": [X, None], "b": Pair(0.1, np.int32(3))}, scale=2)
    assert_close(result["sum"].first, X + 0.1, 1e-15)
    assert (result["sum"].second, result["rest"]) == (None, [6, 7])
    assert sh.jit(lambda: None, device=device)() is None
    assert sh.jit(lambda x: x, device=device)(1.5).dtype == "float32"


def test_jit_traces_once_for_each_structure_shape_and_dtype():
    function = counted(lambda x, y: x * y)
    jitted = sh.jit(function, device="reference")
    for x, y in [(X, 1.0), (X + 1, 2.0), (X[:2], 1.0), (np.float32(X), 1.0), (X, 1), (X, 3.0)]:
        assert_close(jitted(x, y), x * y)
    assert function.calls == 4


def test_the_cache_is_bounded():
    function = counted(lambda x: x)
    jitted = sh.jit(function, device="reference")
    for size in [*range(100), 99, 0]:
        jitted(np.zeros(size))
    assert function.calls == 101


def test_static_arguments_stay_python_values():
    jitted = sh.jit(lambda x, shape, name: x.reshape(shape) * len(name), (1, -1), device="reference")
    assert_close(jitted(X, (2, 6), "ab"), X.reshape(2, 6) * 2)
    assert_close(jitted(X, (12,), "abc"), X.ravel() * 3)
    assert sh.grad(lambda x, n, mode: x**n if mode == "power" and n > 2 else x)(2.0, 3, "power") == 12


def test_jit_makes_a_decorator_when_given_no_function():
    @sh.jit(static_argnums=1, device="reference")
    def rows(x, count):
        return x[:count]

    assert_close(rows(X, 2), X[:2])
    assert rows.__name__ == "rows"


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint64", "float16", "float32"])
@pytest.mark.parametrize(
    "function",
    [lambda x, n: x + n, lambda x, n: (n * 2 - 1) * x, lambda x, n: x // n, lambda x, n: x < n + 250],
)
def test_python_ints_are_weakly_typed(function, dtype, device):
    traced, x = counted(function), np.array([250, 3], dtype)
    jitted = sh.jit(traced, device=device)
    for number in (10, 1, 99):
        assert_close(jitted(x, number), function(x, number))
    assert traced.calls == 1


@pytest.mark.parametrize(
    "transform", [sh.jit, lambda f: sh.jit(sh.jit(f)), lambda f: sh.vmap(f, (0, None, None))]
)
def test_python_floats_are_weakly_typed(transform):
    def function(x, wide, rate):
        return x * (1 - rate / 2), wide * rate

    x = np.float16([1, 3])
    narrow, wide = transform(function)(x, X[0, 0], 0.1)
    assert_close(narrow, x * 0.95)
    assert (wide == X[0, 0] * 0.1).all()


@pytest.mark.parametrize("function", [lambda x, n: x * (n / 3), lambda x, n: x * (n * 0.1)])
def test_floats_made_from_python_ints_keep_double_precision(function):
    x = np.float64([1, 3])
    assert sh.jit(function)(x, 7).tolist() == function(x, 7).tolist()


def test_numpy_scalars_and_casts_are_not_weak():
    x = np.uint8([250])
    assert_close(sh.jit(ops.add)(x, np.int64(10)), np.int64([260]))
    assert_close(sh.jit(lambda x, n: x + n.astype("int64"))(x, 10), np.int64([260]))
    assert_close(sh.jit(ops.multiply)(x, 0.5), np.float32([125]))


@pytest.mark.parametrize(
    "function",
    [ops.minimum, lambda x, n: x + (n + 1), lambda x, n: ops.cond(x.sum() > 0, lambda: x + n, lambda: x)],
)
def test_a_python_int_out_of_range_for_the_dtype_is_refused(function):
    jitted, x = sh.jit(function, device="reference"), np.uint8([1])
    assert jitted(x, 200).dtype == "uint8"
    for number in (300, -5):
        with pytest.raises(sh.ShoalError, match="is out of range for an array of uint8"):
            jitted(x, number)


@dataclasses.dataclass(frozen=True)
class Settings:
    factor: object


class Boxed:
    def __init__(self, factor):
        self.factor = factor

    def __eq__(self, other):
        return self.factor == other.factor

    def __hash__(self):
        return hash(self.factor)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda k: k, lambda k: k),
        (lambda k: ("a", (k,)), lambda k: k[1][0]),
        (lambda k: Pair(k, None), lambda k: k.first),
        (lambda k: frozenset([k]), lambda k: min(k)),
        (lambda k: Settings((k,)), lambda k: k.factor[0]),
        (Boxed, lambda k: k.factor),
    ],
)
def test_static_values_that_are_equal_but_differ_in_type_or_sign_compile_separately(wrap, unwrap):
    seen, numbers = [], [1, 1.0, True, np.float32(1), 0.0, -0.0, 0, False]

    def by_argument(x, static):
        seen.append(repr(unwrap(static)))
        return x

    as_argument = sh.jit(by_argument, 1, device="reference")
    as_key = sh.jit(lambda tree: by_argument(X, *tree[0]), device="reference")
    for jitted in (lambda key: as_argument(X, key), lambda key: as_key([{key: X}])):
        seen.clear()
        for number in numbers * 2:
            jitted(wrap(number))
        assert seen == list(map(repr, numbers))


def test_arange_needs_no_graph_in_a_traced_function():
    add_squares = sh.jit(lambda x: x + ops.arange(4) * ops.arange(size=x.shape[0]))
    assert add_squares(np.ones(4, "i")).tolist() == [1, 2, 5, 10]
    with pytest.raises(sh.ShoalError, match=r"write arange\(graph, 6\)"):
        ops.arange(6)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: ops.add(x, x, out=x), r"add: .*'out'.*add\(x, y\)"),
        (lambda x: ops.softmax(), r"softmax: missing.*softmax\(x, axis=-1\)"),
        (lambda x: ops.arange(0, 6, 2), r"arange\(graph=None, size=None\)"),
        (lambda x: ops.arange(2, 6), r"start \+ step \* arange"),
        (lambda x: x.sum(dtype="float64"), r"sum: .*'dtype'.*sum\(x, axis=None"),
        (lambda x: x.astype("int8", copy=False), r"astype: .*'copy'.*astype\(x, dtype\)"),
        (lambda x: x.reshape(-1, order="F"), r"reshape: .*'order'"),
        (lambda x: x.graph.input("y"), r"input: missing.*'shape'"),
        (lambda x: sh.jit(ops.sin, donate_argnums=0), r"jit: .*'donate_argnums'.*static_argnums=\(\)"),
        (lambda x: sh.grad(ops.sin, holomorphic=True), r"grad\(function, argnums=0, has_aux=False\)"),
        (lambda x: sh.grad_with_loss(), r"grad_with_loss: missing"),
        (lambda x: sh.jit(product)(X), r"product: missing.*product\(x, y\)"),
        (lambda x: sh.vmap(product)(X), r"product: missing.*product\(x, y\)"),
    ],
)
def test_wrong_arguments_name_the_function_and_its_signature(mistake, message):
    with pytest.raises(sh.ShoalError, match=rf"{message}.*test_jit.py:\d+") as caught:
        mistake(sh.Graph().input("x", (3,)))
    assert isinstance(caught.value, TypeError)


def test_a_type_error_in_the_users_own_code_is_left_alone():
    with pytest.raises(TypeError, match="has no len") as caught:
        sh.jit(lambda x: ops.cond(x > 0, lambda: len(1), lambda: x))(1.0)
    assert not isinstance(caught.value, sh.ShoalError)


def test_public_functions_can_be_pickled():
    functions = [ops.add, ops.sum, sh.jit, sh.grad_with_loss]
    assert pickle.loads(pickle.dumps(functions)) == functions


def test_grad_follows_argnums_and_aux():
    def loss(params, x):
        return (params["w"] * x).sum() + params["b"][0], {"size": x.size}

    params = {"w": X, "b": (2.0,)}
    (value, aux), (d_params, d_x) = sh.value_and_grad(loss, (0, 1), has_aux=True)(params, X + 1)
    assert (value, aux, d_params["b"]) == (pytest.approx((X * (X + 1)).sum() + 2), {"size": 12}, (1,))
    assert_close([d_params["w"], d_x], [X + 1, X])
    assert_close(sh.grad(loss, -1, has_aux=True)(params, X)[0], X)


def test_derivatives_compose_to_any_order():
    def forward(function):
        return lambda x: sh.jvp(function, (x,), (1.0,))[1]

    x = np.float64(0.7)
    assert sh.grad(sh.jit(sh.grad(sh.grad(ops.sin))))(x) == pytest.approx(-np.cos(x))
    assert forward(sh.grad(forward(sh.grad(ops.sin))))(x) == pytest.approx(np.sin(x))


def test_nested_derivatives_keep_their_variables_apart():
    assert sh.grad(lambda x: x * sh.grad(lambda y: x + y)(x))(3.0) == 1
    assert sh.grad(lambda x: sh.grad(lambda y: x * y * y)(2.0))(3.0) == 4
    assert sh.grad(lambda x: sh.jvp(lambda y: x * y, (x,), (x,))[1])(3.0) == 6
    assert sh.grad(lambda x, y: x * y * y, (0, 1))(2.0, 2.0) == (4, 8)
    assert sh.jit(lambda x: sh.grad(lambda a, b: a * b)(x, x))(2.0) == 2


def test_jvp_matches_dicts_by_key_and_sees_a_changed_closure():
    scale = 1.0

    def function(tree):
        return tree["a"] * scale + 2 * tree["b"], tree["a"] > 0

    for scale in (1.0, 5.0):
        value, tangent, aux = sh.jvp(function, [{"a": 1.0, "b": 1.0}], [{"b": 0.0, "a": 1.0}], has_aux=True)
        assert (value, tangent, aux) == (scale + 2, scale, True)


def test_hvp():
    assert_close(sh.hvp(lambda x: (x**3).sum(), (X,), (X + 1,)), 6 * X * (X + 1))
    assert sh.hvp(lambda x, y: x * x * y, (1.0, 3.0), (1.0, 0.0)) == (6, 2)


def test_vmap_maps_any_axis():
    assert_close(sh.vmap(ops.matmul, (1, None))(X, X[:, 0]), X[:, 0] @ X)
    assert_close(
        sh.vmap(sh.vmap(ops.multiply, (None, 0)), (0, None), -1)(X[0], X[:, 0]), np.outer(X[:, 0], X[0])
    )
    mapped, shared = sh.vmap(lambda d: (d["x"] + d["y"], d["y"]), [{"y": None, "x": -1}], (1, None))(
        {"x": X, "y": 1.0}
    )
    assert_close([mapped, shared], [X + 1, np.array(1.0)])
    assert_close(sh.vmap(lambda x: 2.0)(X), np.float32([2, 2, 2]))
    assert sh.vmap(ops.sum)(X[:0]).shape == (0,)


def test_vmap_and_grad_compose_both_ways():
    def loss(table, index):
        return (table[index] ** 2).sum()

    indices = np.array([[0, 2], [2, 2]])
    per_example = sh.vmap(sh.grad(loss), (None, 0))(X, indices)
    assert_close(per_example, 2 * X * np.array([[1, 0, 1], [0, 0, 2]])[..., None])
    assert_close(
        sh.grad(lambda table: sh.vmap(lambda i: loss(table, i))(indices).sum())(X), per_example.sum(0)
    )


def test_transforms_work_on_the_values_of_a_graph_with_dynamic_sizes(device):
    graph = sh.Graph()
    x, w = graph.input("x", ("batch", 4), "float64"), graph.param("w", (4,), "float64", X[0])
    graph.set_outputs(sh.vmap(lambda row: sh.grad(lambda w: ops.sin(row @ w))(w))(x))
    assert_close(sh.Session(device).compile(graph).run({"x": X}), [np.cos(X @ X[0])[:, None] * X])


def test_control_flow_composes_with_transforms(device):
    def piecewise(x, flag):
        inner = sh.grad(lambda y: ops.cond(flag, lambda: y**3, lambda: x * y))
        return ops.cond(x > 0, lambda: inner(x), lambda: -x)

    def doubled_past_ten(x):
        return ops.while_loop(lambda a: a < 10, lambda a: a * 2, x)

    xs, flags = np.float32([2, 2, -1]), np.array([True, False, True])
    slope = sh.jit(sh.grad(piecewise), device=device)
    assert [slope(*pair) for pair in zip(xs, flags)] == [12, 1, -1]
    assert sh.jit(sh.vmap(slope), device=device)(xs, flags).tolist() == [12, 1, -1]
    both = sh.jit(sh.vmap(lambda x: sh.jvp(doubled_past_ten, (x,), (1.0,))), device=device)
    assert np.array(both(np.float32([1, 6, 20]))).tolist() == [[16, 12, 20], [16, 2, 1]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sh.grad(ops.sum)(np.arange(3)), r"only floats have derivatives.*int64\[3\]"),
        (lambda: sh.grad(ops.sin)(3), "only floats have derivatives.*the int 3"),
        (lambda: sh.grad(ops.sin)(X), r"must return a float scalar.*float64\[3, 4\]"),
        (lambda: sh.grad(ops.sum, 1)(X), "argnums is 1, and the call has 1"),
        (lambda: sh.grad(ops.sum, has_aux=True)(X), r"must return \(loss, aux\)"),
        (lambda: sh.grad(X), "expected a function"),
        (lambda: sh.jit(lambda x: x if x > 0 else -x)(1.0), "cannot branch"),
        (lambda: sh.jit(lambda x: x)("text"), "holds a str.*static_argnums"),
        (lambda: sh.jit(lambda x: x)(2**70), "does not fit"),
        (lambda: sh.jit(lambda x: x)(np.array(["a"])), "dtype"),
        (lambda: sh.jit(lambda x: "text")(1.0), "str"),
        (lambda: sh.jit(lambda x: 1, 0)([1]), "must be hashable"),
        (lambda: sh.jvp(ops.sin, X, X), "must be tuples"),
        (lambda: sh.jvp(ops.sin, (X,), (X[0],)), r"its tangent is float64\[4\]"),
        (lambda: sh.jvp(ops.sin, (X,), ({"a": X},)), "a dict of 'a' where a leaf belongs"),
        (lambda: sh.vmap(ops.add)(X, X.T), r"differ in size: \[3, 4\]"),
        (lambda: sh.vmap(ops.add, (0,))(X, X), "a tuple of 1 where a tuple of 2 belongs"),
        (lambda: sh.vmap(ops.sin, 2)(X), "axis 2 is out of range"),
        (lambda: sh.vmap(ops.sin, None)(X), "no argument is mapped"),
        (lambda: sh.vmap(ops.sin, out_axes=None)(X), "differs between examples"),
    ],
)
def test_mistakes_are_named_with_the_users_line(mistake, message):
    with pytest.raises(sh.ShoalError, match=rf"{message}.*test_jit.py:\d+"):
        mistake()
