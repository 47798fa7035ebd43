"""Splits the steps of a map-reduce kernel into passes over the reduced axis."""

from __future__ import annotations

from shoal.kernels.common.builder import LayoutBuilder, Point
from shoal.kernels.common.epilogue import StepValues, emit_steps
from shoal.kernels.lang.elementwise import EXPENSIVE
from shoal.kernels.specs.fused_ops import STORE_OPS, Body, body_steps, required_steps
from shoal.kernels.specs.map_reduce import REDUCED


class ReductionPasses:
    """Assigns a map-reduce body's steps to passes over the reduced axis. A step that depends on a reduction
    must wait for the next pass, so a softmax takes three: max, sum and normalise."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.stage: list[int] = []
        """For each body step, the longest chain of reductions that must finish before its value exists."""
        self.varies: list[bool] = []
        for step in body:
            self.stage.append(max((self.stage[arg] for arg in step.args), default=0) + (step.op == "reduce"))
            varies = any(self.varies[arg] for arg in step.args) or bool(
                step.layout and step.layout.varies(REDUCED)
            )
            self.varies.append(varies and step.op != "reduce")
        self.reductions: list[list[int]] = [[] for _ in range(max(self.stage) + 1)]
        for number in body_steps(body, "reduce"):
            self.reductions[self.stage[number] - 1].append(number)
        self.stores = [number for number in body_steps(body, *STORE_OPS) if self.varies[number]]
        reducing = [stage for stage, found in enumerate(self.reductions) if found]
        last = max([0, *reducing, *(self.stage[n] for n in self.stores)])
        self.outputs = [[body[number].args[0] for number in found] for found in self.reductions[: last + 1]]
        """For each pass over the reduced axis, the body steps that it must compute."""
        self.outputs[last] += self.stores
        self.cached = self._worth_caching(body)
        self.final_stores = [number for number in body_steps(body, "store") if not self.varies[number]]
        """The stores of reduced values, which run once after the last pass over the reduced axis."""

    def hoist(self, k: LayoutBuilder, stage: int, point: Point, known: StepValues) -> StepValues:
        """Emit, ahead of a pass, the steps that are constant along the reduced axis and whose reductions have
        finished. Returns their values with the `known` ones."""
        pure = (n for n, step in enumerate(self.body) if step.op not in ("reduce", *STORE_OPS))
        ready = [n for n in pure if not self.varies[n] and self.stage[n] <= stage]
        values = emit_steps(k, self.body, point, ready, known)
        for number in ready:
            k.let(values[number])
        return values

    def _worth_caching(self, body: Body) -> list[int]:
        """The steps whose values a later pass should reload from scratch memory rather than recompute: those
        that take over six steps or an expensive primitive."""
        cached: list[int] = []
        invariant = [number for number, varies in enumerate(self.varies) if not varies]
        earlier: set[int] = set()
        for outputs in self.outputs:
            fresh = required_steps(body, outputs, [*invariant, *earlier])
            for number in sorted(earlier & {*outputs, *(arg for step in fresh for arg in body[step].args)}):
                recomputed = [body[step].op for step in required_steps(body, [number], invariant + cached)]
                if len(recomputed) > 6 or EXPENSIVE.intersection(recomputed):
                    cached.append(number)
            earlier.update(fresh)
        return cached
