"""The `shoal` command. It exits with 0 on success, 1 on failure, 2 on wrong usage and 130 on Ctrl-C."""

import contextlib
import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from shoal.cli import (
    bench,
    calibrate,
    chat,
    compile,
    devices,
    generate,
    inspect,
    mesh_bench,
    mesh_check,
    node,
    options,
    plan,
    progress_bars,
    run,
)
from shoal.errors import ShoalError
from shoal.terminal import plain_lines

_DEBUG = "--debug"


def main(arguments: Sequence[str] | None = None) -> None:
    given = sys.argv[1:] if arguments is None else arguments
    end = given.index("--") if "--" in given else len(given)
    # The flag is taken out here so that it may stand anywhere among the options.
    words = [word for place, word in enumerate(given) if word != _DEBUG or place > end]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper):
        with contextlib.suppress(io.UnsupportedOperation):  # the caller has begun to read it
            sys.stdin.reconfigure(errors="surrogateescape")
    try:
        with progress_bars.at_a_terminal():
            typer.main.get_command(_app())(words, prog_name="shoal")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if _DEBUG in given[:end]:
            raise
        print(f"error: {plain_lines(_explanation(error))}", file=sys.stderr)
        sys.exit(1)


def _app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in (run.run, bench.bench, inspect.inspect, compile.compile, devices.devices):
        app.command()(options.ungrouped(command))
    for language_command in (generate.generate, chat.chat):
        app.command(rich_help_panel="Language models")(options.ungrouped(language_command))
    for planning_command in (calibrate.calibrate, plan.plan):
        app.command(rich_help_panel="Planning")(planning_command)
    app.command(rich_help_panel="Across machines")(node.node)
    meshes = typer.Typer(no_args_is_help=True, help="Examine a mesh of machines.")
    meshes.command()(options.ungrouped(mesh_check.check))
    meshes.command()(options.ungrouped(mesh_bench.bench))
    app.add_typer(meshes, name="mesh", rich_help_panel="Across machines")
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"shoal {version('shoal')}", flush=True)
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
    debug: Annotated[
        bool, typer.Option(_DEBUG, help="Show an error's traceback. It may follow the command too.")
    ] = False,
) -> None:
    """Compile ML models to native code, and run them."""


def _explanation(error: Exception) -> str:
    if isinstance(error, ShoalError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"{type(error).__name__}: {error}\nThis is a fault in Shoal. Add {_DEBUG} to see where it arose."
