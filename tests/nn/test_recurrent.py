"""The recurrent layers on ragged batches, against PyTorch and transformers on each whole sequence."""

import functools

import numpy as np
import pytest
import tiny_language_models as tiny
import torch
from family_variants import VARIANTS
from testing_utils import assert_close

import shoal as sh
from shoal import ops
from shoal.formats.weight_conversion import Weight
from shoal.models import registry
from shoal.models.params import Params
from shoal.nn.cache import Cache, RaggedBatch

SLOTS, SIZE = 3, tiny.SIZES["hidden_size"]
SLOT_OF = {"a": 2, "b": 0, "c": 1, "d": 2}
STEPS = [{"a": 2, "b": 1}, {"c": 9, "b": 1, "a": 1}, {"b": 1, "c": 1}, {"b": 5, "d": 2, "c": 1}]
"""How many tokens of each sequence each step has. The sequence d starts in the slot that a has left."""
INPUTS = dict(zip(SLOT_OF, np.random.default_rng(0).normal(size=(4, 11, SIZE)).astype("f")))


class SlotCache:
    """The part of a cache that recurrent layers use, with each field of the batch as an input."""

    def __init__(self, graph):
        self.graph, axes = graph, ["count"] * 3 + ["sequences"] * 4
        self.batch = RaggedBatch(*(graph.input(x, (n,), "int32") for x, n in zip(RaggedBatch._fields, axes)))

    def state_slots(self, name, shape):
        return self.graph.state(name, (SLOTS, *shape))

    def state(self, name, shape):
        return Cache.state(self, name, shape)

    def set_state(self, name, value):
        self.graph.update(slots := self.graph.states[name], ops.scatter(slots, self.batch.slots, value))


def run_steps(program, steps):
    """Each sequence's outputs, after running these steps."""
    outputs = {name: [] for name in SLOT_OF}
    for step in steps:
        positions = [len(outputs[name]) + np.arange(count) for name, count in step.items()]
        lengths, ends = list(step.values()), np.cumsum(list(step.values()))
        sequence_ids, slots = np.repeat(range(len(step)), lengths), [SLOT_OF[name] for name in step]
        rows = slots, [slot if outputs[name] else -1 for name, slot in zip(step, slots)]
        batch = RaggedBatch(sequence_ids, np.hstack(positions), sequence_ids, ends - lengths, lengths, *rows)
        x = np.vstack([INPUTS[name][at] for name, at in zip(step, positions)])
        (y,) = program.run({"x": x} | {name: np.int32(each) for name, each in batch._asdict().items()})
        for name, rows in zip(step, np.split(y, ends[:-1])):
            outputs[name].extend(rows)
    return {name: np.array(rows) for name, rows in outputs.items()}


@functools.cache
def first_mixer(variant, device):
    """The token mixer of a tiny model's first layer as a program, and as a function in transformers."""
    module = tiny.make_module(VARIANTS[variant][0], **VARIANTS[variant][1])
    model, graph, layer = registry.from_config(module.config.to_dict()), sh.Graph(), module.model.layers[0]
    weights = registry.hf_weights(
        model, {k: Weight(x.detach().numpy()) for k, x in module.named_parameters()}
    )
    params = Params(graph, lambda name, shape: weights[name], model.rms_norm_eps, model.biased).of_layer(0)
    graph.set_outputs(model.mix_tokens(params, 0, graph.input("x", ("count", SIZE)), SlotCache(graph)))
    parts = (
        (layer.operator_norm, layer.conv) if variant == "lfm2" else (layer.input_layernorm, layer.linear_attn)
    )
    return sh.Session(device, 2).compile(graph), torch.nn.Sequential(*parts)


@pytest.mark.parametrize(("variant", "backend"), [("lfm2", "reference"), ("qwen3_5", "cpu")])
def test_each_sequence_of_a_ragged_batch_agrees_with_transformers(variant, backend):
    program, mixer = first_mixer(variant, backend)
    for name, actual in run_steps(program, STEPS).items():
        x = INPUTS[name][: len(actual)]
        assert_close(actual, x + mixer(torch.tensor(x)[None])[0].detach().numpy(), 1e-4)


def test_a_sequence_has_the_same_bits_alone_and_in_one_step():
    program, _ = first_mixer("qwen3_5", "cpu")
    for name, among_others in run_steps(program, STEPS).items():
        np.testing.assert_array_equal(run_steps(program, [{name: len(among_others)}])[name], among_others)
