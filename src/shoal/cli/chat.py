"""The `shoal chat` command: a conversation with a language model, interactive or from a pipe."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from shoal.cli import generation_options, generation_output, mesh_options, options, output
from shoal.errors import ShoalError
from shoal.terminal import log

_CLEAR, _EXIT = "/clear", "/exit"

System = Annotated[str | None, typer.Option(metavar="TEXT", help="The conversation's system prompt.")]


def chat(
    name: generation_options.Model,
    system: System = None,
    max_tokens: generation_options.MaxTokens = None,
    *,
    settings: generation_options.ModelOptions,
    as_json: options.Json = False,
    sampling: generation_options.Sampling,
    mesh_args: mesh_options.MeshOptions,
) -> None:
    """Talk with a language model. Each line of input is a message."""
    from shoal.llm import Model
    from shoal.llm.prompts import PromptEncoder

    preamble = [] if system is None else [{"role": "system", "content": system}]

    def check_prompt(prompts: PromptEncoder) -> None:
        """Reject a model that has no usable chat template before the user types anything."""
        prompts.from_messages([*preamble, {"role": "user", "content": ""}])

    sampling.check()
    with generation_options.load_model(name, settings, mesh_args, check_prompt) as generator:
        model = Model(generator)
        history, turns, interactive = preamble, [], sys.stdin.isatty() and sys.stdout.isatty() and not as_json
        piped_lines = iter(lambda: generation_options.read_stdin(sys.stdin.readline), "")
        for line in _interactive_lines() if interactive else piped_lines:
            if (message := line.strip()) == _EXIT:
                break
            if message in ("", _CLEAR):
                history = preamble if message else history
                continue
            messages = [*history, {"role": "user", "content": message}]
            with _survive_errors() if interactive else contextlib.nullcontext():
                pieces = model.chat(messages, max_tokens=max_tokens, **sampling.given())
                reply = "".join(pieces) if as_json else generation_output.print_stream(pieces)
                history = [*messages, {"role": "assistant", "content": reply}]
                turns.append({"message": message, "text": reply} | generation_output.usage_report(model))
                if not as_json:
                    generation_output.print_speed(model)
        if as_json:
            output.print_json(generation_output.model_report(model) | {"turns": turns})


def _interactive_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` editing and history)

    log(f"Ctrl-C cancels a reply, {_CLEAR} clears the history, and {_EXIT} or Ctrl-D exits.")
    try:
        while True:
            print()
            yield input("> ")
    except EOFError:
        print()


@contextlib.contextmanager
def _survive_errors() -> Iterator[None]:
    """Report an error or a Ctrl-C during one reply, and let the interactive conversation continue."""
    try:
        yield
    except KeyboardInterrupt:
        log("The reply was cancelled.")
    except ShoalError as error:
        log(f"error: {error}. Type {_CLEAR} to clear the history.")
