"""Control flow under vmap, against a Python loop over the examples."""

import numpy as np
import pytest
from testing_utils import assert_close, run

import shoal as sh
from shoal import ops

TABLE = np.float32([5, 6, 7])


def root(x, w):
    return ops.cond(x > 0, lambda: ops.sqrt(x * w[0]), lambda: x * w[1])


def look_up(x, w):
    return ops.cond((x >= 0) & (x < 3), lambda: w[x.astype("int32")] * x, lambda: x * 2)


def bad_for_every_example(x, w):
    """The first branch fails on the shared operand alone."""
    return ops.cond(x > 100, lambda: w[w[2].astype("int32")] + ops.log(-w[0]) * x, lambda: x * w[0])


def loop_in_a_branch(x, w):
    """The loop would never end for an example that is not positive."""

    def doubled():
        return ops.while_loop(lambda a: a < 20, lambda a: a * ops.sqrt(w[0]), x)

    return ops.cond(x > 0, doubled, lambda: ops.cond(x < -2, lambda: ops.log(-x) * w[1], lambda: x))


def walk(x, w):
    """One more iteration would read past the table, and take the root of a negative number."""

    def step(i, total):
        return i + 1, total * w[i] + ops.sqrt(2.5 - i + x * 0)

    return ops.while_loop(lambda i, _: i < 3, step, abs(x).astype("int32"), x)[1]


def branch_in_a_loop(x, w):
    return ops.while_loop(lambda a: a > 1, lambda a: root(ops.log(a) - 0.5, w), x)


FUNCTIONS = [root, look_up, bad_for_every_example, loop_in_a_branch, walk, branch_in_a_loop]


def with_gradients(function):
    def results(x, w):
        return [function(x, w), *sh.grad(lambda *xs: function(*xs).sum(), (0, 1))(x, w)]

    return results


def one_by_one(function, xs):
    each = sh.jit(with_gradients(function), device="reference")
    y, d_x, d_w = np.zeros_like(xs), np.zeros_like(xs), np.zeros_like(TABLE)
    for place in np.ndindex(xs.shape):
        y[place], d_x[place], share = each(xs[place], TABLE)
        d_w += share
    assert np.isfinite([y, d_x]).all() and np.isfinite(d_w).all()
    return [y, d_x, d_w]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_an_example_runs_only_its_own_code(function, device):
    graph = sh.Graph()
    graph.set_outputs(
        *with_gradients(sh.vmap(function, (0, None)))(graph.input("x", "n"), graph.input("w", 3))
    )
    program = sh.Session(device).compile(graph)
    for xs in map(np.float32, ([-9, 0, 1.5, 9, -1, 2.5], [-9, -4], [1.5, 2.5], [])):
        assert_close(program.run({"x": xs, "w": TABLE}), one_by_one(function, xs))


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(
    "xs", [np.float32([[-9, -4], [1.5, 9], [0, 2.5]]), np.zeros((2, 0), "f"), np.zeros((0, 2), "f")]
)
def test_nested_maps_and_forward_derivatives(function, xs):
    mapped, expected = sh.vmap(sh.vmap(function, (0, None)), (0, None)), one_by_one(function, xs)
    assert_close(run(with_gradients(mapped), xs, TABLE, device="reference"), expected)
    tangent = run(
        lambda x, w: sh.jvp(lambda x: mapped(x, w), [x], [ops.ones_like(x)])[1], xs, TABLE, device="reference"
    )
    assert_close(tangent, expected[1])


@pytest.mark.parametrize("function", [root, look_up])
@pytest.mark.every_device
def test_per_example_gradients_of_a_branch(function, device):
    xs = np.float32([-9, 0, 1.5, 9])
    found = run(sh.vmap(sh.grad(function, (0, 1)), (0, None)), xs, TABLE, device=device)
    assert_close([found[0], found[1].sum(0)], one_by_one(function, xs)[1:])


def test_an_example_that_takes_a_bad_branch_still_fails(device):
    with pytest.raises(sh.ShoalError, match="index 7 is out of range"):
        run(sh.vmap(bad_for_every_example, (0, None)), np.float32([1, 200]), TABLE, device=device)
