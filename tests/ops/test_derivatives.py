"""Derivatives at the edges of their domains, and the graphs that rules build."""

from collections import Counter

import numpy as np
import pytest
from testing_utils import assert_close, random_array, run, trace

import shoal as sh
from shoal import ops
from shoal.ir import DType


def gradient(function, *arrays, device, argnums=0):
    return sh.jit(sh.grad(lambda *xs: function(*xs).sum(), argnums), device=device)(*arrays)


def backward_nodes(function, *shapes, wrt=None):
    graph, inputs = trace(lambda *xs: function(*xs).sum(), *(np.zeros(shape, "float32") for shape in shapes))
    return sh.grad_with_loss(graph, wrt or list(inputs)).nodes


def op_counts(*arguments, **options):
    return Counter(node.op.name for node in backward_nodes(*arguments, **options))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (ops.gelu, [-20, 12, 20, -1e30, 1e30, np.inf], [0, 1, 1, 0, 1, 1]),
        (lambda x: ops.gelu(x, "tanh"), [-20, 12, 20, -1e30, 1e30, np.inf], [0, 1, 1, 0, 1, 1]),
        (ops.sigmoid, [-200, 0, 200], [0, 0.25, 0]),
        (ops.softplus, [-200, 0, 200], [0, 0.5, 1]),
        (ops.silu, [-200, 200], [0, 1]),
        (ops.tanh, [-200, 200], [0, 0]),
        (ops.relu, [-1, 0, 1], [0, 0, 1]),
        (ops.abs, [-1, 0, 1], [-1, 0, 1]),
        (lambda x: x**2 + x**1 + x**0, [-2, 0], [-3, 1]),
        (lambda x: 0.0**x, [1, 2], [0, 0]),
        (lambda x: ops.maximum(x, x), [1], [1]),
        (ops.max, [3, 1, 3], [0.5, 0, 0.5]),
        (ops.prod, [2, 0, 3], [0, 6, 0]),
        (ops.prod, [0, 0, 3], [0, 0, 0]),
        (lambda x: ops.max_pool(x[None, None], 2), [1, 1, 0, 2], [1, 0, 0, 1]),
        (lambda x: ops.log_softmax(x)[0], [1000, -np.inf, 1000], [0.5, 0, -0.5]),
        (lambda x: ops.softmax(x)[0], [0, -np.inf, 0], [0.25, 0, -0.25]),
        (lambda x: x * ops.stop_gradient(x) + ops.floor(x), [1.5, -2], [1.5, -2]),
        (lambda x: x[[0, 0, -1]], [1, 2, 3], [2, 0, 1]),
        (lambda x: x[2:1], [1, 2, 3], [0, 0, 0]),
    ],
)
@pytest.mark.every_device
def test_gradients_at_the_edges(function, x, expected, device):
    np.testing.assert_allclose(gradient(function, np.float32(x), device=device), expected, atol=1e-7)


def test_the_hessian_of_a_product_sees_zeros():
    product = sh.hvp(ops.prod, np.float32([2, 0, 3]), np.float32([0, 1, 0]))
    np.testing.assert_array_equal(product, [3, 0, 2])


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_attention_row_has_zero_gradients(additive, device):
    q, k, v = random_array(np.random.default_rng(0), (3, 4, 8))
    mask = np.tri(4, k=-1, dtype=bool)
    mask = np.where(mask, 0, -np.inf) if additive else mask

    def first(q, k, v):
        return sh.grad(lambda *xs: ops.sin(ops.attention(*xs, mask)).sum(), (0, 1, 2))(q, k, v)

    second = gradient(lambda *xs: ops.stack(first(*xs)) ** 2, q, k, v, device=device, argnums=(0, 1, 2))
    for d_q, d_k, d_v in (sh.jit(first, device=device)(q, k, v), second):
        assert np.isfinite([d_q, d_k, d_v]).all()
        assert not d_q[0].any() and d_q[2].any()


def test_half_precision_norms_differentiate_in_float32(device):
    x = np.float16([20000, 30000, 10000])
    actual = gradient(lambda x: ops.rms_norm(x)[0] * 1000, x, device=device)
    expected = gradient(lambda x: ops.rms_norm(x)[0] * 1000, np.float64(x), device="reference")
    assert_close(actual, np.float16(expected))


@pytest.mark.parametrize(
    ("function", "shape", "dynamic"),
    [
        (lambda x, w: ops.conv(x, w, stride=2, padding="same"), (2, 3, 9, 8), ("b", 3, "h", "w")),
        (lambda x, w: ops.conv(x, w, stride=3), (2, 3, 10, 8), ("b", 3, "h", "w")),
        (lambda x, w: ops.conv(x, w, padding=1, dilation=2), (2, 3, 7, 6), ("b", 3, "h", "w")),
        (lambda x, w: ops.attention(x @ w, x, x, causal=True), (4, 3, 7, 3), (4, 3, "seq", 3)),
    ],
)
def test_windows_and_attention_differentiate_with_dynamic_sizes(function, shape, dynamic, device):
    rng = np.random.default_rng(0)
    x, w = random_array(rng, shape, "float64"), random_array(rng, (4, 3, 3, 3), "float64")
    both = sh.grad(lambda x, w: ops.sin(function(x, w)).sum(), (0, 1))
    graph = sh.Graph()
    graph.set_outputs(*both(graph.input("x", dynamic, "float64"), graph.param("w", w.shape, "float64", w)))
    assert_close(sh.Session(device).compile(graph).run({"x": x}), run(both, x, w, device="reference"), 1e-9)


def test_a_weight_gradient_is_one_flat_matmul():
    nodes = backward_nodes(ops.matmul, (2, 5, 3), (3, 4), wrt=["x1"])
    assert [node.outputs[0].shape for node in nodes if node.op.name == "matmul"] == [(2, 5, 4), (3, 4)]
    assert sum(node.op.name == "sum" for node in nodes) == 1


def test_window_gradients_never_scatter():
    def network(x, w):
        return ops.avg_pool(ops.max_pool(ops.conv(x, w, stride=2, padding=1), 3, stride=2), 2)[..., ::2]

    assert "scatter" not in op_counts(network, (2, 3, 32, 32), (4, 3, 3, 3))


def test_the_gradients_of_a_split_are_concatenated_and_not_added():
    counts = op_counts(lambda x: ops.stack([ops.exp(part) for part in ops.split(x, 3, -1)]), (2, 6))
    assert (counts["pad"], counts["add"]) == (0, 0)


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_modulated_stack_has_one_backward_op_for_each_forward_op(kind, device):
    rng = np.random.default_rng(0)
    arrays = [
        random_array(rng, shape, "float32", -0.5, 0.5)
        for shape in [(2, 4, 8), *[(2, 1, 8)] * 3, *[(8, 8)] * 6]
    ]

    def fused(x, scale, shift, gate, *weights):
        for w in weights:
            x = ops.gated_residual(x, ops.ada_layer_norm(x, scale, shift, kind) @ w, gate)
        return x

    def spelled_out(x, scale, shift, gate, *weights):
        for w in weights:
            centred = x - x.mean(-1, True) if kind == "layer" else x
            normal = centred / ops.sqrt((centred * centred).mean(-1, True) + 1e-5)
            x = x + gate * ((normal * (1 + scale) + shift) @ w)
        return x

    counts = op_counts(fused, *(x.shape for x in arrays))
    assert (counts["ada_layer_norm_backward"], counts["gated_residual_backward"]) == (6, 6)
    expected = gradient(spelled_out, *map(np.float64, arrays), device="reference", argnums=range(10))
    actual = gradient(fused, *arrays, device=device, argnums=range(10))
    assert_close(list(actual), list(map(np.float32, expected)))


def test_an_unknown_kind_of_norm_is_refused():
    x = sh.Graph().input("x", (2, 3))
    with pytest.raises(sh.ShoalError, match=r"kind must be 'layer' or 'rms'.*test_derivatives.py"):
        ops.ada_layer_norm(x, 0, 0, kind="batch")


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        ops.max,
        ops.min,
        ops.mean,
        lambda x: ops.scatter(ops.zeros_like(x, shape=1), np.zeros(x.shape, "int32"), x, mode="maximum"),
        lambda x: ops.avg_pool(x.reshape(1, 1, 256, -1), 256),
    ],
)
@pytest.mark.every_device(but=["webgpu"])  # a software adapter stops a loop after 65,535 iterations
def test_a_16_bit_gradient_is_shared_among_more_elements_than_its_type_can_count(function, dtype, device):
    found = gradient(function, np.ones(2**16, dtype.numpy), device=device)
    assert found.dtype == dtype.numpy and (found.astype("d") == 2**-16).all()


def test_a_float16_product_differentiates_where_the_whole_product_overflows(device):
    assert gradient(ops.prod, np.float16([512, 256]), device=device).tolist() == [256, 512]


def test_bfloat16_gradients_from_many_uses_all_count(device):
    def unrolled(w):
        return ops.stack([w] + [w * 1 for _ in range(299)])

    def looped(w):
        return ops.while_loop(lambda n, total: n < 300, lambda n, total: (n + 1, total + w), 0, w * 0)[1]

    for function in (unrolled, looped):
        assert gradient(function, np.zeros((), DType.bfloat16.numpy), device=device) == 300


@pytest.mark.parametrize("options", [{"padding": 1}, {"padding": 1, "dilation": 2}, {"ceil_mode": True}])
@pytest.mark.every_device
def test_padding_never_wins_a_window(options, device):
    import torch

    image = torch.full((1, 2, 5, 5), -np.inf)
    image[0, 1, 2, 3] = 0
    torch.nn.functional.max_pool2d(image.requires_grad_(), 2, 2, **options).sum().backward()
    x, expected = image.detach().numpy(), image.grad.numpy()

    def pooled(x):
        return ops.max_pool(x, 2, stride=2, **options)

    np.testing.assert_array_equal(gradient(pooled, x, device=device), expected)
    direction = np.arange(50, dtype="f").reshape(x.shape)
    tangent = run(lambda x, d: sh.jvp(pooled, [x], [d])[1], x, direction, device=device)
    assert tangent.sum() == (expected * direction).sum()
