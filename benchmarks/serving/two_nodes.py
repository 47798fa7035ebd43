"""What a second machine on a slow link adds to a server: Shoal's mesh, and llama.cpp's RPC."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import secrets
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.llm.gguf_files import SMOLLM2_1_7B, SMOLLM2_135M, gguf_path
from benchmarks.report import RATIO, Metric, Row, Table
from benchmarks.serving import clients, servers, slow_link
from benchmarks.timing import TimingConfig
from shoal.llm import checkpoint

_KIND, _DELAY_SECONDS, _LONG_PROMPT_TOKENS, _ROUNDS = "Q4_K_M", 0.002, 1024, 3
_FIGURES = {
    "Eight clients, tokens/s": 1.7,
    f"First token after {_LONG_PROMPT_TOKENS:,}, s": 1.6,
    "One client, tokens/s": 0.97,
}
"""What is measured, and the speedup that Shoal's second node should give."""
_SETTLE_SECONDS = 900


def table(config: TimingConfig) -> Table:
    model = SMOLLM2_135M if config.quick else SMOLLM2_1_7B
    path, rows = gguf_path(_KIND, model), list[Row]()
    for name, start, rounds in (
        ("Shoal", _shoal, 1 if config.quick else _ROUNDS),
        ("llama.cpp", _llama_cpp, 1),
    ):
        with start(path) as ports:
            trials = {str(port): functools.partial(_measure, port, *_prompts(path)) for port in ports}
            alone, together = clients.alternate(trials, rounds).values()
        for (figure, target), one, two in zip(_FIGURES.items(), alone, together):
            speedup = two / one if "tokens/s" in figure else one / two
            rows.append({"Runtime": name, "Work": figure, "One node": Metric(one), "Two nodes": Metric(two)})
            rows[-1]["Speedup"] = Metric(speedup, RATIO, at_least=target if start is _shoal else None)
    note = (
        f"Each node has one thread on a core of its own, and a relay delays all that passes between them by "
        f"{_DELAY_SECONDS * 1e3:g} ms each way. llama.cpp has half of the layers on its RPC server."
    )
    return Table(f"Serving {model.name} {_KIND} on two nodes", note, rows)


def _prompts(path: Path) -> tuple[Iterator[str], Iterator[str]]:
    return clients.passages(clients.PROMPT_WORDS), clients.long_prompts(path, _LONG_PROMPT_TOKENS)


def _measure(port: int, short: Iterator[str], long: Iterator[str]) -> list[float]:
    return [
        clients.load(port, short, servers.CLIENTS, 2 * servers.CLIENTS).tokens_per_second,
        clients.chat(port, next(long), temperature=0).first_seconds,
        clients.load(port, short, 1, 2).tokens_per_second,
    ]


def _on_core(index: int, command: Sequence[str]) -> list[str]:
    return ["taskset", "--cpu-list", str(sorted(os.sched_getaffinity(0))[index]), *command]


@contextlib.contextmanager
def _shoal(path: Path) -> Iterator[tuple[int, int]]:
    listen, token = servers.free_port(), f"--token={secrets.token_hex(16)}"
    with contextlib.ExitStack() as stack:
        alone, together = (
            stack.enter_context(servers.serving(_on_core(0, servers.shoal_command(path, 1, *options))))
            for options in ((), (f"--listen=127.0.0.1:{listen}", token))
        )
        peers = f"--peers=127.0.0.1:{stack.enter_context(slow_link.delayed(listen, _DELAY_SECONDS))}"
        node = [sys.executable, "-m", slow_link.__name__, peers, token, "--threads=1", "--device=cpu"]
        stack.enter_context(servers.background(_on_core(1, node)))
        deadline = time.monotonic() + _SETTLE_SECONDS
        while not (reason := _mesh_reason(together)).startswith("2 nodes"):
            if time.monotonic() > deadline:
                raise SystemExit(f"the second node was not taken in: {reason}")
            time.sleep(1)
        print(f"Placement: {reason}", file=sys.stderr)
        yield alone, together


def _mesh_reason(port: int) -> str:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/mesh") as response:
        return str(json.load(response)["reason"])


@contextlib.contextmanager
def _llama_cpp(path: Path) -> Iterator[tuple[int, int]]:
    listen, layers = servers.free_port(), checkpoint.read(str(path)).architecture.num_hidden_layers
    node = [servers.llama_cpp_program("ggml-rpc-server"), "--host", "127.0.0.1", "--port", str(listen)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(servers.background(_on_core(1, [*node, "--threads", "1"])))
        peer = f"127.0.0.1:{stack.enter_context(slow_link.delayed(listen, _DELAY_SECONDS))}"
        alone, together = (
            stack.enter_context(servers.serving(_on_core(0, servers.llama_server_command(path, 1, *options))))
            for options in ((), ("--rpc", peer, "--gpu-layers", str(layers // 2)))
        )
        yield alone, together
