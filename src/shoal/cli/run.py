"""`shoal run`."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from shoal.cli import mesh_options, options, output, placement_options
from shoal.cli.formatting import array_type, counted, duration, session_text
from shoal.cli.inputs import make_feed, parse_dimensions
from shoal.errors import ShoalError
from shoal.formats import load
from shoal.formats.array_files import SUFFIXES, write_arrays
from shoal.formats.files import writing
from shoal.ir import Array, Graph
from shoal.ir.verify import verify
from shoal.runtime.inputs import check_inputs
from shoal.session import Session

_SHOWN_VALUES = 8

Destination = Annotated[
    str | None,
    typer.Option("--output", "-o", metavar="FILE", help=f"Write the outputs: {', '.join(SUFFIXES)}."),
]


def run(
    model: options.Model,
    inputs: options.Inputs = None,
    destination: Destination = None,
    dimensions: options.Dimensions = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    threads: options.Threads = None,
    placement: placement_options.Placement = None,
    as_json: options.Json = False,
    *,
    wanted: mesh_options.MeshOptions,
) -> None:
    """Run a model once."""
    if destination is not None and Path(destination).suffix.lower() not in SUFFIXES:
        raise typer.BadParameter(f"the name must end in one of {', '.join(SUFFIXES)}", param_hint="--output")
    placement = placement_options.chosen(placement, wanted)
    wanted = wanted.checked() if wanted.wanted else wanted
    asked, session, graph = parse_dimensions(dimensions), Session(device, threads), load(model)
    feed = make_feed(graph, inputs, asked, seed)
    sizes = check_inputs(graph, feed.arrays)[1]
    if wanted.wanted and not wanted.on_mpi:  # MPI's ranks are already there, and only the first writes
        _check_before_waiting(graph, destination)
    with wanted.connect(device, threads) if wanted.wanted else contextlib.nullcontext() as mesh:
        program = mesh.compile(graph, sizes, placement=placement) if mesh else session.compile(graph, sizes)
        placement_options.announce(program)
        started = time.perf_counter()
        results = dict(zip(program.outputs, program.run(feed.arrays)))
        seconds = time.perf_counter() - started
    if destination:
        write_arrays(destination, results)
    if as_json:
        outputs = {
            name: {"dtype": x.dtype.name, "shape": x.shape} | ({} if destination else {"values": x})
            for name, x in results.items()
        }
        where = {"model": model, "device": session.device, "threads": session.threads}
        where |= placement_options.report(program)
        output.print_json(
            where | feed.report() | {"seconds": seconds, "outputs": outputs, "file": destination}
        )
        return
    used = len(getattr(program, "placement", ()))
    ran = f"once in {duration(seconds)} on {counted(used, 'rank') if used else session_text(session)}"
    output.print_facts({"Model": model, "Sizes": str(feed.sizes), "Ran": ran, "Wrote": destination or ""})
    feed.print()
    output.print_table(
        ["Output", "Type", ">Min", ">Mean", ">Max"],
        ([name, array_type(x), *_statistics(x)] for name, x in results.items()),
    )
    if results and not destination:
        output.print_text("")
        output.print_facts({name: _first_values(x) for name, x in results.items()})


def _check_before_waiting(graph: Graph, destination: str | None) -> None:
    """Raise the errors that would otherwise come only once all the nodes had joined."""
    from shoal.mesh.control.graph_bundle import require_weights

    verify(graph)
    require_weights(graph, {})
    if destination is None:
        return
    if Path(destination).suffix.lower() == ".npy" and len(graph.outputs) != 1:
        raise ShoalError(f"a .npy file holds one array, and there are {len(graph.outputs)}: use .npz")
    with contextlib.suppress(_Discard), writing(destination):
        raise _Discard


class _Discard(Exception):
    """Leaves a `writing` block without replacing the file."""


def _statistics(array: Array) -> list[str]:
    if not array.size:
        return ["", "", ""]
    numbers = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    with np.errstate(all="ignore"):
        return [_number(x.item()) for x in (numbers.min(), numbers.mean(dtype=np.float64), numbers.max())]


def _first_values(array: Array) -> str:
    shown = map(_number, array.flat[:_SHOWN_VALUES].tolist())
    return " ".join([*shown, *["..."] * (array.size > _SHOWN_VALUES)])


def _number(number: float) -> str:
    return f"{number:.4g}" if isinstance(number, float) else str(number)
