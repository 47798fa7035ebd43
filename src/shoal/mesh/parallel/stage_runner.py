"""Compiling and running one rank's pipeline stage, on the coordinator or on a worker."""

from __future__ import annotations

import time

from shoal.ir import Graph
from shoal.mesh.collectives.all_reduce import open_all_reduce
from shoal.mesh.collectives.process_group import ProcessGroup
from shoal.mesh.parallel.shard_runner import ShardRunner
from shoal.mesh.transport import messages as m
from shoal.runtime.program import Program
from shoal.sampling.remote import RemoteSamplers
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
            group.acknowledge_losses()
            all_reduce = open_all_reduce(group, load.tp_group, load.pipeline_id, memory)
            self.program = ShardRunner(all_reduce, load.pipeline_id, session, graph)
        else:
            self.program = session.compile(graph)
        self.losses = sum(group.losses)
        """How many ranks had been lost when the stage was loaded."""
        self._samplers = RemoteSamplers()

    def process(self, run: m.Activations, tensors: m.TensorDict) -> m.TensorDict:
        """Run the stage on a worker, and update the run's message. The last stage samples, if asked."""
        if self.next_rank or not run.orders:
            return self.run(run, tensors)
        orders, run.orders = run.orders, None
        run.picked, logits = self._samplers.pick(orders, lambda: self.run(run, tensors)["logits"])
        return {"logits": logits}

    def run(self, run: m.Activations, tensors: m.TensorDict) -> m.TensorDict:
        """Run the stage on the received tensors, and return the tensors that later stages need."""
        started = time.perf_counter()
        outputs = self.program.run({name: tensors[name] for name in self.program.inputs if name in tensors})
        run.seconds += time.perf_counter() - started
        tensors = tensors | dict(zip(self.program.outputs, outputs))
        return {name: tensors[name] for name in self._forward if name in tensors}
