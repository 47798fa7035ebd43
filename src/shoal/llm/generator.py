"""`TextGenerator`: a loaded model's engine and prompt encoder, which `Model` and the server both wrap."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shoal import progress
from shoal.ir import Array
from shoal.llm.completion import Completion, Delta
from shoal.llm.engine import TokenSource
from shoal.llm.prompts import Prompt, PromptEncoder, require_tokens
from shoal.llm.request import Request, Token
from shoal.llm.tokenizer.detokenizer import Detokenizer, stop_strings
from shoal.sampling.argument_checks import require_count
from shoal.sampling.sampler import SamplingParams, log_probabilities
from shoal.session import Session

if TYPE_CHECKING:
    from shoal.mesh.bootstrap.init_group import Invitation


@dataclass(frozen=True)
class CompletionOptions:
    sampling: SamplingParams = field(default_factory=SamplingParams)
    max_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    """If given, each token comes with its log-probability and this many of the likeliest alternatives."""
    prompt_logprobs: bool = False
    """Whether the prompt's tokens are scored too, which takes a prefill without the prefix cache."""
    use_prefix_cache: bool = True

    def __post_init__(self) -> None:
        require_count("max_tokens", self.max_tokens, 0)
        require_count("logprobs", self.logprobs, 0)
        stop_strings(self.stop)


class TextGenerator:
    """Makes completions of the prompts that `prompts` encodes. Threads may share it."""

    def __init__(self, prompts: PromptEncoder, engine: TokenSource, session: Session) -> None:
        self.name, self.checkpoint, self.context = prompts.name, prompts.checkpoint, prompts.context
        self.prompts, self.engine, self.session = prompts, engine, session
        self.mesh_report: Callable[[], dict[str, Any]] | None = None
        """On a mesh, this describes the nodes and how they share the model."""
        self.invitation: Invitation | None = None
        """On a mesh that nodes can join, how they do."""

    def complete(self, prompt: Prompt, options: CompletionOptions, *, as_text: bool = True) -> Completion:
        """Validate a request, and return it unstarted. One prompt may have several completions.

        Without `as_text` the deltas have only tokens, and the model needs no tokenizer.
        """
        require_tokens(prompt.tokens)
        options.sampling.check_vocabulary(self.checkpoint.architecture.vocab_size)
        stop_ids, parser, detokenizer = self.checkpoint.stop_ids, prompt.new_parser(), None
        if as_text:
            tokenizer, stop_ids = self.checkpoint.read_tokenizer(), self.prompts.stop_ids
            stops, shown = stop_strings(options.stop), parser.special_tokens
            detokenizer = Detokenizer(tokenizer, stops, begins_text=prompt.is_chat, shown=shown)
        scores, score = [Token(prompt.tokens[0])], None
        if options.prompt_logprobs:
            score = functools.partial(_score, prompt.tokens, options.logprobs or 0, scores)
        request = Request(
            prompt.tokens,
            options.sampling,
            options.max_tokens,
            () if options.ignore_eos else stop_ids,
            prompt.new_constraint(options.max_tokens),
            options.logprobs,
            score,
            options.use_prefix_cache,
        )
        completion = Completion(self.engine, request, detokenizer, parser)
        completion.prompt_logprobs = scores if score else []
        return completion

    def run_all(self, completions: Sequence[Completion]) -> list[list[Delta]]:
        """Run completions together, and return the deltas of each."""
        deltas: list[list[Delta]] = [[] for _ in completions]
        unfinished, updated = set(range(len(completions))), deque[int]()
        try:
            for number, completion in enumerate(completions):
                completion.start(functools.partial(updated.append, number))
            with progress.task("Generating", len(completions), "prompts") as advance:
                while unfinished:
                    self.engine.run_until(lambda: bool(updated))
                    if (number := updated.popleft()) in unfinished:
                        deltas[number] += completions[number].poll()
                        if completions[number].usage.finish:
                            unfinished.remove(number)
                            advance(1)
        finally:
            for completion in completions:
                completion.cancel()
        return deltas


def _score(prompt: Sequence[int], alternatives: int, scores: list[Token], start: int, logits: Array) -> None:
    for token, row in zip(prompt[start + 1 : start + 1 + len(logits)], logits):
        scores.append(Token(token, *log_probabilities(row, token, alternatives)))
