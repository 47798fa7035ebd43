"""The public API must match its checked-in snapshot, and stay backward compatible with every release."""

import ast
import importlib
import os
import re
from pathlib import Path

import numpy as np
import pytest
import tiny_language_models as tiny
from public_api import NO_PUBLIC_CONSTRUCTOR, PUBLIC_MODULES, command_lines, exported_lines, signature

import shoal as sh
from shoal import llm, mesh, train

SNAPSHOT = Path(__file__).with_name("public_surface.txt")
RELEASED = sorted(Path(__file__).parent.glob("released/*/public_surface.txt"))


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    """Create an instance of each public class that has instance attributes, so that they can be looked up."""
    graph = sh.Graph()
    graph.set_outputs((graph.input("x", ("n", 2)) * graph.param("w", 2, value=[1, 2])).mean())
    session, folder = sh.Session("reference"), tmp_path_factory.mktemp("model")
    with mesh.connect(1, device="cpu") as ranks, mesh.process_group(1) as group:
        yield {
            "shoal.Graph": graph,
            "shoal.Program": session.compile(graph),
            "shoal.devices": sh.devices(),
            "shoal.llm.Model": llm.load(tiny.save_folder(tiny.make_module(), folder), "reference"),
            "shoal.mesh.Mesh": ranks,
            "shoal.mesh.ProcessGroup": group,
            "shoal.mesh.TrainingReport": ranks.train(mesh.Job(graph, train.SGD(1), {"x": np.eye(2)}, 2, 1)),
            "shoal.mesh.Pipeline": ranks.compile(graph, {"n": 1}, placement="0"),
            "shoal.train.Trainer": train.Trainer(graph, train.SGD(1), session=session),
        }


def look_up(path, instances):
    module = max((name for name in PUBLIC_MODULES if f"{path}.".startswith(f"{name}.")), key=len)
    item, steps = importlib.import_module(module), re.findall(r"\w+|\[\]", path.removeprefix(module))
    assert not steps or steps[0] in item.__all__, f"{module} does not export {steps[0]}"
    if steps[1:] and (owner := f"{module}.{steps[0]}") in instances:
        item, steps = instances[owner], steps[1:]
    for step in steps:
        if step == "[]":
            item = next(iter(item.values() if isinstance(item, dict) else item))
        else:
            item = getattr(item, step)
    return item


def current_line(line, instances):
    """Look up a line of an API snapshot in the current code, and return it with its current signature."""
    path, has_signature, _ = line.partition("(")
    item = look_up(path, {} if has_signature else instances)
    return signature(path, item) if has_signature else path


def parameters(line):
    """Parse a signature into positional and keyword-only parameters with their defaults, and its varargs."""
    arguments = ast.parse(f"def f({re.sub('<.*?>', '...', line.partition('(')[2])}: pass").body[0].args
    names = ["/"] * len(arguments.posonlyargs) + [arg.arg for arg in arguments.args]
    defaults = [None] * (len(names) - len(arguments.defaults)) + [ast.unparse(x) for x in arguments.defaults]
    keywords = {arg.arg: x and ast.unparse(x) for arg, x in zip(arguments.kwonlyargs, arguments.kw_defaults)}
    return (
        list(zip(names, defaults)),
        keywords,
        {star for star in ("vararg", "kwarg") if getattr(arguments, star)},
    )


def is_backward_compatible(new, old):
    """Return whether a signature differs from an older one only by added optional parameters or defaults."""
    (positional, keywords, stars), (old_positional, old_keywords, old_stars) = map(parameters, (new, old))
    added = dict(positional[len(old_positional) :]) | keywords
    return (
        [name for name, _ in positional[: len(old_positional)]] == [name for name, _ in old_positional]
        and all(was in (None, now) for (_, was), (_, now) in zip(old_positional, positional))
        and all(name in added and was in (None, added[name]) for name, was in old_keywords.items())
        and all(default or name in old_keywords for name, default in added.items())
        and (stars >= old_stars and not ("vararg" in old_stars and positional[len(old_positional) :]))
    )


def test_the_snapshot_is_current(instances):
    """Compare the public API with public_surface.txt, which `SHOAL_UPDATE_SURFACE=1` rewrites.

    To make a member of a class public, add its line to that file by hand.
    """
    exported = {*exported_lines(), *command_lines()}
    names = {line.partition("(")[0] for line in exported}
    listed = [line for line in SNAPSHOT.read_text().splitlines() if line.startswith("shoal.")]
    members = {current_line(line, instances) for line in listed if line.partition("(")[0] not in names}
    surface = "\n".join(sorted(exported | members)) + "\n"
    if os.environ.get("SHOAL_UPDATE_SURFACE"):
        SNAPSHOT.write_text(surface)
    assert surface == SNAPSHOT.read_text()


@pytest.mark.parametrize("release", RELEASED, ids=lambda path: path.parent.name)
def test_the_api_of_every_release_is_still_supported(release, instances):
    commands = {line.partition(" -")[0]: set(line.split()) for line in command_lines()}

    def offered(line):
        if not line.startswith("shoal."):
            return set(line.split()) <= commands.get(line.partition(" -")[0], set())
        now = current_line(line, instances)
        return (
            now == line
            or line.partition("(")[0] in NO_PUBLIC_CONSTRUCTOR
            or is_backward_compatible(now, line)
        )

    assert [line for line in release.read_text().splitlines() if not offered(line)] == []


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("f(a, b=1, c=2, *, k=None, more=0)", True),
        ("f(a=0, b=1, k=None, **options)", True),
        ("f(a, b=1, *, k=None, needed)", False),
        ("f(a, b=2, *, k=None)", False),
        ("f(a, b, *, k=None)", False),
        ("f(renamed, b=1, *, k=None)", False),
        ("f(a, /, b=1, *, k=None)", False),
        ("f(a, *, b=1, k=None)", False),
        ("f(a, b=1)", False),
    ],
)
def test_which_changes_of_a_signature_keep_its_callers_working(new, compatible):
    assert is_backward_compatible(new, "f(a, b=1, *, k=None)") is compatible
