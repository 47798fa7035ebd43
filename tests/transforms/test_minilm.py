"""Gradients through an imported model, against PyTorch's."""

import numpy as np
import pytest

import shoal as sh

pytestmark = pytest.mark.real_model


def twins(graph, module):
    """Each param of the graph with its PyTorch gradient. The exporter renamed and transposed the matrices."""
    for name, array in graph.arrays.items():
        for weight in module.parameters():
            for layout in (np.asarray, np.transpose):
                if weight.grad is not None and np.array_equal(layout(weight.detach().numpy()), array):
                    yield name, layout(weight.grad.numpy())


def test_gradients_agree_with_pytorch():
    import torch
    from transformers import AutoModel

    rng = np.random.default_rng(0)
    inputs = {
        "input_ids": rng.integers(1000, 30000, (2, 19)),
        "attention_mask": (np.arange(19) < [[19], [11]]).astype(np.int64),
        "token_type_ids": rng.integers(0, 2, (2, 19)),
    }
    d_output = rng.standard_normal((2, 19, 384), np.float32)
    module = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    hidden = module(**{name: torch.from_numpy(x) for name, x in inputs.items()}).last_hidden_state
    hidden.backward(torch.from_numpy(d_output))

    graph = sh.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    expected = dict(twins(graph, module))
    assert len(expected) == sum(weight.grad is not None for weight in module.parameters())
    _, *gradients = (
        sh.Session().compile(sh.grad_with_loss(graph, expected)).run(inputs | {"d_output": d_output})
    )

    errors = {}
    for (name, wanted), gradient in zip(expected.items(), gradients, strict=True):
        # Softmax cancels a bias on the keys, so that gradient is only rounding. The queries' gives a scale.
        scale = np.abs(expected[name.replace("key.bias", "query.bias")]).max()
        errors[name] = np.abs(gradient - wanted).max() / scale
    print(f"{len(errors)} gradients, largest relative error {max(errors.values()):.1e}")
    assert max(errors.values()) < 1e-3
