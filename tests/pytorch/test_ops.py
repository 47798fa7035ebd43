"""Compares a table of PyTorch ops with eager mode. Each row holds many ops, so that it is traced once."""

import math

import pytest
import torch
import torch.nn.functional as F
from eager_comparison import check_against_eager

pytestmark = pytest.mark.usefixtures("reference_device")


def floats(*shape, grad=False):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_(grad)


def integers(high, *shape, low=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(high))


UNARY = """abs ceil cos erf exp exp2 expm1 floor frac isfinite isinf isnan log log10 log1p log2 logical_not
    neg reciprocal relu round rsqrt sigmoid sign sin sqrt tan tanh trunc nan_to_num acos asinh atan cosh"""
BINARY = "add sub mul div pow fmod maximum minimum fmax fmin eq ne lt le gt ge logical_xor atan2"
SPECIAL = torch.tensor([0, -0.0, 1e-9, 0.5, -1.5, 2.5, 20, -20, math.inf, -math.inf, math.nan])


def unary(x):
    return [getattr(torch, name)(x) for name in UNARY.split()]


def binary(x, y):
    return [getattr(torch, name)(x, y) for name in BINARY.split()] + [
        x**2,
        x**0.5,
        x**-0.5,
        x.clamp(y, y + 1),
    ]


def integer_ops(x, y, small):
    divided = [x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x / y]
    bits = [x & y, x | 3, x ^ y, ~x, x << 2, x >> 1, (x > 0) + (y > 3), (x > 0).sum(), (x > 0).any(1)]
    mixed = [small + 200, small * x, small < 2.5, x * 0.5, x.add(y, alpha=3), (x * 1.5).to(torch.uint8)]
    return divided, bits, mixed, x @ x.T, torch.arange(2, 9, 3), torch.linspace(0, 1, 4), torch.eye(3)


def activations(x):
    names = "relu relu6 gelu silu elu leaky_relu hardswish softplus mish tanh sigmoid logsigmoid glu"
    return [getattr(F, name)(x) for name in names.split()], F.gelu(x, approximate="tanh")


def reductions(x):
    plain = [
        x.sum(),
        x.sum((0, -1)),
        x.mean(1, keepdim=True),
        x.prod(1),
        x.amax(0),
        x.min(),
        x.argmax(),
        x.argmin(1),
    ]
    statistics = [
        x.var(1),
        x.std(),
        torch.var_mean(x, 2, correction=0),
        x.norm(dim=1),
        x.norm(1),
        x.norm(3, 0),
    ]
    return (
        plain,
        statistics,
        x.cumsum(1),
        x.topk(2),
        x.sort(1),
        x.max(1),
        x.min(-1, True),
        x.logsumexp(1),
        x[0, 0, 0].sum(0),
        x[:0].sum(0),
    )


def layouts(x):
    views = [
        x.permute(2, 0, 1),
        x[1:, ::2, -3:],
        x[-1],
        x.flip(0, 2),
        x.unfold(2, 3, 2),
        x.diagonal(-1, 1, 2),
    ]
    views += [
        *x.split([1, 3], 1),
        *x.unbind(),
        x[:, :1].expand(2, 3, 5),
        (x + 1).as_strided((3, 4), (2, 3), 1),
    ]
    concatenated = [
        torch.cat([x, torch.empty(0), x.long()], 1),
        torch.stack([x, x], -1),
        x.repeat(2, 1, 2, 1),
        x.roll(2, 2),
    ]
    padded = [F.pad(x, (1, -2, 0, 1), value=3), F.pad(x, (2, 1), "reflect"), F.pad(x, (1, 2), "circular")]
    return [view * 2 for view in views], concatenated, padded, x.tril(1)


def mutations(x):
    y = x.clone()
    y[:, 1::2] = 5
    y[1, :, 1:3] += x[0, :, 3:]
    y[y < -1] = 0
    y.diagonal(0, 1, 2).mul_(2)
    return y


def indexing(x, rows, indices):
    read = [x[rows], x[:, rows - 2], x[rows, :, rows[:, None]], x[:, rows, rows], x.gather(2, indices)]
    put = [x.index_put((rows, rows), x[0, 0], accumulate=True), x.index_add(2, rows, x[..., :3])]
    reduced = [x.scatter_reduce(2, indices, x, how, include_self=False) for how in ("mean", "amax", "prod")]
    scattered = [x.scatter(2, indices, 1.5), x.scatter_add(2, indices, x), F.one_hot(rows, 3)]
    return read, put, reduced, scattered, x.index_select(1, rows), x.masked_scatter(x > 0, -x)


def losses(x, y, labels, table):
    entropy = F.cross_entropy(x, labels, ignore_index=1, label_smoothing=0.1)
    binary = F.binary_cross_entropy_with_logits(x, y.detach().sigmoid())
    return entropy, binary, F.mse_loss(x, y), F.l1_loss(x, y), F.embedding(labels, table, padding_idx=0)


def convolutions(x, w, b):
    grouped = F.conv2d(x, w, b, stride=(2, 1), padding=1, dilation=(1, 2), groups=2)
    transposed = F.conv_transpose2d(x, w, b[:2], stride=2, padding=1, output_padding=1)
    return grouped, transposed, F.conv1d(x[:, :2, 0], w[:, :, 0]), F.conv3d(x[:, None], w[:, None])


def pools(x):
    maxima = F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), F.adaptive_max_pool2d(x, (3, 4))
    means = F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), F.adaptive_avg_pool2d(x, (3, 2))
    return (
        maxima,
        means,
        F.avg_pool3d(x, 2),
        F.interpolate(x, scale_factor=2),
        F.pad(x, (1, 2, 0, 1), "replicate"),
    )


def norms(x, w, b):
    layers = F.layer_norm(x, (5,), w, b), F.layer_norm(x, (4, 5)), F.rms_norm(x, (5,), w)
    return layers, F.group_norm(x, 2, w[:4], b[:4]), F.instance_norm(x), x.softmax(1), x.log_softmax(-1)


def attentions(q, k, v, mask):
    attend = F.scaled_dot_product_attention
    bool_mask = (mask > 0) & (torch.arange(3) > 0)[:, None]
    return (
        attend(q, k, v, is_causal=True, enable_gqa=True),
        attend(q[:, :2], k, v, mask, scale=0.3),
        attend(q[:, 2:], k, v, bool_mask),
        attend(q[0, :2], k[0], v[0], bool_mask),
    )


def matmuls(x, y):
    return (
        x @ y,
        x[0] @ y[:, 0],
        torch.addmm(y[0], x[0], y, beta=2, alpha=0.5),
        torch.einsum("bij,bkj->bik", x, x),
    )


def as_strided_ops(x, length):
    """Global pooling of a channels-last tensor makes PyTorch emit `as_strided` ops in both passes."""
    pooled = F.adaptive_avg_pool2d(x.contiguous(memory_format=torch.channels_last), 1)
    scattered = torch.as_strided_scatter(x.detach().mT * 2, x[0, 0, :2].detach(), (2, 5), (17, 2), 3)
    return pooled, scattered, torch._weight_norm(x, length, 0), x.detach().round().histc(4, -1, 1)


def foreach_ops(x, y):
    xs, ys = [x, y[0]], [y, x[1].abs()]
    mixed = torch._foreach_addcdiv(xs, xs, ys, [2, 3]), torch._foreach_addcmul(xs, xs, ys, 0.5)
    paired = torch._foreach_add(xs, ys, alpha=2), torch._foreach_lerp(xs, ys, 0.1)
    scaled = torch._foreach_mul(xs, x.sum()), torch._foreach_pow(2.0, xs), torch._foreach_maximum(xs, [0, 1])
    return mixed, paired, scaled, torch._foreach_norm(xs), torch._foreach_norm(xs, math.inf)


TABLE = {
    unary: [SPECIAL],
    binary: [SPECIAL, SPECIAL[:, None].clamp(-3, 3)],
    integer_ops: [integers(9, 3, 5, low=-9), torch.tensor([2, -3, 4, -1, 7]), integers(99, 5).byte()],
    activations: [floats(3, 8, grad=True)],
    reductions: [floats(2, 4, 5)],
    layouts: [floats(2, 4, 5)],
    mutations: [floats(2, 4, 5, grad=True)],
    indexing: [floats(2, 4, 5), torch.tensor([1, 0, 1]), integers(5, 2, 3, 4)],
    losses: [floats(6, 4, grad=True), floats(4, 6).T * 2, integers(4, 6), floats(4, 3, grad=True)],
    convolutions: [floats(2, 4, 7, 6, grad=True), floats(4, 2, 3, 3, grad=True), floats(4, grad=True)],
    pools: [floats(2, 3, 7, 6, grad=True)],
    norms: [floats(2, 4, 5, grad=True), floats(5, grad=True), floats(5, grad=True)],
    attentions: [floats(2, 4, 3, 8, grad=True), *floats(2, 2, 2, 5, 8, grad=True), floats(3, 5)],
    as_strided_ops: [floats(2, 3, 4, 5, grad=True), floats(2, 1, 1, 1, grad=True)],
    foreach_ops: [floats(2, 3), floats(3, 2).T],
    matmuls: [floats(2, 4, 5, grad=True), floats(5, 3, grad=True)],
}


@pytest.mark.parametrize("function", TABLE, ids=lambda function: function.__name__)
def test_ops_agree_with_eager(function):
    check_against_eager(function, TABLE[function])
