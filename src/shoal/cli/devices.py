"""`shoal devices`."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from shoal import backends, progress
from shoal.backends.base import Device
from shoal.cli import options, output
from shoal.cli.formatting import counted
from shoal.errors import ShoalError
from shoal.runtime import op_table
from shoal.system import usable_cores

_MOST_FAILURES_SHOWN = 20

Check = Annotated[
    bool, typer.Option("--check", help="Run every op on each available device, against the reference.")
]
AllDtypes = Annotated[bool, typer.Option("--all-dtypes", help="Check each op in all its dtypes, not in two.")]
Only = Annotated[str | None, typer.Option(metavar="NAME", show_default="all", help="Just this device.")]


def devices(
    check: Check = False, all_dtypes: AllDtypes = False, device: Only = None, as_json: options.Json = False
) -> None:
    """List the devices, best first, or check their answers."""
    found = backends.devices() if device is None else [backends.find_device(device)]
    distinct = [x for x in found if x.available and (device or not x.alias_of)]
    checked = [x for x in distinct if not backends.device_traits(x.name).is_reference]
    checks = [_check(x, all_dtypes) for x in checked] if check or all_dtypes else []
    if as_json:
        listed = {"devices": list(map(dataclasses.asdict, found))}
        output.print_json(listed | ({"checks": checks} if check or all_dtypes else {}))
    else:
        output.print_table(["Device", "Available", "Description"], map(_row, found), gap=False)
        _print_checks(checks)
    if wrong := [f"{x['device']} in {counted(x['failed'], 'case')}" for x in checks if x["failed"]]:
        raise ShoalError(f"answers differ from the reference on {', '.join(wrong)}")


def _row(device: Device) -> list[str]:
    notes = [
        device.description,
        f"the same as {device.alias_of}" if device.alias_of else "",
        f"no {', '.join(device.lacks)}" if device.lacks else "",
        f"its libraries: {device.install}"
        if device.install and device.install not in device.description
        else "",
    ]
    available = "no" if not device.available else "yes, in software" if device.software else "yes"
    return [device.name, available, "; ".join(filter(None, notes))]


def _check(device: Device, all_dtypes: bool) -> dict[str, Any]:
    backend, cases = backends.open_backend(device.name, usable_cores()), op_table.cases()
    outcomes = []
    with progress.task(f"Checking {device.name}", len(cases), "samples") as advance:
        for case in cases:
            outcomes += op_table.check(backend, case, case.sample.dtypes if all_dtypes else case.few_dtypes)
            advance(1)
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    return {
        "device": device.name,
        "passed": verdicts["passed"],
        "failed": verdicts["failed"],
        "lacking": verdicts["lacking"],
        "lacks": device.lacks,
        "failures": [
            {"case": x.case, "dtype": x.dtype, "problem": x.problem}
            for x in outcomes
            if x.verdict == "failed"
        ],
    }


def _print_checks(checks: Sequence[Mapping[str, Any]]) -> None:
    def skipped(check: Mapping[str, Any]) -> str:
        return f"{check['lacking']}, for want of {', '.join(check['lacks'])}" if check["lacking"] else "0"

    output.print_table(
        ["Device", ">Passed", ">Failed", "Not run"],
        ([x["device"], str(x["passed"]), str(x["failed"]), skipped(x)] for x in checks),
    )
    output.print_table(
        ["Device", "Case", "Dtype", "Problem"],
        (
            [x["device"], *failure.values()]
            for x in checks
            for failure in x["failures"][:_MOST_FAILURES_SHOWN]
        ),
    )
