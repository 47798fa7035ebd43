"""What the commands that run a model on a mesh share: overriding the planner, and saying what it chose."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from shoal.cli import mesh_options
from shoal.terminal import say


def _known_placement(text: str | None) -> str | None:
    if text is not None:
        from shoal.plan.placement import check_request

        with mesh_options.usage():
            check_request("latency", text)
    return text


Placement = Annotated[
    str | None,
    typer.Option(
        metavar="HOW",
        callback=_known_placement,
        show_default="auto, or pipeline with --browser",
        rich_help_panel="Across machines",
        help="auto, single, pipeline, tensor, mix, or ranks such as 0+1,2.",
    ),
]


def chosen(placement: str | None, asked: mesh_options.MeshOptions) -> str:
    """A person who joins a tab wants it to take part, whether or not that pays."""
    if placement not in (None, "auto", "single") and not asked.wanted:
        raise typer.BadParameter("it shares the work among ranks: add --world", param_hint="--placement")
    if placement and asked.wanted and (world := asked.checked().world):
        from shoal.plan.placement import STRATEGIES, parse_layout

        teams = [] if placement in ("auto", *STRATEGIES) else parse_layout(placement)
        if (last := max((rank for team in teams for rank in team.ranks), default=0)) >= world:
            problem = f"it names rank {last}, and the last of a world of {world} is {world - 1}"
            raise typer.BadParameter(problem, param_hint="--placement")
    return placement or ("pipeline" if asked.browser else "auto")


def announce(program: object) -> None:
    if plan := getattr(program, "plan", None):
        say(f"Placement: {plan.chosen.strategy}, {plan.chosen.layout}. {plan.reason}")


def report(program: object) -> dict[str, Any]:
    """Where the work is, and why. It is empty for a program on one machine."""
    stages, plan = getattr(program, "placement", None), getattr(program, "plan", None)
    where = {"stages": [each._asdict() for each in stages]} if stages else {}
    return where | ({"plan": plan.report()} if plan else {})
