"""Compiling and running one rank's pipeline stage, on the coordinator or on a worker."""

from __future__ import annotations

from shoal.ir import Graph
from shoal.mesh.collectives.all_reduce import open_all_reduce
from shoal.mesh.collectives.process_group import ProcessGroup
from shoal.mesh.parallel.shard_runner import ShardRunner
from shoal.mesh.transport import messages as m
from shoal.runtime.program import Program
from shoal.session import Session
from shoal.system.shared_memory import SharedMemory


class StageRunner:
    """A compiled pipeline stage, or one tensor-parallel shard of a stage, with where to send its results."""

    def __init__(
        self,
        group: ProcessGroup,
        session: Session,
        graph: Graph,
        load: m.LoadStage,
        memory: SharedMemory | None,
    ) -> None:
        self.pipeline_id, self.next_rank, self._forward = load.pipeline_id, load.next_rank, load.forward
        self.program: Program | ShardRunner
        if load.tp_group:
            all_reduce = open_all_reduce(group, load.tp_group, load.pipeline_id, memory)
            self.program = ShardRunner(all_reduce, load.pipeline_id, session, graph)
        else:
            self.program = session.compile(graph)
        self.num_lost = len(group.lost)
        """The number of lost ranks when the stage was loaded. Any later loss invalidates the stage."""

    def run(self, tensors: m.TensorDict) -> m.TensorDict:
        """Run the stage on the received tensors, and return the tensors that later stages need."""
        outputs = self.program.run({name: tensors[name] for name in self.program.inputs if name in tensors})
        tensors = tensors | dict(zip(self.program.outputs, outputs))
        return {name: tensors[name] for name in self._forward if name in tensors}
