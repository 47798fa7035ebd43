"""What a rank has to offer: its device and figures, its shared folders, and perhaps its one stage."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from importlib import metadata

from shoal import backends
from shoal.formats.files import PathLike
from shoal.ir import Graph
from shoal.mesh.collectives.process_group import ProcessGroup
from shoal.mesh.control.graph_bundle import GraphBundle
from shoal.mesh.control.weight_cache import SharedFolders
from shoal.mesh.transport import messages as m
from shoal.plan.cost.calibration import local_machine
from shoal.plan.cost.hardware import Machine
from shoal.session import Session
from shoal.system import require_memory, usable_memory
from shoal.system.cores import pinned_cores
from shoal.system.host import platform_name
from shoal.system.shared_memory import host_identity


class NodeResources:
    """With a `stage` it serves that and nothing else."""

    def __init__(
        self, session: Session, shares: Sequence[PathLike] | None = (), stage: Graph | None = None
    ) -> None:
        self.session, self.shares, self.stage = session, SharedFolders(shares), stage
        self.device = session.device
        """It is settled now, since that of an `auto` session moves with each graph."""
        self.fingerprint = None if stage is None else GraphBundle(stage).fingerprint
        self._measured: Machine | None = None

    def capabilities(self, group: ProcessGroup) -> m.Capabilities:
        return m.Capabilities(
            group.names[group.rank],
            metadata.version("shoal"),
            platform_name(),
            (self.device,),
            self.device,
            self.session.threads,
            usable_memory(),
            "coordinator" if group.rank == 0 else "fixed" if self.stage else "worker",
            self.fingerprint,
            self.figures(group.names[group.rank]),
            pinned_cores(),
        )

    def devices(self) -> tuple[str, ...]:
        """The first call loads every accelerator's library that is installed, which can take a second."""
        return tuple(device.name for device in backends.devices() if device.available)

    def figures(self, name: str) -> Machine:
        """Until `calibrate`, those that are saved, or else the defaults."""
        own = self._measured or local_machine(self.session_on(None), name)
        return dataclasses.replace(own, name=name, host=host_identity(), teams=self.stage is None)

    def calibrate(self) -> None:
        self._measured = local_machine(self.session_on(None), "", measure=True)

    def vet(self, offer: m.Offer) -> None:
        """Refuse what this node cannot hold."""
        require_memory(offer.memory, f"the {offer.purpose}")

    def session_on(self, device: str | None) -> Session:
        """Never `auto`, since a plan counts on the device whose figures it was given."""
        return Session(self.device if device is None or device == "auto" else device, self.session.threads)
