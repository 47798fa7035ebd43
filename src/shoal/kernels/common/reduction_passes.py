"""Splits the steps of a map-reduce kernel into passes over the reduced axis."""

from __future__ import annotations

from shoal.kernels.lang.elementwise import COSTLY
from shoal.kernels.specs.body import WRITES, Body, body_steps, needed_for
from shoal.kernels.specs.map_reduce import SPAN


class Passes:
    """Which pass over the span each step belongs to, and which results are kept between passes."""

    def __init__(self, body: Body) -> None:
        self.stage: list[int] = []
        self.varies: list[bool] = []
        for step in body:
            self.stage.append(max((self.stage[arg] for arg in step.args), default=0) + (step.op == "reduce"))
            moves = any(self.varies[arg] for arg in step.args) or bool(
                step.layout and step.layout.varies(SPAN)
            )
            self.varies.append(moves and step.op != "reduce")
        self.reductions: list[list[int]] = [[] for _ in range(max(self.stage) + 1)]
        for number in body_steps(body, "reduce"):
            self.reductions[self.stage[number] - 1].append(number)
        self.stores = [number for number in body_steps(body, *WRITES) if self.varies[number]]
        last = max(
            [0, *(self.stage[n] for n in self.stores), *(n for n, r in enumerate(self.reductions) if r)]
        )
        self.wanted = [[body[number].args[0] for number in found] for found in self.reductions[: last + 1]]
        self.wanted[last] += self.stores
        self.kept = self._worth_keeping(body)
        self.final_stores = [number for number in body_steps(body, "store") if not self.varies[number]]
        self._invariant = [
            n for n, step in enumerate(body) if not self.varies[n] and step.op not in ("reduce", *WRITES)
        ]

    def loop_invariant(self, stage: int) -> list[int]:
        """The steps that are constant along the reduced axis and can be hoisted above the given pass."""
        return [number for number in self._invariant if self.stage[number] <= stage]

    def _worth_keeping(self, body: Body) -> list[int]:
        """Results of one pass that a later one uses, and that took more than a little arithmetic."""
        kept: list[int] = []
        fixed = [number for number, varies in enumerate(self.varies) if not varies]
        earlier: set[int] = set()
        for wanted in self.wanted:
            fresh = needed_for(body, wanted, [*fixed, *earlier])
            for number in sorted(earlier & {*wanted, *(arg for step in fresh for arg in body[step].args)}):
                again = [body[step].op for step in needed_for(body, [number], fixed + kept)]
                if len(again) > 6 or COSTLY.intersection(again):
                    kept.append(number)
            earlier.update(fresh)
        return kept
