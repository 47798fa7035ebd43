"""The back end for `torch.compile(module, backend="shoal")`. PyTorch finds it through an entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shoal.errors import ShoalError
from shoal.pytorch.versions import explain_version_errors, require_pytorch

__all__ = ["backend"]


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile an FX graph that TorchDynamo captured. `mode` selects Inductor's presets, and is ignored."""
    require_pytorch()
    options = {"pack_weights": True, **(options or {})}
    for name, value in options.items():
        if name != "pack_weights":
            raise ShoalError(f"unknown option {name!r}: the only one is 'pack_weights'")
        if not isinstance(value, bool):
            raise ShoalError(f"the option {name!r} must be True or False, and it is {value!r}")
    with explain_version_errors():
        from shoal.pytorch.aot_autograd import compile_fx

        return compile_fx(module, example_inputs, **options)
