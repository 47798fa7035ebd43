"""The output of `shoal generate` and `shoal chat`: streamed text, token rates, and their JSON reports."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from shoal import progress
from shoal.cli import output, placement_options
from shoal.cli.formatting import format_number, pluralize
from shoal.terminal import escape, escape_lines, log_held

if TYPE_CHECKING:
    from shoal import llm
    from shoal.llm.chat.reply import ReplyPart

T = TypeVar("T")

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TRUNCATION_NOTES = {
    "max_tokens": "Stopped at --max-tokens.",
    "context": "Stopped because the context is full: see --context.",
}


def print_stream(pieces: Iterable[str]) -> str:
    """Print generated text as it arrives, and return all of it. On a terminal, control codes are escaped."""
    printed, is_tty = [], sys.stdout.isatty()
    with _uninterrupted(pieces) as stream:
        for piece in stream:
            printed.append(piece)
            print(_escape_controls(piece) if is_tty else piece, end="", flush=True)
    return "".join(printed)


def print_reply(parts: Iterable[ReplyPart]) -> list[ReplyPart]:
    """Print a reply on a terminal as it arrives, with its reasoning dimmed and set apart, and return it."""
    from rich.console import Console

    from shoal.llm.chat.reply import Reasoning, ToolCall

    console = Console(highlight=False)
    printed: list[ReplyPart] = []
    with _uninterrupted(parts) as stream:
        for part in stream:
            if printed and isinstance(part, Reasoning) != isinstance(printed[-1], Reasoning):
                print("\n")
            printed.append(part)
            text = _escape_controls(f"{part.name} " if isinstance(part, ToolCall) else part.text)
            if isinstance(part, Reasoning):
                console.out(text, style="dim", end="")
            else:
                print(text, end="", flush=True)
    return printed


@contextlib.contextmanager
def _uninterrupted(pieces: Iterable[T]) -> Iterator[Iterator[T]]:
    """From a reply's first piece to the end of its last line, hold notices back, and draw no progress bar."""

    def stream() -> Iterator[T]:
        for number, piece in enumerate(pieces):
            if not number:
                quiet.enter_context(log_held())
                quiet.enter_context(progress.use_display(None))
            yield piece

    with contextlib.ExitStack() as quiet:
        try:
            yield stream()
        finally:
            print(flush=True)


def print_note(text: str) -> None:
    """Print a remark on standard error, dimmed on a terminal so that the conversation stands out."""
    from rich.console import Console

    Console(stderr=True, highlight=False).out(escape_lines(text), style="dim")


def speed_summary(model: llm.Model) -> str:
    """The last request's token counts and rates, and what cut it short, in one line."""
    usage, report = model.usage, usage_report(model)
    prompt, reply = pluralize(usage.prompt_tokens, "token"), pluralize(usage.generated_tokens, "token")
    if usage.cached_tokens:
        prompt += f" ({usage.cached_tokens:,} cached)"
    if rate := report["prefill_tokens_per_second"]:
        prompt += f", {format_number(rate)} tokens/s"
    if rate := report["decode_tokens_per_second"]:
        bandwidth = report["decode_gigabytes_per_second"]
        reply += f", {format_number(rate)} tokens/s, {format_number(bandwidth)} GB/s"
    return f"Prompt: {prompt}. Generated: {reply}. {_TRUNCATION_NOTES.get(usage.finish or '', '')}".rstrip()


def model_report(model: llm.Model) -> dict[str, Any]:
    report = output.session_report(model.name, model.session) | {"context": model.context}
    return report | placement_options.report(model.program)


def usage_report(model: llm.Model) -> dict[str, Any]:
    """Return the last request's token counts, with its prefill and decode rates, for a JSON report."""
    usage = model.usage
    forward_passes = usage.decode_steps - usage.speculated_tokens  # only these read the weights
    return dataclasses.asdict(usage) | {
        "prefill_tokens_per_second": _rate(usage.prompt_tokens - usage.cached_tokens, usage.prefill_seconds),
        "decode_tokens_per_second": _rate(usage.decode_steps, usage.decode_seconds),
        "decode_gigabytes_per_second": _rate(
            forward_passes * model.bytes_per_token / 1e9, usage.decode_seconds
        ),
    }


def _escape_controls(text: str) -> str:
    return _CONTROLS.sub(lambda control: escape(control[0]), text)


def _rate(count: float, seconds: float) -> float | None:
    return count / seconds if seconds else None
