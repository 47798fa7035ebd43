"""Tests of token sampling, against the distributions that transformers' logits processors give."""

import numpy as np
import pytest
import torch
import transformers

import shoal as sh
from shoal.llm.sampling import Sampler

SAMPLES = 3000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, None, 1), (0.5, None, 1), (2, 5, 1), (1, None, 0.8), (3, None, 0.6), (1.5, 20, 0.7), (1, 10**6, 0)],
)
def test_samples_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 4, 1500).astype(np.float32)
    scores = torch.from_numpy(logits)[None] / temperature
    scores = transformers.TopKLogitsWarper(top_k or len(logits))(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy() * SAMPLES
    sampler = Sampler(temperature, top_k, top_p, seed=0)
    counts = np.bincount([sampler(logits) for _ in range(SAMPLES)], minlength=len(logits))
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-20, 1])
def test_a_sure_token_is_always_chosen(temperature):
    logits = np.full(2000, -np.inf, np.float32)
    logits[[3, 1999]] = -3e38, 3e38
    assert Sampler(temperature)(logits) == Sampler(temperature, 5, 0.9)(logits) == 1999


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_is_an_error(temperature):
    with pytest.raises(sh.ShoalError, match="a logit of nan"):
        Sampler(temperature)(np.float32([1, np.nan, 2]))
