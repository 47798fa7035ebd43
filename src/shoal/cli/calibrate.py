"""The `shoal calibrate` command, which benchmarks this machine's devices for the planner's cost model."""

from typing import Annotated

import typer

from shoal import backends
from shoal.backends.base import Device
from shoal.cli import options, output
from shoal.cli.formatting import duration, format_number
from shoal.session import Session
from shoal.system import format_bytes
from shoal.system.cores import is_overloaded
from shoal.terminal import log

DeviceName = Annotated[
    str | None,
    typer.Option(metavar="NAME", show_default="all that auto may use", help="A device from 'shoal devices'."),
]
Force = Annotated[bool, typer.Option("--force", help="Measure again, even if a calibration is saved.")]


def calibrate(
    device: DeviceName = None,
    threads: options.Threads = None,
    force: Force = False,
    as_json: options.Json = False,
) -> None:
    """Benchmark this machine's devices, and save their hardware profiles for the planner."""
    from shoal.plan import calibration_folder
    from shoal.plan.cost import calibration, calibration_cache
    from shoal.plan.cost.cluster_file import describe

    machines, cached, was_busy = [], [], is_overloaded()
    for name in [x.name for x in hardware_devices()] if device in (None, "auto") else [str(device)]:
        session = Session(name, threads)
        cache_key = session.backend.device(), session.threads
        saved = None if force else calibration_cache.find(*cache_key)
        machines.append(saved or calibration.calibrate(session))
        cached += [session.device] if saved else []
        if not calibration_cache.find(*cache_key):
            log(f"warning: the calibration of {session.device} cannot be saved in {calibration_folder()}")
    if len(cached) < len(machines) and was_busy:
        log("warning: other work kept this machine busy: run it again with --force when idle")
    if as_json:
        output.print_json({"devices": list(map(describe, machines)), "cached": cached})
        return
    rows = (
        [
            x.name,
            x.threads,
            format_number(x.gflops),
            format_number(x.gigabytes_per_second),
            duration(x.dispatch_seconds),
            duration(x.round_trip_seconds),
            format_bytes(memory),
            "saved earlier (--force measures again)" if x.name in cached else "measured now",
        ]
        for x, memory in ((machine.device, machine.memory) for machine in machines)
    )
    headings = ["Device", ">Threads", ">GFLOP/s", ">GB/s", ">Dispatch", ">Round trip", ">Memory", "Profile"]
    output.print_table(headings, rows, gap=False)


def hardware_devices() -> list[Device]:
    """Return the available hardware devices, CPU first, without aliases and software emulators."""
    devices = [x for x in backends.devices() if x.available and not x.software and not x.alias_of]
    devices.sort(key=lambda device: not backends.device_traits(device.name).is_host)
    return devices or [backends.find_device("reference")]
