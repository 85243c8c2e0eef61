"""Sums, extremes and their kin over axes. A maximum is NaN if any of its elements is, as in numpy and torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax

from tircost.frontends.operators import graph
from tircost.frontends.operators.arithmetic import exp, is_infinite, is_nan, log, power, sqrt
from tircost.frontends.operators.graph import Unsupported
from tircost.frontends.operators.shapes import cut, flatten, flip, pad, positions, squeeze
from tircost.frontends.operators.table import operator
from tircost.frontends.operators.tensor import (
    Tensor,
    are_small,
    constant,
    elements,
    emit,
    listed,
    number,
    where,
)

Axes = Sequence[int]
Reduction = Callable[[Tensor, Axes, bool], Tensor]


def _reduced(x: Tensor, axes: Axes, keepdims: bool, build: Any, fold: Any, identity: Any) -> Tensor:
    axes = sorted({x.axis(axis) for axis in axes}) if x.ndim else []
    if not axes:
        return x
    if x.is_empty:
        kept = [
            1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes
        ]
        return x.like(identity).broadcast_to(kept)
    if are_small([x]) and (not x.has_sizes or fold in (np.sum, np.prod)):
        with np.errstate(all="ignore"):
            values = fold(elements(x), tuple(axes), keepdims=True)
        return constant(values if keepdims else values.squeeze(tuple(axes)), x.dtype)
    return emit(build(x.expr, axes, bool(keepdims)))


def total(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    return _reduced(x, axes, keepdims, relax.op.sum, np.sum, 0)


def product(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    return _reduced(x, axes, keepdims, relax.op.prod, np.prod, 1)


def count(x: Tensor, axes: Axes) -> Any:
    return graph.product([x.shape[axis] for axis in axes]) if x.ndim else 1


def mean(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    if not x.is_float:
        return (total(x.astype("int64"), axes, keepdims) / count(x, axes)).astype(x.dtype)
    if not graph.is_static(count(x, axes)):  # The sum can be tuned, if another kernel works out the count.
        return (total(x.widened(), axes, keepdims) / count(x, axes)).astype(x.dtype)
    return _reduced(x, axes, keepdims, relax.op.mean, np.mean, math.nan)


def largest(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    if x.dtype == "bool":
        return largest(x.astype("uint8"), axes, keepdims).astype("bool")
    return _reduced(
        x, axes, keepdims, relax.op.max, np.max, -math.inf if x.is_float else np.iinfo(x.dtype).min
    )


def smallest(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    if x.dtype == "bool":
        return smallest(x.astype("uint8"), axes, keepdims).astype("bool")
    return _reduced(
        x, axes, keepdims, relax.op.min, np.min, math.inf if x.is_float else np.iinfo(x.dtype).max
    )


def p_norm(x: Tensor, p: float, axes: Axes, keepdims: bool) -> Tensor:
    if p == 1:
        return total(abs(x), axes, keepdims)
    if p == 2:
        return sqrt(total(x * x, axes, keepdims))
    return power(total(power(abs(x), x.like(p)), axes, keepdims), x.like(1 / p))


def log_sum_exp(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    peak = largest(x, axes, True)
    peak = where(is_infinite(peak), 0, peak)
    result = log(total(exp(x - peak), axes, True)) + peak
    return result if keepdims else squeeze(result, list(axes))


def deviations(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """`x` less its mean, and the mean.

    The sum is of differences from the first element, so a mean far above the spread costs no digits.
    """
    first = x
    for axis in axes if x.ndim and not x.is_empty else ():
        first = cut(first, axis, 0, 1)
    first = x.like(0) if x.is_empty else where(is_infinite(first), 0, first)
    shifted = x - first
    rest = mean(shifted, axes, True)
    return shifted - rest, first + rest


def _in_floats(reduction: Reduction) -> Reduction:
    def function(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
        return reduction(x if x.is_float else x.astype("float64"), axes, keepdims).astype(x.dtype)

    return function


def _register(name: str, reduction: Reduction) -> None:
    @operator(name)
    def convert(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        named = [] if axes is None else listed(axes)
        return reduction(x, named if named or noop_with_empty_axes else range(x.ndim), bool(keepdims))


_register("ReduceSum", total)
_register("ReduceProd", product)
_register("ReduceMean", mean)
_register("ReduceMax", largest)
_register("ReduceMin", smallest)
_register("ReduceL1", lambda x, axes, keep: p_norm(x, 1, axes, keep))
_register("ReduceSumSquare", lambda x, axes, keep: total(x * x, axes, keep))
_register("ReduceL2", _in_floats(lambda x, axes, keep: p_norm(x, 2, axes, keep)))
_register("ReduceLogSum", _in_floats(lambda x, axes, keep: log(total(x, axes, keep))))
_register("ReduceLogSumExp", _in_floats(log_sum_exp))


def place_of(x: Tensor, extreme: Reduction, axis: int, keepdims: bool, last: bool = False) -> Tensor:
    """The index of the first, or last, extreme element along an axis. A NaN is extreme."""
    if not x.ndim:
        return constant(0, "int64")
    if graph.same(x.shape[axis], 0):
        raise Unsupported("its axis has no elements")
    x = x.astype("uint8") if x.dtype == "bool" else x
    is_extreme = x.equal(extreme(x, [axis], True))
    if x.is_float:
        is_extreme = is_extreme | is_nan(x)
    places = positions(x.shape, axis).astype("int32")
    if last:
        return largest(where(is_extreme, places, 0), [axis], keepdims).astype("int64")
    return smallest(where(is_extreme, places, 2**31 - 1), [axis], keepdims).astype("int64")


@operator("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return place_of(x, largest, axis, bool(keepdims), bool(select_last_index))


@operator("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return place_of(x, smallest, axis, bool(keepdims), bool(select_last_index))


@operator(aten="cumsum")
def running_sum(x: Tensor, axis: int, *, dtype: str) -> Tensor:
    x = x.astype(dtype).widened()
    if not x.ndim or x.is_empty:
        return x
    if are_small([x]) and not x.has_sizes:
        return constant(np.cumsum(elements(x), axis), x.dtype)
    return emit(relax.op.cumsum(x.expr, x.axis(axis), x.dtype))


@operator(aten="cumprod")
def running_product(x: Tensor, axis: int, *, dtype: str) -> Tensor:
    x = x.astype(dtype).widened()
    return x if not x.ndim or x.is_empty else emit(relax.op.cumprod(x.expr, x.axis(axis), x.dtype))


def _register_running(name: str, running: Callable[..., Tensor], identity: int) -> None:
    @operator(name)
    def convert(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        along = x.axis(number(axis))
        x = flip(x, [along]) if reverse else x
        if exclusive:
            x = pad(x, [(1, -1) if each == along else (0, 0) for each in range(x.ndim)], value=identity)
        results = running(x, along, dtype=x.dtype)
        return flip(results, [along]) if reverse else results


_register_running("CumSum", running_sum, 0)
_register_running("CumProd", running_product, 1)


def softmax(x: Tensor, axis: int) -> Tensor:
    if not x.ndim:
        return softmax(x.unsqueeze(0), 0).reshape([])
    return emit(relax.op.nn.softmax(x.expr, x.axis(axis)))


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - largest(x, [axis], True)
    return shifted - log(total(exp(shifted), [axis], True))


def hardmax(x: Tensor, axis: int) -> Tensor:
    return place_of(x, largest, axis, True).equal(positions(x.shape, axis)).astype(x.dtype)


def _register_along_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name)
    def convert(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        """Before opset 13, the axes from this one on were joined."""
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        first = x.axis(1 if axis is None else axis)
        if first == x.ndim - 1:
            return function(x, first)
        return function(flatten(x, axis=first), 1).reshape(x.shape)


_register_along_axis("Softmax", softmax)
_register_along_axis("LogSoftmax", log_softmax)
_register_along_axis("Hardmax", hardmax)
