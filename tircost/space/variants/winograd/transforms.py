"""The matrices of Winograd's transforms, and their products as expressions."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from math import prod
from typing import Any

from tvm import tirx

from tircost.ir.expressions import dtype_of

WINDOW = 3
# The finite points at which polynomials are evaluated, by the side of the square of outputs.
POINTS = {4: (0, 1, -1, 2, -2), 2: (0, 1, -1)}
Matrix = list[list[Fraction]]


def transform_matrices(side: int) -> tuple[Matrix, Matrix, Matrix]:
    """Toom and Cook's transforms of the data, of the weights, and back to the outputs."""
    points, zero = list(map(Fraction, POINTS[side])), Fraction(0)

    def expanded(roots: list[Fraction]) -> list[Fraction]:
        coefficients = [Fraction(1)]
        for root in roots:
            coefficients = [
                low - root * same
                for low, same in zip([zero, *coefficients], [*coefficients, zero], strict=True)
            ]
        return coefficients + [zero] * (len(points) - len(roots))

    others = [[each for each in points if each != point] for point in points]
    data = [*map(expanded, others), expanded(points)]
    weights = [
        [point**power / prod(point - each for each in rest) for power in range(WINDOW)]
        for point, rest in zip(points, others, strict=True)
    ]
    back = [[*(point**power for point in points), Fraction(power == side - 1)] for power in range(side)]
    return data, [*weights, [Fraction(power == WINDOW - 1) for power in range(WINDOW)]], back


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


def row_times(matrix: Matrix, row: Any, term: Callable[[int], Any], pairs: Sequence[Sequence[int]]) -> Any:
    """A row of the matrix times the terms. Unrolling settles the choice of row.

    Terms are summed within `pairs` first, since rows then have sums in common, which LLVM computes once.
    """
    sums = []
    for weights in matrix:
        groups = [[(weights[at], term(at)) for at in pair if weights[at]] for pair in pairs]
        factor, total = _combined([_combined(group) for group in groups if group])
        sums.append(total if factor == 1 else _scaled(total, factor))
    return reduce(
        lambda rest, at: tirx.Select(row == at, sums[at], rest), range(len(sums) - 2, -1, -1), sums[-1]
    )
