"""One rank's part in a pipeline, be it the coordinator or a worker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shoal.ir import Graph
from shoal.mesh.collectives.all_reduce import open_join
from shoal.mesh.collectives.process_group import ProcessGroup
from shoal.mesh.parallel.shard_runner import ShardRunner
from shoal.mesh.transport import messages as m
from shoal.runtime.program import Program
from shoal.session import Session
from shoal.system.shared_memory import SharedMemory


class StageRunner(NamedTuple):
    """A compiled stage in its place in the ring."""

    program: Program | ShardRunner
    forward: Sequence[str]
    successor: int
    ring: int
    losses: int
    """How many ranks were lost before it was loaded."""

    def run(self, arrived: m.Tensors) -> m.Tensors:
        outputs = self.program.run({name: arrived[name] for name in self.program.inputs if name in arrived})
        known = arrived | dict(zip(self.program.outputs, outputs))
        return {name: known[name] for name in self.forward if name in known}


def load_hop(
    group: ProcessGroup, session: Session, graph: Graph, order: m.LoadStage, memory: SharedMemory | None
) -> StageRunner:
    program: Program | ShardRunner
    if order.team:
        program = ShardRunner(open_join(group, order.team, order.ring, memory), order.ring, session, graph)
    else:
        program = session.compile(graph)
    return StageRunner(program, order.forward, order.successor, order.ring, len(group.lost))
