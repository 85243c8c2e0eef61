"""Whether a network's output is the reference's, up to the rounding that adds up over its layers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from tircost.verify.compare import Arrays, differing, magnitude
from tircost.verify.tolerance import is_float, network_tolerance, tolerance

# An element's error may be that share of the output's largest value, but of no more than this many times its own
# size or the small elements'. So a mask's -1e9 excuses nothing beside it.
_REACH = 16
_SPREADS = 3  # How many times as far as the reference is from itself a library may be from it.
_MOST_VARIATIONS = 32
_UNSTEADY = 0.01  # If rounding changes this share of an output, then chance decides which elements.


def distances(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A NaN or an infinity is infinitely far from all but its like."""
    with np.errstate(all="ignore"):
        apart = np.abs(found.astype("float64") - wanted.astype("float64"))
    return np.where(differing(found, wanted, 0.0), np.nan_to_num(apart, nan=math.inf, posinf=math.inf), 0)


def largest_error(found: np.ndarray, wanted: np.ndarray) -> tuple[float, float]:
    """As it is, and as a share of the largest magnitude that is wanted."""
    error = float(distances(found, wanted).max(initial=0))
    return error, error / (magnitude(wanted, 1) or 1)


def is_alike(found: np.ndarray, wanted: np.ndarray) -> bool:
    return (found.shape, found.dtype) == (wanted.shape, wanted.dtype)


@dataclass(frozen=True)
class NetworkTolerance:
    """How far an output may be off with no further reason."""

    narrowest: str = "float64"  # Of the floats in which the network computes.
    least: float = 0.0  # A distance that is never too far.

    def share(self, dtype: Any) -> float:
        return max(network_tolerance(dtype), network_tolerance(self.narrowest))

    def margin(self, wanted: np.ndarray) -> np.ndarray | float:
        if not is_float(wanted.dtype):
            return 0.0
        largest = magnitude(wanted, 1)
        small = max(magnitude(wanted, 0.1), min(largest, 1) / 100) if largest else 1 / 100
        own = _REACH * np.fmax(np.abs(wanted.astype("float64")), small)
        margin = np.maximum(self.share(wanted.dtype) * np.minimum(own, largest or small), self.least)
        return np.minimum(margin, 0.5) if self._counts(wanted, largest) else margin

    def _counts(self, wanted: np.ndarray, largest: float) -> bool:
        """Whether the floats are whole numbers, as after `floor`, and not merely too large for a fraction."""
        step = largest * max(tolerance(wanted.dtype, 1), tolerance(self.narrowest, 1))
        return step < 0.5 and np.array_equal(wanted, np.rint(wanted), equal_nan=True)

    def for_extreme_inputs(self) -> Self:
        """Of a tiny value, `exp(x) - 1` and its like leave only the rounding of 1."""
        return replace(self, least=min(tolerance(self.narrowest, 1), tolerance("float32", 1)) / 10)

    def exceeded(self, found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Which elements are further off. All are, if the shape or the type is another."""
        if not is_alike(found, wanted):
            return np.ones(wanted.shape if wanted.size else 1, bool)
        return np.asarray(differing(found, wanted, self.margin(wanted)))


def _norms(values: np.ndarray) -> np.ndarray:
    """The largest, and the root of the mean square."""
    with np.errstate(over="ignore"):
        return np.array([values.max(initial=0), np.linalg.norm(values.ravel()) / math.sqrt(values.size or 1)])


class Spread:
    """How far one output of the reference moves when only its rounding changes."""

    def __init__(self, wanted: np.ndarray, rounding: NetworkTolerance) -> None:
        self._wanted, self._rounding, self._margin = wanted, rounding, rounding.margin(wanted)
        self._low = self._high = wanted
        self._furthest = np.zeros(wanted.shape)
        self._norms = np.zeros(2)
        self._most_moved = 0  # Elements, in one variation.

    def add(self, variation: np.ndarray) -> None:
        if not is_alike(variation, self._wanted):
            return
        apart = distances(variation, self._wanted)
        self._furthest = np.maximum(self._furthest, apart)
        self._low, self._high = np.minimum(self._low, variation), np.maximum(self._high, variation)
        self._norms = np.maximum(self._norms, _norms(np.nan_to_num(apart, posinf=0)))
        self._most_moved = max(self._most_moved, int(np.count_nonzero(apart > self._margin)))

    def unexplained(self, found: np.ndarray) -> np.ndarray:
        """An element is excused only where the reference itself moves."""
        if is_float(found.dtype):
            wrong = differing(found, self._wanted, self._margin + _SPREADS * self._furthest)
        else:
            wrong = (found < self._low) | (found > self._high)
        if wrong.any() and self._most_moved > found.size / 2:
            # In a quantized network all elements move, and a few variations show how far better together.
            apart = np.where(np.isinf(self._furthest), 0, distances(found, self._wanted))
            if (_norms(apart) <= _SPREADS * self._norms).all():
                return np.zeros(found.shape, bool)
        return np.asarray(wrong)

    @property
    def can_fail(self) -> bool:
        """Whether zeros would be found wrong, or else are right: an output may be what is left of a zero."""
        is_all_but_zero = self._furthest.max(initial=0) < self._rounding.share(self._wanted.dtype)
        return bool(is_all_but_zero or self.unexplained(np.zeros_like(self._wanted)).any())

    def could_be_chance(self, found: np.ndarray) -> bool:
        """Whether the reference is unsteady, and `found` differs from it no more often than it does itself."""
        moved = np.count_nonzero(differing(found, self._wanted, self._margin))
        return bool(self._most_moved >= _UNSTEADY * found.size and moved <= _SPREADS * self._most_moved)

    def explanation(self, found: np.ndarray) -> "Explanation":
        relative_spread = float(self._norms[0]) / (magnitude(self._wanted, 1) or 1)
        return Explanation(
            self.unexplained(found), self.can_fail, self.could_be_chance(found), relative_spread
        )


class Explanation(NamedTuple):
    """What `Spread` says of one output."""

    unexplained: np.ndarray
    can_fail: bool
    could_be_chance: bool
    relative_spread: float


def explain(
    found: Arrays, wanted: Arrays, variations: Iterable[Arrays], rounding: NetworkTolerance
) -> dict[str, Explanation]:
    """For each output in `found`. It takes only as many variations as it needs to explain them all."""
    spreads = {name: Spread(wanted[name], rounding) for name in found}
    for variation in islice(variations, _MOST_VARIATIONS):
        for name, spread in spreads.items():
            spread.add(variation[name])
        if not any(spread.unexplained(found[name]).any() for name, spread in spreads.items()):
            break
    return {name: spread.explanation(found[name]) for name, spread in spreads.items()}
