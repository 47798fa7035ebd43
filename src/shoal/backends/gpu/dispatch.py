"""The steps that carry out one template on a card, kept up to date as the sizes change."""

from __future__ import annotations

import functools
import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shoal.backends.gpu.driver import GpuDriver
from shoal.errors import ShoalError
from shoal.ir import Size
from shoal.ir.sizes import evaluate
from shoal.kernels.gpu.builder import Built, Kernel
from shoal.kernels.gpu.schedule_selection import BlasGemm, Choice, choose
from shoal.kernels.specs.template import Template


class CompiledKernel(NamedTuple):
    built: Built
    code: Any


class SizedKernel(NamedTuple):
    """A kernel with its sizes worked out."""

    kernel: CompiledKernel
    groups: int
    sizes: list[int]


class DispatchList:
    """`guarded` steps change state, and so must do nothing after a fault."""

    def __init__(self, template: Template, card: GpuDriver, *, guarded: bool) -> None:
        self.template, self._card, self._guarded = template, card, guarded
        self._gpu = card.gpu._replace(has_blas=False) if guarded else card.gpu
        self.name = f"{template.name}_{hashlib.blake2b(repr(template).encode(), digest_size=16).hexdigest()}"
        self.compilations = 0
        self.ready: list[SizedKernel | BlasGemm] = []
        self.scratch: Sequence[int] = ()
        self.signature: tuple[object, ...] = ()
        """All that a recording of the steps depends on."""
        self._kernels: dict[Kernel, CompiledKernel] = {}
        self._groups: Callable[[Kernel], Size] = functools.cache(operator.attrgetter("groups"))
        self._made_for: list[int] | None = None

    def choice(self, sizes: Mapping[str, int]) -> Choice:
        return choose(self.template, functools.partial(evaluate, values=sizes), self._gpu)

    def build(self, kernel: Kernel) -> Built:
        return kernel.build(self._gpu, guarded=self._guarded)

    def resize(self, sizes: Mapping[str, int]) -> None:
        if (deciding := [sizes[name] for name in self.template.dimensions]) == self._made_for:
            return
        steps, scratch = self.choice(sizes)
        ready = (step if isinstance(step, BlasGemm) else self._ready(step, sizes) for step in steps)
        self.ready = [step for step in ready if step is not None]
        self.signature = tuple(x if isinstance(x, BlasGemm) else (id(x.kernel), x.groups) for x in self.ready)
        self.scratch, self._made_for = scratch, deciding

    def _ready(self, kernel: Kernel, sizes: Mapping[str, int]) -> SizedKernel | None:
        if (groups := evaluate(self._groups(kernel), sizes)) <= 0:
            return None
        if (compiled := self._kernels.get(kernel)) is None:
            key = f"{kernel!r} {self._guarded}"
            if key not in self._card.kernels:
                built = self.build(kernel)
                self._card.kernels[key] = CompiledKernel(built, self._card.compile(built))
                self.compilations += 1
            compiled = self._kernels[kernel] = self._card.kernels[key]
        values = [evaluate(size, sizes) for size in compiled.built.sizes]
        if any(abs(value) >= 2**31 for value in values):
            raise ShoalError(
                f"with these inputs a size is too large for {self._card.name}: the limit is 2**31"
            )
        return SizedKernel(compiled, groups, values)
