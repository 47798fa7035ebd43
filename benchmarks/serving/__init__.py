"""The `serve` suite: `shoal serve` against llama-server, and what schemas, caching, drafts and nodes add."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import THREADS
from benchmarks.llm.gguf_files import SMOLLM2_1_7B, SMOLLM2_135M, LanguageModel, gguf_path
from benchmarks.onnx_runtimes import SHOAL
from benchmarks.report import RATIO, Metric, Row, Table, milliseconds
from benchmarks.serving import clients, servers, speculation, two_nodes
from benchmarks.timing import TimingConfig

_KIND, _ROUNDS = "Q4_K_M", 3
_BASELINES = {f"llama-server, flash attention {x}": ("--flash-attn", x) for x in ("on", "off")}
_LOADS = {1: (2, 1.4), servers.CLIENTS: (2 * servers.CLIENTS, 2.2)}
"""For each number of clients, the requests in a round and the speedup to reach."""
_LONG_PROMPT_TOKENS = 2000
_PERSON = {key: {"type": "string"} for key in ("name", "city", "hobby")} | {"age": {"type": "integer"}}
_SCHEMA = {"type": "array", "minItems": 8, "items": {"properties": _PERSON, "required": list(_PERSON)}}


def run(config: TimingConfig) -> Iterator[Table]:
    """A quick run puts SmolLM2-135M in the place of SmolLM2-1.7B."""
    return (part(config) for part in PARTS.values())


def _model(config: TimingConfig) -> tuple[LanguageModel, Path, int]:
    model = SMOLLM2_135M if config.quick else SMOLLM2_1_7B
    return model, gguf_path(_KIND, model), 1 if config.quick else _ROUNDS


def _throughput(config: TimingConfig) -> Table:
    model, path, rounds = _model(config)
    commands = {SHOAL: servers.shoal_command(path, THREADS)}
    commands |= {name: servers.llama_server_command(path, THREADS, *x) for name, x in _BASELINES.items()}
    rows: list[Row] = []
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(servers.serving(x)) for name, x in commands.items()}
        _check_answers(list(ports.values()))
        prompts = {name: clients.passages(clients.PROMPT_WORDS) for name in ports}
        for count, (requests, target) in _LOADS.items():
            trials = {
                x: functools.partial(clients.load, ports[x], prompts[x], count, requests) for x in ports
            }
            loads = {name: clients.Load(*x) for name, x in clients.alternate(trials, rounds).items()}
            best = max(_BASELINES, key=lambda name: loads[name].tokens_per_second)
            rows += [_load_row(count, name, loads[name]) for name in (SHOAL, best)]
            label = f"Serving {model.name} to {count} client{'s' * (count > 1)}, over llama-server"
            speedup = loads[SHOAL].tokens_per_second / loads[best].tokens_per_second
            rows[-2]["Speedup"] = Metric(speedup, RATIO, at_least=target, headline=label)
    note = (
        f"Each request is a distinct prompt of {clients.PROMPT_WORDS} words, with a reply of "
        f"{clients.REPLY_TOKENS} sampled tokens. Tokens a second count replies, over the whole time. "
        "Latencies are medians. llama-server runs in the faster of two settings."
    )
    return Table(f"Serving {model.name} {_KIND}", note, rows)


def _load_row(count: int, name: str, load: clients.Load) -> Row:
    return {
        "Clients": str(count),
        "Server": name,
        "Tokens/s": Metric(load.tokens_per_second),
        "First token, ms": Metric(1e3 * load.first_seconds),
        "Between tokens, ms": Metric(1e3 * load.seconds_per_token),
    }


def _check_answers(ports: Sequence[int]) -> None:
    replies = [clients.chat(x, "What is the capital of France?", temperature=0, max_tokens=7) for x in ports]
    if len({(reply.text, reply.prompt_tokens) for reply in replies}) > 1 or "Paris" not in replies[0].text:
        raise SystemExit(f"the servers disagree: {replies}")


def _features(config: TimingConfig) -> Table:
    """Drafts are off, since a schema would otherwise gain from the tokens that it forces."""
    model, path, rounds = _model(config)
    with servers.serving(servers.shoal_command(path, THREADS, "--no-speculation")) as port:
        json_format = {"type": "json_schema", "json_schema": {"name": "people", "schema": _SCHEMA}}
        trials = {"free": _token_time(port, {"type": "text"}), "schema": _token_time(port, json_format)}
        (free,), (held,) = clients.alternate(trials, 3 * rounds).values()
        prompt = next(clients.long_prompts(path, _LONG_PROMPT_TOKENS))
        first, again = (clients.chat(port, prompt, max_tokens=1) for _ in range(2))
    rows: list[Row] = [
        _change_row("A token, under a JSON schema", free, held, 1.05),
        _change_row(
            f"A prompt of {first.prompt_tokens:,} tokens, cached", first.seconds, again.seconds, 0.05
        ),
    ]
    return Table(
        f"Schemas and the prefix cache, on {model.name} {_KIND}", "One client, with no drafts.", rows
    )


def _change_row(case: str, before: float, after: float, limit: float) -> Row:
    ratio = Metric(after / before, "{:.3f}", at_most=limit)
    return {"Case": case, **milliseconds({"Without, ms": before, "With, ms": after}), "Ratio": ratio}


def _token_time(port: int, response_format: Mapping[str, object]) -> Callable[[], list[float]]:
    prompt = f"Invent eight people, as JSON with this schema: {json.dumps(_SCHEMA)}"
    return lambda: [
        clients.chat(port, prompt, temperature=0, response_format=response_format).seconds_per_token
    ]


PARTS = {
    "throughput": _throughput,
    "features": _features,
    "speculation": speculation.table,
    "nodes": two_nodes.table,
}
