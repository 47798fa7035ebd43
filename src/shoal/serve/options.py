"""The options of generation that all the text APIs share, and how they become the engine's."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import msgspec

from shoal.llm.completion import Completion
from shoal.llm.generator import CompletionOptions
from shoal.llm.prompts import Prompt
from shoal.sampling.sampler import SamplingParams
from shoal.serve.bodies import Body, Json
from shoal.serve.service import Service

MAX_N = 16
MAX_TOP_LOGPROBS = 20
MAX_STOPS, MAX_STOP_CHARS = 64, 256

N: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=MAX_N)]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
TopLogprobs: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOP_LOGPROBS)]
StopString: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_STOP_CHARS)]
StopStrings: TypeAlias = Annotated[list[StopString], msgspec.Meta(max_length=MAX_STOPS)]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_SEEDS = 1 << 64


class GenerationBody(Body, kw_only=True):
    """The fields that every text API takes, whether they are its own or extensions."""

    ignored: ClassVar[set[str]] = {
        *Body.ignored,
        *("store", "service_tier", "safety_identifier", "cache_control", "client_metadata"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("id_slot", "keep_alive", "timings_per_token", "return_progress"),
        *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent"),  # of samplers that are off
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    }
    neutral: ClassVar[Json] = {  # options of llama-server and vLLM, which front ends send unasked
        **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), 1),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), 0),
        **dict.fromkeys(("min_tokens", "n_probs"), 0),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), False),
        "skip_special_tokens": True,
        "stop_token_ids": [],
    }

    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    ignore_eos: bool = False
    grammar: str | None = None
    cache_prompt: bool = True

    def sampling(self, defaults: SamplingParams) -> SamplingParams:
        """The defaults, with the fields that the request gives. As in other servers, -1 means none."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(defaults)}
        if self.repetition_penalty is None:
            values["repetition_penalty"] = self.repeat_penalty
        if self.top_k == -1:
            values["top_k"] = 0
        values["seed"] = None if self.seed in (None, -1) else values["seed"] % _SEEDS
        return dataclasses.replace(defaults, **{key: x for key, x in values.items() if x is not None})

    def complete(
        self, service: Service, prompts: Sequence[Prompt], n: int = 1, **options: Any
    ) -> list[Completion]:
        """Make `n` completions of each prompt, with these `CompletionOptions`. The ith adds i to the seed."""
        sampling = self.sampling(service.sampling)
        options = {"ignore_eos": self.ignore_eos, "use_prefix_cache": self.cache_prompt} | options
        options["stop"] = options.get("stop") or service.stop
        seeds = [None if sampling.seed is None else sampling.seed + index for index in range(n)]
        choices = [CompletionOptions(dataclasses.replace(sampling, seed=seed), **options) for seed in seeds]
        return [service.generator.complete(prompt, choice) for prompt in prompts for choice in choices]


def template_args(given: Json | None, effort: Effort | None, thinks: bool | None = None) -> Json | None:
    """The variables for a chat template. Templates have several names for the switch of reasoning.

    Without `thinks`, the effort decides whether the model reasons, and without both its template does.
    """
    variables: Json = {}
    if thinks is None and effort is not None:
        thinks = effort != "none"
    if thinks is not None:
        variables = {"enable_thinking": thinks, "thinking": thinks}
    if effort is not None:
        variables["reasoning_effort"] = effort
    return variables | (given or {}) or None
