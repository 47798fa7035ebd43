"""`shoal bench`."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import typer

from shoal.cli import options, output
from shoal.cli.formatting import counted, duration, figure, ops_text, session_text, shape_text
from shoal.cli.inputs import make_feed, parse_dimensions
from shoal.errors import ShoalError
from shoal.formats import load
from shoal.formats.files import writing
from shoal.ir import Array
from shoal.runtime import profiling
from shoal.runtime.profiling import Timed
from shoal.runtime.program import Program
from shoal.session import Session

_SECONDS, _LEAST_RUNS, _MOST_RUNS = 2.0, 5, 10_000
_MOST_PROFILED_RUNS = 50

Runs = Annotated[
    int | None, typer.Option(min=1, metavar="N", show_default="two seconds' worth", help="Runs to time.")
]
Top = Annotated[int, typer.Option(min=1, metavar="N", help="Kernels to list, slowest first.")]
Trace = Annotated[str | None, typer.Option(metavar="FILE", help="Write the profile as a Chrome trace.")]


def bench(
    model: options.Model,
    inputs: options.Inputs = None,
    dimensions: options.Dimensions = None,
    seed: options.Seed = 0,
    runs: Runs = None,
    top: Top = 12,
    trace: Trace = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Time a model, and each of its kernels."""
    asked, session, graph = parse_dimensions(dimensions), Session(device, threads), load(model)
    feed = make_feed(graph, inputs, asked, seed)
    program = session.compile(graph, feed.sizes.values)
    times = _time_runs(program, feed.arrays, runs)
    latency = {"median": float(np.median(times)), "min": min(times), "p90": float(np.percentile(times, 90))}
    profile = profiling.time_kernels(program, feed.arrays, min(len(times), _MOST_PROFILED_RUNS))
    if trace is not None:
        if not profile:
            raise ShoalError(f"there is nothing to trace: {output.NO_KERNEL_LIST}")
        with writing(trace) as scratch:
            scratch.write_text(json.dumps(profiling.chrome_trace(profile)))
    total = sum(seconds for _, seconds in profile)
    if as_json:
        where = {"model": model, "device": session.device, "threads": session.threads}
        kernels = [launch.kernel._asdict() | _rates([launch], total) for launch in profile]
        output.print_json(
            where | feed.report() | {"runs": len(times), "seconds": latency, "kernels": kernels}
        )
        return
    spread = ", ".join(f"{name} {duration(seconds)}" for name, seconds in latency.items())
    gflops = sum(kernel.flops for kernel, _ in profile) / latency["median"] / 1e9
    launched = f"{program.stats.kernels:,} a run, at {figure(gflops)} GFLOP/s overall"
    output.print_facts(
        {
            "Model": model,
            "Sizes": str(feed.sizes),
            "Device": session_text(session),
            "Latency": f"{spread} ({counted(len(times), 'run')})",
            "Kernels": launched if profile else output.NO_KERNEL_LIST,
            "Trace": trace or "",
        }
    )
    headings = ["Kernel", "Shape", ">Calls", ">Time", ">Share", ">GFLOP/s", ">GB/s"]
    output.print_table(headings, _rows(profile, total, top))


def _time_runs(program: Program, inputs: Mapping[str, Array], runs: int | None) -> list[float]:
    program.run(inputs)  # the first run maps memory and starts the threads
    deadline = time.perf_counter() + _SECONDS
    times = [profiling.time_run(program, inputs) for _ in range(runs or _LEAST_RUNS)]
    while runs is None and len(times) < _MOST_RUNS and time.perf_counter() < deadline:
        times.append(profiling.time_run(program, inputs))
    return times


def _rates(launches: Sequence[Timed], total: float) -> dict[str, Any]:
    """A launch that is too short for the clock to see has rates of 0."""
    seconds = sum(launch.seconds for launch in launches)
    per_nanosecond = 1e-9 / seconds if seconds else 0.0
    return {
        "seconds": seconds,
        "share": seconds / total if total else 0.0,
        "gflop_per_second": sum(launch.kernel.flops for launch in launches) * per_nanosecond,
        "gb_per_second": sum(launch.kernel.bytes for launch in launches) * per_nanosecond,
    }


def _rows(profile: Sequence[Timed], total: float, top: int) -> Iterator[list[str]]:
    """A row for all the launches of one kernel at one shape."""
    alike = defaultdict(list)
    for launch in profile:
        alike[launch.kernel.name, launch.kernel.shape].append(launch)
    groups = sorted(alike.values(), key=lambda group: -sum(launch.seconds for launch in group))
    rows = [
        (ops_text(group[0].kernel.ops), shape_text(group[0].kernel.shape), group) for group in groups[:top]
    ]
    if rest := groups[top:]:
        rows.append((counted(len(rest), "other"), "", [launch for group in rest for launch in group]))
    for label, shape, launches in rows:
        seconds, share, *speeds = _rates(launches, total).values()
        calls = sum(launch.kernel.calls for launch in launches)
        yield [label, shape, str(calls), duration(seconds), f"{share:.1%}", *map(figure, speeds)]
