"""What turns an encoder's hidden states into one embedding: the modules of sentence-transformers."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TypeAlias

import msgspec
import numpy as np

from shoal.errors import ShoalError
from shoal.formats.file_io import error_context
from shoal.formats.hf_checkpoint import CONFIG, HfCheckpoint
from shoal.formats.model_config import ConfigReader
from shoal.ir import Array
from shoal.llm.encoder_checkpoint import EncoderCheckpoint

MODULES = "modules.json"

Step: TypeAlias = Callable[[Array], Array]
"""A module's work on one text. Pooling takes its states [tokens, hidden], and the others take a vector."""

_POOLINGS: dict[str, Step] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, weights=np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""How older files choose their poolings, in the order in which the results are concatenated."""
_TANH = "torch.nn.modules.activation.Tanh"
_ACTIVATIONS: dict[str, Step] = {
    _TANH: np.tanh,
    "torch.nn.modules.activation.ReLU": lambda vector: np.maximum(vector, 0),
    "torch.nn.modules.linear.Identity": lambda vector: vector,
}
_FOLDER_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


class Module(msgspec.Struct):
    """An entry of modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The name of a class of sentence-transformers, whose packages vary by release, or another's path."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


def read_modules(checkpoint: EncoderCheckpoint) -> list[Module]:
    """The modules that the repository lists. There are none unless sentence-transformers saved it."""
    if not checkpoint.folder.fetch_if_exists(MODULES):
        return []
    try:
        return msgspec.json.decode(checkpoint.folder.text(MODULES), type=list[Module])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ShoalError(f"{MODULES}: {error}") from None


def default_pooling(config: ConfigReader) -> str:
    """The pooling of a model that names none. In a causal model, only the last token has seen all others."""
    is_causal = any(str(each).endswith("ForCausalLM") for each in config.get("architectures", list, []))
    return "lasttoken" if is_causal and config.get("is_causal", bool, True) else "mean"


def default_steps(pooling: str) -> list[Step]:
    return [_POOLINGS[pooling], normalize]


def module_steps(checkpoint: EncoderCheckpoint, modules: list[Module], *, has_prompt: bool) -> list[Step]:
    """The steps of the modules that follow the Transformer, which is the ONNX graph."""
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "Normalize"}.issuperset(kinds[2:]):
        raise ShoalError(
            f"{MODULES} lists {', '.join(kinds)}, and Shoal supports only Transformer, then Pooling, then "
            "Dense and Normalize: export a graph that outputs sentence_embedding"
        )
    pooling = _pooling(_module_config(checkpoint, modules[1]), has_prompt)
    return [pooling, *(_dense(checkpoint, x) if x.kind == "Dense" else normalize for x in modules[2:])]


def normalize(vector: Array) -> Array:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


def _module_config(checkpoint: EncoderCheckpoint, module: Module) -> ConfigReader:
    if not _FOLDER_NAME.fullmatch(module.path):
        raise ShoalError(f"{MODULES}: the path {module.path!r} is not the name of a folder beside it")
    if not checkpoint.folder.fetch_if_exists(name := f"{module.path}/{CONFIG}"):
        raise ShoalError(f"{name}, which {MODULES} calls for, is missing")
    return checkpoint.settings(name)


def _pooling(config: ConfigReader, has_prompt: bool) -> Step:
    if has_prompt:
        config.choice("include_prompt", [True], True)
    modes = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag, bool, False)] or ["mean"]
    if "pooling_mode" in config:
        stated = config.get("pooling_mode", object)
        modes = [str(mode) for mode in stated] if isinstance(stated, list) and stated else [str(stated)]
    if unknown := [mode for mode in modes if mode not in _POOLINGS]:
        raise ShoalError(f"pooling_mode is {unknown[0]!r}, and Shoal supports only {', '.join(_POOLINGS)}")
    return lambda states: np.concatenate([_POOLINGS[mode](states) for mode in modes])


def _dense(checkpoint: EncoderCheckpoint, module: Module) -> Step:
    config = _module_config(checkpoint, module)
    activation = _ACTIVATIONS[config.choice("activation_function", _ACTIVATIONS, _TANH)]
    config.choice("use_residual", [False], False)
    for key in ("module_input_name", "module_output_name"):
        config.choice(key, ["sentence_embedding"], "sentence_embedding")
    size = config.count("out_features")
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (size, config.count("in_features"))}
    if config.get("bias", bool, True):
        shapes["linear.bias"] = (size,)
    with error_context(module.path):
        stored = HfCheckpoint(f"{checkpoint.root}/{module.path}/{CONFIG}").weights()
        arrays = {name: weight.array.astype(np.float32) for name, weight in stored.items()}
        if (found := {name: array.shape for name, array in arrays.items()}) != shapes:
            raise ShoalError(f"its configuration calls for the weights {shapes}, and it has {found}")
    bias = arrays.get("linear.bias", np.zeros(size, np.float32))
    return functools.partial(_apply_dense, module.path, arrays["linear.weight"], bias, activation)


def _apply_dense(name: str, weight: Array, bias: Array, activation: Step, vector: Array) -> Array:
    if len(vector) != weight.shape[1]:
        raise ShoalError(f"{name} takes {weight.shape[1]} features, and its input has {len(vector)}")
    return activation(weight @ vector + bias)
