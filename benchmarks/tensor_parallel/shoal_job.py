"""Shoal's teams. The arguments are the work, and an engine or else the threads of a lone process."""

from __future__ import annotations

import sys
from typing import Any

from benchmarks.mesh.job_rounds import take_turns
from benchmarks.tensor_parallel import JOINS, MODEL, NEW_TOKENS, PROMPT_TOKENS, WIDTH
from shoal import llm, mesh
from shoal.mesh.diagnostics.all_reduce_bench import bench_all_reduce

_TEXT = "The harbour was quiet that morning, and the boats lay still under a low grey sky. " * 4


def join(ranks: mesh.Mesh) -> None:
    def turn() -> dict[str, Any]:
        found = bench_all_reduce(ranks, WIDTH, JOINS)
        return {"seconds": found.us_per_join * 1e-6, "answer": found.passed}

    take_turns(turn)


def decode(model: llm.Model) -> None:
    prompt = model.encode(_TEXT)[:PROMPT_TOKENS]

    def turn() -> dict[str, Any]:
        tokens = list(model.generate_ids(prompt, max_tokens=NEW_TOKENS, ignore_eos=True))
        return {"seconds": model.usage.decode_seconds / model.usage.decode_steps, "answer": tokens}

    take_turns(turn)


if __name__ == "__main__":
    work, where = sys.argv[1:]
    if where.isdigit():
        decode(llm.load(MODEL, "cpu", int(where)))
    else:
        with mesh.connect(2, local=where == "zmq", device="cpu", threads=1) as ranks:
            join(ranks) if work == "join" else decode(llm.load(MODEL, mesh=ranks, placement="0:1+1:1"))
