"""A language model, ready to run."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from shoal.errors import ShoalError
from shoal.ir import Array, DType
from shoal.llm.checkpoint import ModelCheckpoint
from shoal.llm.prompts import PromptEncoder, require_tokens
from shoal.llm.runner import ModelRunner, Recover
from shoal.llm.sampling import Sampler
from shoal.llm.tokenizer import detokenizer
from shoal.llm.validation import require_count
from shoal.models.llama import EMBEDDING
from shoal.runtime.program import Program
from shoal.session import Session
from shoal.system import require_memory

if TYPE_CHECKING:
    from shoal.mesh import Pipeline


class Options(TypedDict, total=False):
    max_tokens: int | None
    """By default, generation goes on until the model ends its text or the context is full."""
    temperature: float
    """0, the default, always takes the likeliest token."""
    top_k: int | None
    top_p: float
    seed: int | None
    ignore_eos: bool


@dataclass
class Usage:
    """What a generation has done so far. The times leave out what the caller does between tokens."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Those of the prompt's tokens that an earlier turn had left in the cache."""
    generated_tokens: int = 0
    prefill_seconds: float = 0.0
    """From the prompt to the first token."""
    decode_steps: int = 0
    """The runs after that, of one token each."""
    decode_seconds: float = 0.0
    finish: Literal["end", "stop", "max_tokens", "context"] | None = None


class Model:
    """What `load` returns. Generations may interleave, though they then evict each other from the cache."""

    def __init__(
        self,
        name: str,
        source: ModelCheckpoint,
        session: Session,
        program: Program | Pipeline,
        context: int,
        recover: Recover | None = None,
    ) -> None:
        self.name, self.session, self.context = name, session, context
        self.vocabulary = source.architecture.vocabulary
        self.usage = Usage()
        """Of the generation that began last."""
        self.bytes_per_token = sum(
            weight.array.nbytes
            for key, weight in source.weights.items()
            if key != EMBEDDING or source.architecture.tied
        )
        """The weights that decoding reads for each token."""
        self._source = source
        self._prompts = PromptEncoder(name, source, context)
        self._decoder = ModelRunner(program, self.vocabulary, recover)

    @property
    def program(self) -> Program | Pipeline:
        """On a mesh, a new one takes its place after a rank is lost."""
        return self._decoder.program

    def logits(self, token_ids: Sequence[int] | Array) -> Array:
        """float32 [len(token_ids), vocabulary]: row i scores the token that follows token i."""
        tokens = self._prompts.from_ids(token_ids)
        require_memory(len(tokens) * self.vocabulary * DType.float32.itemsize, "the array of logits")
        return self._decoder.all_logits(tokens)

    def generate_ids(self, token_ids: Sequence[int] | Array, **options: Unpack[Options]) -> Iterator[int]:
        """Yield the tokens that follow, without the one that ends the text."""
        return self._start(self._prompts.from_ids(token_ids), self._source.stop_ids, options, reuse=False)[0]

    def generate(
        self, prompt: str, *, stop: str | Sequence[str] | None = None, **options: Unpack[Options]
    ) -> Iterator[str]:
        """Yield the text that continues `prompt`, up to any of the strings in `stop`."""
        return self._text(self._prompts.from_text(prompt), stop, options, is_reply=False)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        stop: str | Sequence[str] | None = None,
        **options: Unpack[Options],
    ) -> Iterator[str]:
        """Yield the assistant's next reply. What the cache holds of earlier turns is not computed again."""
        return self._text(self._prompts.from_messages(messages), stop, options, is_reply=True)

    def encode(self, text: str) -> list[int]:
        """The token ids of a text, after the start token if the model has one."""
        return self._source.read_tokenizer().encode(text)

    def decode(self, token_ids: Sequence[int] | Array) -> str:
        """The text that these tokens add, without special tokens."""
        pieces = map(self._source.read_tokenizer().piece, self._prompts.valid_ids(token_ids))
        return b"".join(pieces).decode(errors="replace")

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: a context of {self.context} on {self.session!r}>"

    def _text(
        self, prompt: list[int], stop: str | Sequence[str] | None, options: Options, *, is_reply: bool
    ) -> Iterator[str]:
        tokenizer, stops = self._source.read_tokenizer(), detokenizer.stop_strings(stop)
        endings = self._source.stop_ids | tokenizer.ids_named("eos_token")
        tokens, usage = self._start(prompt, endings, options, reuse=is_reply)

        def stream() -> Iterator[str]:
            pieces = tokenizer.pieces(tokens, begins_text=is_reply)
            if (yield from detokenizer.until_stop(detokenizer.characters(pieces), stops)):
                usage.finish = "stop"

        return stream()

    def _start(
        self, tokens: list[int], endings: Collection[int], options: Options, *, reuse: bool
    ) -> tuple[Iterator[int], Usage]:
        """Not itself a generator, so that a mistake is raised at the call and not at the first token."""
        if unknown := options.keys() - Options.__optional_keys__:
            known = ", ".join(Options.__annotations__)
            raise ShoalError(f"unknown option {min(unknown)!r}: the options are {known}")
        sampler = Sampler(
            options.get("temperature", 0), options.get("top_k"), options.get("top_p", 1), options.get("seed")
        )
        require_count("max_tokens", limit := options.get("max_tokens"), 0)
        require_tokens(tokens)
        self.usage = usage = Usage(prompt_tokens=len(tokens))
        endings = () if options.get("ignore_eos") else endings

        def stream() -> Iterator[int]:
            while usage.generated_tokens != limit and len(tokens) <= self.context:
                token = self._next_token(tokens, sampler, usage, reuse)
                if token in endings:
                    usage.finish = "end"
                    return
                tokens.append(token)
                usage.generated_tokens += 1
                yield token
            usage.finish = "max_tokens" if usage.generated_tokens == limit else "context"

        return stream(), usage

    def _next_token(self, tokens: list[int], sampler: Sampler, usage: Usage, reuse: bool) -> int:
        started = time.perf_counter()
        logits, reused = self._decoder.next_logits(tokens, reuse=reuse or usage.generated_tokens > 0)
        token = sampler(logits)
        seconds = time.perf_counter() - started
        if usage.generated_tokens:
            usage.decode_steps += 1
            usage.decode_seconds += seconds
        else:
            usage.cached_tokens, usage.prefill_seconds = reused, seconds
        return token
