"""Indices that never fall as their variables grow, and the values that keep one below a size."""

from collections.abc import Collection
from typing import Any

import tvm
from tvm import tirx

from tircost.ir.expressions import is_positive_constant
from tircost.ir.walk import variables_in


def _uses(index: Any, variables: Collection[Any]) -> bool:
    return not variables_in(index).isdisjoint(variables)


def is_monotonic(index: Any, variables: Collection[Any]) -> bool:
    if isinstance(index, tvm.ir.Var) or not _uses(index, variables):
        return True
    if isinstance(index, tirx.Add):
        return is_monotonic(index.a, variables) and is_monotonic(index.b, variables)
    if isinstance(index, tirx.Sub):
        return is_monotonic(index.a, variables) and not _uses(index.b, variables)
    return (
        isinstance(index, tirx.Mul | tirx.FloorDiv)
        and is_positive_constant(index.b)
        and is_monotonic(index.a, variables)
    )


def limit_of(variable: Any, index: Any, size: Any) -> Any:
    """The value below which the variable keeps `index < size`, or None."""
    if index.same_as(variable):
        return size
    if isinstance(index, tirx.Add | tirx.Sub) and not _uses(index.b, [variable]):
        return limit_of(variable, index.a, size - index.b if isinstance(index, tirx.Add) else size + index.b)
    if isinstance(index, tirx.Add) and not _uses(index.a, [variable]):
        return limit_of(variable, index.b, size - index.a)
    if isinstance(index, tirx.Mul) and is_positive_constant(index.b):
        return limit_of(variable, index.a, (size + index.b - 1) // index.b)
    if isinstance(index, tirx.FloorDiv) and is_positive_constant(index.b):
        return limit_of(variable, index.a, size * index.b)
    return None
