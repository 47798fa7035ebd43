"""The main loop of a node: a process that joins and serves one coordinator after another."""

from __future__ import annotations

import dataclasses
import itertools
import time

from shoal.mesh.bootstrap.init_group import RendezvousClient
from shoal.mesh.collectives.process_group import ProcessGroup, describe_error
from shoal.mesh.control.node_resources import NodeResources
from shoal.mesh.worker import Worker
from shoal.system import free_unused_memory
from shoal.terminal import LogFn, deduplicated

_RETRY_SECONDS = 1.0


def serve(group: ProcessGroup, resources: NodeResources, log: LogFn) -> None:
    """Serve as a worker in `group` until the coordinator finishes, and then close the group."""
    with group:
        log(f"Joined {group.names[0]} as rank {group.rank} of {group.world}")
        Worker(group, resources, log).serve()
    log("The coordinator has finished")


def serve_forever(rendezvous: RendezvousClient, resources: NodeResources) -> None:
    """Join and serve coordinators without end. Any error is logged, and the node then rejoins."""
    for served in itertools.count():
        # Once a node has joined one coordinator, its address is known to work, so it logs no more hints.
        joiner = dataclasses.replace(rendezvous, log=deduplicated(rendezvous.log))
        try:
            serve(_join_with_retry(joiner, quiet=served > 0), resources, rendezvous.log)
        except Exception as error:
            rendezvous.log(f"error: {describe_error(error)}")
        free_unused_memory()


def _join_with_retry(rendezvous: RendezvousClient, *, quiet: bool) -> ProcessGroup:
    while True:
        try:
            return rendezvous.join(wait=None, quiet=quiet)
        except Exception as error:
            rendezvous.log(f"error: {describe_error(error)}")
            time.sleep(_RETRY_SECONDS)
