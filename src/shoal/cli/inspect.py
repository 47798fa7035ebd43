"""The `shoal inspect` command, which summarises a model or shows its graph, kernels and generated code."""

import contextlib
import enum
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from shoal.cli import language_model_reports, options, output
from shoal.cli.formatting import ops_text, pluralize, shape_text
from shoal.cli.inputs import DimSizes, make_inputs, parse_dimensions
from shoal.cli.plan import load_graph
from shoal.errors import ShoalError
from shoal.ir import Graph, Value
from shoal.ir.sizes import evaluate
from shoal.ops.control_flow import HostOp
from shoal.runtime import profiling
from shoal.runtime.program import Program
from shoal.session import Session
from shoal.system import format_bytes


class CodeForm(enum.StrEnum):
    kernel = "kernel"
    source = "source"
    llvm = "llvm"
    asm = "asm"


Loaded = Annotated[bool, typer.Option("--graph", help="Show the graph as it was loaded.")]
Optimised = Annotated[
    bool, typer.Option("--optimised", "--optimized", help="Show the graph after the passes.")
]
Kernels = Annotated[bool, typer.Option("--kernels", help="Show the fused kernels, in launch order.")]
Code = Annotated[CodeForm | None, typer.Option(help="Show each kernel's code, in this form.")]


def inspect(
    model: options.AnyModel,
    loaded: Loaded = False,
    optimised: Optimised = False,
    kernels: Kernels = False,
    code: Code = None,
    dimensions: options.Dimensions = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Describe a model, or show how it is compiled."""
    dims, session = parse_dimensions(dimensions), Session(device, threads)
    if not (loaded or optimised or kernels or code) and language_model_reports.is_language_model(model):
        show = output.print_json if as_json else language_model_reports.print_description
        show(language_model_reports.describe(model))
        return
    graph, sizes = load_graph(model, dims)
    views: dict[str, Any] = {"graph": str(graph)} if loaded else {}
    host: dict[str, Any] = {}
    if optimised or kernels or code or not loaded:
        program = session.compile(graph, sizes.values)
        host["host_ops"] = [{"op": x.op.name, "origin": x.origin} for x in profiling.host_ops(program)]
        if optimised:
            views["optimised"] = str(profiling.optimised_graph(program))
        if kernels:
            views["launches"] = [launch._asdict() for launch in profiling.kernels(program, sizes.values)]
        if code:
            views["code"] = profiling.code(program, code)
    heading = {"model": model, "device": session.device, "dimensions": sizes.shown}
    report = heading | (views or _summary(graph, program, sizes)) | host
    if as_json:
        output.print_json(report)
        return
    if views:
        _print_views(views)
    else:
        _print_summary(report, sizes)
    if kernels or not views:
        output.print_table(["On the host", "From"], (x.values() for x in host["host_ops"]))


def _summary(graph: Graph, program: Program, sizes: DimSizes) -> dict[str, Any]:
    arena = _arena_bytes(graph, program, sizes)
    return {
        "inputs": _types(graph.inputs),
        "outputs": _types(graph.outputs),
        "params": _types(graph.params),
        "states": _types(graph.states),
        "param_elements": sum(evaluate(value.size, {}) for value in graph.params.values()),
        "ops": dict(_op_counts(graph).most_common()),
        "optimised_ops": dict(_op_counts(profiling.optimised_graph(program)).most_common()),
        "kernels": program.stats.kernels,
        "weight_bytes": program.stats.weight_bytes,
        "arena_bytes": arena,
    }


def _types(values: Mapping[str, Value]) -> dict[str, Any]:
    return {
        name: {"dtype": x.dtype, "shape": [size if isinstance(size, int) else str(size) for size in x.shape]}
        for name, x in values.items()
    }


def _op_counts(graph: Graph) -> Counter[str]:
    """Count the graph's ops by name, including those in the subgraphs of control flow."""
    bodies = [body for node in graph.nodes if isinstance(node.op, HostOp) for body in node.op.subgraphs]
    return sum(map(_op_counts, bodies), Counter(node.op.name for node in graph.nodes))


def _arena_bytes(graph: Graph, program: Program, sizes: DimSizes) -> int | None:
    """Return the size of the program's arena for intermediate results, or None if it is unknown.

    With dynamic sizes the arena is laid out only by a run, so the program is run once on random inputs. A
    graph with control flow is not run, since it may never finish.
    """
    if not sizes.values:
        return program.stats.arena_bytes
    if profiling.kernels(program, sizes.values) and not any(isinstance(x.op, HostOp) for x in graph.nodes):
        with contextlib.suppress(ShoalError):
            program.run(make_inputs(graph, [], sizes.values, seed=0).arrays)
            return program.stats.arena_bytes
    return None


def _print_summary(report: Mapping[str, Any], sizes: DimSizes) -> None:
    before, after, arena = report["ops"], report["optimised_ops"], report["arena_bytes"]
    output.print_fields(
        {
            "Model": report["model"],
            "Params": f"{report['param_elements']:,} in {pluralize(len(report['params']), 'tensor')}",
            "Ops": f"{sum(before.values()):,} as loaded, {sum(after.values()):,} after the passes",
            "Kernels": f"{report['kernels']:,} on {report['device']}",
            "Sizes": str(sizes),
            "Memory": f"{format_bytes(report['weight_bytes'])} of weights"
            + (f", {format_bytes(arena)} for intermediate results" if arena else ""),
        }
    )
    tensors = (
        [name, role, tensor["dtype"] + shape_text(tensor["shape"])]
        for role in ("input", "state", "output")
        for name, tensor in report[f"{role}s"].items()
    )
    output.print_table(["Name", "Role", "Type"], tensors)
    op_counts = ([name, before.get(name, ""), after.get(name, "")] for name in before | after)
    output.print_table(["Op", ">Loaded", ">After passes"], op_counts)


def _print_views(views: Mapping[str, Any]) -> None:
    for name in ("graph", "optimised"):
        if name in views:
            output.print_text(views[name])
    if "launches" in views:
        _print_launches(views["launches"])
    if views.get("code") == {}:
        output.print_text("No code to show: the device generates none for this graph.")
    for source in views.get("code", {}).values():
        output.print_text(source + "\n")


def _print_launches(launches: Sequence[Mapping[str, Any]]) -> None:
    if not launches:
        output.print_text(f"No kernels to show: {output.NO_KERNEL_LIST}.")
    rows = (
        [_short_name(x["name"]), ops_text(x["ops"]), shape_text(x["shape"]), x["origin"]] for x in launches
    )
    output.print_table(["Kernel", "Ops", "Shape", "From"], rows, gap=False)


def _short_name(kernel: str) -> str:
    """Shorten the hash at the end of a kernel's name to six digits."""
    return re.sub(r"(_[0-9a-f]{6})[0-9a-f]+$", r"\1", kernel)
