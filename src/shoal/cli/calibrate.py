"""`shoal calibrate`."""

from typing import Annotated

import typer

from shoal import backends
from shoal.backends.base import Device
from shoal.cli import options, output
from shoal.cli.formatting import duration, figure
from shoal.session import Session
from shoal.system import format_bytes
from shoal.system.cores import is_overloaded

Wanted = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", show_default="all that auto may use", help="One of those that 'shoal devices' lists."
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Measure again, even where there are saved figures.")]


def calibrate(
    device: Wanted = None,
    threads: options.Threads = None,
    force: Force = False,
    as_json: options.Json = False,
) -> None:
    """Measure this machine's devices, and save their figures for the planner."""
    from shoal.plan import calibration_folder
    from shoal.plan.cost import calibration, calibration_cache
    from shoal.plan.cost.cluster_file import describe

    machines, cached, was_busy = [], [], is_overloaded()
    for name in [x.name for x in real_devices()] if device in (None, "auto") else [str(device)]:
        session = Session(name, threads)
        saved = None if force else calibration_cache.find(session.backend.device(), session.threads)
        machines.append(saved or calibration.calibrate(session))
        cached += [session.device] if saved else []
        if not calibration_cache.find(session.backend.device(), session.threads):
            typer.echo(
                f"warning: the figures of {session.device} cannot be saved in {calibration_folder()}",
                err=True,
            )
    if len(cached) < len(machines) and was_busy:
        typer.echo(
            "warning: other work kept this machine busy: run it again with --force when idle", err=True
        )
    if as_json:
        output.print_json({"devices": list(map(describe, machines)), "cached": cached})
        return
    rows = (
        [
            x.name,
            str(x.threads),
            figure(x.gflops),
            figure(x.gigabytes_per_second),
            duration(x.dispatch_seconds),
            duration(x.round_trip_seconds),
            format_bytes(memory),
            "saved earlier (--force measures again)" if x.name in cached else "measured now",
        ]
        for x, memory in ((machine.device, machine.memory) for machine in machines)
    )
    headings = ["Device", ">Threads", ">GFLOP/s", ">GB/s", ">Dispatch", ">Round trip", ">Memory", "Figures"]
    output.print_table(headings, rows, gap=False)


def real_devices() -> list[Device]:
    """The hardware that is there, each once, with the CPU first."""
    found = [x for x in backends.devices() if x.available and not x.software and not x.alias_of]
    found.sort(key=lambda device: not backends.device_traits(device.name).is_host)
    return found or [backends.find_device("reference")]
