"""Creates and caches the language models' GGUF files, with llama.cpp's own converter and quantiser."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.fresh_process import fresh_process
from benchmarks.llm import llama_cpp_baseline
from benchmarks.pretrained_models import EXPORTS
from shoal.formats import hub
from shoal.formats.hf_checkpoint import CONFIG, HfCheckpoint
from shoal.system import atomic_path

UNQUANTIZED = "BF16"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


@dataclass(frozen=True, eq=False)
class LanguageModel:
    name: str
    repository: str
    """The Hugging Face repository of the model, or for a model with random weights, of its tokenizer."""
    random_config: dict[str, Any] | None = None
    """The configuration of a model that has random weights."""


SMOLLM2_135M = LanguageModel("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct")
SMOLLM2_1_7B = LanguageModel("SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
GRANITE = LanguageModel("Granite-3.1-1B-A400M", "ibm-granite/granite-3.1-1b-a400m-instruct")
QWEN3_5 = LanguageModel(
    "Qwen3.5-0.8B-random",
    SMOLLM2_135M.repository,
    {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
)


def gguf_path(kind: str, model: LanguageModel = SMOLLM2_135M, *, pure: bool = False) -> Path:
    """A model's file in one of llama.cpp's mixes. In a `pure` file, all matrices have the mix's main type."""
    path = EXPORTS / f"{model.name.lower()}-{kind}{'-pure' * pure}.gguf"
    if path.exists():
        return path
    unquantized = None if kind == UNQUANTIZED else gguf_path(UNQUANTIZED, model)
    print(f"writing {path}", file=sys.stderr)
    EXPORTS.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as scratch:
        if unquantized:
            llama_cpp_baseline.quantize(unquantized, scratch, kind, pure=pure)
        elif model.random_config:
            with tempfile.TemporaryDirectory(dir=EXPORTS) as folder, fresh_process() as process:
                process.submit(_save_random_model, model, folder).result()
                _convert(Path(folder), scratch, "--no-mtp")  # it has no head for multi-token prediction
        else:
            _convert(_download(model.repository), scratch)
    return path


def _convert(folder: Path, path: Path, *options: str) -> None:
    script = Path(os.environ.get("SHOAL_LLAMA_CPP", EXPORTS.parent / "llama.cpp"), "convert_hf_to_gguf.py")
    if not script.exists():
        raise SystemExit(f"{script} is missing: `make bench` downloads llama.cpp's source")
    command = [sys.executable, str(script), str(folder), f"--outfile={path}", "--outtype=bf16", *options]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(f"llama.cpp could not convert {folder}:\n{result.stderr[-2000:]}")


def _download(repository: str) -> Path:
    """Download a model's weights and tokenizer, and return their folder."""
    config = f"{hub.SCHEME}{repository}/{CONFIG}"
    HfCheckpoint(config).weights()
    for name in _TOKENIZER_FILES:
        hub.resolve_beside(config, name)
    return hub.resolve(config).parent


def _save_random_model(model: LanguageModel, folder: str) -> None:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**model.random_config or {})
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in _TOKENIZER_FILES:  # the converter pads the vocabulary to the model's size
        shutil.copyfile(hub.resolve(f"{hub.SCHEME}{model.repository}/{name}"), Path(folder, name))
