"""The resources of one rank: its device, its hardware profile and the folders that it shares."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from importlib import metadata

from shoal import backends
from shoal.errors import ShoalError
from shoal.formats.file_io import PathLike
from shoal.ir import Graph
from shoal.mesh.collectives.process_group import ProcessGroup
from shoal.mesh.control.graph_serialization import GraphBundle
from shoal.mesh.control.weight_cache import SharedFolders
from shoal.mesh.transport import messages as m
from shoal.plan.cost.calibration import local_machine
from shoal.plan.cost.hardware import Machine
from shoal.session import Session
from shoal.system import format_bytes, require_memory, usable_memory
from shoal.system.cores import pinned_cores
from shoal.system.platform_info import platform_name
from shoal.system.shared_memory import host_identity


class NodeResources:
    """The device and shared folders that a rank contributes to a mesh.

    A node that is given a `stage` is a fixed node, which serves that pipeline stage and nothing else.
    """

    loads_in_background = True
    """Whether the device can load one graph while it runs another."""

    def __init__(
        self,
        session: Session,
        shares: Sequence[PathLike] | None = (),
        stage: Graph | None = None,
        memory: int | None = None,
    ) -> None:
        self.memory = min(memory or usable_memory(), usable_memory())
        """The bytes that the node lends to the mesh."""
        self._is_capped = memory is not None
        self.session, self.folders, self.stage = session, SharedFolders(shares), stage
        self.device = session.device
        """The node's device is fixed at start-up, since an `auto` session may pick another for each graph."""
        self.fingerprint = None if stage is None else GraphBundle(stage).fingerprint
        self._calibrated: Machine | None = None

    def node_info(self, group: ProcessGroup) -> m.NodeInfo:
        name = group.names[group.rank]
        return m.NodeInfo(
            name,
            metadata.version("shoal"),
            platform_name(),
            (self.device,),
            self.device,
            self.session.threads,
            self.memory,
            "coordinator" if group.rank == 0 else "fixed" if self.stage else "worker",
            self.fingerprint,
            self.profile(name),
            pinned_cores(),
        )

    def devices(self) -> tuple[str, ...]:
        """List the available devices. The first call loads every GPU library, which can take a second."""
        return tuple(device.name for device in backends.devices() if device.available)

    def profile(self, name: str) -> Machine:
        """Return the node's hardware profile. Before `calibrate`, it is the saved one or else a default."""
        machine = self._calibrated or local_machine(self.session_for(None), name)
        machine = (
            dataclasses.replace(machine, memory=min(machine.memory, self.memory))
            if self._is_capped
            else machine
        )
        return dataclasses.replace(machine, name=name, host=host_identity(), teams=self.stage is None)

    def calibrate(self) -> None:
        """Benchmark the node's device, unless a saved calibration exists."""
        self._calibrated = local_machine(self.session_for(None), "", measure=True)

    def check_capacity(self, offer: m.GraphOffer) -> None:
        """Raise an error if the offered graph would not fit in this node's memory."""
        require_memory(offer.memory, f"the {offer.purpose}")
        if offer.memory > self.memory:
            needed, lent = format_bytes(offer.memory), format_bytes(self.memory)
            raise ShoalError(f"the {offer.purpose} needs {needed} of memory, and --memory allows {lent}")

    def session_for(self, device: str | None) -> Session:
        """Return a session on `device`, or on the node's own device if that is None or `auto`.

        The session is never `auto`, because the planner relies on the device whose profile it was given.
        """
        return Session(self.device if device is None or device == "auto" else device, self.session.threads)
