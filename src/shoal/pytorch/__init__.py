"""The back end behind `torch.compile(module, backend="shoal")`. PyTorch finds it by its entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shoal.errors import ShoalError
from shoal.pytorch.versions import blaming_a_later_release, require_pytorch

__all__ = ["backend"]


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile a graph that TorchDynamo captured. The modes are Inductor's, and all mean the same here."""
    require_pytorch()
    settings = {"pack_weights": True, **(options or {})}
    for name, setting in settings.items():
        if name != "pack_weights":
            raise ShoalError(f"unknown option {name!r}: the only one is 'pack_weights'")
        if not isinstance(setting, bool):
            raise ShoalError(f"the option {name!r} must be True or False, and it is {setting!r}")
    with blaming_a_later_release():
        from shoal.pytorch.aot_autograd import compile_captured

        return compile_captured(module, example_inputs, **settings)
