"""Tests of `train.Random`: its distributions, its reproducibility across devices, and dropout."""

import numpy as np
import pytest

import shoal as sh
from shoal import train


def samples(key, device="reference", threads=1):
    def function(key):
        random = train.Random(key)
        return random.uniform((300, 200)), random.uniform((300, 200)), random.normal(60_000)

    return sh.jit(function, device=device, threads=threads)(key)


def test_samples_have_the_right_distributions_and_are_uncorrelated():
    (first, second, normal), other_key, other_high_word = samples(0), samples(1)[0], samples(2**32)[0]
    assert first.min() >= 0 and first.max() < 1
    assert np.histogram(first, 10, (0, 1))[0] == pytest.approx([6000] * 10, abs=300)
    assert [np.mean(normal**power) for power in (1, 2, 4)] == pytest.approx([0, 1, 3], abs=0.1)
    related = [first, second, other_key, other_high_word, np.roll(first, 1, 0), np.roll(first, 1, 1)]
    assert np.abs(np.corrcoef([x.ravel() for x in related]) - np.eye(6)).max() < 0.02


@pytest.mark.parametrize("threads", [1, 3])
def test_uniform_bits_are_the_same_everywhere(device, threads):
    np.testing.assert_array_equal(samples(-5, device, threads)[:2], samples(-5)[:2])


def test_a_key_for_each_row_makes_samples_independent_of_the_batch():
    sample = sh.jit(lambda keys: train.Random(keys).uniform((len(list(keys)), 2, 3)), device="reference")
    np.testing.assert_array_equal(sample(np.arange(4))[2:], sample(np.arange(2, 4)))


def test_dropout_keeps_the_mean_and_masks_the_gradient_alike(device):
    graph = sh.Graph()
    x = graph.input("x", ("batch", 100))
    graph.set_outputs(train.Random(graph).dropout(x, 0.25))
    y, gradient = sh.Session(device).compile(sh.grad_with_loss(graph, [x])).run({"x": np.ones((200, 100))})
    assert (np.mean(y == 0), y.mean()) == pytest.approx((0.25, 1), abs=0.02)
    np.testing.assert_array_equal(gradient, y)
