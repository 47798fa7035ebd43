"""Decides, for each decode step, which drafts are worth their cost."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from shoal.errors import ShoalError
from shoal.llm.block_manager import BlockManager
from shoal.llm.sequence import SequenceState
from shoal.llm.speculation.acceptance import Draft
from shoal.llm.speculation.draft_model import DraftModel
from shoal.llm.speculation.ngrams import NgramLookup
from shoal.llm.speculation.step_costs import StepCosts

MAX_DRAFT = 15
_MIN_CHANCE = 0.1
_FORCED_CHANCE = 0.95
"""A grammar forces the text, but the model may spell it in other tokens."""
_CONVINCING_CHANCE = 0.75
"""A lookup whose first token is this likely is used without asking the draft model."""
_MIN_GAIN = 0.03
"""Drafts must promise this share of a plain step's tokens, since the estimates are noisy."""
_PROBING_SHARE = 0.01
"""The share of time that may be lost in finding out whether a poor draft model has become useful."""
_FIRST_CREDIT, _MAX_CREDIT = 3, 8
_MAX_LOSS = 2
"""A step that loses more than this was held up by something other than its drafts."""
_SMOOTHING = 0.05


class Speculator:
    """Proposes the drafts that are expected to give the most tokens a second.

    It learns the cost of extra rows and each source's acceptance as it goes. In a large batch a row costs
    about as much as a token is worth, so no draft is chosen. Drafts never change which tokens are sampled.

    Costs are counted in plain steps, and gains in tokens for each sequence. A draft model spends from a
    credit, which grows by the time that it saves, so a poor one soon stops.
    """

    def __init__(self, blocks: BlockManager, draft_model: DraftModel | None, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._blocks, self._draft_model = blocks, draft_model
        self._costs = functools.cache(StepCosts)
        self._lookups: dict[SequenceState, NgramLookup] = {}
        self._speedup = 1.0
        """The recent tokens a second, over those of plain decoding."""
        self._credit, self._draft_gain = float(_FIRST_CREDIT), 0.2
        self._drafting_seconds = self._catch_up_cost = 0.0

    def propose(self, sequences: Sequence[SequenceState]) -> dict[SequenceState, list[int]]:
        """Return drafts for some of a step's sequences, with their room in the cache reserved."""
        costs, self._drafting_seconds = self._costs(len(sequences)), 0.0
        if not (self._is_enabled and costs.plain_seconds):
            return {}
        # After a draft that was not wholly right, a hybrid model goes back, and reads the tokens again.
        backlog = sum(sequence.pending - 1 for sequence in sequences)
        limits = {x: min(MAX_DRAFT, x.remaining - 1) for x in sequences if x.pending == 1}
        drafts = {x: self._look_up(x, limit) for x, limit in limits.items() if limit > 0}
        if self._draft_model:
            unsure = {x: limits[x] for x, y in drafts.items() if sum(y.chances[:1]) < _CONVINCING_CHANCE}
            for sequence, draft in self._ask_draft_model(unsure, len(sequences), backlog).items():
                drafts[sequence] = max(drafts[sequence], draft, key=lambda x: sum(x.chances))
        return {
            sequence: drafts[sequence].tokens[:length]
            for sequence, length in self._best_lengths(drafts, len(sequences), backlog).items()
            if self._blocks.reserve(sequence.cached, 1 + length, rewindable=True)
        }

    def run_ahead(
        self, running: Sequence[SequenceState], depth: int
    ) -> tuple[SequenceState, list[int]] | None:
        """Guess the tokens that follow a sequence's steps in flight, to keep an idle stage busy.

        The first token is what the latest of those steps should sample. Room in the cache is reserved.
        """
        if not self._is_enabled or self._blocks.states or not self._costs(1).plain_seconds:
            return None
        for sequence in running:
            assumed = sequence.cached.tokens[len(sequence.tokens) :]
            limit = min(len(assumed) + 1 + MAX_DRAFT, sequence.remaining - 1)
            is_plain = not (sequence.request.constraint or sequence.request.on_prompt_logits)
            if not is_plain or sequence.is_paused or sequence.pending > 0 or limit <= len(assumed):
                continue
            draft = self._look_up(sequence, limit)
            if self._draft_model and sum(draft.chances[len(assumed) :][:1]) < _CONVINCING_CHANCE:
                asked = self._draft_further(sequence, limit, depth)
                draft = max(draft, asked, key=lambda x: (x.tokens[: len(assumed)] == assumed, sum(x.chances)))
            first = len(assumed) + 1
            if draft.tokens[: first - 1] == assumed and len(draft.tokens) >= first:
                rest = {sequence: Draft(draft.tokens[first:], draft.chances[first:])}
                tokens = draft.tokens[first - 1 : first + self._best_lengths(rest, 1, 0).get(sequence, 0)]
                if self._blocks.reserve(sequence.cached, len(tokens), rewindable=True):
                    return sequence, tokens
        return None

    def record_step(self, sequences: int, rows: int, accepted: int, seconds: float) -> None:
        """Learn from a step that held only decodes. `seconds` includes `propose`."""
        costs = self._costs(sequences)
        costs.record(rows - sequences, seconds - self._drafting_seconds)
        tokens = 1 + accepted / sequences
        cost = min(seconds / costs.plain_seconds, tokens + self._catch_up_cost + _MAX_LOSS)
        self._speedup = max(self._speedup + _SMOOTHING * (tokens - self._speedup * cost) / 2, 1)
        if self._drafting_seconds:
            self._credit += tokens - cost
            self._draft_gain += _SMOOTHING * (tokens - cost + self._catch_up_cost - self._draft_gain)
            self._catch_up_cost = 0
        else:
            # A long prompt is read once the time that drafts would have saved could have paid for that.
            is_waiting = self._catch_up_cost > self._credit
            self._credit += max(_PROBING_SHARE, self._draft_gain * is_waiting)
        self._credit = min(self._credit, _MAX_CREDIT + self._catch_up_cost)

    def forget(self, sequence: SequenceState) -> None:
        self._lookups.pop(sequence, None)
        if self._draft_model:
            self._draft_model.forget(sequence)

    def reset(self) -> None:
        self._lookups.clear()
        if self._draft_model:
            self._draft_model.reset()

    def _look_up(self, sequence: SequenceState, limit: int) -> Draft:
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = NgramLookup()
        draft, constraint = lookup.draft(sequence.tokens, limit, _MIN_CHANCE), sequence.request.constraint
        with contextlib.suppress(
            ShoalError
        ):  # it is raised again in sampling, where it ends only its request
            if constraint and (forced := constraint.forced()[:limit]):
                return Draft(forced, [_FORCED_CHANCE ** (n + 1) for n in range(len(forced))])
        return draft

    def _ask_draft_model(
        self, limits: Mapping[SequenceState, int], batch: int, backlog: int
    ) -> dict[SequenceState, Draft]:
        model, costs = self._draft_model, self._costs(batch)
        assert model
        step_cost = model.step_seconds(costs.plain_seconds) / costs.plain_seconds

        def is_worth_more(drafts: Sequence[Draft]) -> bool:
            """Whether another token for each of these drafts is expected to repay its step and its rows."""
            if self._credit < self._catch_up_cost:
                return False
            if self._credit >= _MAX_CREDIT and model.steps == steps:
                return True  # a step is risked, to find out whether the drafts have become better
            gain = model.acceptance * sum(x.chances[-1] if x.chances else 1 for x in drafts) / batch
            rows = backlog + sum(len(x.tokens) for x in drafts)
            row_cost = costs.ratio(rows + len(drafts)) - costs.ratio(rows)
            return gain > self._speedup * (step_cost + max(row_cost, 0))

        self._catch_up_cost = step_cost * model.catch_up_steps(list(limits))
        started, steps = time.perf_counter(), model.steps
        drafts = model.draft(limits, is_worth_more)
        if model.steps > steps:
            self._drafting_seconds = time.perf_counter() - started
        return drafts

    def _draft_further(self, sequence: SequenceState, limit: int, depth: int) -> Draft:
        """Go on drafting past the tokens in flight. A right guess saves all but one stage's time."""
        model, plain = self._draft_model, self._costs(1).plain_seconds
        assert model
        step_cost = model.step_seconds(plain) / plain

        def is_worth_more(drafts: Sequence[Draft]) -> bool:
            return any(
                model.acceptance * (x.chances or [1])[-1] * (1 - 1 / depth) > self._speedup * step_cost
                for x in drafts
            )

        if self._credit <= step_cost * model.catch_up_steps([sequence]):
            return Draft([], [])
        return model.draft({sequence: limit}, is_worth_more)[sequence]

    def _best_lengths(
        self, drafts: Mapping[SequenceState, Draft], batch: int, backlog: int
    ) -> Mapping[SequenceState, int]:
        """How many tokens of each draft to check. The likeliest tokens of all drafts are taken first."""
        rows = [(chance, sequence) for sequence, draft in drafts.items() for chance in draft.chances]
        if not rows:
            return {}
        rows.sort(key=lambda row: -row[0])
        costs = self._costs(batch)
        # A hybrid model must also pay to recompute what it accepts of a draft that is partly wrong.
        price = self._speedup * (2 if self._blocks.states else 1)
        surpluses = [_MIN_GAIN] + [
            gain / batch - price * (costs.ratio(backlog + count) - costs.ratio(backlog))
            for count, gain in enumerate(itertools.accumulate(chance for chance, _ in rows), 1)
        ]
        return Counter(sequence for _, sequence in rows[: surpluses.index(max(surpluses))])
