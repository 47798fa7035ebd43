"""`Instance`: one loaded copy of a model, whole on a node or split among several, with its engine."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

from shoal.errors import ShoalError
from shoal.llm.engine import PIPELINED_CHUNK, Engine, Replan
from shoal.llm.mesh_serving.deployment import Blueprint
from shoal.llm.request import Generation, Request
from shoal.llm.speed import PREFILL_ROWS
from shoal.mesh import Pipeline
from shoal.mesh.collectives.process_group import RankLostError

_PROBES, _PROBE_TOKENS = 2, 3


class Instance:
    def __init__(
        self, pipeline: Pipeline, blueprint: Blueprint, new_engine: Callable[[Pipeline, Replan], Engine]
    ) -> None:
        self.pipeline, self.blueprint = pipeline, blueprint
        self.engine = new_engine(pipeline, self._on_failure)
        self._thread: threading.Thread | None = None

    def probe(self) -> None:
        """Time a short prompt and a few decode steps, before `start`. This also pages the weights in."""
        prompt = [0] * min(PREFILL_ROWS, self.engine.runner.blocks.layout.capacity - 1) + [1]
        for _ in range(_PROBES):
            probe = Generation(Request(prompt, max_tokens=_PROBE_TOKENS, use_prefix_cache=False))
            self.engine.submit(probe)
            self.engine.run_until(lambda: probe.is_over)  # noqa: B023
            if probe.error:
                raise probe.error
        self.engine.clear_totals()

    def seconds_alone(self, prompt_tokens: int, reply_tokens: int, *, overlapped: bool = True) -> float:
        """The time that a request would take with nothing else running.

        If `overlapped`, a pipeline's stages work on different chunks of the prompt at once.
        """
        speed, depth = self.engine.speed, self.pipeline.depth
        chunks = max(math.ceil(prompt_tokens / PIPELINED_CHUNK), 1) if overlapped else 1
        per_token = min(speed.prefill_seconds, speed.decode_seconds) * (chunks + depth - 1) / (chunks * depth)
        return prompt_tokens * per_token + reply_tokens * speed.decode_seconds

    def start(self, on_exit: Callable[[Instance], None]) -> None:
        """Serve in a new thread, which calls `on_exit` after `stop`, or once a rank is lost."""

        def serve() -> None:
            try:
                self.engine.run_forever()
            finally:
                on_exit(self)

        self._thread = threading.Thread(target=serve, name="shoal engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Finish the current step, hand the sequences over, and free the stages."""
        self.engine.stop()
        if self._thread:
            self._thread.join()
        self.pipeline.unload()

    def _on_failure(self, error: ShoalError | None) -> None:
        if error and not (self._thread and isinstance(error, RankLostError)):
            raise error
        if error:
            self.engine.stop()
