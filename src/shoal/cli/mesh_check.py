"""The `shoal mesh check` command, which tests that a mesh connects and computes correct results."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.cli import mesh_options, output
from shoal.cli.formatting import duration, pluralize
from shoal.cli.local_mesh_options import SelfTestOptions
from shoal.errors import ShoalError
from shoal.system import format_bytes

if TYPE_CHECKING:
    from shoal.mesh import Mesh

Steps = Annotated[int, typer.Option(min=1, metavar="K", help="How many inputs to stream.")]
Train = Annotated[bool, typer.Option("--train", help="Also fit a linear regression on all ranks.")]


def check(
    steps: Steps = 16, train: Train = False, *, test: SelfTestOptions, mesh_args: mesh_options.MeshOptions
) -> None:
    """Test that a mesh connects, and that it computes correct results."""
    mesh_args, command = mesh_args.validated(), ["check", f"--steps={steps}", *["--train"] * train]
    report: dict[str, Any] = {"passed": False, "connected": False, "computed_rightly": None}
    report |= {"engine": mesh_args.engine, "world": mesh_args.world}
    with contextlib.ExitStack() as stack:
        try:
            _run_checks(stack.enter_context(test.connect(mesh_args, command)), steps, train, report)
        except ShoalError as error:
            report["error"] = str(error)
            raise
        finally:
            if "error" in report or report["computed_rightly"] is not None:
                (output.print_json if test.as_json else _print)(report)
    if not report["passed"]:
        raise ShoalError("the mesh connected, but computed wrong results")


def _run_checks(mesh: Mesh, steps: int, train: bool, report: dict[str, Any]) -> None:
    """Run the checks, filling in `report` as they go, so that after an error it shows how far they got."""
    from shoal.mesh.diagnostics.self_test import check_pipeline, check_training

    nodes = [{"rank": rank, **dataclasses.asdict(node)} for rank, node in enumerate(mesh.nodes)]
    report |= {"connected": True, "world": mesh.world, "nodes": nodes}
    report["pipeline"] = dataclasses.asdict(check_pipeline(mesh, steps))
    if train:
        report["training"] = dataclasses.asdict(check_training(mesh))
    passed = all(report[part]["passed"] for part in ("pipeline", "training") if part in report)
    report |= {"passed": passed, "computed_rightly": passed}


def _print(report: dict[str, Any]) -> None:
    fields = {
        "Connected": f"yes, {report['world']} ranks on {report['engine']}" if report["connected"] else "no",
        "Computed rightly": {True: "yes", False: "no", None: "not known"}[report["computed_rightly"]],
    }
    if pipeline := report.get("pipeline"):
        fields["Pipeline"] = (
            f"{pluralize(pipeline['steps'], 'step')} over {pluralize(pipeline['hops'], 'stage')}, "
            f"with an error of {pipeline['error']:.1e} where {pipeline['tolerance']:.0e} is allowed"
        ) + ("" if pipeline["passed"] else f". Rank {pipeline['first_wrong_rank']} is the first to go wrong")
    if training := report.get("training", {}):
        fields["Training"] = (
            f"the loss went from {training['first_loss']:.4g} to {training['last_loss']:.4g}, the params are "
            f"{training['error']:.1e} from NumPy's, and the replicas "
            + ("have the same bits" if training["replicas_agree"] else "differ")
        )
    output.print_fields(fields)
    nodes = (
        [x[key] for key in ("rank", "name", "role", "version", "platform")]
        + [", ".join(x["devices"]), x["threads"], format_bytes(x["memory"])]
        for x in report.get("nodes", ())
    )
    headings = [">Rank", "Node", "Role", "Version", "Platform", "Devices", ">Threads", ">Memory"]
    output.print_table(headings, nodes)
    ranks = (
        [rank, x["device"], f"{x['samples']:,}", f"{x['first_loss']:.4g}", f"{x['last_loss']:.4g}"]
        + [duration(x[key]) for key in ("compute_seconds", "communication_seconds")]
        for rank, x in enumerate(training.get("ranks", ()))
    )
    headings = [">Rank", "Device", ">Samples", ">First loss", ">Last loss", ">Compute", ">Communication"]
    output.print_table(headings, ranks)
