"""Two-rank scenarios for the planner, with a slow node or a slow link, and the testbed that sets them up."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
from typing import NamedTuple

from shoal import mesh
from shoal.mesh.transport.auth import new_token
from shoal.terminal import null_log


class Scenario(NamedTuple):
    node: str = ""
    """The instruction set that the worker node is limited to. By default it uses the CPU's best."""
    isolated: bool = False
    """Whether the worker node runs in its own network namespace, so that its link can be throttled."""
    rate: str = ""
    ratios: tuple[float, ...] = (0.5, 1, 2)
    """The ratios of the worker node's work to the coordinator's, one for each placement that is tried."""


SCENARIOS = {
    "a slower node": Scenario(node="sse2", ratios=(0.125, 0.25, 0.5, 1)),
    "20 Mbit/s": Scenario(isolated=True, rate="20mbit"),
}


class Testbed:
    """Starts a scenario's nodes. An isolated scenario needs this process in a private network namespace."""

    def __init__(self, scenario: Scenario, stack: contextlib.ExitStack) -> None:
        self.scenario, self._stack = scenario, stack
        self._address, self._node_prefix = "127.0.0.1", []
        if scenario.isolated:
            holder = self._start(["unshare", "--net", "sh", "-c", "echo; exec cat"], stdout=subprocess.PIPE)
            assert holder.stdout and holder.stdout.readline()
            self._address, self._node_prefix = "192.0.2.1", ["nsenter", f"--target={holder.pid}", "--net"]
            _run([], f"ip link add name wire type veth peer name wire netns {holder.pid}")
            for host, prefix in enumerate(([], self._node_prefix), 1):
                _run(prefix, f"ip address add 192.0.2.{host}/24 dev wire")
                _run(prefix, "ip link set wire up")

    def connect(self) -> mesh.Mesh:
        """Start a new worker node and connect a mesh to it. A mesh holds only one placement at a time."""
        with socket.create_server((self._address, 0)) as free:
            peers, token = f"{self._address}:{free.getsockname()[1]}", new_token()
        node = [
            sys.executable,
            "-m",
            "shoal",
            "node",
            "--once",
            "--device=cpu",
            "--threads=1",
            f"--peers={peers}",
        ]
        environment = os.environ | {"SHOAL_CPU": self.scenario.node, "SHOAL_TOKEN": token}
        self._start([*self._node_prefix, *node], env=environment, stderr=subprocess.DEVNULL)
        ranks = mesh.connect(2, engine="zmq", peers=peers, token=token, device="cpu", threads=1, say=null_log)
        return self._stack.enter_context(ranks)

    def throttle(self, enabled: bool) -> None:
        """Turn the link's rate limit on or off. Weights are sent without the limit, to save time."""
        queue = f"tbf rate {self.scenario.rate} burst 4kb latency 500ms" if enabled else "pfifo"
        for prefix in ([], self._node_prefix) if self.scenario.rate else ():
            _run(prefix, f"tc qdisc replace dev wire root {queue}")

    def _start(self, command: list[str], **options: object) -> subprocess.Popen[bytes]:
        process: subprocess.Popen[bytes] = subprocess.Popen(command, stdin=subprocess.PIPE, **options)  # type: ignore[call-overload]
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process


def _run(prefix: list[str], line: str) -> None:
    subprocess.run([*prefix, *line.split()], check=True)
