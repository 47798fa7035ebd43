"""The public surface as lines of text: a signature, a name, or a command with its flags.

A name may go on into what a user receives, where `[]` stands for any item of a list or dict:
`shoal.mesh.Pipeline.placement[].rank`.
"""

import importlib
import inspect
import re
from pathlib import Path

import typer.main

import shoal as sh
from shoal import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PUBLIC_MODULES = [
    "shoal",
    "shoal.ops",
    "shoal.train",
    "shoal.models",
    "shoal.llm",
    "shoal.mesh",
    "shoal.onnx_backend",
]
RECEIVED = {
    "shoal.Program",
    "shoal.llm.Model",
    "shoal.mesh.Mesh",
    "shoal.mesh.Pipeline",
    "shoal.mesh.ProcessGroup",
}
"""Classes whose instances users receive and never construct, so their constructors are not public."""


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return re.sub(" at 0x[0-9a-f]+", "", f"{name}{inspect.Signature(plain)}")


def command_lines(name="shoal", command=None):
    command = command or typer.main.get_command(cli._app())
    yield " ".join([name, *sorted(flag for option in command.params for flag in option.opts)])
    for word, below in getattr(command, "commands", {}).items():
        yield from command_lines(f"{name} {word}", below)


def exported_lines():
    """A line for each name in a public module's `__all__`."""
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            called = callable(item) and path not in RECEIVED and item not in (sh.ShoalError, sh.Value)
            yield signature(path, item) if called else path
