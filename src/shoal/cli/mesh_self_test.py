"""What `shoal mesh check` and `shoal mesh bench` share: a mesh that they may start by themselves."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.cli import mesh_options
from shoal.session import Session

if TYPE_CHECKING:
    from shoal.mesh import Mesh

SelfTest = Annotated[bool, typer.Option("--self-test", help="Start the workers here, as local processes.")]


def connect_for_test(
    asked: mesh_options.MeshOptions, self_test: bool, device: str, threads: int | None, again: list[str]
) -> Mesh:
    """A self-test on MPI becomes a launcher, which runs the command `again` on each rank.

    The launcher replaces this process, and MPI ends ranks that lose their launcher, so none outlives it.
    """
    from shoal.mesh.bootstrap import launch
    from shoal.system.network_namespace import loopback_only

    if self_test and asked.peers:
        raise typer.BadParameter("--self-test starts its own workers: leave out --peers")
    if self_test and asked.on_mpi and not launch.under_mpi():
        Session(device, 1)  # so that a wrong device is one error, and not one from each rank
        arguments = [*again, "--engine=mpi", f"--device={device}", f"--threads={threads or 1}"]
        command, environment = launch.mpiexec(asked.world or 2, [*launch.SHOAL, "mesh", *arguments])
        command = loopback_only(command)
        os.execvpe(command[0], command, environment)
    return asked.connect(device, threads, local=self_test and not asked.on_mpi)


def require_company(mesh: Mesh) -> int:
    """The world, which MPI's launcher may have made too small."""
    if mesh.world < 2:
        mesh.close()
        raise typer.BadParameter("a mesh needs a world of 2 or more: use `mpiexec -n 2`")
    return mesh.world
