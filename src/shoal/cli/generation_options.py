"""What `shoal generate` and `shoal chat` share: their options, and how they show text and speed."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from shoal.cli import mesh_options, options, placement_options
from shoal.cli.formatting import counted, figure
from shoal.errors import ShoalError
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.terminal import plain, say

if TYPE_CHECKING:
    from shoal import llm
    from shoal.llm.loading import Prepared
    from shoal.llm.prompts import PromptEncoder

MAX_INPUT = 1 << 26
"""The most characters in a prompt or a message from standard input."""

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNFINISHED = {
    "max_tokens": "Stopped at --max-tokens.",
    "context": "Stopped because the context is full: see --context.",
}


def _known_format(name: str | None) -> str | None:
    if name is not None and name.upper() not in BLOCK_FORMATS:
        raise typer.BadParameter(f"it must be one of {', '.join(BLOCK_FORMATS)}")
    return name


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a folder, a GGUF file or hf://owner/repo/FILE.gguf.")
]
MaxTokens = Annotated[
    int | None, typer.Option("--max-tokens", "-n", min=0, metavar="N", help="The most tokens to generate.")
]
Temperature = Annotated[
    float, typer.Option(min=0, max=1000, metavar="T", help="How freely to choose. 0 takes the likeliest.")
]
TopK = Annotated[int | None, typer.Option(min=0, metavar="K", help="Choose among the K likeliest tokens.")]
TopP = Annotated[
    float, typer.Option(min=0, max=1, metavar="P", help="Choose among the likeliest that add up to P.")
]
Seed = Annotated[int | None, typer.Option(min=0, metavar="N", help="Makes the choices repeatable.")]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="End at this text. It may be repeated.")]
Context = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", show_default="up to 8192", help="The most tokens to hold at once."),
]
Quantize = Annotated[
    str | None,
    typer.Option(
        metavar="FORMAT", callback=_known_format, help=f"Pack the weights: {', '.join(BLOCK_FORMATS)}."
    ),
]


class ModelOptions(NamedTuple):
    """A group of options: how the model is loaded, and where it runs."""

    context: Context = None
    quantize: Quantize = None
    device: options.Device = "auto"
    threads: options.Threads = None
    placement: placement_options.Placement = None


class Sampling(NamedTuple):
    """A group of options."""

    temperature: Temperature = 0
    top_k: TopK = None
    top_p: TopP = 1
    seed: Seed = None
    stop: Stop = None

    def check(self) -> None:
        from shoal.llm.sampling import Sampler
        from shoal.llm.tokenizer.detokenizer import stop_strings

        Sampler(self.temperature, self.top_k, self.top_p, self.seed)
        stop_strings(self.stop)
        given = {"--top-k": bool(self.top_k), "--top-p": self.top_p < 1, "--seed": self.seed is not None}
        if not self.temperature:
            _warn_ignored(given, "without --temperature above 0, since the likeliest token is always taken")


@contextlib.contextmanager
def loaded(
    name: str,
    settings: ModelOptions,
    wanted: mesh_options.MeshOptions,
    check_prompt: Callable[[PromptEncoder], object],
) -> Iterator[llm.Model]:
    """The model, on a mesh if one is wanted. The mesh lasts as long as the block.

    Faults of the model, the options and the prompt are raised ahead of compiling and of waiting for nodes.
    """
    from shoal.llm import loading
    from shoal.llm.prompts import PromptEncoder
    from shoal.session import Session

    context, quantize, device, threads, placement = settings

    def prepare() -> Prepared:
        prepared = loading.prepare(name, context, quantize)
        _warn_overridden_options(prepared, context, quantize)
        check_prompt(PromptEncoder(name, prepared.source, prepared.capacity))
        return prepared

    placement = placement_options.chosen(placement, wanted)
    if not wanted.wanted:
        given = {"--token": wanted.token is not None, "--wait": wanted.wait != mesh_options.WAIT_SECONDS}
        _warn_ignored(given, "on one machine: add --world")
        session = Session(device, threads)
        yield loading.compile_model(prepare(), session, None, placement)
        return
    wanted = wanted.checked()  # reading the model may take a long download
    # Under MPI nothing is waited for, and only the rank that returns from `connect` need have the model.
    prepared = None if wanted.on_mpi else prepare()
    with wanted.connect(device, threads) as mesh:
        model = loading.compile_model(prepared or prepare(), mesh.session, mesh, placement)
        placement_options.announce(model.program)
        yield model


def _warn_overridden_options(prepared: Prepared, context: int | None, quantize: str | None) -> None:
    if context and context > prepared.capacity:
        say(f"warning: --context {context} is more than the model's {prepared.capacity}, which is used")
    if quantize is None:
        return
    wanted, weights = quantize.upper(), prepared.source.weights
    stored = {weight.runnable_format for weight in weights.values()}
    if kept := [format for format in BLOCK_FORMATS if format in stored and format != wanted]:
        say(
            f"warning: --quantize {wanted} has no effect on the matrices that are quantised already, "
            f"which stay in {', '.join(kept)}"
        )
    elif wanted not in prepared.formats.values():
        used = sorted({prepared.formats[key] or "floats" for key, x in weights.items() if x.array.ndim > 1})
        say(f"warning: --quantize {wanted} does not fit this model's rows, which run in {', '.join(used)}")


def _warn_ignored(given: dict[str, bool], condition: str) -> None:
    if flags := [flag for flag, is_given in given.items() if is_given]:
        say(f"warning: {' and '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {condition}")


def read_input(read: Callable[[int], str]) -> str:
    """What `read` or `readline` of standard input gives. An endless stream is refused."""
    if len(text := read(MAX_INPUT + 1)) > MAX_INPUT:
        raise ShoalError(f"the prompt on standard input is longer than the limit of {MAX_INPUT} characters")
    return typed(text)


def typed(text: str) -> str:
    """Standard input's text, the same whichever editor wrote it."""
    with contextlib.suppress(UnicodeError):  # an ASCII locale leaves UTF-8 as escaped bytes
        text = text.encode(errors="surrogateescape").decode()
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").replace("\r", "\n")


def show_stream(pieces: Iterable[str]) -> str:
    """Print text as it comes, and return it. A terminal gets control characters as escapes."""
    shown, escapes = [], sys.stdout.isatty()
    try:
        for piece in pieces:
            shown.append(piece)
            print(
                _CONTROLS.sub(lambda found: plain(found[0]), piece) if escapes else piece, end="", flush=True
            )
    finally:
        print(flush=True)
    return "".join(shown)


def show_speed(model: llm.Model) -> None:
    """On standard error, so that a pipe gets only the text."""
    usage, facts = model.usage, usage_report(model)
    prompt, reply = counted(usage.prompt_tokens, "token"), counted(usage.generated_tokens, "token")
    if usage.cached_tokens:
        prompt += f" ({usage.cached_tokens:,} cached)"
    if rate := facts["prefill_tokens_per_second"]:
        prompt += f", {figure(rate)} tokens/s"
    if rate := facts["decode_tokens_per_second"]:
        reply += f", {figure(rate)} tokens/s, {figure(facts['decode_gigabytes_per_second'])} GB/s"
    ending = _UNFINISHED.get(usage.finish or "", "")
    print(f"Prompt: {prompt}. Generated: {reply}. {ending}".rstrip(), file=sys.stderr, flush=True)


def model_report(model: llm.Model) -> dict[str, Any]:
    session = model.session
    return {
        "model": model.name,
        "device": session.device,
        "threads": session.threads,
        "context": model.context,
    } | placement_options.report(model.program)


def usage_report(model: llm.Model) -> dict[str, Any]:
    usage = model.usage
    decoding = _rate(usage.decode_steps, usage.decode_seconds)
    return dataclasses.asdict(usage) | {
        "prefill_tokens_per_second": _rate(usage.prompt_tokens - usage.cached_tokens, usage.prefill_seconds),
        "decode_tokens_per_second": decoding,
        "decode_gigabytes_per_second": decoding and decoding * model.bytes_per_token / 1e9,
    }


def _rate(count: int, seconds: float) -> float | None:
    return count / seconds if seconds else None
