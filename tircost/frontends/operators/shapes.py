"""Operators that make tensors, or move their elements in ways that do not depend on any data."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tircost.frontends.operators import graph
from tircost.frontends.operators.graph import NotStatic, Size, Unsupported
from tircost.frontends.operators.table import movement
from tircost.frontends.operators.tensor import (
    Tensor,
    are_small,
    compute,
    constant,
    elements,
    emit,
    listed,
    number,
    scalar,
    vector,
    where,
)

_BEYOND = 2**31 - 1  # A slice's end that means "to the end".
_LARGEST_EXACT = 2**24  # Up to here, a float32 holds every integer.


def arange(count: Size) -> Tensor:
    if isinstance(count, int):
        return constant(np.arange(count, dtype="int64"))
    return compute("arange", [count], lambda index: index[0].astype("int64"))


def positions(shape: Sequence[Size], axis: int) -> Tensor:
    """Each element's index along an axis, in a shape that broadcasts to `shape`."""
    return arange(shape[axis]).unsqueeze(*(each for each in range(len(shape)) if each != axis % len(shape)))


def number_range(start: Any, end: Any, step: Any, dtype: str) -> Tensor:
    if isinstance(step, int | float) and step == 0:
        raise Unsupported("its step is zero")
    if all(isinstance(each, int) for each in (start, end, step)):
        return constant(np.arange(start, end, step), dtype)
    if all(isinstance(each, int | float) for each in (start, end, step)):
        return constant(start + np.arange(max(np.ceil((end - start) / step), 0)) * step, dtype)
    if not isinstance(step, int) or step < 0 or isinstance(start, float) or isinstance(end, float):
        raise NotStatic("with a size that varies, its step has to be a positive integer")
    count = graph.steps_between(start, end, step)
    steps = arange(count) if step == 1 else arange(count) * step
    return (steps if graph.same(start, 0) else steps + start).astype(dtype)


class _FloatSizes(Tensor):
    """Sizes that were cast to floats, as for `arange(n, dtype=float)`. Some of their uses need no data."""

    def __init__(self, floats: Tensor, sizes: Tensor) -> None:
        super().__init__(floats.shape, floats.dtype, computed=floats.expr)
        self.sizes = sizes


def as_whole_numbers(operands: Sequence[Tensor]) -> list[Tensor]:
    """As int64 if some are sizes in floats, and the others whole constants. Else they stay."""

    def is_whole(x: Tensor) -> bool:
        return isinstance(x, _FloatSizes) or (x.known is not None and not (elements(x.widened()) % 1).any())

    if not any(isinstance(each, _FloatSizes) for each in operands) or not all(map(is_whole, operands)):
        return list(operands)
    return [each.sizes if isinstance(each, _FloatSizes) else each.astype("int64") for each in operands]


@movement("Range")
def onnx_range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    first, end, step = (number(each.widened()) for each in as_whole_numbers([start, limit, delta]))
    return number_range(first, end, step, start.dtype)


@movement("Identity", "alias clone detach lift_fresh_copy alias_copy contiguous _to_copy")
def identity(x: Any) -> Any:
    """For ATen, the importer casts to the result's type."""
    return x


@movement("Dropout")
def dropout(x: Tensor, ratio: Any = 0.5, training_mode: Any = False, *, seed: int = 0) -> list[Tensor]:
    if training_mode is not None and number(training_mode) and (ratio is None or number(ratio)):
        raise Unsupported("it is in training mode, which is random")
    return [x, scalar(True, "bool").broadcast_to(x.shape)]


def _fits_a_float(size: Size) -> bool:
    return graph.always(size <= _LARGEST_EXACT) and graph.always(size >= -_LARGEST_EXACT)


@movement("Cast")
def cast(x: Tensor, *, to: str, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The importer names the type. The other two attributes are for 8-bit floats, which are refused."""
    if x.has_sizes and to in ("float32", "float64") and all(map(_fits_a_float, listed(x))):
        return _FloatSizes(x.astype(to), x)
    return x.astype(to)


@movement("CastLike")
def cast_like(x: Tensor, other: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(other.dtype)


@movement("BitCast")
def reinterpret(x: Tensor, *, to: str) -> Tensor:
    if np.dtype(to).itemsize != np.dtype(x.dtype).itemsize:
        raise Unsupported(f"{x.dtype} and {to} differ in width")
    if "bool" in (x.dtype, to):
        return x.astype(to)
    return compute("reinterpret", x.shape, lambda index, bits: tirx.reinterpret(to, bits[tuple(index)]), x)


@movement("Constant")
def onnx_constant(**attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    dtypes = {
        "value_int": "int64",
        "value_ints": "int64",
        "value_float": "float32",
        "value_floats": "float32",
    }
    if name != "value" and name not in dtypes:
        raise Unsupported(f"its {name} is not supported")
    return value if name == "value" else constant(value, dtypes[name])


@movement("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    element = scalar(0, "float32") if value is None else value.reshape([])
    return element.broadcast_to(listed(shape))


@movement("EyeLike")
def eye_like(x: Tensor, *, dtype: str | None = None, k: int = 0) -> Tensor:
    return (positions(x.shape, 0) + k).equal(positions(x.shape, 1)).astype(dtype or x.dtype)


@movement("Shape")
def shape_of(x: Tensor, *, start: int | None = None, end: int | None = None) -> Tensor:
    return vector(x.shape[start:end])


@movement("Size")
def size_of(x: Tensor) -> Tensor:
    return scalar(graph.product(x.shape), "int64")


@movement("Reshape")
def onnx_reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    sizes = listed(shape)
    if not allowzero:
        sizes = [
            x.shape[at] if isinstance(size, int) and size == 0 else size for at, size in enumerate(sizes)
        ]
    return x.reshape(sizes)


movement(aten="view.default _unsafe_view reshape view_copy.default")(Tensor.reshape)


@movement("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape([graph.product(x.shape[:axis]), graph.product(x.shape[axis:])])


@movement("Squeeze", "squeeze squeeze_copy")
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    """An axis that is longer than 1 stays."""
    named = range(x.ndim) if axes is None or not x.ndim else list(map(x.axis, listed(axes)))
    dropped = [axis for axis in named if graph.holds(x.shape[axis] == 1)]
    if x.known is not None or not dropped:
        return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])
    return emit(relax.op.squeeze(x.expr, dropped))


@movement("Unsqueeze", "unsqueeze unsqueeze_copy")
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    return x.unsqueeze(*listed(axes))


@movement("Transpose", "permute permute_copy t")
def transpose(x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    return x.transpose(reversed(range(x.ndim)) if perm is None else perm)


@movement("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.broadcast_to(listed(shape))


def _concatenate_varying(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Relax's own operator gives a size such as `n + 1 + 1`, which TVM's fusion fails to match with `n + 2`."""
    *starts, length = map(graph.simplified, accumulate((each.shape[axis] for each in parts), initial=0))

    def element(index: list[Any], firsts: Any, *sources: te.Tensor) -> Any:
        values = [
            source[(*index[:axis], index[axis] - first, *index[axis + 1 :])]
            for source, first in zip(sources, firsts, strict=True)
        ]
        chosen = values[0]
        for value, first in zip(values[1:], list(firsts)[1:], strict=True):
            chosen = tirx.if_then_else(index[axis] >= first, value, chosen)
        return chosen

    shape = [length if each == axis else size for each, size in enumerate(parts[0].shape)]
    return compute("concatenate", shape, element, starts, *parts)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    if are_small(parts):
        has_sizes = any(each.has_sizes for each in parts)
        arrays = [elements(each).astype(object) if has_sizes else elements(each) for each in parts]
        return constant(np.concatenate(arrays, axis), parts[0].dtype)
    parts = [each for each in parts if not graph.same(each.shape[axis], 0)] or parts
    if len(parts) == 1:
        return parts[0]
    for at, sizes in enumerate(zip(*(each.shape for each in parts), strict=False)):
        if at != parts[0].axis(axis) and not all(graph.same(each, sizes[0]) for each in sizes):
            raise Unsupported(f"it joins tensors of the sizes {list(sizes)}{graph.advice_on(*sizes)}")
    if not graph.is_static(*(each.shape[axis] for each in parts)):
        return _concatenate_varying(parts, parts[0].axis(axis))
    return emit(relax.op.concat([each.expr for each in parts], parts[0].axis(axis)))


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate([each.unsqueeze(axis) for each in parts], axis)


@movement("Concat")
def onnx_concatenate(*parts: Tensor, axis: int = 1) -> Tensor:
    return concatenate(parts, axis)


def _place(index: Size, size: Size) -> Size:
    """Where a slice's start or end lies, inside the tensor."""
    if isinstance(index, int) and abs(index) >= _BEYOND:
        return size if index > 0 else 0
    place = index + size if graph.holds(index < 0) else index
    return graph.larger(graph.smaller(graph.simplified(place), size), 0)


@movement(aten="slice slice_copy")
def cut(x: Tensor, axis: int, start: Size = None, end: Size = None, step: int = 1) -> Tensor:
    """Python's slice along one axis, with a positive step."""
    axis = x.axis(axis)
    size = x.shape[axis]
    start, end = 0 if start is None else _place(start, size), size if end is None else _place(end, size)
    count = graph.steps_between(start, end, graph.static([step])[0])
    if graph.same(count, size):
        return x
    if graph.is_static(start, end) and x.known is not None:
        return constant(x.known[(slice(None),) * axis + (slice(start, end, step),)], x.dtype)
    if graph.is_static(start, end, size) and count:
        return emit(relax.op.strided_slice(x.expr, [axis], [start], [end], [min(step, size)]))

    def element(index: list[Any], source: te.Tensor, first: Any) -> Any:
        index[axis] = first[0] + index[axis] * step
        return source[tuple(index)]

    return compute("slice", [*x.shape[:axis], count, *x.shape[axis + 1 :]], element, x, [start])


@movement(aten="flip")
def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in map(x.axis, axes if x.ndim else ()):
        x = (
            constant(np.flip(elements(x), axis), x.dtype)
            if are_small([x])
            else emit(relax.op.flip(x.expr, axis))
        )
    return x


def _cut_backwards(x: Tensor, axis: int, start: Size, end: Size, step: int) -> Tensor:
    """ONNX keeps the start inside the tensor, and the end at most one before it."""
    size = x.shape[axis]
    first = graph.smaller(_place(start, size), size - 1)
    is_open = isinstance(end, int) and (end <= -_BEYOND or graph.holds(end + size < 0))
    last = -1 if is_open else graph.smaller(_place(end, size), size - 1)
    return cut(flip(x, [axis]), axis, size - 1 - first, size - 1 - last, -step)


@movement("Slice")
def onnx_slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts = listed(starts)
    axes = range(len(starts)) if axes is None else listed(axes)
    steps = [1] * len(starts) if steps is None else graph.static(listed(steps))
    for axis, start, end, step in zip(axes, starts, listed(ends), steps, strict=True):
        x = cut(x, axis, start, end, step) if step > 0 else _cut_backwards(x, axis, start, end, step)
    return x


@movement(aten="select select_copy")
def select(x: Tensor, axis: int, index: Size) -> Tensor:
    place = index + x.shape[axis] if graph.holds(index < 0) else index
    if not (graph.holds(place >= 0) and graph.holds(place < x.shape[axis])):
        raise Unsupported(f"the index {index} is outside an axis of {x.shape[axis]}")
    return squeeze(cut(x, axis, place, place + 1), [axis])


@movement(aten="split_with_sizes split_with_sizes_copy")
def split(x: Tensor, sizes: Sequence[Size], axis: int) -> list[Tensor]:
    if not graph.same(graph.simplified(sum(sizes)), x.shape[axis]):
        raise Unsupported(f"the parts {list(sizes)} do not add up to {x.shape[axis]}")
    parts, start = [], 0
    for size in sizes:
        parts.append(cut(x, axis, start, graph.simplified(start + size)))
        start = graph.simplified(start + size)
    return parts


def split_evenly(x: Tensor, length: Size, count: int, axis: int) -> list[Tensor]:
    """The last parts may be shorter."""
    return [cut(x, axis, at * length, (at + 1) * length) for at in range(count)]


@movement("Split")
def onnx_split(
    x: Tensor, sizes: Any = None, *, axis: int = 0, outputs: int, **attributes: Any
) -> list[Tensor]:
    sizes = attributes.get("split") if sizes is None else sizes
    if sizes is not None:
        return split(x, listed(sizes), axis)
    return split_evenly(x, graph.simplified((x.shape[axis] + outputs - 1) // outputs), outputs, axis)


@movement("Tile", "repeat")
def tile(x: Tensor, repeats: Any) -> Tensor:
    repeats = listed(repeats)
    x = x.unsqueeze(*range(len(repeats) - x.ndim))
    pairs = list(zip(repeats, x.shape, strict=True))
    if all(graph.same(count, 1) or graph.same(size, 1) for count, size in pairs):
        return x.broadcast_to([graph.product(each) for each in pairs])
    spread = x.unsqueeze(*range(0, 2 * x.ndim, 2)).broadcast_to([size for each in pairs for size in each])
    return spread.reshape([graph.product(each) for each in pairs])


def _source_of_padding(at: Any, size: Any, mode: str) -> Any:
    if mode == "edge" or (isinstance(size, tirx.IntImm) and size == 1):
        return tirx.max(tirx.min(at, size - 1), 0)
    if mode == "wrap":
        return tirx.floormod(at, size)
    period = tirx.max(2 * size - 2, 1)
    return tirx.min(tirx.floormod(at, period), period - tirx.floormod(at, period))


def _cropped(x: Tensor, widths: Sequence[tuple[Size, Size]]) -> Tensor:
    for axis, (before, after) in enumerate(widths):
        x = cut(x, axis, graph.larger(-before, 0), x.shape[axis] + graph.smaller(after, 0))
    return x


class ZeroPadded(Tensor):
    """A convolution takes this padding for its own, which spares the copy and leaves the layout free."""

    def __init__(self, padded: Tensor, inner: Tensor, widths: Sequence[tuple[Size, Size]]) -> None:
        super().__init__(padded.shape, padded.dtype, computed=padded.expr)
        self.inner, self.widths = inner, widths


def pad(x: Tensor, widths: Sequence[tuple[Size, Size]], mode: str = "constant", value: Any = 0) -> Tensor:
    """`widths` has a pair for each axis. A negative width crops, even into a constant at the other end."""
    added = [(graph.larger(before, 0), graph.larger(after, 0)) for before, after in widths]
    if mode == "constant":
        return _cropped(_padded(x, added, mode, value), widths)
    return _padded(_cropped(x, widths), added, mode, value)


def _padded(x: Tensor, widths: Sequence[tuple[Size, Size]], mode: str, value: Any) -> Tensor:
    padded = [axis for axis, each in enumerate(widths) if not graph.same(sum(each), 0)]
    shape = [graph.simplified(size + sum(each)) for size, each in zip(x.shape, widths, strict=True)]
    fill = x.like(value).reshape([])
    if not padded:
        return x
    if x.is_empty and mode == "constant":
        return fill.broadcast_to(shape)
    if are_small([x, fill]) and graph.is_static(*shape) and mode == "constant" and not x.has_sizes:
        return constant(np.pad(elements(x), widths, constant_values=elements(fill)))

    def element(index: list[Any], source: te.Tensor, befores: Any, *filler: te.Tensor) -> Any:
        inside = []
        for axis in padded:
            at, size = index[axis] - befores[axis], source.shape[axis]
            index[axis] = at if filler else _source_of_padding(at, size, mode)
            inside += [at >= 0, at < size]
        load = source[tuple(index)]
        return tirx.if_then_else(tirx.all(*inside), load, filler[0][()]) if filler else load

    befores = [before for before, _ in widths]
    result = compute("pad", shape, element, x, befores, *([fill] if mode == "constant" else []))
    is_zero = mode == "constant" and fill.known is not None and fill.known == 0
    return ZeroPadded(result, x, widths) if is_zero and result.known is None else result


@movement("Pad")
def onnx_pad(
    x: Tensor, pads: Any, filler: Any = None, axes: Any = None, *, mode: str = "constant", value: float = 0
) -> Tensor:
    pads, widths = listed(pads), [(0, 0)] * x.ndim
    for at, axis in enumerate(range(x.ndim) if axes is None else listed(axes)):
        widths[axis] = (pads[at], pads[at + len(pads) // 2])
    return pad(x, widths, mode, value if filler is None else filler)


@movement("Trilu")
def triangle(x: Tensor, k: Any = None, *, upper: int = 1) -> Tensor:
    offsets, k = positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0), 0 if k is None else k
    return where(offsets >= k if upper else offsets <= k, x, 0)


@movement("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape([batch, side, side, channels // side**2, height, width]).transpose([0, 3, 4, 1, 5, 2])
    else:
        x = x.reshape([batch, channels // side**2, side, side, height, width]).transpose([0, 1, 4, 2, 5, 3])
    return x.reshape([batch, channels // side**2, height * side, width * side])


@movement("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    x = x.reshape([batch, channels, height // side, side, width // side, side])
    x = x.transpose([0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return x.reshape([batch, channels * side**2, height // side, width // side])
