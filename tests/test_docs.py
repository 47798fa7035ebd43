"""The docs' examples run, the links, paths and flags in them exist, and they mention every public name."""

import importlib
import itertools
import re
import shlex
import subprocess
import sys

import pytest
from public_api import DOC_PAGES, PUBLIC_MODULES, ROOT, command_lines

DOWNLOADS = re.compile("hf://|HuggingFaceTB")


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_as_script(examples, folder):
    """Run a page's examples in order in a new process, since some register ops and converters."""
    script = folder / "example.py"
    script.write_text("\n".join(examples))
    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def anchors(page):
    """The fragments that GitHub derives from a page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_each([page for page in DOC_PAGES if code_blocks(page)])
def test_examples_run(page, tmp_path):
    """From a page's first example that downloads a model, the examples only have to parse here."""
    examples = code_blocks(page)
    compile("\n".join(examples), page.name, "exec")
    run_as_script(itertools.takewhile(lambda example: not DOWNLOADS.search(example), examples), tmp_path)


@pytest.mark.real_model
@for_each([page for page in DOC_PAGES if any(map(DOWNLOADS.search, code_blocks(page)))])
def test_examples_that_download_a_model_run(page, tmp_path):
    run_as_script(code_blocks(page), tmp_path)


@for_each(DOC_PAGES)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r'(?:\]\(|src=")([^)":]+)[)"]', page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@for_each(DOC_PAGES)
def test_source_paths_exist(page):
    """A path in backquotes is relative to the repository or to the package."""
    for path in re.findall(r"`((?:\w+/)+\w+(?:\.py|/))`", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "src/shoal" / path).exists(), path


def test_shell_examples_use_real_commands_and_flags():
    commands = {line.partition(" -")[0]: line.split() for line in command_lines()}
    scripts = "".join(block for page in DOC_PAGES for block in code_blocks(page, "sh"))
    for command, arguments in re.findall(r"(?<!\S)(shoal (?:mesh )?[a-z]+)(.*)", scripts):
        flags = {word for word in shlex.split(arguments, comments=True) if word.startswith("-")}
        assert flags <= set(commands[command]), command + arguments


def test_every_public_name_is_in_the_reference():
    reference = "".join(page.read_text() for page in DOC_PAGES if page.parent.name == "reference")
    names = [name for module in PUBLIC_MODULES for name in importlib.import_module(module).__all__]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", reference)] == []
