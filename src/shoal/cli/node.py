"""`shoal node`."""

from typing import Annotated

import typer

from shoal.cli import mesh_options, options
from shoal.formats import load
from shoal.session import Session
from shoal.terminal import deduplicated, say

Rank = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="The rank to take. With a peer for each rank it is needed."),
]
Share = Annotated[
    list[str] | None,
    typer.Option(metavar="FOLDER", help="Let coordinators name weights and data in it. It may be repeated."),
]
FixedStage = Annotated[
    str | None, typer.Option("--stage", metavar="FILE", help="Serve only this stage, and never train.")
]
Name = Annotated[
    str | None,
    typer.Option(metavar="TEXT", show_default="the host's", help="The name in reports and errors."),
]
Once = Annotated[bool, typer.Option("--once", help="Serve one coordinator, and exit.")]


def node(
    peers: mesh_options.Peers = None,
    token: mesh_options.Token = None,
    rank: Rank = None,
    listen: mesh_options.Listen = None,
    share: Share = None,
    stage: FixedStage = None,
    name: Name = None,
    once: Once = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Lend this machine to a coordinator, and then to the next."""
    from shoal.mesh.bootstrap import init_group, launch
    from shoal.mesh.control.node_resources import NodeResources
    from shoal.mesh.node import serve, serve_for_ever
    from shoal.mesh.transport import addresses, auth

    launch.exit_with_parent()
    with mesh_options.usage():
        listed, secret = addresses.parse_peers(peers), auth.required_token(token)
        guest = init_group.Guest(listed, rank, listen, secret, name or init_group.own_name(), say)
    equipment = NodeResources(Session(device, threads), share or (), load(stage) if stage else None)
    say(f"Looking for a coordinator {f'at {listed[0]}' if listed else 'on this network'}")
    if once:
        guest.say = deduplicated(say)
        serve(guest.join(mesh_options.WAIT_SECONDS), equipment, say)
    else:
        serve_for_ever(guest, equipment)
