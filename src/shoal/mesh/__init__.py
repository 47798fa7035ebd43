"""Distributed inference and training on a mesh: a coordinator (rank 0) and its worker nodes.

The ZeroMQ and MPI libraries are imported only when a mesh uses them.
"""

from shoal.mesh.bootstrap.init_group import process_group
from shoal.mesh.collectives.process_group import ProcessGroup
from shoal.mesh.coordinator import Mesh, connect
from shoal.mesh.parallel.data_parallel import Job, TrainingReport
from shoal.mesh.parallel.pipeline import Pipeline, Stage
from shoal.plan.partition.pipeline_stages import cut

__all__ = [
    "Job",
    "Mesh",
    "Pipeline",
    "ProcessGroup",
    "Stage",
    "TrainingReport",
    "connect",
    "cut",
    "process_group",
]
