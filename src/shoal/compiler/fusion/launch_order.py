"""The order of the kernels, kept valid while work is still being added to them.

A group may take on work only if it is the last of those that the work depends on, or if nothing waits for it
yet, so that it can move behind them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable

from shoal.compiler.buffers import Buffer, Immediate, TensorView, typical
from shoal.compiler.fusion.groups import START, Anchor, CountedLoop, FusedOp, FusionGroup, Launch
from shoal.ir import Shape, Size
from shoal.ir.sizes import names_within, product
from shoal.kernels.specs.body import WRITES

_FEW = 16
"""Work on no more numbers than this runs as early as it can, so that nothing which needs it is held back."""


class LaunchOrder:
    def __init__(self) -> None:
        self.groups: dict[FusionGroup, None] = {}
        self.loop: CountedLoop | None = None
        """That of the groups which are begun now."""
        self._writers: dict[Buffer | Immediate, list[FusionGroup]] = defaultdict(list)
        self._state_readers: dict[Buffer | Immediate, dict[FusionGroup, None]] = defaultdict(dict)
        self._fallible: dict[FusionGroup, None] = {}
        self._clock = itertools.count()
        self._fence = START

    def fence(self, loop: CountedLoop | None) -> None:
        """Begin or end a loop. The groups so far take no more work, and run before all that follow."""
        now = next(self._clock)
        self._fence, self.loop = (now, now), loop

    def is_open(self, group: FusionGroup) -> bool:
        return group.position > self._fence

    def new_group(self, size: Size) -> FusionGroup:
        now = next(self._clock)
        group = FusionGroup(size, (now, now), self.loop, after=self._fence)
        self.groups[group] = None
        return group

    def new_group_ahead(self, size: Size) -> FusionGroup:
        """One that runs just before the loop which has begun."""
        position = (self._fence[0] - 1, next(self._clock))
        group = FusionGroup(size, position, None, after=position)
        self.groups[group] = None
        return group

    def is_steady(self, tensor: TensorView) -> bool:
        """Whether a loop has begun, in every turn of which the tensor is the same."""
        source, layout = tensor
        if self.loop is None or any(map(self.is_open, self.producers([tensor]))):
            return False
        detail = source.detail if isinstance(source, Immediate) else None
        return self.loop.dimension not in names_within((layout.offset, detail))

    def new_anchored(self, anchor: Anchor, domain: Shape) -> FusionGroup:
        group = self.new_group(product(domain))
        group.anchor, group.domain = anchor, domain
        self._follow(group, self.producers(anchor.operands))
        self._note_reads(group, anchor.operands)
        return group

    def modify(self, anchor: Anchor, domain: Shape, *, can_fail: bool) -> None:
        """Add a group whose template changes its first operand in place."""
        group = self.new_anchored(anchor, domain)
        self._writers[anchor.operands[0].source].append(group)
        if can_fail:
            self._fallible[group] = None

    def producers(self, tensors: Iterable[TensorView]) -> list[FusionGroup]:
        return list(dict.fromkeys(group for x in tensors for group in self._writers.get(x.source, ())))

    def open_to(self, work: FusedOp, groups: Iterable[FusionGroup]) -> list[FusionGroup]:
        """Those of the groups that could take the work without breaking the order."""
        last = max((group.position for group in self._before(work)), default=START)
        return [x for x in filter(self.is_open, groups) if not x.awaited or x.position >= last]

    def in_step(self, group: FusionGroup, work: FusedOp) -> bool:
        """Whether the work and the group only ever touch the same element of a buffer that either writes."""
        for position, (source, layout) in enumerate(work.operands):
            if group in self._writers.get(source, ()):
                indirect = work.op == "gather" and position == 0
                if indirect or not isinstance(source, Buffer) or group.results.get(source) != layout:
                    return False
        if work.changes_state:
            return group not in self._fallible and group.reads_only_in_place(work.target)
        return True

    def add(self, host: FusionGroup, work: FusedOp) -> None:
        self._follow(host, self._before(work))
        few = not host.works and not host.anchor and typical(host.size) <= _FEW
        if host.after > host.position or few:
            host.position = (host.after[0], next(self._clock))
        self._record(host, work)

    def merge(self, host: FusionGroup, other: FusionGroup) -> None:
        """Move all the work of a group that nothing waits for. `add` must follow, to place the host."""
        del self.groups[other]
        host.after = max(host.after, other.after)
        self._fallible.pop(other, None)
        for work in other.works:
            self._writers[work.target.source].remove(other)
            for operand in work.operands:
                self._state_readers[operand.source].pop(other, None)
            self._record(host, work)

    def launches(self) -> list[Launch]:
        """The kernels in order, without those whose results nobody needs."""
        needed = {x for x in self._writers if isinstance(x, Buffer) and x.role != "temporary"}
        launches = []
        for group in sorted(self.groups, key=lambda group: group.position, reverse=True):
            if not group.works or any(work.target.source in needed for work in group.works):
                launches.append(group.launch(needed))
                needed.update(launches[-1].buffers)
        return launches[::-1]

    def _before(self, work: FusedOp) -> list[FusionGroup]:
        """What must have run first: the operands' writers, and before a state changes, its readers and every
        kernel that can fail."""
        earlier = self.producers(work.operands)
        if work.changes_state:
            earlier += [*self._state_readers.get(work.target.source, ()), *self._fallible]
        return earlier

    def _follow(self, group: FusionGroup, earlier: Iterable[FusionGroup]) -> None:
        for other in earlier:
            if other is not group:
                other.awaited, group.after = True, max(group.after, other.position)

    def _record(self, group: FusionGroup, work: FusedOp) -> None:
        group.works.append(work)
        self._writers[work.target.source].append(group)
        if work.op not in WRITES:
            assert isinstance(work.target.source, Buffer)
            group.results[work.target.source] = work.target.layout
        if work.op == "gather":
            self._fallible[group] = None
        self._note_reads(group, work.operands)

    def _note_reads(self, group: FusionGroup, tensors: Iterable[TensorView]) -> None:
        for source, _ in tensors:
            if isinstance(source, Buffer) and source.role == "state":
                self._state_readers[source][group] = None
