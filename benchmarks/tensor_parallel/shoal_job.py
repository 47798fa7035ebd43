"""The tensor suite's Shoal job, run as a script with the arguments WORKLOAD ENGINE.

WORKLOAD is `all_reduce` or `decode`. ENGINE is `mpi` or `zmq`, or a thread count to run as one process.
"""

from __future__ import annotations

import sys
from typing import Any

from benchmarks.mesh.timed_rounds import serve_rounds
from benchmarks.tensor_parallel import ALL_REDUCES, MODEL, NEW_TOKENS, PROMPT_TOKENS, WIDTH
from shoal import llm, mesh
from shoal.mesh.diagnostics.all_reduce_bench import bench_all_reduce

_TEXT = "The harbour was quiet that morning, and the boats lay still under a low grey sky. " * 4


def all_reduce(ranks: mesh.Mesh) -> None:
    def run_round() -> dict[str, Any]:
        report = bench_all_reduce(ranks, WIDTH, ALL_REDUCES)
        return {"seconds": report.us_per_join * 1e-6, "output": report.passed}

    serve_rounds(run_round)


def decode(model: llm.Model) -> None:
    prompt = model.encode(_TEXT)[:PROMPT_TOKENS]

    def run_round() -> dict[str, Any]:
        tokens = list(model.generate_ids(prompt, max_tokens=NEW_TOKENS, ignore_eos=True))
        return {"seconds": model.usage.decode_seconds / model.usage.decode_steps, "output": tokens}

    serve_rounds(run_round)


if __name__ == "__main__":
    workload, engine = sys.argv[1:]
    if engine.isdigit():
        decode(llm.load(MODEL, "cpu", int(engine)))
    else:
        with mesh.connect(2, local=engine == "zmq", device="cpu", threads=1) as ranks:
            all_reduce(ranks) if workload == "all_reduce" else decode(
                llm.load(MODEL, mesh=ranks, placement="0:1+1:1")
            )
