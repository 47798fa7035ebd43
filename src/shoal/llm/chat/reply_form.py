"""`ReplyForm`: what the replies to one prompt may consist of. Their parser and grammar follow it."""

from __future__ import annotations

from typing import Literal, NamedTuple

from shoal.errors import ShoalError
from shoal.llm.chat import formats
from shoal.llm.chat.formats import CallFormat, ReasoningFormat
from shoal.llm.chat.tools import ToolOffer


class ReplyForm(NamedTuple):
    reasoning: ReasoningFormat | None = None
    start: Literal["open", "reasoning", "answer"] = "open"
    """Where the prompt ends: before any reasoning, within it, or within the answer."""
    calls: CallFormat = formats.HERMES
    offer: ToolOffer | None = None
    has_fixed_answer: bool = False
    """Whether a schema or a grammar holds the answer, so that markup within it is only text."""

    @property
    def is_fixed(self) -> bool:
        """Whether a reply cannot be free text."""
        return self.has_fixed_answer or bool(self.offer and self.offer.is_required)


def reply_form(
    template: str, prompt: str, prefill: str | None, offer: ToolOffer | None, *, has_fixed_answer: bool
) -> ReplyForm:
    """The form of the replies to a prompt that `template` rendered, and that may end with a `prefill`."""
    calls, reasoning = formats.call_format(template), formats.reasoning_format(template)
    # A model that was not trained to call tools may never stop once it is made to.
    if offer and (not calls.is_parallel if calls else offer.is_required):
        offer = offer._replace(is_parallel=False)
    form = ReplyForm(reasoning, "open", calls or formats.HERMES, offer, has_fixed_answer)
    if not form.is_fixed:
        form = form._replace(reasoning=reasoning or formats.THINK)  # many fine-tunes use it on any template
    if prefill is not None:
        return _continuing(form, prefill)
    if form.reasoning and prompt.rstrip().endswith(form.reasoning.open):
        return form._replace(start="reasoning")
    if form.is_fixed and reasoning and not reasoning.answer and prompt.rstrip().endswith(reasoning.close):
        return form._replace(reasoning=None)  # the template wrote an empty block, to turn reasoning off
    return form


def _continuing(form: ReplyForm, prefill: str) -> ReplyForm:
    if form.is_fixed or not form.reasoning:
        raise ShoalError(
            "continue_final_message (a prefill) cannot be combined with response_format, grammar or a "
            "tool_choice that requires a call"
        )
    if form.calls == formats.HARMONY:  # the prefill is in the final channel, which ends the reply
        return ReplyForm(start="answer")
    is_open = prefill.lstrip().startswith(form.reasoning.open) and form.reasoning.close not in prefill
    return form._replace(start="reasoning" if is_open else "answer")
