"""`Engine`: generates tokens for many requests at once, by continuous batching."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from shoal.errors import ShoalError
from shoal.ir import Array
from shoal.llm.request import Finish, Generation, Token
from shoal.llm.runner import Chunk, ModelRunner
from shoal.llm.scheduler import Scheduled, Scheduler
from shoal.llm.sequence import MAX_UNREAD_TOKENS, SequenceState
from shoal.llm.speculation.speculator import Speculator
from shoal.nn.cache import MAX_CHUNK, PAGE_SIZE

if TYPE_CHECKING:
    from shoal.mesh import Pipeline

Recover: TypeAlias = "Callable[[ShoalError], Pipeline]"
"""A function that handles a failed run. It returns a replacement program with an empty KV cache, or
raises."""

_SHARED_STEP_SECONDS = 0.5
"""About how long a step may take that reads prompts while other sequences wait for their next token."""
_MIN_SHARED_ROWS = 2 * PAGE_SIZE
"""Fewer rows than this would leave a processor waiting for the weights."""


class EngineStats(NamedTuple):
    """The engine's present load, followed by its totals from `steps` on."""

    running: int = 0
    waiting: int = 0
    pages: int = 0
    used_pages: int = 0
    cached_pages: int = 0
    """The pages that no request uses, and that hold a prefix for later ones."""
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


class Engine:
    """Runs steps for all submitted requests. A request's tokens do not depend on the others.

    The engine has no thread of its own. Whichever thread needs a token runs the next step for everyone, in
    `run_until`, while the others wait. A server gives it a thread with `run_forever`.
    """

    def __init__(
        self, runner: ModelRunner, max_running: int, speculator: Speculator, recover: Recover | None = None
    ) -> None:
        self.runner, self.max_running = runner, max_running
        self.speculator, self._recover = speculator, recover
        self._scheduler = Scheduler(runner.blocks, max_running)
        self._incoming: deque[Generation] = deque()
        self._arrivals, self._totals = itertools.count(), Counter[str]()
        self._shared_rows = _MIN_SHARED_ROWS
        self._changed = threading.Condition()
        self._stepping_thread: int | None = None
        self._has_news = self._has_cancellations = self._is_stopped = False
        self._stats = self._measure()

    def submit(self, generation: Generation) -> None:
        self._incoming.append(generation)
        self._wake()

    def cancel(self, generation: Generation) -> None:
        """End a request. It may be called from any thread, or a finalizer: the next step frees the pages."""
        if not generation.is_over:
            generation.is_cancelled = True
            self._has_cancellations = True
            self._wake()

    def take(self, generation: Generation) -> Token:
        """Take a request's oldest unread token."""
        token = generation.tokens.popleft()
        if len(generation.tokens) == MAX_UNREAD_TOKENS - 1:
            self._wake()
        return token

    def stats(self) -> EngineStats:
        """The figures after the latest step. It never blocks."""
        return self._stats._replace(waiting=self._stats.waiting + len(self._incoming))

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Run steps, or wait for another thread's, until a condition that they will bring about holds."""
        me = threading.get_ident()
        while not is_done():
            try:
                with self._changed:
                    self._changed.wait_for(lambda: self._stepping_thread in (None, me) or is_done())
                    if is_done():
                        return
                    self._stepping_thread = me
                self._step()
            finally:
                with self._changed:
                    if self._stepping_thread == me:
                        self._stepping_thread = None
                        self._changed.notify_all()

    def run_forever(self) -> None:
        """Run steps whenever there is work, until `stop`. No other thread may run steps meanwhile."""
        while not self._is_stopped:
            self._has_news = False
            if not self._step():
                with self._changed:
                    self._changed.wait_for(lambda: self._has_news)

    def stop(self) -> None:
        self._is_stopped = True
        self._wake()

    def _wake(self) -> None:
        with self._changed:
            self._has_news = True
            self._changed.notify_all()

    def _step(self) -> bool:
        """Run one step, if there is work, and return whether there was."""
        scheduler, self.runner.is_in_program = self._scheduler, False
        try:
            self._update_queue()
            if batch := scheduler.schedule(MAX_CHUNK, self._shared_rows):
                self._run(batch)
        except BaseException as error:
            if self.runner.is_in_program:  # what was published before this step is still good
                for sequence in list(scheduler.running):
                    scheduler.requeue(sequence, keep=False)
            else:
                self._reset()
            if not isinstance(error, Exception):  # Ctrl-C concerns only the thread that it lands in
                raise
            for sequence in list(scheduler.waiting):
                self._end(sequence, error=error)
            return True
        finally:
            self._stats = self._measure()
        return bool(batch)

    def _update_queue(self) -> None:
        scheduler, context = self._scheduler, self.runner.blocks.layout.capacity
        if self._has_cancellations:
            self._has_cancellations = False
            for sequence in [x for x in (*scheduler.running, *scheduler.waiting) if x.generation.is_over]:
                self._end(sequence)
        while self._incoming:
            generation = self._incoming[0]
            if not generation.is_cancelled:
                scheduler.waiting.append(sequence := SequenceState(generation, next(self._arrivals), context))
                if not sequence.is_scoring and (finish := sequence.limit_reached()):
                    self._end(sequence, finish)
            self._incoming.popleft()

    def _run(self, batch: Sequence[Scheduled]) -> None:
        started, sequences = time.perf_counter(), [each.sequence for each in batch]
        only_decodes = all(sequence.is_decoding for sequence in sequences)
        drafts = self.speculator.propose(sequences) if only_decodes else {}
        chunks = [_chunk(sequence, count, drafts.get(sequence, ())) for sequence, count in batch]
        if (logits := self._forward(sequences, chunks)) is None:
            return
        seconds, rows = time.perf_counter() - started, sum(len(chunk.tokens) for chunk in chunks)
        ends = itertools.accumulate(chunk.keep for chunk in chunks)
        accepted = 0
        for sequence, chunk, end in zip(sequences, chunks, ends):
            sequence.seconds += seconds
            accepted += self._take_logits(sequence, logits[end - chunk.keep : end], drafts.get(sequence, ()))
        self._totals["steps"] += 1
        if only_decodes:
            self.speculator.record_step(len(batch), rows, accepted, time.perf_counter() - started)
            self._totals.update(draft_tokens=sum(map(len, drafts.values())), accepted_tokens=accepted)
        elif rows >= _MIN_SHARED_ROWS:
            affordable = int(_SHARED_STEP_SECONDS * rows / seconds) // PAGE_SIZE * PAGE_SIZE
            self._shared_rows = min(max(affordable, _MIN_SHARED_ROWS), MAX_CHUNK)

    def _forward(self, sequences: Sequence[SequenceState], chunks: Sequence[Chunk]) -> Array | None:
        """Run the model. If that fails, the step's sequences either start over or end with the error."""
        try:
            return self.runner.step(chunks)
        except ShoalError as error:
            self._reset()
            try:
                if self._recover is None:
                    raise
                self.runner.program = self._recover(error)
            except ShoalError as cause:
                for sequence in sequences:
                    self._end(sequence, error=cause)
            return None

    def _take_logits(self, sequence: SequenceState, logits: Array, draft: Sequence[int]) -> int:
        """Give a sequence its rows of a step's logits, and return how many tokens of its draft were right."""
        generation, length, finish = sequence.generation, len(sequence.tokens), None
        error: Exception | None = None
        try:
            if sequence.is_scoring:
                sequence.score(logits)
                logits = logits[-1:]
            if len(sequence.cached.tokens) >= length:
                finish = sequence.sample(logits, draft)
        except Exception as raised:  # such as a grammar that is too complex: the other requests go on
            error = raised
        generated, prompt_length = len(sequence.tokens) - length, len(sequence.request.prompt)
        self.runner.blocks.rewind(sequence.cached, length + max(generated - 1, 0))
        self._scheduler.publish(sequence)
        generation.prefilled_tokens = min(len(sequence.cached.tokens), prompt_length)
        self._totals["generated_tokens"] += generated
        if length == prompt_length and (generated or finish):
            self._totals.update(prompt_tokens=length, cached_tokens=generation.cached_tokens)
        if finish or error:
            self._end(sequence, finish, error)
        elif generated and generation.on_update:
            generation.on_update()
        return max(generated - 1, 0)

    def _end(
        self, sequence: SequenceState, finish: Finish | None = None, error: Exception | None = None
    ) -> None:
        self._scheduler.remove(sequence)
        self.speculator.forget(sequence)
        generation = sequence.generation
        generation.finish, generation.error = finish, error
        if generation.on_update and not generation.is_cancelled:
            generation.on_update()

    def _reset(self) -> None:
        self._scheduler.reset()
        self.speculator.reset()

    def _measure(self) -> EngineStats:
        scheduler, pools = self._scheduler, self.runner.blocks.pools.values()
        pages, cached = sum(pool.size for pool in pools), sum(pool.cached for pool in pools)
        load = len(scheduler.running), len(scheduler.waiting), pages, pages - sum(x.available for x in pools)
        return EngineStats(*load, cached, **self._totals, preemptions=scheduler.preemptions)


def _chunk(sequence: SequenceState, count: int, draft: Sequence[int]) -> Chunk:
    done = len(sequence.cached.tokens)
    keep = count if sequence.is_scoring else (count == sequence.pending) + len(draft)
    return Chunk(sequence.cached, [*sequence.tokens[done : done + count], *draft], keep)
