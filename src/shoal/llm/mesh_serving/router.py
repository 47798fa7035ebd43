"""`Router`: sends each request to the instance that should finish it first, and moves it if that fails."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from shoal.llm.engine import EngineStats
from shoal.llm.mesh_serving.instance import Instance
from shoal.llm.request import Generation, UnavailableError
from shoal.llm.sequence import SequenceState

GRACE_SECONDS = 10.0
"""How long a request that has been interrupted waits for a missing node to return."""
MAX_WAIT_SECONDS = 300.0
"""How long any request waits for the model to be loaded again."""

_TYPICAL_REPLY = 128
_CROWDING = 0.4
"""How much longer a request takes for each other one on its nodes. Batching keeps this well under 1."""
_TICK_SECONDS, _RATE_TICKS = 0.5, 6
_SMOOTHING = 0.03
_GAUGES = EngineStats._fields[: EngineStats._fields.index("steps")]


class Router:
    """A `TokenSource` over instances that come and go.

    A request that is moved is computed again from its tokens so far, and goes on exactly where it was.
    """

    def __init__(self, max_running: int, context: int) -> None:
        self.max_running, self._context = max_running, context
        self.instances: tuple[Instance, ...] = ()
        self.shortage: str | None = None
        """What the mesh lacks in order to run the model, if it cannot."""
        self.concurrency = 1.0
        """The usual number of requests at once, while there are any."""
        self._lock, self._is_stopped = threading.RLock(), threading.Event()
        self._parked: dict[SequenceState, float] = {}
        """The requests that no instance can take, with when each began to wait."""
        self._retired_totals = Counter[str]()
        self._counts = deque([(time.monotonic(), 0)], maxlen=_RATE_TICKS)

    @property
    def is_available(self) -> bool:
        return any(instance.pipeline.is_intact for instance in self.instances)

    @property
    def tokens_per_second(self) -> float:
        (start, before), (end, after) = self._counts[0], self._counts[-1]
        return (after - before) / (end - start) if end > start else 0.0

    def add(self, instance: Instance) -> None:
        with self._lock:
            self.instances += (instance,)
            instance.start(self._take_over)
            parked, self._parked = self._parked, {}
            for sequence in parked:
                self._route(sequence)

    def submit(self, generation: Generation) -> None:
        if self.shortage and not self.is_available:
            generation.end(error=UnavailableError(self.shortage))
        else:
            self._route(SequenceState(generation, self._context))

    def stats(self) -> EngineStats:
        with self._lock:
            totals = self._retired_totals + Counter(waiting=len(self._parked))
            for instance in self.instances:
                totals.update(instance.engine.stats()._asdict())
        return EngineStats(**totals)

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            time.sleep(_TICK_SECONDS / 100)
            self._expire()

    def run_forever(self) -> None:
        """The instances have threads of their own, so this one only keeps the time."""
        while not self._is_stopped.wait(_TICK_SECONDS):
            self._expire()
            stats = self.stats()
            self._counts.append((time.monotonic(), stats.generated_tokens))
            if requests := stats.running + stats.waiting:
                self.concurrency += _SMOOTHING * (requests - self.concurrency)

    def stop(self) -> None:
        self._is_stopped.set()

    def _route(self, sequence: SequenceState) -> None:
        with self._lock:
            if usable := {x: x.engine.load for x in self.instances if x.pipeline.is_intact}:
                min(usable, key=lambda x: _expected_seconds(x, sequence, usable)).engine.adopt(sequence)
            else:
                self._parked[sequence] = time.monotonic()

    def _take_over(self, instance: Instance) -> None:
        with self._lock:
            self.instances = tuple(each for each in self.instances if each is not instance)
            totals = instance.engine.stats()._asdict()
            self._retired_totals.update({name: n for name, n in totals.items() if name not in _GAUGES})
            for sequence in instance.engine.drain():
                self._route(sequence)

    def _expire(self) -> None:
        with self._lock:
            shortage, now = self.shortage, time.monotonic()
            for sequence, since in list(self._parked.items()):
                if sequence.generation.is_over or now - since > (
                    GRACE_SECONDS if shortage else MAX_WAIT_SECONDS
                ):
                    del self._parked[sequence]
                    sequence.generation.end(
                        error=UnavailableError(shortage or "the model is still being loaded")
                    )


def _expected_seconds(instance: Instance, sequence: SequenceState, loads: dict[Instance, int]) -> float:
    """When an instance would finish a request, given what it has cached and how busy its nodes are."""
    crowd = max(
        sum(load for other, load in loads.items() if rank in other.pipeline.ranks)
        for rank in instance.pipeline.ranks
    )
    uncached = len(sequence.tokens) - instance.engine.runner.blocks.cached_length(sequence.reusable_tokens)
    seconds = instance.seconds_alone(uncached, min(sequence.remaining, _TYPICAL_REPLY), overlapped=not crowd)
    # Sharing a step among nodes saves no work, so it gains nothing while they are all busy.
    sharing = len(instance.pipeline.ranks) / instance.pipeline.depth if crowd else 1
    # Requests in another instance on the same nodes are not batched with these, and take steps of their own.
    others = (x for x, load in loads.items() if load and x is not instance)
    rivals = sum(not set(x.pipeline.ranks).isdisjoint(instance.pipeline.ranks) for x in others)
    return seconds * sharing * (1 + _CROWDING * crowd) * (1 + rivals)
