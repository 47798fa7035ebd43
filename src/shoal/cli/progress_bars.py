"""Drawing the library's progress reports as `rich` progress bars on standard error."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator

from shoal import progress
from shoal.terminal import escape


def show_at_terminal() -> contextlib.AbstractContextManager[None]:
    """Draw progress bars for the tasks within this block, if standard error is a terminal."""
    return progress.use_display(_bar) if sys.stderr and sys.stderr.isatty() else contextlib.nullcontext()


@contextlib.contextmanager
def _bar(label: str, total: float | None, unit: str) -> Iterator[progress.Advance]:
    from rich import progress as bars
    from rich.console import Console

    amount = (
        [bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn()]
        if unit == "B"
        else [bars.MofNCompleteColumn(), bars.TextColumn(unit)]
    )
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        *amount,
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(escape(label[:1].upper() + label[1:]), total=total)
        yield functools.partial(bar.advance, task)
