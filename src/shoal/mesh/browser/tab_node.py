"""The proxy node that represents a browser tab in the mesh.

The proxy is an ordinary worker in a thread of the coordinator, whose device is the tab. It holds the graphs,
compiles them, and moves tensors between the tab and the other ranks. The tab holds the weights and the state,
and does all the arithmetic.
"""

from __future__ import annotations

import dataclasses
import threading
import time
import weakref

from shoal.backends.wasm import WasmBackend
from shoal.backends.wasm.wasm_runtime import Instance
from shoal.errors import ShoalError
from shoal.mesh.bootstrap import rendezvous
from shoal.mesh.browser import http_server, tab_calibration
from shoal.mesh.browser.connection import TabConnection, TabHello
from shoal.mesh.browser.wasm_host import Tab
from shoal.mesh.collectives.process_group import ProcessGroup, describe_error
from shoal.mesh.control.node_resources import NodeResources
from shoal.mesh.node import serve
from shoal.mesh.transport import messages as m
from shoal.mesh.transport.addresses import Address
from shoal.plan.cost.hardware import Machine
from shoal.session import Session, session_for_backend
from shoal.terminal import LogFn, escape, null_log

_REPORT_SECONDS = 0.25


def serve_tab(
    connection: TabConnection, coordinator: Address | None, token: str, log: LogFn, log_refusal: LogFn
) -> None:
    """Authenticate and calibrate a tab, then serve as its rank until the coordinator or the tab leaves.

    `coordinator` is None if the mesh already has all its ranks.
    """
    try:
        hello = connection.handshake(token, http_server.page_hash())
        if not m.is_valid_name(hello.name):
            raise ShoalError(f"its name is not 1 to {m.MAX_NAME_LENGTH} printable characters")
        if coordinator is None:
            connection.close("waiting", "The mesh already has all its ranks. Waiting for the next.")
            return
        connection.notify(state="measuring", detail="Timing this device, so that it gets its fair share.")
        resources = TabResources(connection, hello, log)
    except ShoalError as error:
        log_refusal(f"Refused a browser: {error}")
        # A refused page gives up, but one that only fell asleep should dial again.
        state = "lost" if isinstance(error.__context__, TimeoutError) else "refused"
        connection.close(state, f"The coordinator refused this page: {error}.")
        return
    try:
        with rendezvous.open_links(token, null_log) as links:
            connection.on_loss = links.disconnect_all
            if connection.lost:
                raise ShoalError(connection.lost)
            connection.notify(state="waiting", detail="The coordinator is waiting for its other ranks.")
            group = rendezvous.join(links, m.Hello(hello.name, None, None), [coordinator], lambda _: None)
        detail = f"Ready for work from {group.names[0]}."
        connection.notify(state="joined", detail=detail, rank=group.rank, world=group.world)
        serve(group, resources, null_log)
        connection.close("finished", "The coordinator has finished. Waiting for the next.")
    except Exception as error:
        connection.close("lost", describe_error(error))


class _ReportingTab(Tab):
    """A tab whose page is told which stages it holds. A stage is unloaded when its instance is dropped."""

    def __init__(self, connection: TabConnection, memory: int, log: LogFn) -> None:
        super().__init__(connection, memory, log)
        self.offer: m.GraphOffer | None = None
        """The offer that the next instance belongs to."""
        self._stages: list[str] = []
        # A finalizer may run in the middle of a send, so it cannot tell the page itself.
        threading.Thread(target=self._report_stages, name="shoal tab", daemon=True).start()

    def instantiate(self, name: str, module: bytes, memory: int, weight_bytes: int) -> Instance:
        title = (self.offer and self.offer.title) or name
        instance = super().instantiate(title, module, memory, weight_bytes)
        if self.offer and self.offer.purpose == "stage":
            self._stages.append(title)
            weakref.finalize(instance, self._stages.remove, title)
        return instance

    def _report_stages(self) -> None:
        reported: list[str] = []
        while self._connection.lost is None:
            if (stages := list(self._stages)) != reported:
                self._connection.notify(stages=(reported := stages))
            time.sleep(_REPORT_SECONDS)


class TabResources(NodeResources):
    """The resources of a tab's proxy node, which describe the tab and not the coordinator's machine."""

    loads_in_background = False

    def __init__(self, connection: TabConnection, hello: TabHello, log: LogFn) -> None:
        self._connection, self._platform = connection, escape(hello.platform)
        self._tab = _ReportingTab(connection, hello.memory, lambda text: log(f"{hello.name} {text}"))
        super().__init__(session_for_backend(WasmBackend(self._tab)), shares=None)
        self._device_profile = tab_calibration.measure(self._tab)
        connection.notify(gflops=self._device_profile.gflops)

    def node_info(self, group: ProcessGroup) -> m.NodeInfo:
        info = super().node_info(group)
        return dataclasses.replace(info, platform=self._platform, memory=self._tab.memory, affinity=())

    def devices(self) -> tuple[str, ...]:
        return (self.device,)

    def profile(self, name: str) -> Machine:
        return Machine(name, self._tab.memory, self._device_profile, cores=1, teams=False)

    def calibrate(self) -> None:
        """Do nothing, because a tab is always calibrated as it joins."""

    def session_for(self, device: str | None) -> Session:
        if device not in (None, "auto", self.device):
            raise ShoalError(f"device {device!r} is not available: a browser has only {self.device}")
        return self.session

    def check_capacity(self, offer: m.GraphOffer) -> None:
        try:
            self._tab.require_memory(offer.memory, f"the {offer.purpose}")
        except ShoalError as error:
            self._connection.notify(detail=f"Refused: {error}.")
            raise
        self._tab.offer, detail = offer, "The coordinator is compiling for this device."
        self._connection.notify(state="compiling", detail=detail, purpose=offer.purpose)
