"""Tests of the `shoal` command as a process: terminals, pipes and signals."""

import contextlib
import json
import os
import pty
import signal
import subprocess

import pytest
from mesh_processes import SHOAL, imported_modules

import shoal as sh
from shoal import ops

SHOW_CURSOR = b"\x1b[?25h"


@pytest.fixture
def model(tmp_path):
    g = sh.Graph()
    g.set_outputs(y=ops.exp(g.input("x", ("n",))))
    sh.save(g, tmp_path / "a modèl.shoal")
    return str(tmp_path / "a modèl.shoal")


@contextlib.contextmanager
def run_with_tty_stderr(*arguments):
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "TTY_INTERACTIVE": "1"}
    with subprocess.Popen(
        [*SHOAL, *arguments],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    ) as process:
        os.close(terminal)
        try:
            yield process, screen
        finally:
            process.kill()
            os.close(screen)


def read(screen, until=None):
    shown = b""
    with contextlib.suppress(OSError):  # Linux raises EIO once the other end of the pty has closed
        while not (until and until in shown) and (more := os.read(screen, 4096)):
            shown += more
    return shown


def test_progress_is_drawn_at_a_terminal_and_leaves_the_json_alone(model):
    with run_with_tty_stderr("run", model, "--json") as (process, screen):
        assert b"Compiling" in read(screen)
        assert json.load(process.stdout)["outputs"]["y"]["shape"] == [16]
        assert process.wait() == 0


def test_ctrl_c_ends_it_quietly(model):
    with run_with_tty_stderr("bench", model, "--runs", "1000000000") as (process, screen):
        shown = read(screen, until=SHOW_CURSOR)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in shown + read(screen)
        assert process.wait() == 130


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_ends_it_quietly(model, options):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*SHOAL, "run", model, *options], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


def test_json_imports_nothing_heavy(model):
    imported = imported_modules("run", model, "--json")
    assert "numpy" in imported and imported.isdisjoint({"rich", "onnx", "ml_dtypes", "huggingface_hub"})


def test_a_stream_that_cannot_encode_a_name(model):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"mod\xe8l" in subprocess.check_output([*SHOAL, "inspect", model], env=environment)
