"""ATen's own ways to make, move and index tensors."""

import math
from collections.abc import Sequence
from typing import Any

from tircost.frontends.operators import graph, indexing, reductions, shapes
from tircost.frontends.operators.graph import Size, Unsupported
from tircost.frontends.operators.table import movement
from tircost.frontends.operators.tensor import Tensor, compute, scalar, where

# By torch's name, the way to combine an update, and the value that changes nothing.
_SCATTER_REDUCTIONS = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("mul", 1),
    "amax": ("max", -math.inf),
    "amin": ("min", math.inf),
}


def _as(value: Any, dtype: str) -> Tensor:
    return value.astype(dtype) if isinstance(value, Tensor) else scalar(value, dtype)


@movement(aten="full")
def full(shape: Sequence[Size], value: Any, *, dtype: str) -> Tensor:
    return _as(value, dtype).broadcast_to(shape)


@movement(aten="full_like fill")
def full_like(x: Tensor, value: Any, *, dtype: str) -> Tensor:
    return full(x.shape, value, dtype=dtype)


@movement(aten="scalar_tensor")
def scalar_tensor(value: Any, *, dtype: str) -> Tensor:
    return _as(value, dtype)


@movement(aten="arange")
def arange(*ends: Any, dtype: str) -> Tensor:
    start, end, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    if "int" in dtype and any(isinstance(each, float) for each in ends):
        raise Unsupported("it counts integers between floats")
    return shapes.number_range(start, end, step, dtype)


@movement(aten="copy")
def copy(x: Tensor, source: Any, non_blocking: bool) -> Tensor:
    return _as(source, x.dtype).broadcast_to(x.shape)


@movement(aten="where.self")
def choose(condition: Tensor, a: Any, b: Any, *, dtype: str) -> Tensor:
    return where(condition.astype("bool"), _as(a, dtype), _as(b, dtype))


@movement(aten="masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return where(mask, _as(value, x.dtype), x)


@movement(aten="expand expand_copy")
def expand(x: Tensor, shape: Sequence[Size], *, implicit: bool = False) -> Tensor:
    return x.broadcast_to([1 if isinstance(size, int) and size == -1 else size for size in shape])


@movement(aten="transpose.int transpose_copy")
def swap_axes(x: Tensor, a: int, b: int) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[a], order[b] = order[b], order[a]
    return x.transpose(order)


@movement(aten="cat")
def concatenate(parts: Sequence[Tensor], axis: int, *, dtype: str) -> Tensor:
    """An empty vector joins a tensor of any rank."""
    kept = [each for each in parts if not (each.ndim == 1 and each.is_empty)]
    return shapes.concatenate([each.astype(dtype) for each in kept], axis) if kept else parts[0]


def _by_axis(x: Tensor, widths: Sequence[Size]) -> list[tuple[Size, Size]]:
    """The widths of a padding start at the last axis."""
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


@movement(aten="constant_pad_nd")
def constant_pad(x: Tensor, widths: Sequence[Size], value: Any) -> Tensor:
    return shapes.pad(x, _by_axis(x, widths), value=value)


@movement(aten="_pad_circular")
def circular_pad(x: Tensor, widths: Sequence[Size]) -> Tensor:
    if min(graph.static(widths)) < 0:
        raise Unsupported("it crops")
    return shapes.pad(x, _by_axis(x, widths), "wrap")


@movement(aten="unfold unfold_copy")
def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    """Windows along an axis, whose elements lie along a new last one."""
    if not x.ndim or x.is_empty:
        raise Unsupported("it has no elements along an axis")
    axis, shape = x.axis(axis), [*x.shape, size]
    shape[axis] = graph.simplified((shape[axis] - size) // step + 1)

    def element(index: list[Any], source: Any) -> Any:
        *place, within = index
        place[axis] = place[axis] * step + within
        return source[tuple(place)]

    return compute("unfold", shape, element, x)


@movement(aten="diagonal.default diagonal_copy")
def diagonal(x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    """It lies along a new last axis."""
    axes = [x.axis(rows), x.axis(columns)]
    x = x.transpose([*(each for each in range(x.ndim) if each not in axes), *axes])
    x = shapes.cut(shapes.cut(x, x.ndim - 2, max(-offset, 0)), x.ndim - 1, max(offset, 0))
    shape = [*x.shape[:-2], graph.smaller(*x.shape[-2:])]
    return (
        x.reshape(shape)
        if x.is_empty
        else compute("diagonal", shape, lambda at, source: source[(*at, at[-1])], x)
    )


@movement(aten="masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.broadcast_to(graph.broadcast_shape(x.shape, mask.shape))
    counts = reductions.running_sum(mask.reshape([-1]), 0, dtype="int64").reshape(mask.shape)
    return where(mask, indexing.take(source.reshape([-1]), where(mask, counts - 1, 0), 0), x)


@movement(aten="tril")
def lower_triangle(x: Tensor, diagonal: Size) -> Tensor:
    return shapes.triangle(x, diagonal, upper=0)


@movement(aten="triu")
def upper_triangle(x: Tensor, diagonal: Size) -> Tensor:
    return shapes.triangle(x, diagonal, upper=1)


@movement(aten="slice_scatter")
def slice_scatter(x: Tensor, source: Tensor, axis: int, start: Any, end: Any, step: int) -> Tensor:
    axis, source = x.axis(axis), source.astype(x.dtype)
    places = range(graph.static([x.shape[axis]])[0])[slice(start, end, step)]
    if not places:
        return x
    if step > 1:
        indices = shapes.positions(source.shape, axis) * step + places[0]
        return indexing.put_along(x, indices.broadcast_to(source.shape), source, axis)
    return shapes.concatenate(
        [shapes.cut(x, axis, 0, places[0]), source, shapes.cut(x, axis, places.stop)], axis
    )


@movement(aten="select_scatter")
def select_scatter(x: Tensor, source: Tensor, axis: int, index: int) -> Tensor:
    return slice_scatter(x, source.unsqueeze(x.axis(axis)), axis, index, index + 1 or None, 1)


@movement(aten="embedding")
def embedding(table: Tensor, indices: Tensor, *for_gradients: Any) -> Tensor:
    return indexing.take(table, indices, 0)


@movement(aten="one_hot")
def one_hot(indices: Tensor, count: int) -> Tensor:
    if graph.static([count])[0] < 1:
        raise Unsupported("the data decides its number of classes")
    return indexing.is_hot(indexing.at_most(indices, count - 1), count, -1)


def _with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else x.unsqueeze(0)


@movement(aten="index_select")
def index_select(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    picked = indexing.take(_with_an_axis(x), _with_an_axis(indices), axis)
    return picked if x.ndim else picked.reshape([])


@movement(aten="gather")
def gather(x: Tensor, axis: int, indices: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if indices.is_empty:
        return indices.astype(x.dtype)
    return indexing.take_along(_with_an_axis(x), _with_an_axis(indices), axis).reshape(indices.shape)


def _scattered(x: Tensor, axis: int, indices: Tensor, source: Any, reduction: str) -> Tensor:
    if indices.is_empty:
        return x
    indices = _with_an_axis(indices)
    updates = (
        _with_an_axis(source) if isinstance(source, Tensor) else x.like(source).broadcast_to(indices.shape)
    )
    wide = _with_an_axis(x).widened()
    return indexing.put_along(wide, indices, updates.astype(wide.dtype), axis, reduction).reshape(x.shape)


@movement(aten="scatter.src scatter.value")
def scatter(x: Tensor, axis: int, indices: Tensor, source: Any) -> Tensor:
    return _scattered(x, axis, indices, source, "none")


@movement(aten="scatter_add")
def scatter_add(x: Tensor, axis: int, indices: Tensor, source: Tensor) -> Tensor:
    return _scattered(x, axis, indices, source, "add")


@movement(aten="scatter_reduce.two")
def scatter_reduce(
    x: Tensor, axis: int, indices: Tensor, source: Tensor, kind: str, *, include_self: bool = True
) -> Tensor:
    if not x.is_float:
        raise Unsupported("only floats are converted")
    reduction, identity = _SCATTER_REDUCTIONS[kind]
    start = x if include_self else scatter(x, axis, indices, identity)
    result = _scattered(start, axis, indices, source, reduction)
    if kind != "mean":
        return result
    counts = _scattered(result.like(include_self).broadcast_to(x.shape), axis, indices, 1, "add")
    return result / where(counts.equal(0), 1, counts)


def _put_slices(x: Tensor, axis: int, indices: Tensor, source: Tensor, reduction: str) -> Tensor:
    """Unlike `index_put`'s, these indices do not count from the end."""
    target, updates = (_with_an_axis(each).moveaxis(axis, 0) for each in (x, source))
    points = indices.astype("int64").reshape([graph.product(indices.shape), 1])
    return indexing.put_points(target, points, updates, reduction).moveaxis(0, axis).reshape(x.shape)


@movement(aten="index_copy")
def index_copy(x: Tensor, axis: int, indices: Tensor, source: Tensor) -> Tensor:
    return _put_slices(x, axis, indices, source, "none")


@movement(aten="index_fill")
def index_fill(x: Tensor, axis: int, indices: Tensor, value: Any) -> Tensor:
    """torch decomposes it into `index_copy`, although its own indices may count from the end."""
    axis, shape = x.axis(axis), list(_with_an_axis(x).shape)
    places = indexing.from_the_end(indices, shape[axis])
    shape[axis] = graph.product(indices.shape)
    return _put_slices(x, axis, places, _as(value, x.dtype).broadcast_to(shape), "none")


@movement(aten="index_add")
def index_add(x: Tensor, axis: int, indices: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    x, source = (each.astype("int32") if each.dtype == "bool" else each.widened() for each in (x, source))
    return _put_slices(x, axis, indices, source if alpha == 1 else source * alpha, "add")


class _AdvancedIndex:
    """`x[i, :, j]`, as points in the first axes of `x` once the indexed axes have been moved there."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        given = {axis: each for axis, each in enumerate(indices) if each is not None}
        if not given or any(each.dtype in ("bool", "uint8") for each in given.values()):
            raise Unsupported("a mask as an index gives a shape that depends on the data")
        self.axes = list(given)
        self.order = [*given, *(axis for axis in range(x.ndim) if axis not in given)]
        self.coordinates = [indexing.from_the_end(each, x.shape[axis]) for axis, each in given.items()]
        self.shape = graph.broadcast_shape(*(each.shape for each in self.coordinates))
        self.rest = [x.shape[axis] for axis in self.order[len(given) :]]
        # The indices' axes stand where the indexed ones stood if those are neighbours, and else in front.
        before = self.axes[0] if self.axes[-1] - self.axes[0] < len(given) else 0
        own, others = range(len(self.shape)), range(len(self.shape), len(self.shape) + len(self.rest))
        self.result_order = [*others[:before], *own, *others[before:]]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@movement(aten="index.Tensor _unsafe_index")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    found = _AdvancedIndex(x, indices)
    if len(found.axes) == 1:
        return indexing.take(x, found.coordinates[0], found.axes[0])
    picked = indexing.take_points(x.transpose(found.order), indexing.as_points(found.coordinates))
    return picked.transpose(found.result_order)


@movement(aten="index_put _unsafe_index_put")
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype == "bool" and not values.ndim and not accumulate:
        return where(mask.unsqueeze(*range(mask.ndim, x.ndim)), values.astype(x.dtype), x)
    found, wide = _AdvancedIndex(x, indices), x.widened() if accumulate else x
    shape = [[*found.shape, *found.rest][axis] for axis in found.result_order]
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :])
    updates = values.astype(wide.dtype).broadcast_to(shape).transpose(_inverse(found.result_order))
    points = indexing.as_points(found.coordinates)
    result = indexing.put_points(
        wide.transpose(found.order), points, updates, "add" if accumulate else "none"
    )
    return result.transpose(_inverse(found.order))


@movement(aten="sort.default sort.stable")
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[Tensor]:
    return indexing.top_k(x, x.shape[dim] if x.ndim else 1, dim, descending)
