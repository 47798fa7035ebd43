"""Check the cuda device's results, then benchmark it against PyTorch. Keep the GPU otherwise idle."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.fresh_process import empty_cache
from benchmarks.gpu import DEVICE, parity, run_stage
from benchmarks.report import Table
from shoal import ShoalError
from shoal.backends import find_device
from shoal.system import format_bytes, usable_cores

BENCHMARKS = {"join": 45, "ops": 120, "step": 150, "llama": 300}
"""The timeout in seconds of each benchmark stage, so that a stage that hangs leaves time for the others."""
STAGES = {"parity": 150} | BENCHMARKS
DEADLINE_SECONDS = 460
_MAX_PROCESSES = 8


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(STAGES)}; all by default"
    )
    parser.add_argument("--quick", action="store_true", help="a smoke test: a few tiny cases")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)!r}: choose from {', '.join(STAGES)}")
    started, tables, failed = time.monotonic(), [], []
    try:
        gpu = find_device(DEVICE)
    except ShoalError as error:
        print(f"gpu-check needs an NVIDIA GPU, and {error}", file=sys.stderr)
        return 1
    description = f"{gpu.description}, {format_bytes(gpu.memory)}."
    print(description + (" A quick run: the timings mean nothing." if options.quick else ""), flush=True)
    with empty_cache():
        for stage in options.stages or STAGES:
            seconds = max(min(STAGES[stage], started + DEADLINE_SECONDS - time.monotonic()), 0)
            table, passed = _run_in_subprocess(stage, options.quick, seconds)
            print(
                f"\n{table.markdown()}" if table.rows else f"\n### {table.title}\n\n{table.note}", flush=True
            )
            tables.append({"stage": stage, "passed": passed, **dataclasses.asdict(table)})
            failed += [] if passed else [stage]
            if options.json:
                options.json.write_text(json.dumps({"card": description, "tables": tables}, indent=1))
    outcome = f"FAILED in {', '.join(failed)}" if failed else "passed"
    print(f"\ngpu-check {outcome}, after {time.monotonic() - started:.0f} s.")
    return int(bool(failed))


def _run_in_subprocess(stage: str, quick: bool, seconds: float) -> tuple[Table, bool]:
    """Run a stage in child processes, because a GPU fault breaks the CUDA context of the whole process."""
    try:
        with _processes(1 if stage in BENCHMARKS else min(usable_cores(), _MAX_PROCESSES)) as pool:
            if stage in BENCHMARKS:
                return pool.submit(run_stage, stage, quick).result(seconds), True
            return parity.summary(list(pool.map(parity.run_check, parity.checks(quick), timeout=seconds)))
    except TimeoutError:
        problem = f"It did not end within {seconds:.0f} s."
    except (Exception, SystemExit) as error:
        print(error.__cause__ or "", file=sys.stderr)  # The cause holds the child process's traceback.
        problem = f"{type(error).__name__}: {error}"
    return Table(f"FAILED: {stage}", problem, []), False


@contextlib.contextmanager
def _processes(count: int) -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        try:
            yield pool
        except BaseException:
            for child in multiprocessing.active_children():
                child.kill()
            raise


if __name__ == "__main__":
    sys.exit(main())
