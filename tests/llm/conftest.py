"""Fixtures for the tests of `shoal.llm`: a tiny transformers model, its saved folder, and that loaded."""

import shutil

import pytest
import tiny_language_models as tiny

from shoal import llm


@pytest.fixture(scope="session")
def module():
    return tiny.make_module()


@pytest.fixture(scope="session")
def saved(module, tmp_path_factory):
    return tiny.save_folder(module, tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(saved, tmp_path):
    """A copy of the saved model's folder, which a test may modify or damage."""
    return shutil.copytree(saved, tmp_path / "modèle one")


@pytest.fixture
def model(saved):
    return llm.load(saved, "reference")
