"""Resizing, an axis at a time. Each output's sources and their weights are worked out beforehand."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from tvm import relax, tirx

from tircost.frontends.operators import graph, resize_ranges
from tircost.frontends.operators.graph import NotStatic, Size, Unsupported
from tircost.frontends.operators.indexing import take
from tircost.frontends.operators.size_values import values_of
from tircost.frontends.operators.table import operator
from tircost.frontends.operators.tensor import Tensor, constant, emit, listed, where

Kernel = Callable[[np.ndarray], np.ndarray]  # A source's weight, by its distance.
_RANGED_MODES = ("asymmetric", "tf_half_pixel_for_nn", "align_corners", "pytorch_half_pixel", "half_pixel")
_LARGEST_TERM = 64  # Of a scale's fraction, if its product with a size is to be exact in float32.
_LARGEST_DIVISOR = 4096  # Of the fraction that any other scale may stand for.
# Each takes numpy or `tirx`, and places of that kind.
_ROUNDINGS: dict[str, Callable[[Any, Any], Any]] = {
    "round_prefer_floor": lambda module, places: module.ceil(places - 0.5),
    "round_prefer_ceil": lambda module, places: module.floor(places + 0.5),
    "floor": lambda module, places: module.floor(places),
    "ceil": lambda module, places: module.ceil(places),
}


class Taps(NamedTuple):
    """A row for each output."""

    sources: np.ndarray
    weights: np.ndarray


def _spread_along(values: np.ndarray, x: Tensor, axis: int) -> np.ndarray:
    return values.reshape([-1 if each == axis else 1 for each in range(x.ndim)])


def picked(x: Tensor, sources: np.ndarray, axis: int) -> Tensor:
    """A source beyond an edge is the edge."""
    size = x.shape[axis]
    sources = np.clip(sources, 0, size - 1).astype("int64")
    times = len(sources) // size
    if times and np.array_equal(sources, np.arange(size).repeat(times)):
        return x if times == 1 else emit(relax.op.repeat(x.expr, times, axis))
    return take(x, constant(sources), axis)


def triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic_pieces(a: float) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    return lambda d: ((a + 2) * d - (a + 3)) * d * d + 1, lambda d: a * (((d - 5) * d + 8) * d - 4)


def cubic(a: float) -> Kernel:
    """Keys's cubic convolution."""
    near, far = _cubic_pieces(a)
    return lambda d: np.where(d <= 1, near(d), np.where(d < 2, far(d), 0))


def taps_at(
    places: np.ndarray, size: int, kernel: Kernel, reach: int, stretch: float = 1, inside: bool = False
) -> Taps:
    """`stretch` widens the kernel, against aliasing. With `inside`, sources beyond an edge have no weight."""
    count = math.ceil(reach * stretch)
    sources = np.floor(places)[:, None] + np.arange(1 - count, count + 1)
    weights = kernel(np.abs(sources - places[:, None]) / stretch)
    if inside:
        weights = weights * ((sources >= 0) & (sources < size))
    with np.errstate(invalid="ignore"):  # A place far outside has no source. It gets the extrapolation value.
        weights = weights / weights.sum(1, keepdims=True)
    is_used = weights.any(0)
    return Taps(sources[:, is_used], weights[:, is_used])


def without_zeros(taps: Taps) -> Taps:
    """A tap with no weight shares the heaviest one's, since zero times an infinity beside it would be NaN."""
    heaviest = np.abs(taps.weights).argmax(1, keepdims=True)
    is_shared = (taps.weights == 0) | (np.arange(taps.weights.shape[1]) == heaviest)
    source, weight = (np.take_along_axis(each, heaviest, 1) for each in taps)
    share = weight / is_shared.sum(1, keepdims=True)
    return Taps(np.where(is_shared, source, taps.sources), np.where(is_shared, share, taps.weights))


def interpolated(x: Tensor, axis: int, taps: Taps) -> Tensor:
    terms = [
        picked(x, sources, axis) * constant(_spread_along(weights, x, axis), x.dtype)
        for sources, weights in zip(taps.sources.T, taps.weights.T, strict=True)
    ]
    return reduce(Tensor.__add__, terms)


def _source_places(mode: str, size: int, length: int, scale: float, crop: Sequence[float]) -> np.ndarray:
    """Where each output lies in the input. It is in float32, as in onnxruntime, since a tie may turn on that."""
    at, factor = np.arange(length, dtype="float32"), np.float32(scale)
    if mode == "asymmetric":
        return at / factor
    if mode == "tf_half_pixel_for_nn":
        return (at + 0.5) / factor
    if mode == "align_corners":
        return at * (size - 1) / max(length - 1, 1)
    if mode == "tf_crop_and_resize":
        shares = at / (length - 1) if length > 1 else at + 0.5
        return (crop[0] + shares * (crop[1] - crop[0])) * (size - 1)
    if mode == "pytorch_half_pixel" and length == 1:
        return at
    offset = size / 2 * (1 - length / (scale * size)) if mode == "half_pixel_symmetric" else 0
    return offset + (at + 0.5) / factor - 0.5


def _ratio(new: Size, old: Size) -> float | None:
    """None if it varies."""
    if graph.same(new, old):
        return 1.0
    if graph.is_static(new, old):
        return np.divide(new, old)
    return next((float(times) for times in range(2, _LARGEST_TERM + 1) if graph.same(new, old * times)), None)


def _rounds_as(fraction: Fraction, scale: float, size: Size) -> bool:
    """Whether its product with the scale, rounded down, is the exact one with the fraction all over the range."""
    if fraction == scale and max(fraction.as_integer_ratio()) <= _LARGEST_TERM:
        return True
    sizes = values_of(size, graph.current().analyzer)
    if sizes is None:
        return False
    products = sizes.astype("float32") * np.float32(scale), sizes * scale  # onnxruntime's, and torch's.
    return bool((np.floor(products) == sizes * fraction.numerator // fraction.denominator).all())


def scaled_size(size: Size, scale: float) -> Size:
    fraction = Fraction(scale).limit_denominator(_LARGEST_DIVISOR)
    if scale == 1 or (not graph.is_static(size) and _rounds_as(fraction, scale, size)):
        return graph.simplified(size * fraction.numerator // fraction.denominator)
    return int(np.float32(graph.static([size])[0]) * np.float32(scale))


def _lengths_and_scales(sizes: list[Any], scales: Any, wanted: Any, policy: str) -> list[tuple[Any, Any]]:
    if wanted is None or wanted.is_empty:
        return [(scaled_size(size, scale), scale) for size, scale in zip(sizes, listed(scales), strict=True)]
    ratios = [_ratio(new, old) for new, old in zip(listed(wanted), sizes, strict=True)]
    if policy == "stretch":
        return list(zip(listed(wanted), ratios, strict=True))
    graph.static([*sizes, *listed(wanted)])
    scale = (min if policy == "not_larger" else max)(each or 0 for each in ratios)
    return [(int(size * scale + 0.5), scale) for size in sizes]


def _repeats(coordinates: str, rounding: str, scale: float | None) -> bool:
    """Whether nearest neighbours only repeat each element, whatever the size."""
    if scale is None or scale % 1:
        return False
    if coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
        return rounding == "floor"
    return coordinates != "align_corners" and rounding.startswith("round")


def _resized_in_each_call(
    x: Tensor, axis: int, length: Size, scale: Any, coordinates: str, mode: str, rounding: str, a: float
) -> Tensor:
    if coordinates not in _RANGED_MODES:
        raise NotStatic(f"{coordinates} needs fixed sizes")
    if mode == "nearest" and _repeats(coordinates, rounding, scale):
        return emit(relax.op.repeat(x.expr, int(scale), axis))
    resizing = resize_ranges.Resizing(x, axis, length, resize_ranges.source_place(coordinates, scale))
    if mode == "nearest":
        return resizing.picked(partial(_ROUNDINGS[rounding], tirx))
    is_linear = mode == "linear"
    return resizing.interpolated(
        resize_ranges.LINEAR if is_linear else resize_ranges.cubic_taps(*_cubic_pieces(a))
    )


@operator("Resize")
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    if opset < 11:  # The second input was the scales.
        return upsample(x, roi, mode=mode)
    if mode != "nearest" and not x.is_float:
        raise Unsupported("it interpolates integers, whose rounding the standard leaves open")
    axes = list(map(x.axis, range(x.ndim) if axes is None else axes))
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    ends = listed(roi) if crops and roi is not None else [0] * len(axes) + [1] * len(axes)
    plans = _lengths_and_scales([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    outside = []
    # The last axis comes first, while the image is small: its elements are picked one by one.
    for at, axis in sorted(enumerate(axes), key=lambda pair: -pair[1]):
        (length, scale), crop = plans[at], ends[at :: len(axes)]
        if scale == 1 and crop == [0, 1]:
            continue
        if not (graph.is_static(x.shape[axis], length) or antialias or exclude_outside):
            modes = coordinate_transformation_mode, mode, nearest_mode
            x = _resized_in_each_call(x, axis, length, scale, *modes, cubic_coeff_a)
            continue
        size, _ = graph.static([x.shape[axis], length])
        places = _source_places(coordinate_transformation_mode, size, length, scale, crop)
        if crops:
            outside.append(constant(_spread_along((places < 0) | (places > size - 1), x, axis)))
        if mode == "nearest":
            x = picked(x, _ROUNDINGS[nearest_mode](np, places), axis)
        else:
            kernel, reach = (triangle, 1) if mode == "linear" else (cubic(cubic_coeff_a), 2)
            stretch = max(1 / scale, 1) if antialias else 1
            taps = taps_at(places.astype("float64"), size, kernel, reach, stretch, bool(exclude_outside))
            reads_all = (
                mode == "cubic" and not antialias
            )  # Then both references multiply a NaN by a zero weight.
            x = interpolated(x, axis, taps if reads_all else without_zeros(taps))
    return where(reduce(Tensor.__or__, outside), extrapolation_value, x) if outside else x


@operator("Upsample")
def upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    for axis, scale in reversed(list(enumerate(listed(scales)))):
        x = resize(
            x,
            scales=[scale],
            axes=[axis],
            coordinate_transformation_mode="asymmetric",
            mode="nearest" if mode == "nearest" else "linear",
            nearest_mode="ceil" if scale < 1 else "floor",
            opset=18,
        )
    return x
