"""Compares Granite 3.1 1B-A400M, a real mixture of experts, with transformers."""

import numpy as np
import pytest
import torch
import transformers

from shoal import llm, mesh

pytestmark = pytest.mark.real_model

REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT, TOKENS = "In 1998 a café sold 12,345 fish at €2 each, which comes to", 12


@pytest.fixture(scope="module")
def greedy():
    """The prompt's ids, the tokens that Shoal continues it with, and its logits for both."""
    model = llm.load(REPOSITORY, context=64)
    prompt = model.encode(PROMPT)
    reply = list(model.generate_ids(prompt, max_tokens=TOKENS, ignore_eos=True))
    return prompt, reply, model.logits(prompt + reply)


def test_logits_and_greedy_tokens_agree_with_transformers(greedy):
    prompt, reply, logits = greedy
    assert prompt == transformers.AutoTokenizer.from_pretrained(REPOSITORY).encode(PROMPT)
    module = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32).eval()
    with torch.inference_mode():
        expected = module(torch.tensor([prompt + reply])).logits[0].numpy()
    error = np.abs(logits - expected).max() / np.abs(expected).max()
    print(f"largest relative error {error:.1e}")
    assert error < 1e-3
    assert reply == expected[len(prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("placement", ["pipeline", "tensor"])
def test_two_ranks_give_the_same_tokens(greedy, placement):
    prompt, reply, _ = greedy
    with mesh.connect(2, local=True, threads=1) as ranks:
        model = llm.load(REPOSITORY, context=64, mesh=ranks, placement=placement)
        assert len(model.program.placement) == 2
        assert list(model.generate_ids(prompt, max_tokens=TOKENS, ignore_eos=True)) == reply
