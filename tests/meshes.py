"""Processes and networks for the tests of meshes. Nothing here leaves loopback or its own namespaces."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support import require_program

from shoal.mesh.bootstrap import launch
from shoal.system.polling import deadline_after

SHOAL = [sys.executable, "-m", "shoal"]
TOKEN = "0123456789abcdef" * 2
PATIENCE = 180
"""Seconds. It is only there so that a broken test ends."""


class Process:
    """A child whose standard error can be waited on."""

    def __init__(self, command, environment=None, cwd=None):
        pipe = subprocess.PIPE
        self.child = subprocess.Popen(
            list(map(str, command)),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
            env=os.environ | {name: str(value) for name, value in (environment or {}).items()},
            cwd=cwd,
        )
        self.out, self.err, self._seen = [], [], {"out": 0, "err": 0}
        self._changed, self._times = threading.Condition(), {"out": [], "err": []}
        self._readers = [
            threading.Thread(target=self._read, args=[stream], daemon=True) for stream in ("out", "err")
        ]
        for reader in self._readers:
            reader.start()

    def expect(self, text, stream="err"):
        """The next line that has this text."""
        lines = getattr(self, stream)

        def found():
            return [n for n in range(self._seen[stream], len(lines)) if not lines[n] or text in lines[n]]

        with self._changed:
            places = self._changed.wait_for(found, PATIENCE)
            assert places and lines[places[0]], f"never saw {text!r} in:\n{''.join(self.out + self.err)}"
            self._seen[stream], self.time_of_last_expected = places[0] + 1, self._times[stream][places[0]]
            return lines[places[0]]

    def type(self, line):
        print(line, file=self.child.stdin, flush=True)

    def finish(self, status=0):
        """Its standard output, once it has ended with this status, or with None any but 0."""
        self.child.stdin.close()
        ended = self.child.wait(PATIENCE)
        for reader in self._readers:
            reader.join(PATIENCE)
        assert ended != 0 if status is None else ended == status, "".join(self.out + self.err)
        return "".join(self.out)

    def stop(self):
        """A launcher that is asked to end, rather than killed, also removes its temporary files."""
        self.child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(3)
        self.child.kill()
        self.child.wait()

    def _read(self, stream):
        lines = getattr(self, stream)
        with getattr(self.child, f"std{stream}") as pipe:
            while not lines or lines[-1]:
                line = pipe.readline()
                with self._changed:
                    lines.append(line)
                    self._times[stream].append(time.monotonic())
                    self._changed.notify_all()


@contextlib.contextmanager
def processes():
    """Gives a function that starts a Process, and stops them all at the end."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            process = Process(*arguments, **options)
            stack.callback(process.stop)
            return process

        yield start


def eventually(attempt):
    """The first true result of `attempt`."""
    late = deadline_after(PATIENCE)
    while not (found := attempt()):
        assert not late()
        time.sleep(0.01)
    return found


def command_line(pid):
    """It is empty once the process has ended."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
    return []


def children(pid, word):
    """Those with this word in their command line."""
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, path.read_text().split())
    return [child for child in found if word in command_line(child)]


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def require_namespaces():
    require_program("ip")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("making network namespaces needs root")


def isolated(command):
    """`command` in a network of its own, since Open MPI's launcher listens everywhere.

    Like a real machine it has an interface beside loopback: a veth pair, with both ends inside.
    """
    require_namespaces()
    steps = [
        "ip link set lo up",
        "ip link add name wire up type veth peer name far",
        "ip link set far up",
        "ip address add 192.0.2.1/24 dev wire",
        'exec "$@"',
    ]
    return ["unshare", "--net", "sh", "-c", " && ".join(steps), "sh", *command]


def under_mpi(world, command):
    line, environment = launch.mpiexec(world, command)
    return isolated(line), environment


class Network:
    """Hosts 0, 1, 2... as namespaces, on a bridge that is in a namespace too."""

    def __init__(self, stack, hosts):
        require_namespaces()
        require_program("nft")
        prefix = f"shoal-{secrets.token_hex(4)}"
        self._switch, self._hosts = f"{prefix}-switch", [f"{prefix}-{host}" for host in range(hosts)]
        for name in (self._switch, *self._hosts):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {self._switch} link add name hub up type bridge mcast_snooping 0")
        for host, name in enumerate(self._hosts):
            _run(f"ip -n {self._switch} link add name port{host} type veth peer name wire netns {name}")
            _run(f"ip -n {self._switch} link set port{host} master hub up")
            _run(f"ip -n {name} address add {self.address(host)}/24 dev wire")
            _run(f"ip -n {name} link set wire up")
            _run(f"ip -n {name} link set lo up")

    def address(self, host):
        return f"192.0.2.{host + 1}"

    def on(self, host, command):
        return ["ip", "netns", "exec", self._hosts[host], *command]

    def drop(self, host, incoming, outgoing=None):
        """Replace a host's firewall with one that drops the packets that match these."""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {match} drop; }}\n"
            for hook, match in (("input", incoming), ("output", outgoing))
            if match is not None
        )
        rules = f"flush ruleset\ntable inet wall {{\n{chains}}}\n"
        subprocess.run(self.on(host, ["nft", "-f", "-"]), input=rules, text=True, check=True)


def _run(line):
    subprocess.run(line.split(), check=True)
