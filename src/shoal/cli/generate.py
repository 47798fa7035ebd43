"""`shoal generate`."""

import functools
import sys
from typing import Annotated

import typer

from shoal.cli import generation_options, mesh_options, options, output

Prompt = Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue, or - to read it.")]
IgnoreEos = Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end of the model's text.")]


def generate(
    name: generation_options.Model,
    prompt: Prompt,
    max_tokens: generation_options.MaxTokens = 256,
    ignore_eos: IgnoreEos = False,
    *,
    settings: generation_options.ModelOptions,
    as_json: options.Json = False,
    sampling: generation_options.Sampling,
    wanted: mesh_options.MeshOptions,
) -> None:
    """Continue a text with a language model."""
    from shoal.llm.prompts import PromptEncoder, require_tokens

    @functools.cache
    def read_prompt() -> str:
        return generation_options.read_input(sys.stdin.read) if prompt == "-" else prompt

    def check_prompt(prompts: PromptEncoder) -> None:
        require_tokens(prompts.from_text(read_prompt()))

    sampling.check()
    with generation_options.loaded(name, settings, wanted, check_prompt) as model:
        pieces = model.generate(
            read_prompt(), max_tokens=max_tokens, ignore_eos=ignore_eos, **sampling._asdict()
        )
        if as_json:
            text = "".join(pieces)
            output.print_json(
                generation_options.model_report(model)
                | {"text": text}
                | generation_options.usage_report(model)
            )
        else:
            generation_options.show_stream(pieces)
            generation_options.show_speed(model)
