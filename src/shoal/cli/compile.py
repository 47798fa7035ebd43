"""`shoal compile`."""

import os
import time
from typing import Annotated

import typer

from shoal.cli import options, output
from shoal.cli.formatting import counted, duration
from shoal.formats import load, save
from shoal.session import Session
from shoal.system import format_bytes

Destination = Annotated[
    str | None, typer.Option("--output", "-o", metavar="FILE", help="The .shoal file to write.")
]


def compile(
    model: options.Model,
    destination: Destination = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Compile a model's kernels into the cache, and save it as a .shoal file.

    The file holds the graph and its weights, and never native code, so it runs on any machine.
    """
    if destination is not None and not destination.lower().endswith(".shoal"):
        raise typer.BadParameter("the name must end in .shoal", param_hint="--output")
    session, graph = Session(device), load(model)
    started = time.perf_counter()
    stats = session.compile(graph).stats
    seconds = time.perf_counter() - started
    if destination:
        save(graph, destination)
    size = os.path.getsize(destination) if destination else 0
    if as_json:
        work = {"kernels": stats.kernels, "compilations": stats.compilations, "seconds": seconds}
        output.print_json(
            {"model": model, "device": session.device, **work, "file": destination, "bytes": size}
        )
        return
    fresh = counted(stats.compilations, "kernel") + " compiled" if stats.compilations else "none to compile"
    output.print_facts(
        {
            "Model": model,
            "Kernels": f"{stats.kernels:,} a run on {session.device}; {fresh}",
            "Time": duration(seconds),
            "Wrote": f"{destination} ({format_bytes(size)})" if destination else "",
        }
    )
