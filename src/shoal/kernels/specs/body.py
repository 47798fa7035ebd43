"""Fused work: the steps that a template carries out at each point of its domain."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from shoal.ir import DType
from shoal.ir.sizes import evaluate as evaluate_size
from shoal.kernels.lang.elementwise import PRIMITIVES
from shoal.kernels.lang.layout import Layout
from shoal.kernels.specs.template import Access


class Step(NamedTuple):
    """One operation on the results of earlier steps. `op` is an elementwise primitive, or one of:

    | op | detail | meaning |
    |---|---|---|
    | `result` | | what the template itself computed at this point |
    | `literal` | the number | |
    | `size` | a Size | |
    | `position` | | the layout's address, as a number |
    | `load` | the buffer | |
    | `gather` | the buffer, and the size and stride of the indexed axis | a load, moved by its argument |
    | `cast` | | |
    | `reduce` | the primitive that combines | its argument over the domain's reduced axis |
    | `store` | the buffer | |
    | `accumulate` | the buffer | a store that adds up the rows which its layout sends to one place |
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    layout: Layout | None = None
    detail: Any = None

    @property
    def rows_added(self) -> int:
        return evaluate_size(self.access.layout.axes[0][-1].size, {})

    @property
    def access(self) -> Access:
        assert self.layout is not None
        return Access(self.detail[0] if self.op == "gather" else self.detail, self.layout)


Body: TypeAlias = tuple[Step, ...]
WRITES = ("store", "accumulate")


def body_steps(body: Body, *ops: str) -> list[int]:
    return [number for number, step in enumerate(body) if step.op in ops]


def arithmetic_steps(body: Body) -> int:
    return sum(step.op in PRIMITIVES or step.op == "reduce" for step in body)


def needed_for(body: Body, wanted: Iterable[int], known: Iterable[int]) -> list[int]:
    """The steps to carry out, in order, to get from the known ones to the wanted ones."""
    needed, have = set(wanted), set(known)
    for number in reversed(range(len(body))):
        if number in needed and number not in have:
            needed.update(body[number].args)
    return sorted(needed - have)


def accumulated_rows(body: Body) -> int:
    """How many consecutive rows must be processed together so that no `accumulate` step's sum is split."""
    return math.lcm(*(body[number].rows_added for number in body_steps(body, "accumulate")))
