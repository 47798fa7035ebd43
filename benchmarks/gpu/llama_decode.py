"""The `llama` stage: times a decode step with random weights, from a host token to logits on the host."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import shoal as sh
from benchmarks.gpu import DEVICE, timing, workloads
from benchmarks.gpu.timing import EAGER, SHOAL, TORCH_DEVICE, torch
from benchmarks.report import PERCENT, Metric, Row, Table
from benchmarks.single_sequence import SingleSequence
from benchmarks.timing import Runner
from shoal.formats.weight_conversion import Weight
from shoal.models.decoder import EMBEDDING, Decoder

_STEPS = 16
"""The runners cycle through this many positions, so that consecutive steps have different context lengths."""
_BFLOAT16_ERROR = 0.1


def table(quick: bool) -> Table:
    model = workloads.TINY_LLAMA if quick else workloads.LLAMA_1B
    weights, past = workloads.llama_weights(model), model.context // 2
    tokens = np.random.default_rng(0).integers(0, model.vocab_size, past + _STEPS).tolist()
    baseline = _TorchLlama(model, weights, torch.bfloat16)
    expected = _TorchLlama(model, weights, torch.float32).prefill(tokens[: past + 1])
    baseline.prefill(tokens)
    graph, layout = model.step(weights, model.context)
    decoder = SingleSequence(sh.Session(DEVICE).compile(graph), layout)
    decoder.next_logits(tokens[:past])
    ends = itertools.cycle(range(past + 1, len(tokens) + 1))

    def torch_runner(forward: Callable[..., Any]) -> Runner:
        step_inputs = timing.tensor([[0], [0]])
        steps = itertools.cycle(
            [torch.tensor([[tokens[position]], [position]]) for position in range(past, len(tokens))]
        )
        return lambda: [forward(step_inputs.copy_(next(steps))).cpu()]

    runners: dict[str, Runner] = {SHOAL: lambda: [decoder.next_logits(tokens[: next(ends)])[0]]}
    runners |= {EAGER: torch_runner(baseline.forward)} | timing.compiled(baseline.forward, torch_runner)
    times = timing.check_and_time(runners, [expected], _STEPS, quick, _BFLOAT16_ERROR)
    nbytes = sum(weight.array.nbytes for weight in weights.values())
    fraction = Metric(nbytes / times.seconds[SHOAL] / timing.copy_rate(quick), PERCENT)
    row: Row = {**times.cells(), **times.speed(target=1), **times.rate(nbytes), "Of the copy rate": fraction}
    return Table(
        "A Llama decode step",
        f"Median microseconds for a token after {past}, with {nbytes / 1e9:.2f} GB of bfloat16 weights in "
        f"{model.num_hidden_layers} layers. Shoal's activations are float32, and PyTorch's bfloat16. "
        "GB/s counts the weights. "
        f"The GPU copies {timing.copy_rate(quick) / 1e9:,.0f} GB/s, read and written.",
        [row],
    )


class _TorchLlama:
    """The PyTorch baseline: a Llama with a static KV cache and fused projections, as in gpt-fast."""

    def __init__(self, model: Decoder, weights: Mapping[str, Weight], dtype: Any) -> None:
        def merged(*names: str) -> Any:
            bits = np.concatenate([weights[name].array.view(np.int16) for name in names])
            return timing.static_address(
                torch.tensor(bits, device=TORCH_DEVICE).view(torch.bfloat16).to(dtype)
            )

        def cache() -> Any:
            shape = (1, model.num_key_value_heads, model.context, model.head_dim)
            return timing.static_address(torch.zeros(shape, dtype=dtype, device=TORCH_DEVICE))

        groups = [
            "attn_norm",
            "attn_q attn_k attn_v",
            "attn_output",
            "ffn_norm",
            "ffn_gate ffn_up",
            "ffn_down",
        ]
        self.model, self.embedding, self.norm = model, merged(EMBEDDING), merged("output_norm.weight")
        self.frequencies = timing.tensor(np.tile(model.rope.rope.frequencies, 2).astype(np.float32))
        self.layers = [
            [
                *(merged(*(f"blk.{n}.{name}.weight" for name in group.split())) for group in groups),
                cache(),
                cache(),
            ]
            for n in range(model.num_hidden_layers)
        ]

    def prefill(self, tokens: list[int]) -> Any:
        return self.forward(torch.tensor([tokens, list(range(len(tokens)))], device=TORCH_DEVICE))

    def forward(self, step_inputs: Any) -> Any:
        """Return the last token's logits. The input has two rows: the token ids, and their positions."""
        model, functional, tokens, positions = self.model, torch.nn.functional, step_inputs[0], step_inputs[1]
        count, size, heads, kv_heads = (
            tokens.shape[0],
            model.head_dim,
            model.num_attention_heads,
            model.num_key_value_heads,
        )
        x, angles = self.embedding[tokens], positions[:, None] * self.frequencies
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        mask = (torch.arange(model.context, device=TORCH_DEVICE) <= positions[:, None]).repeat(
            heads // kv_heads, 1
        )

        def norm(x: Any, gain: Any) -> Any:
            return functional.rms_norm(x, (model.hidden_size,), gain, model.rms_norm_eps)

        def rope(x: Any) -> Any:
            return x * cos + torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1) * sin

        for first_gain, qkv, out, second_gain, gate_and_up, down, keys, values in self.layers:
            every_head = functional.linear(norm(x, first_gain), qkv).view(1, count, -1, size).transpose(1, 2)
            q, k, v = every_head.split([heads, kv_heads, kv_heads], 1)
            keys[:, :, positions], values[:, :, positions] = rope(k), v
            y = functional.scaled_dot_product_attention(
                rope(q).reshape(1, kv_heads, -1, size), keys, values, mask
            )
            x = x + functional.linear(y.reshape(heads, count, size).transpose(0, 1).flatten(1), out)
            gate, up = functional.linear(norm(x, second_gain), gate_and_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return functional.linear(norm(x[-1:], self.norm), self.embedding)[0]
