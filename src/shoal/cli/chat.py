"""`shoal chat`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from shoal.cli import generation_options, mesh_options, options, output
from shoal.errors import ShoalError
from shoal.terminal import plain_lines

_CLEAR, _EXIT = "/clear", "/exit"

System = Annotated[str | None, typer.Option(metavar="TEXT", help="Instructions that open the conversation.")]


def chat(
    name: generation_options.Model,
    system: System = None,
    max_tokens: generation_options.MaxTokens = None,
    *,
    settings: generation_options.ModelOptions,
    as_json: options.Json = False,
    sampling: generation_options.Sampling,
    wanted: mesh_options.MeshOptions,
) -> None:
    """Talk with a language model. Each line of input is a message."""
    from shoal.llm.prompts import PromptEncoder

    opening = [] if system is None else [{"role": "system", "content": system}]

    def check_prompt(prompts: PromptEncoder) -> None:
        """A model that cannot chat is refused before anyone has typed to it."""
        prompts.from_messages([*opening, {"role": "user", "content": ""}])

    sampling.check()
    with generation_options.loaded(name, settings, wanted, check_prompt) as model:
        history, turns, interactive = opening, [], sys.stdin.isatty() and sys.stdout.isatty() and not as_json
        for line in _typed_lines() if interactive else _piped_lines():
            if (message := line.strip()) == _EXIT:
                break
            if message in ("", _CLEAR):
                history = opening if message else history
                continue
            asked = [*history, {"role": "user", "content": message}]
            with _carrying_on() if interactive else contextlib.nullcontext():
                pieces = model.chat(asked, max_tokens=max_tokens, **sampling._asdict())
                reply = "".join(pieces) if as_json else generation_options.show_stream(pieces)
                history = [*asked, {"role": "assistant", "content": reply}]
                turns.append({"message": message, "text": reply} | generation_options.usage_report(model))
                if not as_json:
                    generation_options.show_speed(model)
        if as_json:
            output.print_json(generation_options.model_report(model) | {"turns": turns})


def _piped_lines() -> Iterator[str]:
    while line := generation_options.read_input(sys.stdin.readline):
        yield line


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` editing and history)

    print(f"Ctrl-C drops a reply, {_CLEAR} starts afresh, and {_EXIT} or Ctrl-D leaves.", file=sys.stderr)
    try:
        while True:
            print()
            yield input("> ")
    except EOFError:
        print()


@contextlib.contextmanager
def _carrying_on() -> Iterator[None]:
    """A turn that fails or is interrupted does not cost the person the conversation."""
    try:
        yield
    except KeyboardInterrupt:
        print("That turn is dropped.", file=sys.stderr)
    except ShoalError as error:
        print(f"error: {plain_lines(str(error))}. Type {_CLEAR} to start afresh.", file=sys.stderr)
