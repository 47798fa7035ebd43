"""Compares a real model with transformers. It downloads SmolLM2, so only `make test-models` runs it."""

import numpy as np
import pytest
import tiny_language_models as tiny
import torch
import transformers

from shoal import llm
from shoal.ir import DType

pytestmark = pytest.mark.real_model

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "In 1998 a café sold 12,345 fish 🐟 at €2 each.  Tell me its story."}]


@pytest.fixture(scope="module")
def original():
    module = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    ids = torch.tensor([prompt])
    # Without an attention mask, transformers would take each end-of-turn token for padding.
    ids = module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=64, eos_token_id=None)
    return module, tokenizer, prompt, ids[0, len(prompt) :].tolist()


def bfloat16_gguf(module, tokenizer, path):
    changes = {"pre": "smollm", "eos_token_id": tokenizer.eos_token_id, "add_bos_token": False}
    metadata = tiny.vocabulary_metadata(tokenizer.backend_tokenizer, tokenizer.chat_template, **changes)
    return tiny.save_gguf(
        module, path, lambda x: (x.astype(DType.bfloat16.numpy).view(np.uint8), "BF16"), metadata
    )


@pytest.mark.parametrize("source", ["safetensors", "gguf"])
def test_logits_and_greedy_tokens_agree_with_transformers(original, source, tmp_path):
    module, tokenizer, prompt, reply = original
    model = llm.load(bfloat16_gguf(module, tokenizer, tmp_path / "m") if source == "gguf" else REPOSITORY)
    expected = tiny.expected_logits(module, prompt + reply)
    error = np.abs(model.logits(prompt + reply) - expected).max() / np.abs(expected).max()
    print(f"{source}: largest relative error {error:.1e}")
    assert error < 1e-3
    assert list(model.generate_ids(prompt, max_tokens=64, ignore_eos=True)) == reply
    assert "".join(model.chat(MESSAGES, max_tokens=16)) == tokenizer.decode(reply[:16])
    assert model.usage.prompt_tokens == len(prompt)
