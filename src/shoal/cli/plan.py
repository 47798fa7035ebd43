"""`shoal plan`."""

from __future__ import annotations

import enum
import os
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from shoal.cli import generation_options, options, output
from shoal.cli.calibrate import real_devices
from shoal.cli.formatting import duration, figure
from shoal.cli.inputs import Sizes, choose_sizes, parse_dimensions
from shoal.cli.mesh_options import usage
from shoal.errors import ShoalError
from shoal.formats import hub, load
from shoal.ir import Graph
from shoal.ops.evaluate import check_requirements
from shoal.system import format_bytes, usable_cores

if TYPE_CHECKING:
    from shoal.plan.partition.shard_decisions import ShardDecisions
    from shoal.plan.placement import Plan


class Objective(enum.StrEnum):
    latency = "latency"
    throughput = "throughput"


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="An ONNX, .shoal or GGUF file, or a language model's folder or hub id."
    ),
]
Machines = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", show_default="this one's devices", help="Plan for the machines in a JSON file."
    ),
]
Goal = Annotated[Objective, typer.Option(help="The time of one run, or the rate of a stream of them.")]
Placement = Annotated[
    str, typer.Option(metavar="HOW", help="auto, single, pipeline, tensor, mix, or ranks such as 0+1,2.")
]
ShowShards = Annotated[
    bool, typer.Option("--shards", help="Also show whether each matmul and convolution is worth splitting.")
]


def plan(
    model: Model,
    machines: Machines = None,
    objective: Goal = Objective.latency,
    placement: Placement = "auto",
    dimensions: options.Dimensions = None,
    context: generation_options.Context = None,
    quantize: generation_options.Quantize = None,
    threads: options.Threads = None,
    show_shards: ShowShards = False,
    as_json: options.Json = False,
) -> None:
    """Show where a model would run, with its predicted time and memory, and what lost."""
    from shoal.plan import auto_device, planner
    from shoal.plan.cost import calibration, cluster_file
    from shoal.plan.placement import check_request

    with usage():
        check_request(objective.value, placement)
        if machines is not None and threads:
            raise ShoalError("--threads is for this machine: give each machine's threads in the file")
    asked, cluster = (
        parse_dimensions(dimensions),
        None if machines is None else cluster_file.read_machines(machines),
    )
    graph, sizes = _read(model, asked, context, quantize)
    if cluster:
        found = planner.plan(graph, cluster, sizes.values, objective.value, placement)
    else:
        here = [calibration.known_machine(device, threads or usable_cores()) for device in real_devices()]
        found = auto_device.plan_locally(graph, here, sizes.values, objective.value, placement)
    shards = found.shards or (found.choose_shards() if show_shards else None)
    if as_json:
        report = {"model": model, "dimensions": sizes.values} | found.report()
        output.print_json(report | ({"shards": shards.report()} if shards else {}))
        return
    _print_plan(model, sizes, found)
    _print_machines(found)
    if shards:
        _print_shards(shards)
    if not cluster and any(x.device.calibration != "measured" for x in found.cluster.machines):
        output.print_text("\n`shoal calibrate` measures this machine, in a few seconds.")


def _read(
    model: str, asked: dict[str, int], context: int | None, quantize: str | None
) -> tuple[Graph, Sizes]:
    if _is_language_model(model):
        from shoal.llm.loading import decoding_sizes, outline

        graph, capacity = outline(model, context, quantize)
        typical = decoding_sizes(capacity) | ({"past": 0} if "seq" in asked else {})
        values = choose_sizes(graph, typical | asked, {}).values
        if values["past"] + values["seq"] > capacity:
            raise ShoalError(
                f"past and seq add up to more than the context of {capacity}: see --dim and --context"
            )
        sizes = Sizes(values, tuple(typical.keys() - asked.keys()))
    elif context or quantize:
        raise typer.BadParameter("--context and --quantize are for language models")
    else:
        sizes = choose_sizes(graph := load(model), asked, {})
    with sizes.suspected():
        check_requirements(graph, sizes.values)
    return graph, sizes


def _is_language_model(name: str) -> bool:
    name = hub.canonical(name)
    if os.path.isfile(name):
        with open(name, "rb") as file:
            return file.read(4) == b"GGUF"
    if name.lower().endswith((".onnx", ".shoal")):
        return False
    return os.path.isdir(name) or name.startswith(hub.SCHEME) or name.lower().endswith(".gguf") or "/" in name


def _print_plan(model: str, sizes: Sizes, found: Plan) -> None:
    chosen, machines = found.chosen, found.cluster.machines
    predicted = "nothing, since it would be a guess"
    if chosen.latency_seconds and chosen.period_seconds:
        predicted = (
            f"{duration(chosen.latency_seconds)} a run, and {_rate(chosen.period_seconds)} runs/s in a stream"
        )
        predicted += f" (a guess: {chosen.objection})" if chosen.objection else ""
    output.print_facts(
        {
            "Model": model,
            "Sizes": str(sizes),
            "Placement": f"{chosen.strategy} ({chosen.layout}), for {found.objective}",
            "Predicted": predicted,
            "Why": found.reason,
        }
    )
    output.print_table(
        ["Stage", ">Rank", "Machine", ">Share", ">Memory", ">Receives", ">Transfer", ">Run"],
        (
            [str(number), str(rank), machines[rank].name, f"{share:.0%}", format_bytes(memory)]
            + [format_bytes(stage.received_bytes), _time(stage.transfer_seconds), _time(stage.seconds)]
            * (rank == stage.ranks[0])
            for number, stage in enumerate(chosen.stages)
            for rank, share, memory in zip(stage.ranks, stage.shares, stage.memory_bytes)
        ),
    )
    output.print_table(
        ["Alternative", "Ranks", ">A run", ">Runs/s", "Why it lost"],
        (
            [x.strategy, x.layout, _time(x.latency_seconds), _rate(x.period_seconds), why]
            for x, why in found.alternatives
        ),
    )


def _print_machines(found: Plan) -> None:
    rows = []
    for rank, machine in enumerate(found.cluster.machines):
        device, link = machine.device, found.cluster.link(0, rank)
        rates = [f"{device.gflops:,.4g}", f"{device.gigabytes_per_second:,.4g}", format_bytes(machine.memory)]
        is_remote = rank and machine.name != device.name
        reach = (
            f"{link.latency_seconds * 1e3:.3g} ms, {link.gigabytes_per_second:.3g} GB/s" if is_remote else ""
        )
        rows.append(
            [
                str(rank),
                machine.name,
                device.name,
                device.calibration,
                *rates,
                reach,
                found.left_out.get(rank, ""),
            ]
        )
    output.print_table(
        [
            "Rank",
            "Machine",
            "Device",
            "Figures",
            ">GFLOP/s",
            ">GB/s",
            ">Memory",
            "Link to rank 0",
            "Left out",
        ],
        rows,
    )


def _print_shards(shards: ShardDecisions) -> None:
    rows = Counter(
        (
            f"{x['op']} {' by '.join(x['operands'])}",
            _time(x["home_seconds"]),
            _time(x["seconds"]),
            ", ".join(f"{piece['units']} on {piece['rank']}" for piece in x["pieces"]),
            " ".join([x["reason"], *(f"Not {y['rank']}: {y['reason']}." for y in x["left_out"][:3])]),
        )
        for x in shards.report()
    )
    output.print_table(
        ["Product", ">Count", ">At home", ">Chosen", "Pieces", "Why"],
        ([first, str(count), *rest] for (first, *rest), count in rows.items()),
    )


def _time(seconds: float | None) -> str:
    return duration(seconds) if seconds and seconds >= 1e-8 else ""


def _rate(period: float | None) -> str:
    return figure(1 / period) if period else ""
