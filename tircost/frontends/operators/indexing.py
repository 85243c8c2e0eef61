"""Operators whose indices are data. A later pass makes any index outside 0 to size - 1 an error."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from tvm import relax

from tircost.frontends.operators import graph
from tircost.frontends.operators.arithmetic import remainder
from tircost.frontends.operators.data_sizes import as_size, expecting, places_of_nonzeros
from tircost.frontends.operators.graph import NotStatic, Size, Unsupported
from tircost.frontends.operators.low_bit import LowBitMatrix
from tircost.frontends.operators.shapes import arange, cut, positions, select, squeeze, stack
from tircost.frontends.operators.table import movement
from tircost.frontends.operators.tensor import (
    Tensor,
    are_small,
    constant,
    elements,
    emit,
    emit_several,
    number,
    vector,
    where,
)
from tircost.ir.dataflow import bound_value
from tircost.ir.expressions import operator_name

# ONNX's and torch's names for the ways to combine an update, and Relax's.
_REDUCTIONS = {"none": "update", "add": "add", "mul": "mul", "max": "max", "min": "min"}


def _reduction(name: str) -> str:
    if name not in _REDUCTIONS:
        raise Unsupported(f"the reduction {name} is not supported")
    return _REDUCTIONS[name]


def from_the_end(indices: Tensor, size: Size | Tensor) -> Tensor:
    """Where a negative index counts from the end."""
    indices = indices.astype("int64")
    if indices.known is not None and not indices.has_sizes and (indices.known >= 0).all():
        return indices
    return where(indices < 0, indices + size, indices)


def _require_elements(x: Tensor, indices: Tensor) -> None:
    if x.is_empty and not indices.is_empty:
        raise Unsupported("it indexes a tensor that has no elements")


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis, indices = x.axis(axis), indices.astype("int64")
    if indices.known is not None and not indices.has_sizes and graph.is_static(x.shape[axis]):
        outside = [at for at in indices.known.ravel().tolist() if not 0 <= at < x.shape[axis]]
        if outside:
            raise Unsupported(f"the index {outside[0]} is outside an axis of {x.shape[axis]}")
        if are_small([x, indices]):
            return constant(np.take(elements(x), indices.known.reshape(-1), axis), x.dtype).reshape(
                [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
            )
        # A slice fuses with its neighbours, but would be another kernel in each step of a loop.
        if not indices.ndim and not graph.current().is_repeating:
            return select(x, axis, number(indices))
    _require_elements(x, indices)
    return emit(relax.op.take(x.expr, indices.expr, axis))


def at_most(counts: Tensor, most: Size) -> Tensor:
    """The counts as int64. The call fails if one is larger, or negative."""
    return take(arange(graph.simplified(most + 1)), counts, 0)


@movement("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    indices = from_the_end(indices, x.shape[axis])
    if isinstance(x, LowBitMatrix) and not x.is_transposed and x.axis(axis) == 0:
        return x.rows.picked(lambda table: take(table, indices, 0)).expanded().astype(x.dtype)
    return take(x, indices, axis)


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`indices` may be shorter than `x` along the other axes."""
    _require_elements(x, indices)
    return emit(relax.op.gather_elements(x.expr, indices.astype("int64").expr, x.axis(axis)))


@movement("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return take_along(x, from_the_end(indices, x.shape[axis]), axis)


def take_points(x: Tensor, points: Tensor) -> Tensor:
    """The last axis of `points` has an index for each of the first axes of `x`."""
    _require_elements(x, points)
    return emit(relax.op.gather_nd(x.expr, points.expr, 0))


def as_points(coordinates: Sequence[Tensor]) -> Tensor:
    shape = graph.broadcast_shape(*(each.shape for each in coordinates))
    return stack([each.broadcast_to(shape) for each in coordinates], -1)


@movement("GatherND")
def gather_nd(x: Tensor, points: Tensor, *, batch_dims: int = 0) -> Tensor:
    (depth,) = graph.static(points.shape[-1:])
    points = from_the_end(points, vector(x.shape[batch_dims : batch_dims + depth]))
    if not batch_dims:
        return take_points(x, points)
    batches = [positions(points.shape[:-1], axis) for axis in range(batch_dims)]
    return take_points(x, as_points([*batches, *(select(points, -1, at) for at in range(depth))]))


def put_points(x: Tensor, points: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    """Updates are applied in order, so of several at one place the last one stays."""
    if points.is_empty or updates.is_empty:
        return x
    _require_elements(x, points)
    if x.dtype == "bool":
        return put_points(x.astype("int32"), points, updates.astype("int32"), reduction).astype("bool")
    if points.ndim == 1:
        points, updates = points.unsqueeze(0), updates.unsqueeze(0)
    return emit(relax.op.scatter_nd(x.expr, points.expr, updates.expr, _reduction(reduction)))


@movement("ScatterND")
def scatter_nd(x: Tensor, points: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    (depth,) = graph.static(points.shape[-1:])
    updates = expecting(updates, [*points.shape[:-1], *x.shape[depth:]])
    return put_points(x, from_the_end(points, vector(x.shape[:depth])), updates, reduction)


def _repeated_along_rows(indices: Tensor) -> Tensor | None:
    """The index of each row, if they are a broadcast of those, as a graph network's are."""
    call = bound_value(graph.current().builder, indices.expr)
    if operator_name(call) != "relax.broadcast_to":
        return None
    source = emit(call.args[0])
    return source if graph.same_shape(source.shape, [indices.shape[0], *[1] * (indices.ndim - 1)]) else None


def put_along(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "none") -> Tensor:
    axis, indices = x.axis(axis), indices.astype("int64")
    for each, size in enumerate(indices.shape):
        updates = cut(updates, each, 0, size)
    others = [each for each in range(x.ndim) if each != axis]
    # TVM's own operator is right only if the other axes are whole.
    if all(graph.same(x.shape[each], indices.shape[each]) for each in others) and x.dtype != "bool":
        if others and not axis and (rows := _repeated_along_rows(indices)) is not None:
            return put_points(x, rows.reshape([indices.shape[0], 1]), updates, reduction)
        _require_elements(x, indices)
        scattered = relax.op.scatter_elements(x.expr, indices.expr, updates.expr, axis, _reduction(reduction))
        return x if indices.is_empty else emit(scattered)
    coordinates = [indices if each == axis else positions(indices.shape, each) for each in range(x.ndim)]
    return put_points(x, as_points(coordinates), updates, reduction)


@movement("ScatterElements Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return put_along(x, from_the_end(indices, x.shape[axis]), updates, axis, reduction)


@movement("TensorScatter")
def write_into_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    """Each row of the batch has a start of its own along the axis."""
    axis = cache.axis(axis)
    outer = update.shape[: axis + 1]
    places = positions(outer, axis)
    if starts is not None:
        places = places + starts.unsqueeze(*range(1, axis + 1))
    if mode == "circular":
        places = remainder(places, places.like(cache.shape[axis]))
    return put_points(cache, as_points([*(positions(outer, each) for each in range(axis)), places]), update)


@movement("ReverseSequence")
def reverse_sequences(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    steps, ends = positions(x.shape[:2], time_axis), lengths.unsqueeze(time_axis)
    sources, rows = where(steps < ends, ends - 1 - steps, steps), positions(x.shape[:2], batch_axis)
    return take_points(x, as_points([rows, sources] if time_axis else [sources, rows]))


@movement("ai.onnx.ml.ArrayFeatureExtractor")
def pick_features(x: Tensor, indices: Tensor) -> Tensor:
    return take(x.unsqueeze(0) if x.ndim == 1 else x, indices.reshape([-1]), -1)


def is_hot(indices: Tensor, count: Size, axis: int) -> Tensor:
    """With a new axis of `count` places, of which each index names one."""
    indices = indices.unsqueeze(axis)
    shape = list(indices.shape)
    shape[axis] = count
    return indices.equal(positions(shape, axis))


@movement("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, opset: int) -> Tensor:
    """An index outside the depth gives no hot element."""
    count = int(number(depth)) if depth.is_float else number(depth)
    indices = from_the_end(indices, count) if opset >= 11 else indices.astype("int64")
    return where(is_hot(indices, count, axis), select(values, 0, 1), select(values, 0, 0))


@movement("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    kept = nonzero(condition).reshape([-1])
    return take(x.reshape([-1]), kept, 0) if axis is None else take(x, kept, axis)


@movement("NonZero")
def nonzero(x: Tensor) -> Tensor:
    if x.known is None or x.has_sizes:
        return places_of_nonzeros(x.widened().reshape(x.shape or [1]))
    return constant(np.argwhere(elements(x)).T, "int64")


def _first_of_sorted(x: Tensor, count: Size, axis: int, is_descending: bool) -> list[Tensor]:
    """Relax's own operator takes only a constant count."""
    keys = x.astype("uint8") if x.dtype == "bool" else x.widened()
    order = take(emit(relax.op.argsort(keys.expr, axis, is_descending, "int64")), arange(count), axis)
    return [take_along(x, order, axis), order]


@movement(aten="topk")
def top_k(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """Of equal elements, the first comes first. A NaN is the largest."""
    if not x.ndim:
        return [squeeze(each) for each in top_k(x.unsqueeze(0), k, 0, largest)]
    count, axis = number(k), x.axis(axis)
    if not graph.is_static(count):
        return _first_of_sorted(x, count, axis, bool(largest))
    if not graph.holds(count <= x.shape[axis]):
        raise Unsupported(f"it asks for {count} of {x.shape[axis]} elements")
    if count == 0 or x.is_empty:
        values = cut(x, axis, 0, count)
        return [values, values.astype("int64")]
    keys = x.astype("uint8") if x.dtype == "bool" else x.widened()
    values, indices = emit_several(relax.op.topk(keys.expr, count, axis, "both", bool(largest), "int64"))
    return [values.astype(x.dtype), indices]


@movement("TopK")
def onnx_top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """A detector asks for at most as many boxes as it has found."""
    if isinstance(k, Tensor) and k.known is None:
        return _first_of_sorted(x, as_size(at_most(k, x.shape[axis])), x.axis(axis), bool(largest))
    with suppress(NotStatic):
        return top_k(x, k, axis, largest)
    return _first_of_sorted(x, number(k), x.axis(axis), bool(largest))  # A call with too few elements fails.
