"""Engines on tiny models, and a random load under which each request must get what it gets alone."""

import functools
import random

import pytest
import tiny_language_models as tiny
from family_variants import VARIANTS

import shoal as sh
from shoal.llm import load_plan, loading
from shoal.llm.memory_budget import ServingLimits
from shoal.llm.request import Generation, Request
from shoal.llm.speculation.draft_model import DraftModel
from shoal.llm.speculation.step_costs import StepCosts
from shoal.sampling.sampler import SamplingParams

CONTEXT = 800
MODELS = {
    "dense": ("llama", {}),
    "windowed": ("mistral", {"sliding_window": 20}),
    "mixed_windows": VARIANTS["gemma3"],
    "delta_rule": VARIANTS["qwen3_5"],
    "convolution": VARIANTS["lfm2"],
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(kind, noise=0.0):
        family, settings = MODELS[kind]
        module = tiny.make_module(family, **settings | {"max_position_embeddings": CONTEXT})
        for weight in module.parameters():
            weight.data += noise * weight.data.clone().normal_()
        return str(tiny.save_folder(module, tmp_path_factory.mktemp(kind)))

    return save


@pytest.fixture
def free_drafts(monkeypatch):
    """Make drafts look free of cost, so that whether they are used does not depend on the clock."""
    monkeypatch.setattr(StepCosts, "ratio", lambda self, rows: 1.0)
    monkeypatch.setattr(DraftModel, "step_seconds", lambda self, plain: 0.0)
    monkeypatch.setattr("shoal.llm.speculation.speculator._FIRST_CREDIT", 1e9)
    monkeypatch.setattr("shoal.llm.speculation.speculator._MAX_CREDIT", 1e9)


def start(folder, parallel=4, cache_tokens=None, draft=None, speculate=True, mesh=None, placement=None):
    plan = load_plan.prepare(folder, CONTEXT, None)
    limits = ServingLimits(parallel, cache_tokens)
    draft = load_plan.prepare_draft(draft, plan)
    session = sh.Session("cpu", 1)
    return loading.start_engine(plan, session, mesh, placement, draft, limits, speculate=speculate).engine


def submit(engine, prompt, max_tokens=8, **fields):
    engine.submit(generation := Generation(Request(prompt, max_tokens=max_tokens, **fields)))
    return generation


def finish(engine, generation):
    tokens = []
    while generation.tokens or not generation.is_over:
        engine.run_until(lambda: generation.tokens or generation.is_over)
        tokens += [generation.take() for _ in range(len(generation.tokens))]
    assert generation.error is None
    return [(token.id, token.logprob) for token in tokens]


def assert_idle(engine):
    engine._step()
    stats, states = engine.stats(), engine.runner.blocks.states
    assert (stats.running, stats.waiting, stats.used_pages) == (0, 0, 0)
    assert states is None or states.available == states.size


SAMPLINGS = [
    SamplingParams(),
    SamplingParams(),
    SamplingParams(0.3, seed=1),
    SamplingParams(0.2, 20, 0.9, 0.01, 1.02, 0.01, 0.01, {5: 1.5}, seed=2**70),
]


def run_random_load(engine, alone, requests, clients):
    """Requests share prefixes, read slowly and hang up. Their tokens and logprobs must be `alone`'s."""
    rng, stems, running = random.Random(0), [tiny.token_ids(650, seed) for seed in range(3)], {}
    while requests:
        if len(running) < clients:
            prompt = rng.choice(stems)[: rng.choice([1, 30, 32, 33, 70, 150, 650])]
            prompt += tiny.token_ids(rng.choice([0, 3, 40]), rng.randrange(3)) * 2
            fields = {
                "sampling": rng.choice(SAMPLINGS),
                "logprobs": 0,
                "use_prefix_cache": rng.random() < 0.8,
            }
            generation = submit(engine, prompt[:700], rng.choice([1, 9, 100]), **fields)
            running[generation] = [], rng.random() < 0.2 and clients > 1
        engine._step()
        for generation, (tokens, is_slow) in list(running.items()):
            if generation.error:
                raise generation.error
            request, is_over = generation.request, generation.is_over
            if not is_slow or is_over or rng.random() < 0.01:
                tokens += [generation.take()[:2] for _ in range(len(generation.tokens))]
            if is_over or rng.random() < 0.003:
                generation.cancel()
                fields = {"sampling": request.sampling, "logprobs": 0, "use_prefix_cache": False}
                expected = submit(
                    alone, request.prompt, request.max_tokens if is_over else len(tokens), **fields
                )
                assert tokens == finish(alone, expected)
                stems[rng.randrange(3)] = [*request.prompt, *(token for token, _ in tokens), *stems[0]][:650]
                del running[generation]
                requests = max(requests - 1, 0)
    for generation in running:
        generation.cancel()
    assert_idle(engine)
    return engine.stats()
