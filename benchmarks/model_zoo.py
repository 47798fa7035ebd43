"""A zoo of PyTorch models with sample inputs, and their export to ONNX with both of PyTorch's exporters."""

from __future__ import annotations

import contextlib
import functools
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from benchmarks.fresh_process import fresh_process
from benchmarks.onnx_runtimes import Inputs
from benchmarks.pretrained_models import EXPORTS, image, tokens
from shoal.formats import hub

_FEATURES = 64


class ZooModel(NamedTuple):
    name: str
    label: str
    build: Callable[[], nn.Module]
    """Builds the PyTorch module, which takes the inputs positionally and returns one tensor."""
    inputs: Inputs
    dynamic: tuple[int, ...]
    """The axes of every input that are dynamic in the exported ONNX file."""
    exporters: tuple[str, ...] = ("dynamo", "torchscript")

    def onnx_path(self, exporter: str) -> str:
        path = EXPORTS / f"{self.name}-{exporter}.onnx"
        if not path.exists():
            with fresh_process() as process:
                process.submit(export, self, exporter, path).result()
        return str(path)

    def reference_output(self) -> list[Any]:
        with torch.inference_mode():
            return [self.build().eval()(*map(torch.from_numpy, self.inputs.values()))]


class _FirstOutput(nn.Module):  # type: ignore[misc]
    def __init__(self, model: nn.Module, *names: str, **settings: Any) -> None:
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs)), **self.settings)[0]


def _pretrained(kind: str, repository: str, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(repository, **options)


class _Block(nn.Module):  # type: ignore[misc]
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        stride = filters // channels
        self.conv1, self.bn1 = nn.Conv2d(channels, filters, 3, stride, 1, bias=False), nn.BatchNorm2d(filters)
        self.conv2, self.bn2 = nn.Conv2d(filters, filters, 3, 1, 1, bias=False), nn.BatchNorm2d(filters)
        shortcut = [nn.Conv2d(channels, filters, 1, stride, bias=False), nn.BatchNorm2d(filters)]
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, x: torch.Tensor) -> Any:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def _resnet18() -> nn.Module:
    """Build ResNet-18 with timm's layer names and load timm's weights. timm itself would need torchvision."""
    network = nn.Sequential()
    stem = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "act1": nn.ReLU()}
    stages = {
        f"layer{number}": nn.Sequential(_Block(max(filters // 2, 64), filters), _Block(filters, filters))
        for number, filters in enumerate((64, 128, 256, 512), 1)
    }
    head = {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    for name, layer in (stem | {"maxpool": nn.MaxPool2d(3, 2, 1)} | stages | head).items():
        network.add_module(name, layer)
    network.load_state_dict(load_file(hub.resolve("hf://timm/resnet18.a1_in1k/model.safetensors")))
    return network


def _mobilenet() -> nn.Module:
    """Build MobileNetV2 with random weights. Batch norm is calibrated so that activations do not vanish."""
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = _FirstOutput(transformers.MobileNetV2ForImageClassification(config), "pixel_values")
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def _gpt2() -> nn.Module:
    model = _pretrained("GPT2LMHeadModel", "openai-community/gpt2")
    return _FirstOutput(model, "input_ids", "attention_mask", use_cache=False)


def _bert() -> nn.Module:
    model = _pretrained("BertModel", "google-bert/bert-base-uncased", add_pooling_layer=False)
    return _FirstOutput(model, "input_ids", "attention_mask", "token_type_ids")


def _whisper() -> nn.Module:
    return _FirstOutput(_pretrained("WhisperModel", "openai/whisper-tiny").encoder, "input_features")


class _Tagger(nn.Module):  # type: ignore[misc]
    """A sequence tagger with random weights: two recurrent layers, and a linear classifier at each step."""

    def __init__(self, kind: str, units: int, directions: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = getattr(nn, kind)(_FEATURES, units, 2, batch_first=True, bidirectional=directions == 2)
        self.labels = nn.Linear(directions * units, 10)

    def forward(self, x: torch.Tensor) -> Any:
        return self.labels(self.layers(x)[0])


def _recurrent(kind: str, units: int, directions: int, batch: int, steps: int) -> ZooModel:
    """Describe an LSTM or GRU model. Only TorchScript exports it, as dynamo would fix the sequence length."""
    label = f"{'Bidirectional ' * (directions - 1)}{kind}, {units} units, {batch}x{steps} steps"
    inputs = {"x": np.random.default_rng(0).standard_normal((batch, steps, _FEATURES), np.float32)}
    build, name = functools.partial(_Tagger, kind, units, directions), f"{kind}-{units}-{directions}-{batch}"
    return ZooModel(name.lower(), label, build, inputs, (0, 1), ("torchscript",))


def _first_inputs(inputs: Mapping[str, Any], count: int) -> Inputs:
    return dict(list(inputs.items())[:count])


_AUDIO = {"input_features": np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32) / 2}
ZOO = {
    model.name: model
    for model in (
        ZooModel("gpt2", "GPT-2, 128 tokens", _gpt2, _first_inputs(tokens(1, 128), 2), (0, 1)),
        ZooModel("whisper", "Whisper-tiny's encoder, 30 s", _whisper, _AUDIO, (0,)),
        ZooModel("bert", "BERT-base, 128 tokens", _bert, tokens(1, 128), (0, 1)),
        ZooModel("resnet18", "ResNet-18, one image", _resnet18, image(), (0,)),
        ZooModel("mobilenet", "MobileNetV2, one image", _mobilenet, image(), (0,)),
        _recurrent("LSTM", 64, 1, batch=1, steps=16),
        _recurrent("LSTM", 128, 2, batch=1, steps=100),
        _recurrent("LSTM", 256, 1, batch=32, steps=50),
        _recurrent("GRU", 128, 2, batch=8, steps=100),
    )
}


def export(entry: ZooModel, exporter: str, path: Path) -> None:
    """Export a model to ONNX. The graph file is moved into place last, so a partial export is redone."""
    names, axes = (
        list(entry.inputs),
        {axis: ("batch", "length", "width", "depth")[axis] for axis in entry.dynamic},
    )
    # The example batch is doubled, because the exporter would specialize a batch size of 1.
    examples = tuple(torch.from_numpy(np.concatenate([x, x])) for x in entry.inputs.values())
    module = _Positional(entry.build()).eval()
    options: dict[str, Any] = {"dynamo": False, "dynamic_axes": dict.fromkeys(names, axes)}
    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(axes for _ in names),)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, contextlib.redirect_stdout(sys.stderr):
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, examples, Path(scratch, path.name), input_names=names, **options)
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name):
            file.replace(path.parent / file.name)


class _Positional(nn.Module):  # type: ignore[misc]
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.module(*inputs)
