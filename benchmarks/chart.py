"""Draws the headline speedups as a bar chart. Running one suite updates its bars and keeps the others."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks.report import Metric, Table
from shoal.system import atomic_path

_BAR_COLOR, _TEXT_COLOR = "#1f77b4", "#7d8590"
"""The chart's colors. The grey of the text is legible on both light and dark pages."""


def headlines(table: Table) -> dict[str, float]:
    cells = (cell for row in table.rows for cell in row.values())
    return {cell.headline: cell.value for cell in cells if isinstance(cell, Metric) and cell.headline}


def update(
    path: Path, suite: str, measured: Mapping[str, float], order: Iterable[str], *, is_partial: bool = False
) -> None:
    """Replace a suite's bars, or if only a part of the suite ran, those that it measured."""
    record = path.with_suffix(".json")
    known = json.loads(record.read_text()) if record.exists() else {}
    known[suite] = {**(known.get(suite, {}) if is_partial else {}), **measured}
    if ratios := {label: ratio for name in order for label, ratio in known.get(name, {}).items()}:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(record) as scratch:
            scratch.write_text(json.dumps(known, indent=1) + "\n")
        _draw(path, ratios)


def _draw(path: Path, ratios: Mapping[str, float]) -> None:
    import matplotlib
    import matplotlib.figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "text.color": _TEXT_COLOR})
    figure = matplotlib.figure.Figure(figsize=(8.5, 0.7 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), list(ratios.values()), height=0.65, color=_BAR_COLOR)
    axes.bar_label(bars, fmt="%.2fx", padding=4)
    axes.axvline(1, color=_TEXT_COLOR, linestyle="dashed", linewidth=1)
    axes.set_xticks([1], ["baseline"])
    axes.tick_params(length=0, labelcolor=_TEXT_COLOR)
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    with atomic_path(path) as scratch:
        metadata = {"Date": None} if path.suffix == ".svg" else None
        figure.savefig(scratch, format=path.suffix[1:], transparent=True, metadata=metadata)
