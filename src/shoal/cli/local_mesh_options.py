"""The options of `shoal mesh check` and `shoal mesh bench`, which can start their own local mesh."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from shoal.cli import mesh_options, options
from shoal.session import Session

if TYPE_CHECKING:
    from shoal.mesh import Mesh

SelfTest = Annotated[bool, typer.Option("--self-test", help="Start the workers here, as local processes.")]


class SelfTestOptions(NamedTuple):
    """The option group that says whether a mesh diagnostic starts its own workers, and how ranks run."""

    self_test: SelfTest = False
    device: options.Device = "auto"
    threads: options.Threads = None
    as_json: options.Json = False

    def connect(self, mesh_args: mesh_options.MeshOptions, command: list[str]) -> Mesh:
        """Return a mesh of two or more ranks, starting the workers locally under `--self-test`.

        For a self-test on MPI, `mpiexec` replaces this process and runs `shoal mesh COMMAND` on each rank.
        MPI ends the ranks if their launcher dies, so none outlives the command.
        """
        from shoal.mesh.bootstrap import launch
        from shoal.system.network_isolation import loopback_only

        self_test, device, threads, as_json = self
        if self_test and mesh_args.peers:
            raise typer.BadParameter("--self-test starts its own workers: leave out --peers")
        if self_test and mesh_args.on_mpi and not launch.under_mpi():
            Session(device, 1)  # report an unknown device once here, rather than once from each rank
            flags = ["--engine=mpi", f"--device={device}", f"--threads={threads or 1}", *["--json"] * as_json]
            argv, env = launch.mpiexec(mesh_args.world or 2, [*launch.SHOAL, "mesh", *command, *flags])
            argv = loopback_only(argv)
            os.execvpe(argv[0], argv, env)
        mesh = mesh_args.connect(device, threads, local=self_test and not mesh_args.on_mpi)
        if mesh.world < 2:
            mesh.close()
            raise typer.BadParameter("a mesh needs a world of 2 or more: use `mpiexec -n 2`")
        return mesh
