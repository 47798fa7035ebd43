"""The `shoal mesh bench` command, which times the tensor-parallel all-reduce and checks its results."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.backends import device_traits
from shoal.cli import mesh_options, output
from shoal.cli.formatting import duration, pluralize
from shoal.cli.local_mesh_options import SelfTestOptions
from shoal.errors import ShoalError
from shoal.system import format_bytes

if TYPE_CHECKING:
    from shoal.mesh.diagnostics.all_reduce_bench import AllReduceBench, MatmulCheck

Width = Annotated[int, typer.Option(min=1, max=1 << 24, metavar="N", help="Float32 values per all-reduce.")]
Repetitions = Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="All-reduces to time.")]
Devices = Annotated[
    str | None, typer.Option(metavar="LIST", help="Use these local devices as ranks, such as cuda:0,cuda:1.")
]

_MAX_DEVICES = 64


def bench(
    width: Width = 4096,
    repetitions: Repetitions = 1000,
    devices: Devices = None,
    *,
    test: SelfTestOptions,
    mesh_args: mesh_options.MeshOptions,
) -> None:
    """Time the all-reduce of tensor parallelism, and check that it is exact."""
    from shoal.mesh.diagnostics.all_reduce_bench import bench_all_reduce, check_matmul, require_bench_memory
    from shoal.mesh.diagnostics.gpu_all_reduce_bench import bench_gpus

    gpus: list[str] = []
    if devices is not None:
        names = _device_names(devices, mesh_args)
        mesh_args, gpus = mesh_args._replace(world=len(names)), names if _are_gpus(names) else []
        test = test._replace(self_test=True, device=names[0])
    mesh_args = mesh_args._replace(engine=None) if gpus else mesh_args.validated()
    report: dict[str, Any] = {"passed": False, "us_per_join": None, "width": width}
    report |= {"repetitions": repetitions, "engine": mesh_args.engine, "world": mesh_args.world}
    command = ["bench", f"--width={width}", f"--repetitions={repetitions}"]
    with contextlib.ExitStack() as stack:
        try:
            if gpus:
                report |= _results(*bench_gpus(gpus, width, repetitions))
            else:
                require_bench_memory(mesh_args.world or 2, width)
                mesh = stack.enter_context(test.connect(mesh_args, command))
                report["world"] = mesh.world
                report |= _results(bench_all_reduce(mesh, width, repetitions), check_matmul(mesh))
        except ShoalError as error:
            if test.as_json:
                output.print_json(report | {"error": str(error)})
            raise
        (output.print_json if test.as_json else _print)(report)
    if not report["passed"]:
        raise ShoalError("the ranks computed wrong results")


def _device_names(text: str, mesh_args: mesh_options.MeshOptions) -> list[str]:
    """Parse `--devices`. GPUs all run in this process, and any other device gets one process per mention."""
    names = [name.strip() for name in text.split(",")]
    if not all(names) or not 2 <= len(names) <= _MAX_DEVICES:
        problem = f"name from 2 to {_MAX_DEVICES} devices, separated by commas"
    elif not _are_gpus(names) and len(set(names)) > 1:
        problem = "name only GPUs, or else the same device several times"
    elif mesh_args.world not in (None, len(names)) or mesh_args.peers or mesh_args.browser:
        problem = "it names all the ranks: leave out --world, --peers and --browser"
    else:
        return names
    raise typer.BadParameter(problem, param_hint="--devices")


def _are_gpus(names: list[str]) -> bool:
    return all(device_traits(name).gpu_collectives for name in names)


def _results(all_reduce: AllReduceBench, matmul: MatmulCheck) -> dict[str, Any]:
    summary = {"passed": all_reduce.passed and matmul.passed, "us_per_join": all_reduce.us_per_join}
    return summary | {"join": dataclasses.asdict(all_reduce), "product": dataclasses.asdict(matmul)}


def _print(report: dict[str, Any]) -> None:
    all_reduce, matmul = report["join"], report["product"]
    wrong = ", ".join(map(str, all_reduce["wrong_ranks"]))
    excess = "" if matmul["within_tolerance"] else ", which is too far"
    output.print_fields(
        {
            "All-reduce": f"{duration(report['us_per_join'] * 1e-6)} for {format_bytes(4 * report['width'])} "
            f"among {pluralize(report['world'], 'rank')}, through {all_reduce['through']}, "
            f"as the mean of {report['repetitions']:,}",
            "Sums": f"differ from NumPy's on rank {wrong}" if wrong else "equal NumPy's on every rank",
            "Matmul": f"the ranks {'are identical' if matmul['ranks_identical'] else 'differ'}, "
            f"{matmul['error']:.1e} from the unsharded matmul{excess}, "
            f"with {'the same' if matmul['same_argmax'] else 'a different'} argmax",
            "Passed": "yes" if report["passed"] else "no",
        }
    )
