"""Fixtures that run the `shoal` command, in this process or as a child."""

import json

import mesh_processes
import pytest

from shoal.cli import main

start = mesh_processes.start


@pytest.fixture
def cli(capsys):
    """A function that runs the command in this process, checks its exit status, and returns (out, err)."""

    def run(arguments, status=0):
        with pytest.raises(SystemExit) as exited:
            main(list(map(str, arguments)))
        streams = capsys.readouterr()
        assert exited.value.code == status, streams.err
        return streams

    return run


@pytest.fixture
def shoal(cli):
    """A function that runs a command line, and returns its text or JSON, or its error if it must fail.

    The other stream must be empty, unless `may_warn` is set.
    """

    def run(line, status=0, may_warn=False):
        out, err = cli(line.split(), status)
        assert may_warn or not (out if status else err)
        return err if status else json.loads(out, parse_constant=pytest.fail) if "--json" in line else out

    return run
