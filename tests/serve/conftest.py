"""Fixtures that serve a tiny random model on loopback. tests/live_server.py has what they return."""

import contextlib

import pytest
import tiny_language_models as tiny
from live_server import live_server

CONTEXT = 1024


@pytest.fixture(scope="session")
def module():
    """The model as transformers runs it, which is the oracle."""
    return tiny.make_module(max_position_embeddings=CONTEXT)


@pytest.fixture(scope="session")
def model_folder(module, tmp_path_factory):
    return tiny.save_folder(module, tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def server(model_folder):
    """A server that the tests share. It needs no key, and decodes greedily by default."""
    with live_server(model_folder) as running:
        yield running


@pytest.fixture
def start_server(model_folder):
    """A function that starts a server for this test alone. It takes the arguments of `live_server`."""
    with contextlib.ExitStack() as stack:
        yield lambda model=model_folder, **options: stack.enter_context(live_server(model, **options))
