"""Searches for the scales with which a block format represents given weights most accurately.

A weight `x` is approximated by `scale * level - floor`, where a group of weights shares the scale and the
floor. Arrays here are [position in the group, group, block] or [group, block], so that every NumPy call runs
along long rows, and a sum over a group adds whole rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shoal.ir import Array

_MARGINS = [(below, above) for below in (0, -0.35, 0.35) for above in (0, -0.8, -0.4, 0.4)]
"""In a format with floors, how many steps beyond the outermost levels a group's two extremes are tried."""


class Levels:
    """The integers that a quantised weight can stand for, listed in the order of their stored codes."""

    def __init__(self, levels: Sequence[int]) -> None:
        self.low, self.high = min(levels), max(levels)
        self.is_uniform = list(levels) == list(range(self.low, self.high + 1))
        # The midpoints between integers are multiples of 0.5, so one entry per half step is exact.
        probes = np.arange(self.low + 0.25, self.high + 0.5, 0.5)
        self._codes = np.abs(probes[:, None] - levels).argmin(-1).astype(np.uint8)
        self._nearest = np.array(levels, np.float32)[self._codes]

    def nearest(self, steps: Array) -> Array:
        """Round to the nearest level. `steps` is overwritten."""
        if self.is_uniform:
            np.rint(steps.clip(self.low, self.high, out=steps), out=steps)
        else:
            self._nearest.take(self._half_steps(steps), mode="clip", out=steps)
        return steps

    def codes(self, steps: Array) -> Array:
        """Return the code of the nearest level. `steps` is overwritten."""
        if self.is_uniform:
            return self.nearest(steps) - self.low
        return np.asarray(self._codes.take(self._half_steps(steps), mode="clip"))

    def extreme_targets(self) -> list[float]:
        """The positions among the levels at which a group's value of the largest magnitude is tried.

        The more levels there are, the more a search gains from scales that happen to suit the other values.
        """
        if self.is_uniform:
            return list(np.linspace(self.low - 0.6, self.low * 0.85, 4 - self.low // 4))
        return [end * ratio for end in (self.low, self.high) for ratio in (1, 1.07, 0.92)]

    def _half_steps(self, steps: Array) -> Array:
        steps -= self.low
        steps *= 2
        return steps.astype(np.int32)


class Fit(NamedTuple):
    """A scale and a floor for each group, and the error that they leave."""

    scale: Array
    floor: Array
    error: Array


class Factored(NamedTuple):
    """A value for each group, stored as a float16 for the block times a small integer for the group."""

    unit: Array
    multiples: Array

    @property
    def values(self) -> Array:
        return np.asarray(self.unit * self.multiples)


class _Moments(NamedTuple):
    """Weighted sums over each group, of the chosen levels `l` and the weights `x`."""

    l: Array  # noqa: E741
    ll: Array
    lx: Array


class ScaleSearch:
    """Minimises a weighted squared error over the groups of `x`.

    A weight's importance is its magnitude plus its group's RMS. Plain least squares would clip the largest
    weights, which costs a model more than the same error in small ones.
    """

    def __init__(self, x: Array, levels: Levels, *, has_floor: bool) -> None:
        self._x, self._levels, self._has_floor = x, levels, has_floor
        self._importance = np.abs(x) + np.sqrt(_dot(x, x) / len(x))
        self._total, self._total_x = self._importance.sum(0), _dot(self._importance, x)
        self._steps, self._weighted = np.empty_like(x), np.empty_like(x)

    def fit(self) -> Fit:
        """Find each group's best scale and floor, as if both could be any float32."""
        best = _best(self._refitted(scale, floor) for scale, floor in self._guesses())
        return _best([best, self._refitted(best.scale, best.floor)])

    def choose(self, candidates: Iterable[tuple[Array, Array]]) -> Fit:
        """Pick each group's best pair of a scale and a floor."""
        return _best(self._scored(self._moments(scale, floor), scale, floor) for scale, floor in candidates)

    def factor(self, fit: Fit, low: int, high: int) -> tuple[Factored, Factored]:
        """Express the scales and the floors with multiples from `low` to `high`.

        Each multiple may round either way, since the levels are then chosen again to suit it.
        """
        scale_unit, floor_unit = _unit(fit.scale, low, high), _unit(fit.floor, low, high)
        scales, floors = _roundings(fit.scale, scale_unit, low, high), [fit.floor]
        if self._has_floor:
            floors = _roundings(fit.floor, floor_unit, low, high)
        best = self.choose((scale, floor) for scale in scales for floor in floors)
        return (
            Factored(scale_unit, np.rint(best.scale * reciprocal(scale_unit))),
            Factored(floor_unit, np.rint(best.floor * reciprocal(floor_unit))),
        )

    def codes(self, scale: Array, floor: Array) -> Array:
        return self._levels.codes(self._divided(scale, floor))

    def _guesses(self) -> Iterator[tuple[Array, Array]]:
        """Yield scales and floors that put each group's extremes at or near the outermost levels."""
        levels = self._levels
        if self._has_floor:
            floor, largest = np.maximum(-self._x.min(0), 0), self._x.max(0)
            for below, above in _MARGINS:
                scale = (largest + floor) / np.float32(levels.high + below + above)
                yield scale, np.maximum(floor - np.float32(below) * scale, 0)
            return
        extreme = extremes(self._x)
        for target in levels.extreme_targets():
            yield extreme / np.float32(target), np.zeros_like(extreme)

    def _refitted(self, scale: Array, floor: Array) -> Fit:
        """Round with a scale and a floor, and solve for those that best suit the resulting levels."""
        sums = self._moments(scale, floor)
        if self._has_floor:
            determinant = self._total * sums.ll - sums.l * sums.l
            solved = (sums.l * sums.lx - sums.ll * self._total_x) / determinant
            floor = np.where(determinant > 1e-4 * self._total * sums.ll, np.maximum(solved, 0), floor)
        return self._scored(sums, np.where(sums.ll > 0, (sums.lx + floor * sums.l) / sums.ll, scale), floor)

    def _scored(self, sums: _Moments, scale: Array, floor: Array) -> Fit:
        """The error omits the weighted sum of `x * x`, which is the same for every candidate."""
        error = scale * (scale * sums.ll - 2 * sums.lx)
        if self._has_floor:
            error += floor * (floor * self._total + 2 * (self._total_x - scale * sums.l))
        return Fit(scale, floor, error)

    def _moments(self, scale: Array, floor: Array) -> _Moments:
        levels = self._levels.nearest(self._divided(scale, floor))
        weighted = np.multiply(levels, self._importance, out=self._weighted)
        total = weighted.sum(0) if self._has_floor else np.zeros_like(scale)
        return _Moments(total, _dot(weighted, levels), _dot(weighted, self._x))

    def _divided(self, scale: Array, floor: Array) -> Array:
        shifted = np.add(self._x, floor, out=self._steps) if self._has_floor else self._x
        return np.asarray(np.multiply(shifted, reciprocal(scale), out=self._steps))


def extremes(x: Array) -> Array:
    """Return the first value of the largest magnitude along the first axis, with its sign."""
    smallest, largest = x.min(0), x.max(0)
    result: Array = np.where(largest > -smallest, largest, smallest)
    tied = x[:, is_tied := largest == -smallest]
    result[is_tied] = tied[np.abs(tied).argmax(0), np.arange(tied.shape[1])]
    return result


def reciprocal(x: Array) -> Array:
    """Return 1 / x, with 0 wherever that is not finite."""
    inverse = 1 / x
    return np.where(np.isfinite(inverse), inverse, 0)


def _dot(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("igb,igb->gb", a, b))


def _best(fits: Iterable[Fit]) -> Fit:
    best, *others = fits
    for fit in others:
        better = fit.error < best.error
        best = Fit(*(np.where(better, new, old) for new, old in zip(fit, best)))
    return best


def _unit(values: Array, low: int, high: int) -> Array:
    """Return each block's float16 that maps its largest value to the longer end of the range of multiples."""
    unit = extremes(values) / np.float32(low or high)
    # A subnormal float16 is coarse, so it rounds away from zero: the largest value must stay within range.
    unit = np.where(np.abs(unit) < 2.0**-14, np.copysign(np.ceil(np.abs(unit) * 2**24), unit) / 2**24, unit)
    return np.asarray(unit.astype(np.float16).astype(np.float32))


def _roundings(values: Array, unit: Array, low: int, high: int) -> list[Array]:
    below = np.floor(values * reciprocal(unit))
    return [multiple.clip(low, high) * unit for multiple in (below, below + 1)]
