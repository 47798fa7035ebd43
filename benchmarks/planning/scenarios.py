"""Pairs of ranks that differ in speed, or in the link between them."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
from typing import NamedTuple

from shoal import mesh
from shoal.mesh.transport.auth import new_token
from shoal.terminal import silently


class Scene(NamedTuple):
    node: str = ""
    """The instruction set that the node keeps to. By default, the processor's best."""
    apart: bool = False
    """Whether the node has a network namespace of its own."""
    rate: str = ""
    ratios: tuple[float, ...] = (0.5, 1, 2)
    """The node's work over the coordinator's, in the placements that are tried."""


SCENES = {
    "a slower node": Scene(node="sse2", ratios=(0.125, 0.25, 0.5, 1)),
    "20 Mbit/s": Scene(apart=True, rate="20mbit"),
}


class Site:
    """Where a scene's nodes run. One that is `apart` needs this process to be in a namespace of its own."""

    def __init__(self, scene: Scene, stack: contextlib.ExitStack) -> None:
        self.scene, self._stack = scene, stack
        self._address, self._there = "127.0.0.1", []
        if scene.apart:
            holder = self._start(["unshare", "--net", "sh", "-c", "echo; exec cat"], stdout=subprocess.PIPE)
            assert holder.stdout and holder.stdout.readline()
            self._address, self._there = "192.0.2.1", ["nsenter", f"--target={holder.pid}", "--net"]
            _run([], f"ip link add name wire type veth peer name wire netns {holder.pid}")
            for host, where in enumerate(([], self._there), 1):
                _run(where, f"ip address add 192.0.2.{host}/24 dev wire")
                _run(where, "ip link set wire up")

    def connect(self) -> mesh.Mesh:
        """A mesh with a node of its own, since each holds one placement at a time."""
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
        environment = os.environ | {"SHOAL_CPU": self.scene.node, "SHOAL_TOKEN": token}
        self._start([*self._there, *node], env=environment, stderr=subprocess.DEVNULL)
        ranks = mesh.connect(2, engine="zmq", peers=peers, token=token, device="cpu", threads=1, say=silently)
        return self._stack.enter_context(ranks)

    def throttle(self, wanted: bool) -> None:
        """Weights are sent at full speed, so that the benchmark ends."""
        queue = f"tbf rate {self.scene.rate} burst 4kb latency 500ms" if wanted else "pfifo"
        for where in ([], self._there) if self.scene.rate else ():
            _run(where, f"tc qdisc replace dev wire root {queue}")

    def _start(self, command: list[str], **options: object) -> subprocess.Popen[bytes]:
        process: subprocess.Popen[bytes] = subprocess.Popen(command, stdin=subprocess.PIPE, **options)  # type: ignore[call-overload]
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process


def _run(where: list[str], line: str) -> None:
    subprocess.run([*where, *line.split()], check=True)
