"""Tests of token sampling, against the distributions that transformers' logits processors give."""

import numpy as np
import pytest
import torch
import transformers

import shoal as sh
from shoal.sampling.sampler import Sampler, SamplingParams, log_probabilities

SAMPLES = 3000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        *[(1, None, 1, 0), (0.5, None, 1, 0), (2, 5, 1, 0), (1, None, 0.8, 0), (3, None, 0.6, 0)],
        *[(1.5, 20, 0.7, 0), (1, 10**6, 0, 0), (2, None, 1, 0.1), (3, 50, 0.9, 0.3), (1, None, 1, 1)],
    ],
)
def test_samples_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(0).normal(0, 4, 1500).astype(np.float32)
    scores = torch.from_numpy(logits)[None] / temperature
    scores = transformers.TopKLogitsWarper(top_k or len(logits))(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    expected = transformers.MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0].numpy() * SAMPLES
    sampler = Sampler(SamplingParams(temperature, top_k, top_p, min_p, seed=0))
    counts = np.bincount([sampler.pick(logits).token for _ in range(SAMPLES)], minlength=len(logits))
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-20, 1])
def test_a_sure_token_is_always_chosen(temperature):
    logits = np.full(2000, -np.inf, np.float32)
    logits[[3, 1999]] = -3e38, 3e38
    for params in SamplingParams(temperature), SamplingParams(temperature, 5, 0.9):
        assert Sampler(params).pick(logits).token == 1999


def test_the_repetition_penalty_is_that_of_transformers():
    rng, tokens = np.random.default_rng(0), [1, 2, 2]
    sampler = Sampler(SamplingParams(repetition_penalty=1.7), tokens)
    penalty = transformers.RepetitionPenaltyLogitsProcessor(1.7)
    for logits in rng.normal(-1.5, 1, (30, 40)).astype(np.float32):
        tokens.append(int(penalty(torch.tensor([tokens]), torch.tensor(logits)[None]).argmax()))
        assert sampler.pick(logits).token == tokens[-1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0, 1]),
        ({"logit_bias": {0: -100, 2: 0.5}}, [1] * 5),
        ({"logit_bias": {2: 100}, "presence_penalty": 2}, [2] * 5),
    ],
)
def test_openais_penalties_count_only_the_reply(options, expected):
    sampler = Sampler(SamplingParams(**options), prompt=[0, 0, 0])
    assert [sampler.pick(np.float32([3, 2, 0])).token for _ in expected] == expected


def test_log_probabilities_are_those_of_the_softmax():
    logits = np.random.default_rng(0).normal(0, 4, 1500).astype(np.float32)
    expected = torch.tensor(logits).log_softmax(0)
    logprob, top = log_probabilities(logits, 7, 3)
    assert [token for token, _ in top] == expected.topk(3).indices.tolist()
    wanted = [float(expected[7]), *expected.topk(3).values.tolist()]
    assert [logprob, *(x for _, x in top)] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_is_an_error(temperature):
    with pytest.raises(sh.ShoalError, match="a logit of nan"):
        Sampler(SamplingParams(temperature)).pick(np.float32([1, np.nan, 2]))
