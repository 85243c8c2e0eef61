"""The matrices of Winograd's transforms, and their products as expressions."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from math import prod
from typing import Any, NamedTuple

from tvm import tirx

from tircost.ir.expressions import dtype_of

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # At which polynomials are evaluated, beside infinity.
Matrix = list[list[Fraction]]
Term = Callable[[int], Any]


class _Matrices(NamedTuple):
    into: Matrix
    of_weights: Matrix
    back: Matrix


class Transform(NamedTuple):
    """Along one dimension, `side` outputs of a filter with so many `taps`.

    A filter with too many for the points is cut into groups of `side`. Each reads the next tile's transformed data.
    """

    side: int
    taps: int

    @property
    def window(self) -> int:
        return self.taps if self.side + self.taps - 2 <= len(_POINTS) else self.side

    @property
    def groups(self) -> int:
        return -(-self.taps // self.window)

    @property
    def span(self) -> int:
        return self.side + self.window - 1

    def reach(self, tiles: int) -> int:
        """The pixels that so many neighbouring tiles read."""
        return tiles * self.side + self.groups * self.window - 1

    def into(self, row: Any, pixel: Term) -> Any:
        """An element of the transformed data. Unrolling settles the choice of `row`."""
        return _row_times(self._matrices().into, row, pixel, [range(0, self.span, 2), range(1, self.span, 2)])

    def of_weights(self, row: Any, tap: Term, scale: int = 1) -> Any:
        matrix = [[scale * each for each in own] for own in self._matrices().of_weights]
        return _row_times(matrix, row, tap, [range(0, self.window, 2), range(1, self.window, 2)])

    def back(self, row: Any, product: Term) -> Any:
        last = self.span - 1
        opposites = [range(at, min(at + 2, last)) for at in range(1, last, 2)]
        return _row_times(
            self._matrices().back, row, product, [(0,), *opposites, (last,)] if last else [(0,)]
        )

    def _matrices(self) -> _Matrices:
        """Toom and Cook's."""
        points, zero = list(map(Fraction, _POINTS[: self.span - 1])), Fraction(0)

        def expanded(roots: list[Fraction]) -> list[Fraction]:
            coefficients = [Fraction(1)]
            for root in roots:
                coefficients = [
                    low - root * same
                    for low, same in zip([zero, *coefficients], [*coefficients, zero], strict=True)
                ]
            return coefficients + [zero] * (len(points) - len(roots))

        others, powers = [[each for each in points if each != point] for point in points], range(self.window)
        weights = [
            [point**power / prod(point - each for each in rest) for power in powers]
            for point, rest in zip(points, others, strict=True)
        ]
        return _Matrices(
            [*map(expanded, others), expanded(points)],
            [*weights, [Fraction(power == powers[-1]) for power in powers]],
            [
                [*(point**power for point in points), Fraction(power == self.side - 1)]
                for power in range(self.side)
            ],
        )


def _scaled(value: Any, factor: Fraction) -> Any:
    return value * tirx.const(int(factor) if factor.denominator == 1 else float(factor), dtype_of(value))


def _combined(terms: list[tuple[Fraction, Any]]) -> tuple[Fraction, Any]:
    """A weighted sum, as a factor and an expression whose first term needs no multiplication."""
    (first, total), *rest = sorted(terms, key=lambda each: abs(each[0]) != 1)
    for factor, value in rest:
        ratio = factor / first
        if ratio == 1:
            total = total + value
        elif ratio == -1:
            total = total - value
        else:
            total = _scaled(value, ratio) + total
    return first, total


def _row_times(matrix: Matrix, row: Any, term: Term, pairs: Sequence[Sequence[int]]) -> Any:
    """Terms are summed within `pairs` first, since rows then have sums in common, which LLVM computes once."""
    sums = []
    for weights in matrix:
        groups = [[(weights[at], term(at)) for at in pair if weights[at]] for pair in pairs]
        factor, total = _combined([_combined(group) for group in groups if group])
        sums.append(total if factor == 1 else _scaled(total, factor))
    return reduce(
        lambda rest, at: tirx.Select(row == at, sums[at], rest), range(len(sums) - 2, -1, -1), sums[-1]
    )
