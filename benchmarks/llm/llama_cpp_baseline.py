"""The llm suites' baseline: llama.cpp, called through llama-cpp-python's low-level C bindings."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from benchmarks import THREADS
from shoal.ir import Array


class Setting(NamedTuple):
    flash_attention: bool
    cache: str

    def __str__(self) -> str:
        return f"{self.cache} cache{', flash attention' * self.flash_attention}"


SETTINGS = [Setting(flash, cache) for cache in ("F16", "F32") for flash in (True, False)]
"""The llama.cpp settings to time, since the fastest depends on the workload. The first is its default."""

_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_SILENCE, None)
llama_cpp.llama_backend_init()


def quantize(source: Path, destination: Path, kind: str, *, pure: bool = False) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.pure = pure
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(destination), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantise {source} to {kind}")


def _options(capacity: int, setting: Setting) -> Any:
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = capacity
    options.n_threads = options.n_threads_batch = THREADS
    options.flash_attn_type = int(setting.flash_attention)
    options.type_k = options.type_v = getattr(llama_cpp, f"GGML_TYPE_{setting.cache}")
    return options


class LlamaCpp:
    """A llama.cpp model and KV cache with the methods of `SingleSequence`. Weight repacking stays on."""

    def __init__(self, path: Path, capacity: int, setting: Setting = SETTINGS[0]) -> None:
        self._model = llama_cpp.llama_model_load_from_file(
            os.fsencode(path), llama_cpp.llama_model_default_params()
        )
        if not self._model:
            raise SystemExit(f"llama.cpp could not load {path}")
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._new_context(_options(capacity, setting))

    @contextlib.contextmanager
    def trial(self, capacity: int, setting: Setting, length: int) -> Iterator[LlamaCpp]:
        """This model in another setting, with `length` placeholders in its cache, for timing only.

        The placeholders take almost no time, because a callback ends their graph after its first node.
        """
        trial, options, is_filling = copy.copy(self), _options(capacity, setting), True
        callback = llama_cpp.ggml_backend_sched_eval_callback(lambda node, asks, _: is_filling and asks)
        options.cb_eval = callback
        trial._new_context(options)
        try:
            trial._run([0] * length, 0, keep=1)
            is_filling = False
            yield trial
        finally:
            llama_cpp.llama_free(trial._context)

    def all_logits(self, tokens: list[int]) -> Array:
        return self._run(tokens, 0, keep=len(tokens)).copy()

    def next_logits(self, tokens: list[int], *, reuse: bool = True) -> tuple[Array, int]:
        """Return the next logits and the number of cached tokens reused, which are assumed to match."""
        reused = min(self._cached, len(tokens) - 1) if reuse else 0
        return self._run(tokens[reused:], reused, keep=1)[0], reused

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def _new_context(self, options: Any) -> None:
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        if not self._context:
            raise SystemExit("llama.cpp could not create a context")
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._cached = 0

    def _run(self, tokens: list[int], past: int, keep: int) -> Array:
        if past < self._cached and not llama_cpp.llama_memory_seq_rm(self._memory, 0, past, -1):
            raise SystemExit("llama.cpp could not rewind its cache")
        ids: Any = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(ids, len(tokens))
        if keep > 1:
            batch.logits = (ctypes.c_int8 * keep)(*[1] * keep)
        if llama_cpp.llama_decode(self._context, batch):
            raise SystemExit("llama.cpp could not decode")
        self._cached = past + len(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (keep, self._vocabulary))
