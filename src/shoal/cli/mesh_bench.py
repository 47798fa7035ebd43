"""`shoal mesh bench`."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.backends import device_traits
from shoal.cli import mesh_options, options, output
from shoal.cli.formatting import counted, duration
from shoal.cli.mesh_self_test import SelfTest, connect_for_test, require_company
from shoal.errors import ShoalError
from shoal.system import format_bytes

if TYPE_CHECKING:
    from shoal.mesh.diagnostics.all_reduce_bench import AllReduceBench, MatmulCheck

Width = Annotated[
    int, typer.Option(min=1, max=1 << 24, metavar="N", help="How many float32 numbers to join.")
]
Repetitions = Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="How many joins to time.")]
Devices = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="Join these devices of this machine, such as cuda:0,cuda:1."),
]

_MOST_DEVICES = 64


def bench(
    width: Width = 4096,
    repetitions: Repetitions = 1000,
    devices: Devices = None,
    self_test: SelfTest = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
    as_json: options.Json = False,
    *,
    asked: mesh_options.MeshOptions,
) -> None:
    """Time the join under tensor parallelism, and prove it exact."""
    from shoal.mesh.diagnostics.all_reduce_bench import bench_all_reduce, check_matmul, require_room
    from shoal.mesh.diagnostics.gpu_all_reduce_bench import bench_gpus

    cards: list[str] = []
    if devices is not None:
        names = _device_names(devices, asked)
        asked, cards = asked._replace(world=len(names)), names if _are_cards(names) else []
        self_test, device = True, names[0]
    asked = asked if cards else asked.checked()
    report: dict[str, Any] = {
        "passed": False,
        "us_per_join": None,
        "width": width,
        "repetitions": repetitions,
    }
    report |= {"engine": None if cards else "mpi" if asked.on_mpi else "zmq", "world": asked.world}
    again = ["bench", f"--width={width}", f"--repetitions={repetitions}", *["--json"] * as_json]
    with contextlib.ExitStack() as stack:
        try:
            if cards:
                report |= _findings(*bench_gpus(cards, width, repetitions))
            else:
                require_room(asked.world or 2, width)
                mesh = stack.enter_context(connect_for_test(asked, self_test, device, threads, again))
                report["world"] = require_company(mesh)
                report |= _findings(bench_all_reduce(mesh, width, repetitions), check_matmul(mesh))
        except ShoalError as error:
            if as_json:
                output.print_json(report | {"error": str(error)})
            raise
        (output.print_json if as_json else _print)(report)
    if not report["passed"]:
        raise ShoalError("the ranks did not compute rightly")


def _device_names(text: str, asked: mesh_options.MeshOptions) -> list[str]:
    """Cards are joined within this process. Any other device is given a local process for each mention."""
    names = [name.strip() for name in text.split(",")]
    if not all(names) or not 2 <= len(names) <= _MOST_DEVICES:
        problem = f"name from 2 to {_MOST_DEVICES} devices, with commas between"
    elif not _are_cards(names) and len(set(names)) > 1:
        problem = "name cards, or else one other device several times"
    elif asked.world not in (None, len(names)) or asked.peers or asked.browser:
        problem = "it names all the ranks: leave out --world, --peers and --browser"
    else:
        return names
    raise typer.BadParameter(problem, param_hint="--devices")


def _are_cards(names: list[str]) -> bool:
    return all(device_traits(name).gpu_collectives for name in names)


def _findings(join: AllReduceBench, product: MatmulCheck) -> dict[str, Any]:
    verdict = {"passed": join.passed and product.passed, "us_per_join": join.us_per_join}
    return verdict | {"join": dataclasses.asdict(join), "product": dataclasses.asdict(product)}


def _print(report: dict[str, Any]) -> None:
    join, product = report["join"], report["product"]
    wrong = ", ".join(map(str, join["wrong_ranks"]))
    excess = "" if product["within_tolerance"] else ", which is too far"
    output.print_facts(
        {
            "Join": f"{duration(report['us_per_join'] * 1e-6)} for {format_bytes(4 * report['width'])} among "
            f"{counted(report['world'], 'rank')}, through {join['through']}, "
            f"as the mean of {report['repetitions']:,}",
            "Sums": f"differ from the host's on rank {wrong}" if wrong else "equal the host's on every rank",
            "Product": f"the ranks {'are identical' if product['ranks_identical'] else 'differ'}, "
            f"{product['error']:.1e} from the unsplit product{excess}, "
            f"with {'the same' if product['same_argmax'] else 'another'} argmax",
            "Passed": "yes" if report["passed"] else "no",
        }
    )
