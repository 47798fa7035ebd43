"""The public layers against their counterparts in PyTorch."""

import numpy as np
import pytest
import torch
from testing_utils import assert_close, run

from shoal import nn, ops

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(0, 0.5, shape).astype("f")


def test_attention_on_a_batch_matches_multihead_attention():
    module, x = torch.nn.MultiheadAttention(12, 3, batch_first=True), normal(2, 5, 12)
    for weight in module.parameters():
        weight.data = torch.tensor(normal(*weight.shape))

    def attention(x, qkv, qkv_bias, out, out_bias):
        return nn.Attention(
            lambda x: ops.split(nn.Linear(qkv, qkv_bias)(x), 3, -1), nn.Linear(out, out_bias), 4
        )(x)

    weights = [weight.detach().numpy() for weight in module.parameters()]
    expected = module(*[torch.tensor(x)] * 3)[0].detach().numpy()
    assert_close(run(attention, x, *weights, device="reference"), expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_is_a_complex_rotation_of_the_first_features(interleaved):
    x, positions, frequencies = normal(2, 3, 4, 10), np.int32([[0, 1, 2], [7, 8, 90]]), [1.0, 0.1, 0.01]
    real, imaginary = (slice(0, 6, 2), slice(1, 6, 2)) if interleaved else (slice(0, 3), slice(3, 6))
    turned = (
        (x[..., real] + 1j * x[..., imaginary]) * 2 * np.exp(1j * positions[..., None, None] * frequencies)
    )
    expected = x.copy()
    expected[..., real], expected[..., imaginary] = turned.real, turned.imag
    rope = nn.RoPE(frequencies, interleaved, attention_factor=2)
    assert_close(run(lambda x, positions: rope.at(positions)(x), x, positions, device="reference"), expected)
