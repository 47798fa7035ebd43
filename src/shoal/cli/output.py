"""Printing reports on standard output, as JSON or as tables. `rich` is imported only for tables."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.ir import Array
from shoal.session import Session
from shoal.terminal import escape, escape_lines

if TYPE_CHECKING:
    from rich.table import Table

NO_KERNEL_LIST = "control flow and the reference device have no fixed list of kernels"


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(_json_safe(report), allow_nan=False), flush=True)


def session_report(model: str, session: Session) -> dict[str, Any]:
    """Return the first keys of a JSON report: the model's name, and the device and threads that ran it."""
    return {"model": model, "device": session.device, "threads": session.threads}


def array_report(array: Array) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": array.shape}


def print_text(text: str) -> None:
    print(escape_lines(text), flush=True)


def print_fields(fields: Mapping[str, str]) -> None:
    """Print labels and their values in two columns, leaving out any empty value."""
    from rich.table import Column, Table

    table = Table.grid(Column(style="bold", overflow="fold"), Column(overflow="fold"), padding=(0, 2))
    for label, value in fields.items():
        if value:
            table.add_row(escape(label), escape(value))
    _render(table)


def print_table(headings: Sequence[str], rows: Iterable[Iterable[object]], *, gap: bool = True) -> None:
    """Print a table, unless it has no rows. A heading that begins with `>` marks a right-aligned column.

    `gap` puts a blank line before the table.
    """
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for position, heading in enumerate(headings):
        if heading.startswith(">"):
            table.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            table.add_column(heading, style="" if position else "cyan", overflow="fold")
    for row in rows:
        table.add_row(*(escape(str(cell)) for cell in row))
    if table.rows:
        if gap:
            print()
        _render(table)


def _render(table: Table) -> None:
    """Print a `rich` table without trailing spaces. Lines are wrapped only when the output is a terminal."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else 100_000
    console = Console(width=width, markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(map(str.rstrip, capture.get().splitlines())), flush=True)


def _json_safe(item: Any) -> Any:
    """Convert arrays to lists, and NaN and infinities, which JSON lacks, to strings.

    The strings are spelled so that Python's `float` and JavaScript's `Number` both parse them.
    """
    if isinstance(item, np.ndarray):
        return item.tolist() if np.isfinite(item).all() else _json_safe(item.tolist())
    if isinstance(item, Mapping):
        return {key: _json_safe(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_json_safe, item))
    return json.dumps(item) if isinstance(item, float) and not math.isfinite(item) else item
