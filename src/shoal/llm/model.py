"""`Model`, the public interface of a compiled language model: logits, text generation and chat."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from shoal.errors import ShoalError
from shoal.ir import Array, DType
from shoal.llm.argument_checks import require_count
from shoal.llm.checkpoint import ModelCheckpoint
from shoal.llm.prompts import PromptEncoder, require_tokens
from shoal.llm.runner import ModelRunner, Recover
from shoal.llm.sampling import Sampler
from shoal.llm.tokenizer import detokenizer
from shoal.nn.cache import CacheLayout
from shoal.runtime.program import Program
from shoal.session import Session
from shoal.system import require_memory

if TYPE_CHECKING:
    from shoal.mesh import Pipeline


class Options(TypedDict, total=False):
    """The keyword options of `generate`, `generate_ids` and `chat`."""

    max_tokens: int | None
    """The most tokens to generate. By default, generation goes on until an EOS token or a full context."""
    temperature: float
    """The sampling temperature. The default, 0, is greedy decoding."""
    top_k: int | None
    top_p: float
    seed: int | None
    ignore_eos: bool


@dataclass
class Usage:
    """The token counts and timings of one generation so far.

    The timings exclude whatever the caller does between tokens.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    """How many of the prompt's tokens were already in the KV cache, from an earlier turn of the chat."""
    generated_tokens: int = 0
    prefill_seconds: float = 0.0
    """The time of the prefill, from receiving the prompt to sampling the first token."""
    decode_steps: int = 0
    """The number of single-token forward passes after the prefill."""
    decode_seconds: float = 0.0
    finish: Literal["end", "stop", "max_tokens", "context"] | None = None


class Model:
    """A compiled language model, as `load` returns it.

    Several generations may interleave, but they share one KV cache, so each evicts the other's tokens.
    """

    def __init__(
        self,
        name: str,
        source: ModelCheckpoint,
        session: Session,
        program: Program | Pipeline,
        layout: CacheLayout,
        recover: Recover | None = None,
    ) -> None:
        self.name, self.session, self.context = name, session, layout.capacity
        self.vocabulary = source.architecture.vocab_size
        self.usage = Usage()
        """The token counts and timings of the generation that began most recently."""
        self.bytes_per_token = source.architecture.bytes_per_token(source.weights)
        """The bytes of weights that one decode step reads."""
        self._checkpoint = source
        self._prompts = PromptEncoder(name, source, self.context)
        self._runner = ModelRunner(program, self.vocabulary, layout, recover)

    @property
    def program(self) -> Program | Pipeline:
        """The compiled program. On a mesh, it is replaced by a new one after a rank is lost."""
        return self._runner.program

    def logits(self, token_ids: Sequence[int] | Array) -> Array:
        """The float32 logits, of shape [len(token_ids), vocabulary].

        Row i predicts the token after token i.
        """
        tokens = self._prompts.from_ids(token_ids)
        require_memory(len(tokens) * self.vocabulary * DType.float32.itemsize, "the array of logits")
        return self._runner.all_logits(tokens)

    def generate_ids(self, token_ids: Sequence[int] | Array, **options: Unpack[Options]) -> Iterator[int]:
        """Yield the token ids that continue the prompt, without the final EOS token."""
        prompt = self._prompts.from_ids(token_ids)
        return self._generate_tokens(prompt, self._checkpoint.stop_ids, options, reuse=False)[0]

    def generate(
        self, prompt: str, *, stop: str | Sequence[str] | None = None, **options: Unpack[Options]
    ) -> Iterator[str]:
        """Yield the text that continues `prompt`, up to any of the strings in `stop`."""
        return self._generate_text(self._prompts.from_text(prompt), stop, options, is_reply=False)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        stop: str | Sequence[str] | None = None,
        **options: Unpack[Options],
    ) -> Iterator[str]:
        """Yield the assistant's next reply. A prefix that is still in the KV cache is not computed again."""
        return self._generate_text(self._prompts.from_messages(messages), stop, options, is_reply=True)

    def encode(self, text: str) -> list[int]:
        """Tokenize a text. The ids begin with the BOS token if the model uses one."""
        return self._checkpoint.read_tokenizer().encode(text)

    def decode(self, token_ids: Sequence[int] | Array) -> str:
        """The text of some token ids, without special tokens."""
        pieces = map(self._checkpoint.read_tokenizer().piece, self._prompts.valid_ids(token_ids))
        return b"".join(pieces).decode(errors="replace")

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: a context of {self.context} on {self.session!r}>"

    def _generate_text(
        self, prompt: list[int], stop: str | Sequence[str] | None, options: Options, *, is_reply: bool
    ) -> Iterator[str]:
        tokenizer, stops = self._checkpoint.read_tokenizer(), detokenizer.stop_strings(stop)
        stop_ids = self._checkpoint.stop_ids | tokenizer.ids_named("eos_token")
        tokens, usage = self._generate_tokens(prompt, stop_ids, options, reuse=is_reply)

        def stream() -> Iterator[str]:
            pieces = tokenizer.pieces(tokens, begins_text=is_reply)
            if (yield from detokenizer.until_stop(detokenizer.characters(pieces), stops)):
                usage.finish = "stop"

        return stream()

    def _generate_tokens(
        self, tokens: list[int], stop_ids: Collection[int], options: Options, *, reuse: bool
    ) -> tuple[Iterator[int], Usage]:
        """Validate the options, and return an iterator of new tokens with the `Usage` that it fills in.

        This is not itself a generator, so that a bad option raises at the call and not at the first token.
        With `reuse`, the prefill skips the prefix of the prompt that is in the KV cache.
        """
        if unknown := options.keys() - Options.__optional_keys__:
            known = ", ".join(Options.__annotations__)
            raise ShoalError(f"unknown option {min(unknown)!r}: the options are {known}")
        sampler = Sampler(
            options.get("temperature", 0), options.get("top_k"), options.get("top_p", 1), options.get("seed")
        )
        require_count("max_tokens", limit := options.get("max_tokens"), 0)
        require_tokens(tokens)
        self.usage = usage = Usage(prompt_tokens=len(tokens))
        stop_ids = () if options.get("ignore_eos") else stop_ids

        def stream() -> Iterator[int]:
            while usage.generated_tokens != limit and len(tokens) <= self.context:
                token = self._next_token(tokens, sampler, usage, reuse)
                if token in stop_ids:
                    usage.finish = "end"
                    return
                tokens.append(token)
                usage.generated_tokens += 1
                yield token
            usage.finish = "max_tokens" if usage.generated_tokens == limit else "context"

        return stream(), usage

    def _next_token(self, tokens: list[int], sampler: Sampler, usage: Usage, reuse: bool) -> int:
        started = time.perf_counter()
        logits, reused = self._runner.next_logits(tokens, reuse=reuse or usage.generated_tokens > 0)
        token = sampler(logits)
        seconds = time.perf_counter() - started
        if usage.generated_tokens:
            usage.decode_steps += 1
            usage.decode_seconds += seconds
        else:
            usage.cached_tokens, usage.prefill_seconds = reused, seconds
        return token
