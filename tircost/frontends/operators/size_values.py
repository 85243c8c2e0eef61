"""What TVM's simplifier cannot prove of a size, found by working it out for every value of its variables.

Exporters write a slice's length with nested minima and maxima, although it may be just `2 * n - 1`.
"""

import math
import operator
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tircost.ir.walk import variables_in

_MOST_VALUES = 2**18
_OPERATIONS: dict[type, Any] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
}


def _evaluated(size: Any, axes: dict[Any, np.ndarray]) -> Any:
    if isinstance(size, tirx.IntImm):
        return np.int64(size.value)
    if isinstance(size, tvm.ir.Var):
        return axes[size]
    return _OPERATIONS[type(size)](_evaluated(size.a, axes), _evaluated(size.b, axes))


def _axes(size: Any, analyzer: tvm.sym.Analyzer) -> dict[Any, np.ndarray] | None:
    """The values of each of its variables, along an axis of its own. None if they are too many."""
    bounds = {each: analyzer.const_int_bound(each) for each in sorted(variables_in(size), key=str)}
    if not 0 < math.prod(each.max_value - each.min_value + 1 for each in bounds.values()) <= _MOST_VALUES:
        return None
    values = (np.arange(each.min_value, each.max_value + 1) for each in bounds.values())
    return dict(zip(bounds, np.ix_(*values), strict=True))


def values_of(size: Any, analyzer: tvm.sym.Analyzer) -> np.ndarray | None:
    """With an axis for each variable. None if they are too many, or cannot be worked out."""
    if (axes := _axes(size, analyzer)) is None:
        return None
    try:
        with np.errstate(all="raise"):
            return np.asarray(_evaluated(size, axes))
    except (KeyError, FloatingPointError):  # Another kind of node, or a division by zero.
        return None


def linear_form(size: Any, analyzer: tvm.sym.Analyzer) -> Any:
    """A sum of multiples of its variables that is always equal to it, or None. That of a condition is 0 or 1."""
    axes, values = _axes(size, analyzer), values_of(size, analyzer)
    if axes is None or values is None:
        return None
    form = found = first = int(values.flat[0])
    for at, (variable, axis) in enumerate(axes.items() if values.dtype != bool else ()):
        slope, least = int(values.take(min(1, axis.size - 1), at).flat[0]) - first, int(axis.min())
        form, found = form + (variable - least) * slope, found + (axis - least) * slope
    if not (values == found).all():
        return None
    return form if isinstance(form, int) else analyzer.simplify(form)
