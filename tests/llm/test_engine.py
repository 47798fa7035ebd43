"""The engine: however requests are batched, cached, preempted or drafted, each gets what it gets alone."""

import json
import threading

import engine_trials
import numpy as np
import pytest
import scipy.stats
import tiny_language_models as tiny
from engine_trials import CONTEXT, MODELS, assert_idle, finish, start, submit

import shoal as sh
from shoal import llm
from shoal.llm.request import MAX_UNREAD_TOKENS, Generation, Request
from shoal.llm.speculation.draft_model import DraftModel
from shoal.sampling.sampler import SamplingParams

folder_of, free_drafts = engine_trials.folder_of, engine_trials.free_drafts


@pytest.mark.parametrize("kind", MODELS)
def test_requests_under_pressure_get_the_bits_that_they_get_alone(kind, folder_of, free_drafts):
    engine = start(folder_of(kind), parallel=5, cache_tokens=CONTEXT, draft=folder_of(kind, noise=0.004))
    stats = engine_trials.run_random_load(engine, start(folder_of(kind), speculate=False), 50, clients=8)
    assert stats.cached_tokens and 0 < stats.accepted_tokens < stats.draft_tokens
    assert stats.preemptions or kind == "windowed"


@pytest.mark.parametrize("kind", MODELS)
def test_prompts_reuse_what_they_have_in_common(kind, folder_of):
    engine, system, is_hybrid = (
        start(folder_of(kind)),
        tiny.token_ids(300),
        kind in ("delta_rule", "convolution"),
    )

    def cached(prompt):
        generation = submit(engine, prompt)
        reply = [token for token, _ in finish(engine, generation)]
        return generation.cached_tokens, reply

    first = system + tiny.token_ids(40, seed=1)
    count, reply = cached(first)
    assert count == 0
    assert cached(first) == (320 if is_hybrid else 339, reply)
    assert cached(first + reply + [5, 6])[0] == 347
    assert cached([*system, 0, 0])[0] == (256 if is_hybrid else 300)
    assert cached([*system, 1, 1])[0] == 300
    assert_idle(engine)


def test_prompts_that_arrive_together_compute_their_common_prefix_once(folder_of):
    engine = start(folder_of("dense"))
    generations = [submit(engine, [*tiny.token_ids(100), n]) for n in range(4)]
    for generation in generations:
        finish(engine, generation)
    assert [generation.cached_tokens for generation in generations] == [0, 100, 100, 100]


def test_a_long_prompt_is_read_beside_running_decodes_and_short_prompts(folder_of, monkeypatch):
    monkeypatch.setattr("shoal.llm.engine._SHARED_STEP_SECONDS", 0)
    engine = start(folder_of("dense"), speculate=False)
    decoding = submit(engine, [5], 50)
    engine._step()
    long, short = submit(engine, tiny.token_ids(700)), submit(engine, [7, 8])
    for _ in range(5):
        engine._step()
    assert len(decoding.tokens) == 6 and len(short.tokens) >= 4 and 250 < long.prefilled_tokens < 320


def test_a_request_that_is_not_read_pauses_and_gives_way(folder_of):
    engine = start(folder_of("dense"), parallel=1, cache_tokens=CONTEXT, speculate=False)
    expected = finish(engine, submit(engine, [5], 200))
    unread = submit(engine, [5], 200)
    finish(engine, submit(engine, tiny.token_ids(CONTEXT), 1))
    assert len(unread.tokens) == MAX_UNREAD_TOKENS and engine.stats().preemptions == 1
    assert finish(engine, unread) == expected


def test_a_request_that_fails_leaves_the_others_alone(folder_of):
    class BreaksAfterFourTokens:
        count = 0

        def allowed(self):
            if self.count == 4:
                raise sh.ShoalError("too complex")

        def forced(self):
            return self.allowed() or []

        def accept(self, token):
            self.count += 1

        def is_complete(self):
            return False

    engine = start(folder_of("dense"))
    expected = finish(engine, submit(engine, [5, 6]))
    bad, good = submit(engine, [5], constraint=BreaksAfterFourTokens()), submit(engine, [5, 6])
    assert finish(engine, good) == expected and str(bad.error) == "too complex"
    assert_idle(engine)


@pytest.mark.parametrize("kind", ["dense", "delta_rule"])
@pytest.mark.parametrize("place", ["program.run", "blocks.advance", "blocks.publish"])
def test_ctrl_c_in_a_step_costs_no_request_its_tokens(kind, place, folder_of, monkeypatch):
    engine = start(folder_of(kind))
    expected = finish(engine, submit(engine, tiny.token_ids(40), 12))
    generation = submit(engine, tiny.token_ids(40), 12)
    engine.run_until(lambda: len(generation.tokens) > 3)
    owner, name = getattr(engine.runner, place.split(".")[0]), place.split(".")[1]
    original = getattr(owner, name)

    def interrupted(*arguments, **keywords):
        original(*arguments, **keywords)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        engine._step()
    assert finish(engine, generation) == expected
    assert_idle(engine)


def test_run_forever_serves_until_it_is_stopped(folder_of):
    engine, is_done = start(folder_of("dense")), threading.Event()
    (thread := threading.Thread(target=engine.run_forever)).start()
    generation = Generation(Request([5], max_tokens=20), lambda: generation.finish and is_done.set())
    engine.submit(generation)
    assert is_done.wait(60) and len(generation.tokens) == 20
    engine.stop()
    thread.join()


@pytest.mark.parametrize("source", ["lookup", "draft model"])
def test_speculation_keeps_the_distribution_of_samples(source, folder_of, free_drafts):
    """Continuations of three tokens, from three candidates each, occur as often as transformers says."""
    draft = folder_of("dense", noise=0.02) if source == "draft model" else None
    engine, allowed, samples = start(folder_of("dense"), draft=draft), [5, 6, 7], 1500
    prompt = np.random.default_rng(0).choice(allowed, 40).tolist() if draft is None else [5, 9, 7]
    bias = dict.fromkeys(range(tiny.VOCABULARY), -100) | dict.fromkeys(allowed, 100)
    if draft:  # the draft model guesses among all tokens, so let it see the bias too
        guess = DraftModel._guess
        offsets = np.float32(list(bias.values()))
        engine._speculator._draft_model._guess = lambda sequence, logits, draft: guess(
            engine._speculator._draft_model, sequence, logits + offsets, draft
        )
    counts = np.zeros((3, 3, 3))
    for first in range(0, samples, 4):
        params = [SamplingParams(2, logit_bias=bias, seed=seed) for seed in range(first, first + 4)]
        for generation in [submit(engine, prompt, 3, sampling=each) for each in params]:
            counts[tuple(token - 5 for token, _ in finish(engine, generation))] += 1
    module, expected = tiny.make_module(max_position_embeddings=CONTEXT), np.empty((3, 3, 3))
    for path in np.ndindex(expected.shape):
        logits = tiny.expected_logits(module, prompt + [n + 5 for n in path])[-4:-1, allowed]
        expected[path] = scipy.special.softmax(np.float64(logits) / 2, -1)[range(3), path].prod()
    assert scipy.stats.chisquare(counts.ravel(), samples * expected.ravel() / expected.sum()).pvalue > 0.001
    assert samples / 10 < engine.stats().accepted_tokens < 0.9 * engine.stats().draft_tokens


def test_generate_batch_gives_the_texts_of_generate_in_fewer_steps(folder_of):
    model, prompts = llm.load(folder_of("dense"), "cpu", 1), [f"the {'dog ' * n}" for n in range(20)]
    options = {"max_tokens": 10, "temperature": 0.8, "seed": 1, "stop": "x"}
    texts = model.generate_batch(prompts, **options)
    assert model._generator.engine.stats().steps < 30
    assert texts == ["".join(model.generate(prompt, **options)) for prompt in prompts]
    assert model.generate_batch([]) == []
    with pytest.raises(sh.ShoalError, match="takes a list of prompts, and got str"):
        model.generate_batch("the")


def test_a_models_prefix_cache_takes_no_more_memory_than_one_context(folder_of):
    model = llm.load(folder_of("dense"), "cpu", 1, context=128)
    for number in range(30):
        list(model.chat([{"role": "user", "content": f"{number} the lazy dog"}], max_tokens=20))
    keys = model.program.get_state("blk.0.keys")
    assert keys.shape[1] > 1000 and not keys[:, 128:].any()


def test_a_draft_model_must_have_the_same_vocabulary(folder_of, folder):
    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    reversed_ids = {token: tiny.VOCABULARY + 1 - n if n > 1 else n for token, n in bpe["vocab"].items()}
    tiny.edit_json(folder / "tokenizer.json", model=bpe | {"vocab": reversed_ids})
    with pytest.raises(sh.ShoalError, match="as a draft model: its vocabulary is not that of"):
        llm.load(folder_of("dense"), "reference", draft=folder)
