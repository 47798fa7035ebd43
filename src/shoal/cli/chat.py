"""The `shoal chat` command: a conversation with a language model, interactive or from a pipe."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.cli import generation_options, generation_output, mesh_options, options, output
from shoal.errors import ShoalError
from shoal.terminal import log

if TYPE_CHECKING:
    from shoal import llm
    from shoal.llm.generator import CompletionOptions, TextGenerator

_CLEAR, _EXIT, _HELP = "/clear", "/exit", "/help"
_COMMAND = re.compile(r"(/[\w?-]*)(?: .*)?")
"""One line that begins with a slash and a word. A path such as /usr/bin is a message."""
_HELP_ROWS = {
    _CLEAR: "Start a new conversation",
    f"{_EXIT}, Ctrl-D": "Leave",
    _HELP: "Show this list",
    "Enter": "Send the message. A pasted block is one message",
    "Alt-Enter, \\ Enter": "Begin a new line",
    "Ctrl-C": "Clear the message, or cancel a reply",
    "Up, Down, Ctrl-R": "Recall or search earlier messages",
}

Opening = Annotated[str | None, typer.Argument(metavar="MESSAGE", help="The first message.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="The conversation's system prompt.")]


def chat(
    name: generation_options.Model,
    message: Opening = None,
    system: System = None,
    max_tokens: generation_options.MaxTokens = None,
    *,
    settings: generation_options.ModelOptions,
    as_json: options.Json = False,
    sampling: generation_options.Sampling,
    mesh_args: mesh_options.MeshOptions,
) -> None:
    """Talk with a language model, at a terminal or with each line of a pipe as a message."""
    from shoal.llm import Model
    from shoal.llm.generator import CompletionOptions
    from shoal.llm.prompts import PromptEncoder

    preamble = [] if system is None else [{"role": "system", "content": system}]
    opening = [generation_options.normalize_input(message)] if message else []

    def check_prompt(prompts: PromptEncoder) -> None:
        """Reject a model that has no usable chat template before the user types anything."""
        prompts.from_messages([*preamble, {"role": "user", "content": "".join(opening)}])

    is_interactive = sys.stdin.isatty() and sys.stdout.isatty() and not as_json
    sampling.check(is_greedy_by_default=not is_interactive)
    loading = generation_options.load_model(name, settings, mesh_args, check_prompt)
    if is_interactive:
        from shoal.cli.chat_editor import open_editor

        with open_editor() as typed, loading as generator:
            params = sampling.params(generator.checkpoint.suggested_sampling())
            if sampling.temperature is None and not params.temperature:  # the model suggests greedy decoding
                sampling.check()
            conversation = _TerminalChat(
                generator, preamble, CompletionOptions(params, max_tokens, sampling.stop)
            )
            conversation.run(opening, typed)
    else:
        piped = iter(lambda: generation_options.read_stdin(sys.stdin.readline), "")
        with loading as generator:
            given = sampling.given() | {"max_tokens": max_tokens}
            _run_piped(Model(generator), preamble, itertools.chain(opening, piped), given, as_json=as_json)


def _run_piped(
    model: llm.Model,
    preamble: list[dict[str, str]],
    lines: Iterable[str],
    given: dict[str, Any],
    *,
    as_json: bool,
) -> None:
    """Answer each line. Replies are printed and remembered as the model wrote them, reasoning included."""
    history, turns = preamble, []
    for message in filter(None, map(str.strip, lines)):
        if message == _EXIT:
            break
        if message == _CLEAR:
            history = preamble
            continue
        messages = [*history, {"role": "user", "content": message}]
        pieces = model.chat(messages, **given)
        reply = "".join(pieces) if as_json else generation_output.print_stream(pieces)
        history = [*messages, {"role": "assistant", "content": reply}]
        if as_json:
            turns.append({"message": message, "text": reply} | generation_output.usage_report(model))
        else:
            log(generation_output.speed_summary(model))
    if as_json:
        output.print_json(generation_output.model_report(model) | {"turns": turns})


class _TerminalChat:
    """A conversation that outlives errors and Ctrl-C. A turn that either of them cuts short is forgotten."""

    def __init__(
        self, generator: TextGenerator, preamble: list[dict[str, str]], settings: CompletionOptions
    ) -> None:
        from shoal.llm import Model

        self._generator, self._model, self._settings = generator, Model(generator), settings
        self._preamble = preamble
        self._turns: list[dict[str, Any]] = []

    def run(self, opening: list[str], typed: Iterable[str]) -> None:
        generation_output.print_note(
            f"Type a message, or {_HELP}. Ctrl-C cancels a reply, and Ctrl-D leaves."
        )
        for text in opening:
            output.print_text(f"\n> {text}")
        for text in itertools.chain(opening, typed):
            if text.strip() == _EXIT:
                break
            try:
                self._handle(text)
            except KeyboardInterrupt:
                generation_output.print_note("The reply was cancelled.")
            except ShoalError as error:
                log(f"error: {error}" + f". Type {_CLEAR} to start a new conversation." * bool(self._turns))

    def _handle(self, text: str) -> None:
        if (stripped := text.strip()) == _CLEAR:
            self._turns = []
            generation_output.print_note("This is a new conversation.")
        elif stripped in (_HELP, "/?"):
            output.print_fields(_HELP_ROWS)
        elif command := _COMMAND.fullmatch(text):
            log(f"Unknown command {command[1]}: type {_CLEAR}, {_EXIT} or {_HELP}, alone on a line.")
            log("To send a message that begins with a slash, put a space first.")
        elif stripped:  # The first of several lines keeps its indentation, since they may be code.
            self._answer(text.lstrip("\n").rstrip() if "\n" in stripped else stripped)

    def _answer(self, text: str) -> None:
        from shoal.llm.chat.reply import assistant_message
        from shoal.llm.prompts import Chat

        question = {"role": "user", "content": text}
        prompt = self._generator.prompts.chat_prompt(Chat([*self._preamble, *self._turns, question]))
        completion = self._generator.complete(prompt, self._settings)
        self._model.usage = completion.usage
        with contextlib.closing(iter(completion)) as deltas:
            parts = generation_output.print_reply(part for delta in deltas for part in delta.parts)
        self._turns += [question, assistant_message(parts)]
        generation_output.print_note(generation_output.speed_summary(self._model))
