"""The `--placement` option, which overrides the planner, and reporting the placement that was chosen."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from shoal.cli import mesh_options
from shoal.terminal import log

HELP = "auto, single, pipeline, tensor, mix, or ranks such as 0+1,2."


def check_placement(text: str | None) -> str | None:
    if text is not None:
        from shoal.plan.placement import check_request

        with mesh_options.as_usage_error():
            check_request("latency", text)
    return text


Placement = Annotated[
    str | None,
    typer.Option(
        metavar="HOW",
        callback=check_placement,
        show_default="auto, or pipeline with --browser in a fixed world",
        rich_help_panel="Across machines",
        help=HELP,
    ),
]


def resolve(placement: str | None, mesh_args: mesh_options.MeshOptions, *, is_elastic: bool = False) -> str:
    """Check `--placement` against the mesh options, and return it or its default.

    With `--browser` the default is `pipeline`, because a user who connects a tab wants it to take part even
    if that is slower. A server that nodes join at any time uses each only where it helps.
    """
    if placement not in (None, "auto", "single") and not mesh_args.enabled:
        raise typer.BadParameter("it divides the work among ranks: add --world", param_hint="--placement")
    if placement and mesh_args.enabled and not is_elastic and (world := mesh_args.validated().world):
        from shoal.plan.placement import STRATEGIES, parse_layout

        groups = [] if placement in ("auto", *STRATEGIES) else parse_layout(placement)
        if (last := max((rank for group in groups for rank in group.ranks), default=0)) >= world:
            problem = f"it names rank {last}, but a world of {world} ends at rank {world - 1}"
            raise typer.BadParameter(problem, param_hint="--placement")
    return placement or ("pipeline" if mesh_args.browser and not is_elastic else "auto")


def announce(program: object) -> None:
    """Log the planner's placement and its reason, if the program is a planned pipeline."""
    if plan := getattr(program, "plan", None):
        log(f"Placement: {plan.chosen.strategy}, {plan.chosen.layout}. {plan.reason}")


def report(program: object) -> dict[str, Any]:
    """Return the JSON report of a pipeline's stages and plan. It is empty for a program on one machine."""
    stages, plan = getattr(program, "placement", None), getattr(program, "plan", None)
    result = {"stages": [stage._asdict() for stage in stages]} if stages else {}
    return result | ({"plan": plan.report()} if plan else {})
