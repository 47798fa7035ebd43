"""`shoal mesh check`."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.cli import mesh_options, options, output
from shoal.cli.formatting import counted, duration
from shoal.cli.mesh_self_test import SelfTest, connect_for_test, require_company
from shoal.errors import ShoalError
from shoal.system import format_bytes

if TYPE_CHECKING:
    from shoal.mesh import Mesh

Steps = Annotated[int, typer.Option(min=1, metavar="K", help="How many inputs to stream.")]
Train = Annotated[bool, typer.Option("--train", help="Also fit a linear regression on all ranks.")]


def check(
    steps: Steps = 16,
    train: Train = False,
    self_test: SelfTest = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
    *,
    asked: mesh_options.MeshOptions,
) -> None:
    """Prove that a mesh connects, and that it computes rightly."""
    asked = asked.checked()
    again = ["check", f"--steps={steps}", *["--train"] * train, *["--json"] * as_json]
    report: dict[str, Any] = {"passed": False, "connected": False, "computed_rightly": None}
    report |= {"engine": "mpi" if asked.on_mpi else "zmq", "world": asked.world}
    with contextlib.ExitStack() as stack:
        try:
            mesh = stack.enter_context(connect_for_test(asked, self_test, device, threads, again))
            _examine(mesh, steps, train, report)
        except ShoalError as error:
            report["error"] = str(error)
            raise
        finally:
            if "error" in report or report["computed_rightly"] is not None:
                (output.print_json if as_json else _print)(report)
    if not report["passed"]:
        raise ShoalError("the mesh connected, and did not compute rightly")


def _examine(mesh: Mesh, steps: int, train: bool, report: dict[str, Any]) -> None:
    """The report is filled as the check goes, so that after an error it says how far that got."""
    from shoal.mesh.diagnostics.self_test import check_pipeline, check_training

    require_company(mesh)
    nodes = [{"rank": rank, **dataclasses.asdict(node)} for rank, node in enumerate(mesh.nodes)]
    report |= {"connected": True, "world": mesh.world, "nodes": nodes}
    report["pipeline"] = dataclasses.asdict(check_pipeline(mesh, steps))
    if train:
        report["training"] = dataclasses.asdict(check_training(mesh))
    passed = all(report[part]["passed"] for part in ("pipeline", "training") if part in report)
    report |= {"passed": passed, "computed_rightly": passed}


def _print(report: dict[str, Any]) -> None:
    facts = {
        "Connected": f"yes, {report['world']} ranks on {report['engine']}" if report["connected"] else "no",
        "Computed rightly": {True: "yes", False: "no", None: "not known"}[report["computed_rightly"]],
    }
    if found := report.get("pipeline"):
        facts["Pipeline"] = (
            f"{counted(found['steps'], 'step')} over {counted(found['hops'], 'hop')}, with an error of "
            f"{found['error']:.1e} where {found['tolerance']:.0e} is allowed"
        ) + ("" if found["passed"] else f". Rank {found['first_wrong_rank']} is the first to go wrong")
    if training := report.get("training", {}):
        facts["Training"] = (
            f"the loss went from {training['first_loss']:.4g} to {training['last_loss']:.4g}, the params are "
            f"{training['error']:.1e} from the host's, and the replicas "
            + ("have the same bits" if training["replicas_agree"] else "differ")
        )
    output.print_facts(facts)
    output.print_table(
        [">Rank", "Node", "Role", "Version", "Platform", "Devices", ">Threads", ">Memory"],
        (
            [
                *(str(node[key]) for key in ("rank", "name", "role", "version", "platform")),
                *(", ".join(node["devices"]), str(node["threads"]), format_bytes(node["memory"])),
            ]
            for node in report.get("nodes", ())
        ),
    )
    output.print_table(
        [">Rank", "Device", ">Samples", ">First loss", ">Last loss", ">Compute", ">Communication"],
        (
            [
                *(str(rank), each["device"], f"{each['samples']:,}"),
                *(f"{each[key]:.4g}" for key in ("first_loss", "last_loss")),
                *(duration(each[key]) for key in ("compute_seconds", "communication_seconds")),
            ]
            for rank, each in enumerate(training.get("ranks", ()))
        ),
    )
