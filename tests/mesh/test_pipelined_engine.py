"""The engine on a pipeline: micro-batches, running ahead, remote sampling and returning nodes."""

import engine_trials
import numpy as np
import pytest
import tiny_language_models as tiny
from engine_trials import CONTEXT, finish, submit
from mesh_processes import wait_until

from shoal import llm
from shoal.llm.step_launcher import StepLauncher
from shoal.sampling.remote import PickOrder, PickOrders, RemoteSamplers
from shoal.sampling.sampler import Sampler, SamplingParams

folder_of, free_drafts = engine_trials.folder_of, engine_trials.free_drafts


@pytest.fixture
def launches(monkeypatch):
    """The parts of each step that is launched. No step counts as ready before the pipeline is full."""
    seen, launch = [], StepLauncher.launch
    monkeypatch.setattr(
        StepLauncher, "launch", lambda x, parts, *y, **z: seen.append(parts) or launch(x, parts, *y, **z)
    )
    monkeypatch.setattr(StepLauncher, "is_ready", lambda launcher, step: False)
    return seen


@pytest.mark.parametrize(
    ("kind", "clients"), [("dense", 8), ("dense", 1), ("windowed", 2), ("convolution", 5)]
)
def test_requests_get_the_bits_of_one_machine(kind, clients, mesh3, folder_of, free_drafts, launches):
    folder, draft = folder_of(kind), folder_of(kind, noise=0.004)
    engine = engine_trials.start(folder, 5, CONTEXT, draft, mesh=mesh3, placement="pipeline")
    stats = engine_trials.run_random_load(engine, engine_trials.start(folder, speculate=False), 20, clients)
    assert stats.cached_tokens and 0 < stats.accepted_tokens < stats.draft_tokens
    assert any(part.is_ahead for parts in launches for part in parts) or clients > 2


def test_every_stage_has_a_micro_batch_or_a_chunk(mesh3, folder_of, launches):
    engine = engine_trials.start(folder_of("dense"), 6, speculate=False, mesh=mesh3, placement="pipeline")
    long = submit(engine, tiny.token_ids(400))
    for _ in range(3):
        engine._step()
    assert len(engine._in_flight) == 3 and not long.prefilled_tokens
    finish(engine, long)
    generations = [submit(engine, [n], 30) for n in range(6)]
    engine.run_until(lambda: len(generations[0].tokens) > 10)
    assert [len(parts) for parts in launches[-6:]] == [2] * 6


def test_only_tokens_come_back_unless_a_grammar_needs_the_logits(mesh3, folder_of, monkeypatch):
    model, local = (llm.load(folder_of("dense"), "cpu", 1, **x) for x in ({"mesh": mesh3}, {}))
    rows, collect = [], model.program.collect
    monkeypatch.setattr(
        model.program, "collect", lambda x: rows.append(len((y := collect(x))[1]["logits"])) or y
    )
    for options, has_logits in ({}, False), ({"grammar": "start: /[a-z]{40}/"}, True):
        texts = [
            "".join(each.generate("the", max_tokens=8, temperature=1, seed=0, **options))
            for each in (model, local)
        ]
        assert texts[0] == texts[1] and any(rows) == has_logits


def test_the_last_stage_skips_a_step_that_rests_on_a_wrong_guess():
    samplers, computed = RemoteSamplers(), []

    def pick(best, **order):
        logits = np.eye(9, dtype=np.float32)[best]
        picked, _ = samplers.pick(
            PickOrders([PickOrder(len(best), 1, **order)], []), lambda: computed.append(best) or logits
        )
        return [pick.token for each in picked for pick in each.picks]

    assert pick([3, 4], state=Sampler(SamplingParams()).state(), draft=[3]) == [3, 4]
    assert pick([5, 7], follows=4, draft=[6]) == [5]
    assert pick([8], follows=7) == pick([8], follows=5) == []
    assert pick([2]) == [2] and computed == [[3, 4], [5, 7], [2]]


def test_a_model_takes_a_node_that_returns(node, folder_of):
    first, local = node("laptop"), llm.load(folder_of("dense"), "cpu", 1)
    expected = list(local.generate_ids([5], max_tokens=30, ignore_eos=True))
    with node.connect(2, say=(said := []).append) as ranks:
        model = llm.load(folder_of("dense"), mesh=ranks, speculate=False)
        stream = model.generate_ids([5], max_tokens=30, ignore_eos=True)
        tokens = [next(stream) for _ in range(10)]
        first.stop()
        tokens += [next(stream) for _ in range(10)]
        assert model.program.ranks == [0]
        node("laptop")
        wait_until(lambda: ranks.client.new_ranks)
        assert [*tokens, *stream] == expected and model.program.ranks == [0, 1]
    assert "Planning again, since rank 1 (laptop) is back" in said
