"""The headline ratios as a bar chart. A suite that runs alone replaces its own bars, and keeps the others."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks.report import Figure, Table
from shoal.system import atomic_path

_BAR, _INK = "#1f77b4", "#7d8590"
"""The grey can be read on a light page and on a dark one."""


def headlines(table: Table) -> dict[str, float]:
    cells = (cell for row in table.rows for cell in row.values())
    return {cell.headline: cell.value for cell in cells if isinstance(cell, Figure) and cell.headline}


def update(path: Path, suite: str, measured: Mapping[str, float], order: Iterable[str]) -> None:
    record = path.with_suffix(".json")
    known = (json.loads(record.read_text()) if record.exists() else {}) | {suite: dict(measured)}
    if ratios := {label: ratio for each in order for label, ratio in known.get(each, {}).items()}:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(record) as scratch:
            scratch.write_text(json.dumps(known, indent=1) + "\n")
        _draw(path, ratios)


def _draw(path: Path, ratios: Mapping[str, float]) -> None:
    import matplotlib
    import matplotlib.figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "text.color": _INK})
    figure = matplotlib.figure.Figure(figsize=(8.5, 0.7 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), list(ratios.values()), height=0.65, color=_BAR)
    axes.bar_label(bars, fmt="%.2fx", padding=4)
    axes.axvline(1, color=_INK, linestyle="dashed", linewidth=1)
    axes.set_xticks([1], ["the peer's speed"])
    axes.tick_params(length=0, labelcolor=_INK)
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    with atomic_path(path) as scratch:
        metadata = {"Date": None} if path.suffix == ".svg" else None
        figure.savefig(scratch, format=path.suffix[1:], transparent=True, metadata=metadata)
