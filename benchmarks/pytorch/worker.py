"""What a contestant's process does. It imports PyTorch only once its caches are set."""

from __future__ import annotations

import importlib
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks import THREADS
from benchmarks.pretrained_models import tokens
from shoal.ir import Array


class Work(NamedTuple):
    module: Any
    answer: Callable[[Any], list[Any]]
    """Runs the module, compiled or not, and returns the tensors to check."""
    finish: Callable[[], object] = lambda: None


def bert_inference(small: bool) -> Work:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if small:
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1))
    else:
        model = transformers.BertModel.from_pretrained("google-bert/bert-base-uncased")
    inputs = {name: torch.from_numpy(array) for name, array in tokens(1, 128).items()}

    def answer(module: Any) -> list[Any]:
        with torch.no_grad():
            return list(module(**inputs).values())

    return Work(model.eval(), answer)


def dit_training(small: bool) -> Work:
    import torch

    model = importlib.import_module("diffusers").DiTTransformer2DModel(
        num_attention_heads=6, attention_head_dim=64, num_layers=1 if small else 12, sample_size=32
    )
    for block in model.transformer_blocks:  # Inductor draws other random numbers than eager mode does
        block.norm1.emb.class_embedder.dropout_prob = 0
    images, wanted = torch.randn(2, 4, 4, 32, 32)
    times, labels = torch.randint(1000, (2, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def answer(module: Any) -> list[Any]:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(module(images, times, labels).sample, wanted)
        loss.backward()
        # The keys' bias shifts all scores alike, so its gradient is only rounding error.
        return [loss, *(x.grad for name, x in model.named_parameters() if not name.endswith("to_k.bias"))]

    return Work(model.train(), answer, optimizer.step)


def resnet_training(small: bool) -> Work:
    import torch

    from benchmarks.model_zoo import SPECIMENS

    model, size = SPECIMENS["resnet18"].build(), 64 if small else 224
    images, labels = torch.randn(8, 3, size, size), torch.randint(1000, (8,))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def answer(module: Any) -> list[Any]:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(images), labels)
        loss.backward()
        # Rounding tips some ReLUs the other way, which moves the gradients before them by a few percent.
        return [loss, *(x.grad for x in model.fc.parameters())]

    return Work(model.train(), answer, optimizer.step)


def gpt2_generation(small: bool) -> Work:
    """The model as `from_pretrained` leaves it, with its weights mapped from the file."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any
    if small:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1)).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = {name: torch.from_numpy(tokens(1, 12)[name]) for name in ("input_ids", "attention_mask")}
    settings = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}

    def answer(forward: Any) -> list[Any]:
        model.forward = forward
        result = model.generate(**prompt, **settings, return_dict_in_generate=True, output_logits=True)
        return [result.sequences, *result.logits]

    return Work(model.forward, answer)


GENERATION = "distilgpt2 generation, 32 tokens"
CASES = {
    "BERT-base inference, 1x128 tokens": bert_inference,
    "DiT-S/2 training step, batch of 4": dit_training,
    "ResNet-18 training step, batch of 8": resnet_training,
    GENERATION: gpt2_generation,
}

_work: Work


def start(case: str, backend: str | None, caches: str, small: bool) -> tuple[float, list[Array]]:
    """Build and compile the work. Returns the seconds that its first call took, and its answer."""
    global _work
    # Inductor keeps its precompiled headers in the folder for temporary files.
    os.environ.update(SHOAL_CACHE_DIR=caches, TORCHINDUCTOR_CACHE_DIR=caches, TMPDIR=caches)
    tempfile.tempdir = None
    import torch

    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    _work = CASES[case](small)
    started = time.perf_counter()
    if backend:
        _work = _work._replace(module=torch.compile(_work.module, backend=backend))
    answer = _work.answer(_work.module)
    return time.perf_counter() - started, [tensor.detach().numpy() for tensor in answer]


def step() -> None:
    _work.answer(_work.module)
    _work.finish()
