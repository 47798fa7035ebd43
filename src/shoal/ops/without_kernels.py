"""Rare ops that have no kernels and run in NumPy on the host: determinant, bitcast and FFT."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from shoal.ir import Array, Checks, DType, RuleContext, Sample, Size, TensorType, Value, apply
from shoal.ir.dtypes import FLOATS, NUMBERS
from shoal.ir.op import RuleName
from shoal.ops.control_flow import HostOp
from shoal.system import require_memory


@dataclass(frozen=True)
class Determinant(HostOp, stored_as="determinant"):
    samples = (Sample(lambda x: apply(Determinant(), x), [(2, 4, 4)], (DType.float32, DType.float16)),)
    missing_rules: ClassVar[Mapping[RuleName, str]] = dict.fromkeys(
        ("vjp", "jvp"), "it would need an inverse"
    )

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        check.that(x.ndim >= 2, "it takes matrices")
        check.equal(x.shape[-2], x.shape[-1], "the matrices must be square")
        return TensorType(check.dtype(FLOATS, x), x.shape[:-2])

    def reference(self, x: Array) -> Array:
        return np.asarray(np.linalg.det(x.astype(np.float64)))

    def batch(self, at: RuleContext, x: Value) -> Value:
        return apply(self, x)


@dataclass(frozen=True)
class Bitcast(HostOp, stored_as="reinterpret"):
    """Reinterprets a tensor's bits as another dtype of the same width."""

    dtype: DType

    flat = True
    samples = (Sample(lambda x: apply(Bitcast(DType.int32), x), [(3, 5)], (DType.float32,)),)

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        check.that(self.dtype in NUMBERS and self.dtype.itemsize == x.dtype.itemsize, "the widths differ")
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        return x.view(self.dtype.numpy)

    def batch(self, at: RuleContext, x: Value) -> Value:
        return apply(self, x)


@dataclass(frozen=True)
class FFT(HostOp, stored_as="fourier"):
    """The discrete Fourier transform of [..., samples, 1 or 2], real or complex, cut or padded to `length`.

    With `onesided` the signal is real, and its spectrum is only the first half.
    """

    length: Size
    inverse: bool
    onesided: bool

    samples = (Sample(lambda x: apply(FFT(8, False, False), x), [(3, 7, 2)], (DType.float32,)),)
    missing_rules: ClassVar[Mapping[RuleName, str]] = dict.fromkeys(("vjp", "jvp"), "it is for inference")

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        check.that(x.ndim >= 2 and x.shape[-1] in (1, 2), "the last axis must have the size 1 or 2")
        check.at_least(self.length, 1, "the length must be positive")
        halved, real = self.onesided and not self.inverse, self.onesided and self.inverse
        shape = (*x.shape[:-2], self.length // 2 + 1 if halved else self.length, 1 if real else 2)
        return TensorType(check.dtype(FLOATS, x), shape)

    def reference(self, x: Array) -> Array:
        assert isinstance(self.length, int)
        require_memory(math.prod(x.shape[:-2]) * self.length * 32, "a Fourier transform")
        parts = x if x.dtype == np.float64 else x.astype(np.float32)
        signal = parts[..., 0] + (1j * parts[..., 1] if x.shape[-1] == 2 else 0)
        if self.inverse and self.onesided:
            return np.fft.irfft(signal, self.length)[..., None]
        result = (np.fft.ifft if self.inverse else np.fft.fft)(signal, self.length)
        if x.shape[-1] == 1 and not self.inverse:
            _perturb_exact_zeros(result)
        result = result[..., : self.length // 2 + 1] if self.onesided else result
        return np.stack([result.real, result.imag], -1)

    def batch(self, at: RuleContext, x: Value) -> Value:
        return apply(self, x)


def _perturb_exact_zeros(spectrum: Array) -> None:
    """Move the exact zeros in a real signal's spectrum by far less than a rounding error.

    Exporters write atan2 as `atan(imag / real)`, plus or minus pi. That gives NaN for an empty bin and -pi
    for a negative real one, where PyTorch gives 0 and +pi. Such models work in ONNX Runtime only because
    its rounding leaves few exact zeros. It does leave one at DC if the length is a power of two.
    """
    length, tiny = spectrum.shape[-1], 2.0**-60
    real_bins = [0] * (length.bit_count() > 1) + [length // 2] * (length % 2 == 0)
    spectrum.imag[..., real_bins] = np.clip(-spectrum.real[..., real_bins], 0, 1) * tiny
    if (is_empty := spectrum == 0).any():
        np.copyto(spectrum, np.fmin(abs(spectrum).max(-1, keepdims=True), 1) * tiny, where=is_empty)
