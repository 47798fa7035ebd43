"""The workloads of the pytorch suite, and the worker process that runs one with a given back end.

PyTorch is imported inside functions, because the cache directories must be set before it loads.
"""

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


class Workload(NamedTuple):
    module: Any
    run: Callable[[Any], list[Any]]
    """Calls the module that it is given, compiled or not, and returns the tensors to check."""
    finish: Callable[[], object] = lambda: None


def bert_inference(small: bool) -> Workload:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if small:
        model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1))
    else:
        model = transformers.BertModel.from_pretrained("google-bert/bert-base-uncased")
    inputs = {name: torch.from_numpy(array) for name, array in tokens(1, 128).items()}

    def run(module: Any) -> list[Any]:
        with torch.no_grad():
            return list(module(**inputs).values())

    return Workload(model.eval(), run)


def dit_training(small: bool) -> Workload:
    import torch

    model = importlib.import_module("diffusers").DiTTransformer2DModel(
        num_attention_heads=6, attention_head_dim=64, num_layers=1 if small else 12, sample_size=32
    )
    # Label dropout is turned off, because Inductor's random numbers differ from eager mode's.
    for block in model.transformer_blocks:
        block.norm1.emb.class_embedder.dropout_prob = 0
    images, targets = torch.randn(2, 4, 4, 32, 32)
    times, labels = torch.randint(1000, (2, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def run(module: Any) -> list[Any]:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(module(images, times, labels).sample, targets)
        loss.backward()
        # The key bias shifts all attention scores equally, so its gradient is only noise and is not checked.
        return [loss, *(x.grad for name, x in model.named_parameters() if not name.endswith("to_k.bias"))]

    return Workload(model.train(), run, optimizer.step)


def resnet_training(small: bool) -> Workload:
    import torch

    from benchmarks.model_zoo import ZOO

    model, size = ZOO["resnet18"].build(), 64 if small else 224
    images, labels = torch.randn(8, 3, size, size), torch.randint(1000, (8,))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def run(module: Any) -> list[Any]:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(images), labels)
        loss.backward()
        # Only the last layer is checked: rounding flips ReLUs, moving earlier gradients by a few percent.
        return [loss, *(x.grad for x in model.fc.parameters())]

    return Workload(model.train(), run, optimizer.step)


def gpt2_generation(small: bool) -> Workload:
    """Generate with distilgpt2 straight from `from_pretrained`, so its weights stay memory-mapped."""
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

    def run(forward: Any) -> list[Any]:
        model.forward = forward
        result = model.generate(**prompt, **settings, return_dict_in_generate=True, output_logits=True)
        return [result.sequences, *result.logits]

    return Workload(model.forward, run)


GENERATION = "distilgpt2 generation, 32 tokens"
CASES = {
    "BERT-base inference, 1x128 tokens": bert_inference,
    "DiT-S/2 training step, batch of 4": dit_training,
    "ResNet-18 training step, batch of 8": resnet_training,
    GENERATION: gpt2_generation,
}

_workload: Workload


def start(case: str, backend: str | None, caches: str, small: bool) -> tuple[float, list[Array]]:
    """Build and compile a workload. Return the seconds that its first call took, and that call's outputs."""
    global _workload
    # TMPDIR is set too, because Inductor caches its precompiled headers in the temporary directory.
    os.environ.update(SHOAL_CACHE_DIR=caches, TORCHINDUCTOR_CACHE_DIR=caches, TMPDIR=caches)
    tempfile.tempdir = None
    import torch

    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    _workload = CASES[case](small)
    started = time.perf_counter()
    if backend:
        _workload = _workload._replace(module=torch.compile(_workload.module, backend=backend))
    outputs = _workload.run(_workload.module)
    return time.perf_counter() - started, [tensor.detach().numpy() for tensor in outputs]


def step() -> None:
    _workload.run(_workload.module)
    _workload.finish()
