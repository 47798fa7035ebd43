"""`grad_with_loss`."""

import numpy as np
import pytest
from testing_utils import assert_close

import shoal as sh
from shoal import ops

X = np.float32([[1, 2], [3, 4], [5, 6]])
W = np.float32([0.5, -1])


def linear_model():
    graph = sh.Graph()
    x, w = graph.input("x", ("batch", 2)), graph.param("w", (2,), value=W)
    graph.param("spare", (3,))
    graph.input("count", (), "int32")
    graph.set_outputs(loss=x @ w, doubled=x * 2)
    return graph


def test_outputs_are_the_loss_the_others_and_the_gradients_in_order(device):
    graph = linear_model()
    before = str(graph)
    backward = sh.grad_with_loss(graph, ["spare", graph.params["w"], "x", "w"])
    assert list(backward.outputs) == ["loss", "doubled", "d_spare", "d_w", "d_x", "d_w_"]
    outputs = sh.Session(device).compile(backward).run({"x": X, "count": 1})
    assert_close(outputs, [X @ W, X * 2, np.zeros(3, "float32"), X.sum(0), np.tile(W, (3, 1)), X.sum(0)])
    assert str(graph) == before


def test_d_output_weights_the_loss_and_may_come_and_go(device):
    backward = sh.grad_with_loss(linear_model(), "w")
    assert "input d_output: float32[batch] = 1.0" in str(backward)
    program, weights = sh.Session(device).compile(backward), np.float32([1, 0, 2])
    inputs = {"x": X, "count": np.array(1, "int32")}
    for _ in range(2):
        assert_close(program.run(inputs | {"d_output": weights})[-1], weights @ X)
        assert_close(program.run(inputs)[-1], X.sum(0))
        assert_close(program.run(inputs | {"x": X[:1]})[-1], X[0])
    with pytest.raises(sh.ShoalError, match="d_output"):
        program.run(inputs | {"d_output": np.ones(2)})


def test_d_output_stays_optional_in_a_saved_graph(tmp_path, device):
    sh.save(sh.grad_with_loss(linear_model(), "w"), tmp_path / "backward.shoal")
    program = sh.Session(device).compile(sh.load(tmp_path / "backward.shoal"))
    assert_close(program.run({"x": X, "count": 1})[-1], X.sum(0))


def test_states_still_update(device):
    graph = sh.Graph()
    x, total = graph.input("x", ()), graph.state("total", ())
    graph.update(total, total + x)
    graph.set_outputs(total * x)
    program = sh.Session(device).compile(sh.grad_with_loss(graph, [x]))
    assert [program.run({"x": 2.0})[1] for _ in range(3)] == [0, 2, 4]


def test_a_backward_graph_differentiates_again(device):
    graph = sh.Graph()
    graph.set_outputs(graph.input("x", ()) ** 3)
    backward = sh.grad_with_loss(graph, ["x"])
    backward.set_outputs(backward.outputs["d_x"])
    assert sh.Session(device).compile(sh.grad_with_loss(backward, ["x"])).run({"x": 2.0}) == [12, 12]


def test_a_deep_graph_needs_no_recursion():
    graph = sh.Graph()
    y = x = graph.input("x", ())
    for _ in range(3000):
        y = y + x
    graph.set_outputs(y)
    assert sh.Session("reference").compile(sh.grad_with_loss(graph, [x])).run({"x": 1.0})[1] == 3001


@pytest.mark.parametrize(
    ("wrt", "complaint"),
    [
        (["count"], "only floats have gradients, and 'count' is int32"),
        (["v"], "'v' is not a param or an input"),
        ([linear_model().params["w"]], "is not a param or an input"),
        (3, "3 is not a param or an input"),
    ],
)
def test_a_wrong_wrt_is_refused_at_the_users_line(wrt, complaint):
    with pytest.raises(sh.ShoalError, match=rf"{complaint}.*test_reverse_mode.py:\d+"):
        sh.grad_with_loss(linear_model(), wrt)


def test_loops_whose_trip_counts_depend_on_values(device):
    def power(x, w):
        def step(a):
            return ops.while_loop(lambda b: b < 3 * a, lambda b: b * w, a)

        return ops.while_loop(lambda a: a < 9, step, x)

    gradient = sh.jit(sh.grad(power, (0, 1)), device=device)
    assert gradient(1.0, 2.0) == (16, 4 * 8)
    assert gradient(3.0, 4.0) == (4, 3)
    assert gradient(10.0, 2.0) == (1, 0)
