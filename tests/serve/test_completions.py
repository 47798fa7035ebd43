"""OpenAI's completions API, with what evaluation harnesses need of it."""

import numpy as np
import pytest
import tiny_language_models as tiny
import torch

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this whole API

PATH = "/v1/completions"
TEXT = "the quick brown fox, naïvely"
TOKENIZER = tiny.make_tokenizer()
IDS = TOKENIZER.encode(TEXT).ids


def create(server, prompt=TEXT, **options):
    """A chunk's finish_reason is null, as at OpenAI, which its client's strict mode refuses."""
    client = server.lenient_openai if options.get("stream") else server.openai
    return client.completions.create(model="any", prompt=prompt, **options)


def score(server, prompt, **options):
    """The first token's log-probability is null, as at OpenAI, which its client's strict mode refuses."""
    body = {"prompt": prompt, "echo": True, "logprobs": 1} | options
    return server.http.post(PATH, json=body).raise_for_status().json()["choices"]


def test_every_form_of_prompt_continues_as_in_transformers(server, module):
    expected = TOKENIZER.decode(
        module.generate(torch.tensor([IDS]), max_new_tokens=16)[0, len(IDS) :].tolist()
    )
    for prompt in (TEXT, IDS, [TEXT], [IDS]):
        assert [choice.text for choice in create(server, prompt).choices] == [expected]
    assert (
        "".join(chunk.choices[0].text for chunk in create(server, stream=True, echo=True)) == TEXT + expected
    )


def test_a_batch_has_n_choices_for_each_prompt_in_order(server):
    prompts = ["the dog", "a fox", "12345"]
    batch = create(server, prompts, n=2, max_tokens=3, echo=True)
    alone = [create(server, prompt, max_tokens=3, echo=True) for prompt in prompts]
    assert [choice.index for choice in batch.choices] == list(range(6))
    assert [choice.text for choice in batch.choices] == [x.choices[0].text for x in alone for _ in range(2)]
    assert batch.usage.prompt_tokens == sum(each.usage.prompt_tokens for each in alone)


@pytest.mark.parametrize("prompt", [TEXT, [IDS, IDS]])
def test_a_prompt_is_scored_as_by_transformers(server, module, prompt):
    expected = torch.tensor(tiny.expected_logits(module, IDS)).log_softmax(1)[:-1]
    for choice in score(server, prompt, max_tokens=0):
        logprobs = choice["logprobs"]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        chosen = expected[range(len(expected)), IDS[1:]]
        np.testing.assert_allclose(logprobs["token_logprobs"][1:], chosen, atol=1e-3)
        likeliest = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
        np.testing.assert_allclose(likeliest, expected.max(1).values, atol=1e-3)
        assert (choice["text"].removeprefix(tiny.START), choice["finish_reason"]) == (TEXT, "length")


def test_offsets_point_at_the_tokens_in_the_text(server):
    with server.saying(" jumps over"):
        (choice,) = score(server, TEXT)
    text, (_, *pairs) = choice["text"], zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"])
    assert text == TEXT + " jumps over"
    assert [token for token, at in pairs if not text.startswith(token, at)] == ["bytes:\\xc3", "bytes:\\xaf"]


def test_the_one_token_that_a_harness_discards_has_an_entry_even_if_it_ends_the_text(server):
    (choice,) = score(server, IDS, max_tokens=1, logit_bias={"1": 100})
    assert choice["logprobs"]["tokens"][len(IDS) :] == [tiny.END] and choice["finish_reason"] == "stop"


def test_streamed_logprobs_join_to_the_whole(server):
    whole = create(server, logprobs=2, max_tokens=5).choices[0].logprobs
    chunks = [chunk.choices[0].logprobs for chunk in create(server, logprobs=2, max_tokens=5, stream=True)]
    for field in ("tokens", "text_offset"):
        assert [x for chunk in chunks for x in getattr(chunk, field)] == getattr(whole, field)
    assert [len(top) for top in whole.top_logprobs] == [2] * 5
