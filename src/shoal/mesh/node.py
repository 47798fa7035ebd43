"""A node: a machine that serves one coordinator after another."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import time

from shoal.mesh.bootstrap.init_group import Guest
from shoal.mesh.collectives.process_group import ProcessGroup, explanation
from shoal.mesh.control.node_resources import NodeResources
from shoal.mesh.worker import Worker
from shoal.system import trim_heap
from shoal.terminal import Say, deduplicated

_PAUSE_SECONDS = 1.0


def serve(group: ProcessGroup, equipment: NodeResources, say: Say) -> None:
    with group:
        say(f"Joined {group.names[0]} as rank {group.rank} of {group.world}")
        Worker(group, equipment, say).serve()
    say("The coordinator has finished")


def serve_for_ever(guest: Guest, equipment: NodeResources) -> None:
    """Whatever a coordinator or the network does, this says so and goes on."""
    for served in itertools.count():
        # Once it has reached a coordinator, a wait is no sign of a wrong address or a firewall.
        dialling = dataclasses.replace(guest, say=deduplicated(guest.say))
        try:
            serve(_join_at_last(dialling, quiet=served > 0), equipment, guest.say)
        except Exception as error:
            guest.say(f"error: {explanation(error)}")
        gc.collect()  # graphs, which hold constants, are cycles, and an idle process never collects
        trim_heap()


def _join_at_last(guest: Guest, *, quiet: bool) -> ProcessGroup:
    while True:
        try:
            return guest.join(wait=None, quiet=quiet)
        except Exception as error:
            guest.say(f"error: {explanation(error)}")
            time.sleep(_PAUSE_SECONDS)
