"""The load on a server: clients that stream chat replies to distinct prompts, and time their tokens."""

from __future__ import annotations

import bisect
import contextlib
import functools
import http.client
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from shoal.llm import checkpoint
from shoal.llm.prompts import Chat, PromptEncoder

PROMPT_WORDS = REPLY_TOKENS = 64
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
"""llama-server's defaults, which both servers are given."""

_WORDS = [word for text in topics.values() for word in text.split() if word.strip(".,").isalpha()]


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    first_seconds: float
    """The time from sending the request to its first token."""
    seconds: float

    @property
    def seconds_per_token(self) -> float:
        return (self.seconds - self.first_seconds) / max(self.tokens - 1, 1)


class Load(NamedTuple):
    tokens_per_second: float
    first_seconds: float
    seconds_per_token: float


def passages(words: int) -> Iterator[str]:
    """Distinct passages of Python's documentation, always in the same order."""
    starts = range(0, len(_WORDS) - words, PROMPT_WORDS)
    for start in random.Random(words).sample(starts, len(starts)):
        yield " ".join(_WORDS[start : start + words])


def long_prompts(model: Path, tokens: int) -> Iterator[str]:
    """Distinct passages that each make a chat prompt of this many tokens, or one or two more."""
    prompts = PromptEncoder(str(model), checkpoint.read(str(model)), sys.maxsize)

    def length(words: list[str], count: int) -> int:
        return len(prompts.chat_prompt(Chat([{"role": "user", "content": " ".join(words[:count])}])).tokens)

    for words in map(str.split, passages(tokens)):
        yield " ".join(
            words[: bisect.bisect_left(range(tokens), tokens, key=functools.partial(length, words))]
        )


def chat(port: int, prompt: str, **options: Any) -> Reply:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": REPLY_TOKENS, **options}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started, first, text, usage = time.perf_counter(), 0.0, "", dict[str, int]()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
        link.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        if (response := link.getresponse()).status != 200:
            raise SystemExit(f"a server answered {response.status}: {response.read(2000)!r}")
        for chunk in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            text += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
            first, usage = first or (time.perf_counter() if text else 0), chunk.get("usage") or usage
    ended = time.perf_counter()
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    return Reply(text, *counts, (first or ended) - started, ended - started)


def load(port: int, prompts: Iterator[str], clients: int, requests: int) -> Load:
    """Have some clients make so many requests in all, each for exactly `REPLY_TOKENS` sampled tokens."""

    def ask(seed: int, prompt: str) -> Reply:
        return chat(port, prompt, **SAMPLING, seed=seed, ignore_eos=True)

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        replies = list(threads.map(ask, range(requests), itertools.islice(prompts, requests)))
    if {reply.tokens for reply in replies} != {REPLY_TOKENS}:
        raise SystemExit(f"a reply did not have {REPLY_TOKENS} tokens")
    return Load(
        requests * REPLY_TOKENS / (time.perf_counter() - started),
        statistics.median(reply.first_seconds for reply in replies),
        statistics.median(reply.seconds_per_token for reply in replies),
    )


def alternate(trials: Mapping[str, Callable[[], Sequence[float]]], rounds: int) -> dict[str, list[float]]:
    """Run each trial in rounds, rotating which goes first, and return the medians of each one's figures."""
    names, results = list(trials), {name: list[Sequence[float]]() for name in trials}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            time.sleep(0.25)  # idle threads stop spinning
            results[name].append(trials[name]())
    return {name: [statistics.median(figure) for figure in zip(*each)] for name, each in results.items()}
