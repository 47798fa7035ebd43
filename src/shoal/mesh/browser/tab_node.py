"""A tab's place in the mesh: an ordinary node, in a thread of the coordinator, whose device is the tab.

The node holds graphs, compiles, and moves tensors between the tab and the other ranks. All the arithmetic of
a stage or a training step is the tab's, and so are the weights and the state.
"""

from __future__ import annotations

from importlib import metadata

from shoal.backends.wasm import WasmBackend
from shoal.errors import ShoalError
from shoal.mesh.bootstrap import rendezvous
from shoal.mesh.browser import http_server, tab_calibration
from shoal.mesh.browser.connection import Greeting, TabConnection
from shoal.mesh.browser.wasm_host import Tab
from shoal.mesh.collectives.process_group import ProcessGroup, explanation
from shoal.mesh.control.node_resources import NodeResources
from shoal.mesh.node import serve
from shoal.mesh.transport import messages as m
from shoal.mesh.transport.addresses import Address
from shoal.plan.cost.hardware import Machine
from shoal.session import Session, session_over
from shoal.terminal import Say, plain, silently


def stand_in(line: TabConnection, coordinator: Address | None, token: str, say: Say, refused: Say) -> None:
    """Be the tab's rank, until the coordinator or the tab has gone. With no coordinator there is no room."""
    try:
        greeting = line.greet(token, http_server.edition())
        if not m.is_name(greeting.name):
            raise ShoalError(f"its name is not 1 to {m.LONGEST_NAME} printable characters")
        if coordinator is None:
            line.close("waiting", "The mesh already has all its ranks. Waiting for the next.")
            return
        line.tell(state="measuring", detail="Timing this device, so that it gets its fair share.")
        equipment = TabEquipment(line, greeting, say)
    except ShoalError as error:
        refused(f"Refused a browser: {error}")
        line.close("refused", f"The coordinator refused this page: {error}.")
        return
    try:
        group = _join(line, m.Hello(greeting.name, None, None), coordinator, token)
        line.tell(state="joined", detail=f"Ready for work from {group.names[0]}.")
        line.tell(rank=group.rank, world=group.world)
        serve(group, equipment, silently)
        line.close("finished", "The coordinator has finished. Waiting for the next.")
    except Exception as error:
        line.close("lost", explanation(error))


def _join(line: TabConnection, hello: m.Hello, coordinator: Address, token: str) -> ProcessGroup:
    with rendezvous.opening(token, silently) as links:
        line.on_loss = links.sever
        if line.lost:
            raise ShoalError(line.lost)
        line.tell(state="waiting", detail="The coordinator is waiting for its other ranks.")
        return rendezvous.join(links, hello, [coordinator], lambda answered: None)


class TabEquipment(NodeResources):
    def __init__(self, line: TabConnection, greeting: Greeting, say: Say) -> None:
        self._line, self._platform = line, plain(greeting.platform)
        self._tab = Tab(line, greeting.memory, lambda text: say(f"{greeting.name} {text}"))
        super().__init__(session_over(WasmBackend(self._tab)), shares=None)
        self._speed = tab_calibration.measure(self._tab)
        line.tell(gflops=self._speed.gflops)

    def capabilities(self, group: ProcessGroup) -> m.Capabilities:
        name, device = group.names[group.rank], self.device
        return m.Capabilities(
            name=name,
            version=metadata.version("shoal"),
            platform=self._platform,
            devices=(device,),
            device=device,
            threads=self.session.threads,
            memory=self._tab.memory,
            role="worker",
            stage=None,
            figures=self.figures(name),
        )

    def devices(self) -> tuple[str, ...]:
        return (self.device,)

    def figures(self, name: str) -> Machine:
        return Machine(name, self._tab.memory, self._speed, cores=1, teams=False)

    def calibrate(self) -> None:
        """It was measured as it joined."""

    def session_on(self, device: str | None) -> Session:
        if device not in (None, "auto", self.device):
            raise ShoalError(f"device {device!r} is not available: a browser has only {self.device}")
        return self.session

    def vet(self, offer: m.Offer) -> None:
        try:
            self._tab.require_memory(offer.memory, f"the {offer.purpose}")
        except ShoalError as error:
            self._line.tell(detail=f"Refused: {error}.")
            raise
        self._line.tell(
            state="compiling", detail="The coordinator is compiling for this device.", purpose=offer.purpose
        )
