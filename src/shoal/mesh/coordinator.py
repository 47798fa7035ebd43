"""Mesh: the coordinator's handle on its nodes."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from shoal import terminal
from shoal.errors import ShoalError
from shoal.formats.files import PathLike
from shoal.ir import Graph
from shoal.mesh.bootstrap import init_group
from shoal.mesh.bootstrap.launch import LocalNodes
from shoal.mesh.control.node_resources import NodeResources
from shoal.mesh.control.worker_client import WorkerClient
from shoal.mesh.node import serve
from shoal.mesh.parallel.data_parallel import Job, Training, TrainingReport
from shoal.mesh.parallel.pipeline import Pipeline, Stage
from shoal.mesh.parallel.placement import place
from shoal.mesh.transport import auth
from shoal.mesh.transport.addresses import parse_peers
from shoal.mesh.transport.messages import Capabilities
from shoal.ops.operands import argument_error
from shoal.plan.placement import Objective
from shoal.session import Session
from shoal.system import trim_heap, usable_cores
from shoal.train.trainer import Metrics
from shoal.train.validation import checked_int


class Mesh:
    """What `connect` returns. Leaving its `with` block, or `close`, frees the nodes for the next."""

    def __init__(self, crew: WorkerClient, resources: contextlib.ExitStack) -> None:
        self.crew, self._resources = crew, resources
        self.engine, self.world, self.session = crew.group.engine, crew.group.world, crew.equipment.session

    @property
    def nodes(self) -> list[Capabilities]:
        """The capabilities of each rank. The first look has them list their devices, which takes a moment."""
        self.crew.list_devices()
        return self.crew.nodes

    def compile(
        self,
        graph: Graph,
        sizes: Mapping[str, int] | None = None,
        *,
        placement: str | None = None,
        objective: Objective = "latency",
    ) -> Pipeline:
        """Place a graph for these dynamic sizes on the ranks that are not lost, and load it.

        A `placement` hands it to the planner: `auto`, a strategy, or ranks such as `0+1,2`. Without one,
        each rank gets a stage of equal arithmetic.
        """
        return place(self.crew, graph, sizes, placement, objective)

    def pipeline(self, stages: Sequence[Stage], outputs: Sequence[str] | None = None) -> Pipeline:
        """Load stages in place of any earlier ones. The coordinator runs the first only if no rank is spare.

        `outputs` names outputs of any of the stages, and by default those of the last.
        """
        return Pipeline(self.crew, stages, outputs)

    def train(self, job: Job, on_step: Callable[[int, Metrics], object] | None = None) -> TrainingReport:
        """Train on every rank. An error after the first step has begun also closes the mesh."""
        return Training(self.crew, job).run(on_step)

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *outcome: Any) -> None:
        self._resources.__exit__(*outcome)

    def __repr__(self) -> str:
        return f"<Mesh of {self.world} on {self.engine}>"


def connect(
    world: int | None = None,
    *,
    engine: init_group.Engine | None = None,
    peers: str | Sequence[str] | None = None,
    listen: str | None = None,
    token: str | None = None,
    local: bool = False,
    wait: float = init_group.WAIT_SECONDS,
    device: str = "auto",
    threads: int | None = None,
    say: terminal.Say | None = None,
    browser: bool = False,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
) -> Mesh:
    """Be the coordinator of `world` ranks, once the others have joined. `local` starts them on this machine.

    With `browser`, tabs may join as well, and `local` leaves the last rank for one.
    Under MPI only rank 0 returns. The others serve it from within this call, and exit when it closes.
    """
    on_mpi = init_group.chosen_engine("zmq" if local and engine is None else engine) == "mpi"
    init_group.check_wait(wait)
    if local and (on_mpi or peers):
        raise argument_error(
            "connect", "local nodes join over ZeroMQ by themselves: leave out engine and peers"
        )
    check_browser_options(browser, tls_cert, tls_key, star=not on_mpi and len(parse_peers(peers, world)) < 2)
    browsers = None
    if browser:
        from shoal.mesh.browser import http_server, port_mux

        tls = None if tls_cert is None else http_server.tls_context(tls_cert, tls_key)
        browsers = functools.partial(port_mux.PortMux, tls)
    if local and threads is None:
        threads = max(usable_cores() // checked_int("connect", "world", world, 1), 1)
    say = say or terminal.say
    equipment = NodeResources(Session(device, threads), shares=None)
    with contextlib.ExitStack() as resources:
        resources.callback(trim_heap)
        if on_mpi:
            group = init_group.mpi_group(world)
        elif local:
            nodes, token = resources.enter_context(contextlib.closing(LocalNodes())), auth.new_token()
            options = [f"--device={device}", f"--threads={threads}", "--share=.", "--share=/"]
            invite = say if browser else terminal.silently
            host = init_group.Host(world, (), listen or "127.0.0.1:0", token, wait, invite, browsers)
            group = host.gather(
                functools.partial(nodes.start, token=token, options=options), nodes.require_alive
            )
        else:
            group = init_group.Host(
                world, parse_peers(peers, world), listen, token, wait, say, browsers
            ).gather()
        if group.rank:
            serve(group, equipment, terminal.silently)
            sys.exit(0)
        crew = WorkerClient(resources.enter_context(group), equipment, say, local=local)
        return Mesh(crew, resources.pop_all())


def check_browser_options(browser: bool, cert: PathLike | None, key: PathLike | None, *, star: bool) -> None:
    if not browser and (cert, key) != (None, None):
        raise ShoalError("a TLS certificate is only for browsers: add --browser")
    if cert is None and key is not None:
        raise ShoalError("a TLS key needs its certificate: add --tls-cert")
    if browser and not star:
        raise ShoalError("a browser can join only a star on ZeroMQ: leave out MPI, and give at most one peer")
