"""Tests of `shoal chat` at a terminal, which is a real pseudo-terminal."""

import json
import os
import re
import shutil
import signal
import stat
import sys

import pexpect
import pytest
import tiny_language_models as tiny
from mesh_processes import TIMEOUT, wait_until

from shoal.cli import chat_editor
from shoal.terminal import escape

RECORDING_SHOAL = """
import dataclasses, json, os, signal, sys, threading, time
from shoal.cli import main
from shoal.llm.generator import TextGenerator
from shoal.llm.prompts import PromptEncoder
from shoal.llm.tokenizer.detokenizer import Detokenizer
from shoal.terminal import log

def spy(cls, name, before):
    method = getattr(cls, name)
    setattr(cls, name, lambda self, *args, **options: before(*args) or method(self, *args, **options))

def record(name, value):
    with open(name, "w") as file:
        json.dump(value, file)

def pause(_):
    while os.path.exists("pause"):
        print("(paused)", flush=True)
        time.sleep(0.05)

spy(PromptEncoder, "chat_prompt", lambda chat: record("messages", chat.messages))
spy(TextGenerator, "complete", lambda _, options: record("sampling", dataclasses.asdict(options.sampling)))
spy(Detokenizer, "feed", pause)
signal.signal(signal.SIGUSR1, lambda *_: threading.Thread(target=log, args=["A notice"]).start())
main()
"""
"""The command, which saves its last request in files, and holds a reply while the file `pause` exists.
SIGUSR1 makes another thread log a notice, as a mesh does."""

REASONING_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: <think>{% endif %}"
)
"""It opens the reasoning itself, so all that a random model writes is reasoning."""

UP, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x03", "\x04", "\x1b\r"
PROMPT = r"\x1b\[0;1m>"


def paste(text):
    """What a terminal sends for pasted text once a program has asked for bracketed paste."""
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


class Terminal:
    def __init__(self, model, folder, arguments, environment):
        self.folder = folder
        command = ["-c", RECORDING_SHOAL, "chat", str(model), "--device=reference", "-n", "3", *arguments]
        environment = os.environ | {"TERM": "xterm", "XDG_STATE_HOME": str(folder / "state")} | environment
        self.child = pexpect.spawn(
            sys.executable, command, TIMEOUT, cwd=folder, env=environment, encoding="utf-8"
        )
        self.child.delaybeforesend = None
        self.child.expect(PROMPT)
        self.greeting = self.child.before

    def type(self, keys, until):
        """Send keys, wait for a pattern and the next prompt, and return what came before the pattern."""
        self.child.send(keys)
        self.child.expect(until)
        shown = self.child.before
        self.child.expect(PROMPT)
        return shown

    def say(self, keys):
        """Send a message, and return the user's messages that the model got."""
        self.type(keys + "\r", "Generated: ")
        return [each["content"] for each in self.recorded("messages") if each["role"] == "user"]

    def recorded(self, name):
        return json.loads((self.folder / name).read_text())

    def leave(self, keys):
        self.child.send(keys)
        self.child.expect(pexpect.EOF)
        assert self.child.getecho()
        assert wait_until(lambda: not self.child.isalive()) and self.child.exitstatus == 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.save_folder(tiny.make_module(), tmp_path_factory.mktemp("chat"))
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.01, "top_k": 7}')
    return folder


@pytest.fixture
def start_chat(model, tmp_path):
    terminals = []

    def start(*arguments, model=model, **environment):
        terminals.append(Terminal(model, tmp_path, arguments, environment))
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.child.close(force=True)


def test_a_message_may_have_several_lines(start_chat):
    terminal = start_chat()
    assert terminal.say(paste("  the\n\n/exit\n\tdog é\n")) == ["  the\n\n/exit\n\tdog é"]
    assert terminal.say(f"the{ALT_ENTER}lazy\\\rdog")[1:] == ["the\nlazy\ndog"]
    terminal.leave(CTRL_D)


def test_a_notice_is_printed_above_the_line_that_is_being_edited(start_chat):
    terminal = start_chat()
    terminal.child.send("the lazy")
    terminal.child.expect("lazy")
    terminal.child.kill(signal.SIGUSR1)
    assert "\x1b[J" in terminal.type("", "A notice")  # the line is erased first, and then drawn again
    terminal.child.expect("the lazy")
    assert terminal.say(" dog") == ["the lazy dog"]


def test_commands_are_explained_and_never_reach_the_model(start_chat):
    terminal = start_chat("--system=be quick")
    assert "Start a new conversation" in terminal.type("/help\r", "Ctrl-R")
    terminal.type("/quit now\r", "Unknown command /quit")
    assert terminal.say(" /think") == ["/think"]
    assert terminal.say("/the/dog") == ["/think", "/the/dog"]
    terminal.type("x" * 200 + "\r", "the context holds 128.*Type /clear")
    terminal.type("/clear\r", "new conversation")
    assert terminal.say("the") == ["the"]
    assert terminal.recorded("messages")[0] == {"role": "system", "content": "be quick"}
    terminal.leave("/exit\r")


def test_ctrl_c_clears_the_line_or_cancels_the_reply(start_chat, tmp_path):
    terminal = start_chat()
    terminal.type(f"fox{CTRL_C}{CTRL_C}", "To leave, type /exit")
    assert terminal.say("the") == ["the"]
    (tmp_path / "pause").touch()
    terminal.child.send("lazy\r")
    terminal.child.expect("paused")
    terminal.type(CTRL_C, "The reply was cancelled")

    terminal.child.send("dog\r")
    terminal.child.expect("paused")
    assert terminal.child.before.rfind("\x1b[?2004h") > terminal.child.before.rfind("\x1b[?2004l")
    terminal.child.send(paste("typed\nahead"))
    (tmp_path / "pause").unlink()
    assert "typed" not in terminal.type("", "Generated: ")
    assert terminal.say("") == ["the", "dog", "typed\nahead"]


def test_history_is_kept_between_runs_in_a_private_file(start_chat, tmp_path):
    first = start_chat()
    first.say(paste("the\ndog"))
    first.leave(CTRL_D)
    assert stat.S_IMODE((tmp_path / "state/shoal/chat_history").stat().st_mode) == 0o600
    second = start_chat()
    second.child.send(UP)
    second.child.expect("dog")
    assert second.say("") == ["the\ndog"]


@pytest.mark.parametrize("obstacle", ["a file for a home", "a folder for a file", "no home"])
def test_history_that_cannot_be_saved_lasts_for_the_run(obstacle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    if obstacle == "a file for a home":
        (tmp_path / "home").touch()
    elif obstacle == "a folder for a file":
        (chat_editor.state_folder() / chat_editor.HISTORY_FILE).mkdir(parents=True)
    else:
        monkeypatch.delenv("HOME")
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    before, history = list(tmp_path.rglob("*")), chat_editor._open_history()
    assert list(history.load_history_strings()) == []
    history.append_string("the dog")
    assert (history.get_strings(), list(tmp_path.rglob("*"))) == (["the dog"], before)


def test_an_opening_message_is_answered_with_the_models_own_sampling(start_chat):
    terminal = start_chat("the dog", "--top-p=0.5", "--seed=1")
    assert "> the dog" in terminal.greeting and "Generated: 3" in terminal.greeting
    assert "warning" not in terminal.greeting
    sampling = terminal.recorded("sampling")
    assert [sampling[key] for key in ("temperature", "top_k", "top_p", "seed")] == [0.01, 7, 0.5, 1]
    assert terminal.say("fox") == ["the dog", "fox"]


def test_reasoning_is_dimmed_and_kept_apart_from_the_answer(start_chat, model, tmp_path):
    thinker = shutil.copytree(model, tmp_path / "thinker")
    tiny.edit_json(thinker / "tokenizer_config.json", chat_template=REASONING_TEMPLATE)
    terminal = start_chat("--temperature=0", model=thinker)
    dimmed = re.findall("\x1b\\[2m(.*?)\x1b\\[0m", terminal.type("the\r", "\x1b\\[2mPrompt: "))
    terminal.say("dog")
    reply = terminal.recorded("messages")[1]
    assert reply["content"] == "" != reply["reasoning_content"]
    assert "".join(dimmed) == escape(reply["reasoning_content"])
