"""`shoal generate`."""

import functools
import sys
from typing import Annotated

import typer

from shoal.cli import language, options, output, placing, ranks

Prompt = Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue, or - to read it.")]
IgnoreEos = Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end of the model's text.")]


def generate(
    name: language.Model,
    prompt: Prompt,
    max_tokens: language.MaxTokens = 256,
    ignore_eos: IgnoreEos = False,
    context: language.Context = None,
    quantize: language.Quantize = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    placement: placing.Placement = None,
    as_json: options.Json = False,
    *,
    sampling: language.Sampling,
    wanted: ranks.Ranks,
) -> None:
    """Continue a text with a language model."""
    from shoal.llm.prompts import PromptEncoder, require_tokens

    @functools.cache
    def read_prompt() -> str:
        return language.read_input(sys.stdin.read) if prompt == "-" else prompt

    def check_prompt(prompts: PromptEncoder) -> None:
        require_tokens(prompts.from_text(read_prompt()))

    sampling.check()
    with language.loaded(name, device, threads, context, quantize, wanted, placement, check_prompt) as model:
        pieces = model.generate(
            read_prompt(), max_tokens=max_tokens, ignore_eos=ignore_eos, **sampling._asdict()
        )
        if as_json:
            text = "".join(pieces)
            output.print_json(language.model_report(model) | {"text": text} | language.usage_report(model))
        else:
            language.show_stream(pieces)
            language.show_speed(model)
