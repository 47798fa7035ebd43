"""Templates: a kernel as plain data, and the context in which it is written out for a target."""

from __future__ import annotations

import abc
import dataclasses
import functools
from typing import ClassVar, NamedTuple

from shoal.ir import Dim, DType, Size
from shoal.ir.sizes import Atom, names_within
from shoal.kernels.lang.layout import Layout

STORED = "stored"


def stored_number(buffer: int, index: int) -> Dim:
    """A factor for a layout's offset, which the kernel loads from an element of one of its int32 buffers."""
    return Dim({(Atom(f"{STORED}({buffer}, {index})", STORED, (buffer, index)),): 1})


class Access(NamedTuple):
    """One of a kernel's buffers, by position, seen through a layout."""

    buffer: int
    layout: Layout

    def swapped(self) -> Access:
        """A batch of matrices, transposed."""
        return Access(self.buffer, self.layout.transpose((0, 2, 1)))


@dataclasses.dataclass(frozen=True)
class Template(abc.ABC):
    """Everything that shapes one kernel. Its `repr` identifies it, so equal kernels compile once."""

    name: ClassVar[str]
    buffers: tuple[DType, ...]

    @property
    @abc.abstractmethod
    def flops(self) -> Size: ...

    @functools.cached_property
    def dimensions(self) -> list[str]:
        """The dynamic sizes that the kernel takes as arguments, in order."""
        return sorted(names_within(tuple(getattr(self, field.name) for field in dataclasses.fields(self))))
