"""Comparisons with eager mode on inputs where a naive intermediate would overflow, underflow or cancel."""

import pytest
import torch
from eager_comparison import compiled
from torch.utils._pytree import tree_leaves


def assert_matches_eager(function, *inputs, ulps=4):
    """Compare with eager mode by each element's relative error, so a large result cannot hide a small one."""
    for ours, theirs in zip(tree_leaves(compiled(function)(*inputs)), tree_leaves(function(*inputs))):
        torch.testing.assert_close(ours, theirs, rtol=ulps * torch.finfo(theirs.dtype).eps, atol=0)


def test_variances_neither_overflow_nor_lose_precision():
    def function(x):
        return x.std(1), x.var(1), torch.std_mean(x, 1, correction=0), torch.var_mean(x, 1), x[0].std()

    rows = [[1e25, 3e25, -2e25], [1e-30, 3e-30, -2e-30], [3e38, 3e38, 2e38], [1e7, 1e7 + 1, 1e7 + 1]]
    assert_matches_eager(function, torch.tensor([*rows, [1.5e19, -1.5e19, 0]]))
    assert_matches_eager(lambda x: torch.var_mean(x, 1), torch.full((1, 3), 1e308, dtype=torch.float64))


def test_the_gradient_of_a_large_standard_deviation():
    x = torch.tensor([1e25, 3e25, -2e25], requires_grad=True)
    ours, theirs = (torch.autograd.grad(f(x), x) for f in (compiled(lambda x: x.std()), torch.std))
    torch.testing.assert_close(ours, theirs)


def test_cumulative_sums_and_products_survive_intermediate_overflow():
    sums = torch.tensor([[3e38, 3e38, -3e38, -3e38], [1e8, 1, -1e8, 1]])
    factors = torch.tensor([[1e30, 1e30, 1e-30, 1e-30], [1e-30, 1e-30, 1e30, 1e30]])
    alternating = torch.tensor([[1e30, 1e-30] * 8, [0, 1e30] * 8])
    assert_matches_eager(lambda x, y, z: (x.cumsum(1), y.cumprod(1), z.prod(1)), sums, factors, alternating)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_ldexp_is_exact_for_any_integer_exponent(dtype):
    limits = torch.finfo(dtype)
    values = [0, limits.tiny * limits.eps, limits.tiny, -1e-30, 1 + limits.eps, -1.5, limits.max, torch.inf]
    x, exponents = torch.broadcast_tensors(
        torch.tensor(values, dtype=dtype)[:, None], torch.arange(-2200, 2200)
    )
    assert_matches_eager(lambda x, e: torch.ldexp(x, e), x.contiguous(), exponents.contiguous(), ulps=0)


def test_quotients_and_norms_keep_eager_modes_order_of_operations():
    def function(x, y, direction, length):
        scaled_first = torch._foreach_addcdiv([x], [x], [y], 1e-3)
        return scaled_first, y[:, None].norm(dim=1), torch._weight_norm(direction, length, 0)

    halves = torch.tensor([[6e4, 6e4], [0, 1e-6]]).half(), torch.full((2, 1), 0.05).half()
    assert_matches_eager(function, torch.tensor([100.0, 1]), torch.tensor([1e-37, 1e30]), *halves)
