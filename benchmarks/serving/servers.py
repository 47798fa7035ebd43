"""Starts `shoal serve` and llama-server on loopback, with the same model, threads and context."""

from __future__ import annotations

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.pretrained_models import EXPORTS

CONTEXT, CLIENTS = 2304, 8
_START_SECONDS = 600


def shoal_command(model: Path, threads: int, *options: str) -> list[str]:
    sizes = [f"--threads={threads}", f"--context={CONTEXT}"]
    return [sys.executable, "-m", "shoal", "serve", str(model), "--device=cpu", *sizes, *options]


def llama_cpp_program(name: str) -> str:
    program = Path(os.environ.get("SHOAL_LLAMA_CPP", EXPORTS.parent / "llama.cpp"), "build", "bin", name)
    if not program.exists():
        raise SystemExit(f"{program} is missing: `make bench` builds it")
    return str(program)


def llama_server_command(model: Path, threads: int, *options: str) -> list[str]:
    """A slot for each client. The weights are read into memory, where they run faster than from the file."""
    sizes = ["--threads", str(threads), "--parallel", str(CLIENTS), "--ctx-size", str(CLIENTS * CONTEXT)]
    return [llama_cpp_program("llama-server"), "--model", str(model), *sizes, "-lm", "none", *options]


@contextlib.contextmanager
def serving(command: Sequence[str]) -> Iterator[int]:
    """Run a server until the block ends, and yield its port once it is healthy."""
    port = free_port()
    with background([*command, "--host", "127.0.0.1", "--port", str(port)]) as process:
        deadline = time.monotonic() + _START_SECONDS
        while not _is_healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command[0]} did not start")
            time.sleep(0.2)
        yield port


@contextlib.contextmanager
def background(command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Run a process until the block ends. If the block fails, the end of the process's output is shown."""
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            yield process
        except BaseException:
            log.seek(0)
            print(log.read()[-2000:].decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            process.kill()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _is_healthy(port: int) -> bool:
    with (
        contextlib.suppress(OSError),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link,
    ):
        link.request("GET", "/health")
        return link.getresponse().status == 200
    return False
