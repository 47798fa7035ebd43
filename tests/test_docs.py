"""The docs' examples run, their links lead somewhere, and they mention every public name."""

import importlib
import re

import pytest
from surface import PAGES, PUBLIC_MODULES

DOWNLOADS = re.compile("hf://|HuggingFaceTB")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """Those that fetch a model only have to parse here."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page):
        code = compile(example, page.name, "exec")
        if not DOWNLOADS.search(example):
            exec(code, names)


@pytest.mark.real_model
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(map(DOWNLOADS.search, examples(page)))], ids=lambda page: page.name
)
def test_examples_that_fetch_a_model_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_every_public_name_is_in_the_docs():
    manual = "".join(page.read_text() for page in PAGES)
    names = [name for module in PUBLIC_MODULES for name in importlib.import_module(module).__all__]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", manual)] == []
