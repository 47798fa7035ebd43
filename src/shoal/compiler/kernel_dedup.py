"""Merges kernels that differ only in their buffer offsets, such as the copies of a concat, to compile once.

The offsets that differ are taken out of the code. Each launch passes its own in a small int32 constant, which
becomes the shared kernel's last buffer.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shoal.compiler.buffers import Buffer
from shoal.compiler.capabilities import Capabilities
from shoal.compiler.fusion.groups import Launch
from shoal.ir import Dim, DType, Graph, Size
from shoal.ir.sizes import Monomial, total
from shoal.kernels.specs.base import Access, Template, runtime_offset
from shoal.kernels.specs.fused_ops import Step
from shoal.kernels.specs.matmul import MatmulSpec

_MAX_SPECIALISED = 4
"""Up to this many variants of a kernel keep their offsets as constants in the code."""


def share_kernels(launches: Sequence[Launch], graph: Graph, capabilities: Capabilities) -> list[Launch]:
    """Return equivalent launches that need fewer distinct kernels. Their offset tables are added to `graph`
    as constants."""
    families: dict[object, dict[int, tuple[Size, ...]]] = defaultdict(dict)
    for number, launch in enumerate(launches):
        offsets = _offsets(launch.template)
        through_blas = capabilities.calls_blas and type(launch.template) is MatmulSpec
        if any(x != 0 for x in offsets) and not through_blas:
            dimensions = tuple(frozenset(_terms(x).keys() - {()}) for x in offsets)
            families[repr(_with_offsets(launch.template, itertools.repeat(0))), dimensions][number] = offsets
    shared = list(launches)
    for family in families.values():
        if len(set(family.values())) > _MAX_SPECIALISED:
            for number, launch in zip(
                family, _share_one_kernel([launches[number] for number in family], graph)
            ):
                shared[number] = launch
    return shared


def _share_one_kernel(family: Sequence[Launch], graph: Graph) -> Sequence[Launch]:
    """Rewrite launches that differ only in offsets to use one kernel. Each offset is a polynomial in the
    dynamic sizes, and each coefficient that differs between launches is loaded at run time.

    A coefficient's greatest common divisor stays in the code, so that GPU schedules still know the alignment.
    """
    template, columns, offsets = family[0].template, list[list[int]](), []
    for variants in zip(*(map(_terms, _offsets(launch.template)) for launch in family)):
        terms = []
        for monomial in sorted({monomial for variant in variants for monomial in variant}):
            numbers = [variant.get(monomial, 0) for variant in variants]
            coefficient: Size = numbers[0]
            if len(set(numbers)) > 1:
                common = math.gcd(*numbers)
                coefficient = common * runtime_offset(len(template.buffers), len(columns))
                columns.append([number // common for number in numbers])
            terms.append(coefficient * Dim({monomial: 1}) if monomial else coefficient)
        offsets.append(total(terms))
    if np.abs(columns).max() > DType.int32.limits[1]:
        return family
    template = _with_offsets(template, offsets)
    template = dataclasses.replace(template, buffers=(*template.buffers, DType.int32))
    tables = [graph.constant(row) for row in np.array(columns, np.int32).T]
    return [
        launch._replace(template=template, buffers=[*launch.buffers, Buffer(x.dtype, x.size, "weight", x)])
        for launch, x in zip(family, tables)
    ]


def _terms(offset: Size) -> Mapping[Monomial, int]:
    return offset.terms if isinstance(offset, Dim) else {(): offset}


def _accesses(template: Template) -> dict[str, Any]:
    """The fields of a kernel spec that hold buffer offsets: its operands and its body."""
    return {name: x for name, x in vars(template).items() if isinstance(x, Access) or name == "body"}


def _touches_memory(step: Step) -> bool:
    return step.layout is not None and step.op != "position"


def _offsets(template: Template) -> tuple[Size, ...]:
    fields = _accesses(template)
    steps = filter(_touches_memory, fields.pop("body", ()))
    return tuple(x.layout.offset for x in [*fields.values(), *steps])


def _with_offsets(template: Template, offsets: Iterable[Size]) -> Template:
    """A copy of a kernel spec with new buffer offsets, given in the order in which `_offsets` lists them."""
    remaining = iter(offsets)

    def with_next_offset(x: Any) -> Any:
        return x._replace(layout=x.layout._replace(offset=next(remaining)))

    fields = _accesses(template)
    changes = {name: with_next_offset(x) for name, x in fields.items() if name != "body"}
    if "body" in fields:
        changes["body"] = tuple(with_next_offset(x) if _touches_memory(x) else x for x in fields["body"])
    return dataclasses.replace(template, **changes)
