"""Windows that slide over an image's last axes, and the poolings over them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import lt
from typing import Any

import numpy as np
from tvm import relax, te

from tircost.frontends.operators import graph
from tircost.frontends.operators.arithmetic import is_nan
from tircost.frontends.operators.dequantized import Dequantized
from tircost.frontends.operators.graph import Size, Unsupported
from tircost.frontends.operators.indexing import put_points, take
from tircost.frontends.operators.reductions import largest, mean, p_norm, smallest, total
from tircost.frontends.operators.shapes import pad, positions
from tircost.frontends.operators.table import operator
from tircost.frontends.operators.tensor import Tensor, compute, constant, emit, listed, where


@dataclass(frozen=True)
class Window:
    """Each field has an entry for each of the image's spatial axes."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[tuple[int, int]]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def flat_pads(self) -> list[int]:
        """As Relax takes them."""
        return [before for before, _ in self.pads] + [after for _, after in self.pads]

    def output(self, sizes: Sequence[Size]) -> list[Size]:
        return [
            graph.simplified((size + sum(pads) - span) // stride + 1)
            for size, pads, span, stride in zip(sizes, self.pads, self.spans, self.strides, strict=True)
        ]

    def rounded_up(self, sizes: Sequence[Size]) -> "Window":
        """With the padding that `ceil_mode` adds. The last window still starts before the image ends."""
        pads = []
        for size, (before, after), span, stride in zip(
            sizes, self.pads, self.spans, self.strides, strict=True
        ):
            if not graph.is_static(size) and after + stride <= span:  # No window can then start too late.
                pads.append((before, after + stride - 1))
                continue
            graph.static([size])
            last = -(-(size + before + after - span) // stride) * stride
            last -= stride if last >= size + before else 0
            pads.append((before, max(last + span - size - before, 0)))
        return replace(self, pads=pads)


def onnx_window(
    x: Tensor,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> Window:
    rank = len(kernel_shape)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    pairs = list(zip(pads[:rank], pads[rank:], strict=True))
    window = Window(list(kernel_shape), list(strides or [1] * rank), list(dilations or [1] * rank), pairs)
    if not auto_pad.startswith("SAME"):
        return window
    pairs = []
    for size, span, stride in zip(x.shape[2:], window.spans, window.strides, strict=True):
        (last,) = graph.static([graph.simplified((size - 1) % stride)])
        needed = max(span - 1 - last, 0)
        halves = (needed // 2, needed - needed // 2)
        pairs.append(halves if auto_pad == "SAME_UPPER" else halves[::-1])
    return replace(window, pads=pairs)


def patches(x: Tensor, window: Window, fill: Any) -> Tensor:
    """Each window's elements, along a new last axis."""

    def element(index: list[Any], image: te.Tensor) -> Any:
        batch, channel, *places, tap = index
        for axis in reversed(range(len(places))):
            offset, tap = tap % window.kernel[axis], tap // window.kernel[axis]
            places[axis] = places[axis] * window.strides[axis] + offset * window.dilations[axis]
        return image[(batch, channel, *places)]

    shape = [*x.shape[:2], *window.output(x.shape[2:]), math.prod(window.kernel)]
    return compute("patches", shape, element, pad(x, [(0, 0), (0, 0), *window.pads], value=fill))


def _relax_pool(kind: str, x: Tensor, window: Window, **options: Any) -> Tensor:
    build = getattr(relax.op.nn, f"{kind}_pool{len(window.kernel)}d")
    return emit(build(x.expr, window.kernel, window.strides, window.flat_pads, window.dilations, **options))


def max_pool(x: Tensor, window: Window) -> Tensor:
    # A window that holds only padding gives minus infinity, which no byte stands for.
    sees_image = set(window.dilations) == {1} and all(map(lt, map(max, window.pads), window.kernel))
    if isinstance(x, Dequantized) and sees_image:
        return x.moved(lambda each: max_pool(each, window))
    if len(window.kernel) <= 3:
        return _relax_pool("max", x, window)
    return largest(patches(x, window, -math.inf if x.is_float else np.iinfo(x.dtype).min), [-1])


def max_pool_places(x: Tensor, window: Window, peaks: Tensor, numbers: Tensor, last_nan: bool) -> Tensor:
    """The entry of `numbers` for each window's first largest element, or for its first or last NaN."""
    values, numbers = patches(x, window, 0), patches(numbers.broadcast_to(x.shape), window, -1)
    taps = positions(values.shape, -1)
    is_peak = (values.equal(peaks.unsqueeze(-1)) | is_nan(values)) & (numbers >= 0)
    chosen = smallest(where(is_peak, taps, 2**31), [-1], True)
    if last_nan:
        chosen = where(is_nan(peaks).unsqueeze(-1), largest(where(is_peak, taps, 0), [-1], True), chosen)
    return largest(where(taps.equal(chosen), numbers, -1), [-1])


def element_numbers(shape: Sequence[Size], axes: Sequence[int]) -> Tensor:
    """Each element's place, if only these axes are laid out, with the last one innermost."""
    return reduce(
        lambda outer, axis: outer * shape[axis] + positions(shape, axis), axes, constant(0, "int64")
    )


@operator("MaxPool")
def onnx_max_pool(
    x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, outputs: int, **attributes: Any
) -> list[Tensor]:
    window = onnx_window(x, **attributes)
    window = window.rounded_up(x.shape[2:]) if ceil_mode else window
    peaks, spatial = max_pool(x, window), list(range(2, x.ndim))
    if outputs == 1:
        return [peaks]
    numbers = element_numbers(x.shape, [0, 1, *(spatial[::-1] if storage_order else spatial)])
    return [peaks, max_pool_places(x, window, peaks, numbers, last_nan=False)]


def _counts(sizes: Sequence[int], window: Window, counted: Sequence[tuple[int, int]]) -> np.ndarray:
    """How many of each window's elements lie in the image, or in this much of its padding."""
    along = []
    for axis, (size, length) in enumerate(zip(sizes, window.output(sizes), strict=True)):
        starts = np.arange(length) * window.strides[axis] - window.pads[axis][0]
        places = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
        along.append(((places >= -counted[axis][0]) & (places < size + counted[axis][1])).sum(1))
    return reduce(np.multiply.outer, along)


def average_pool(
    x: Tensor, window: Window, ceil_mode: bool, counts_padding: bool, divisor: int | None = None
) -> Tensor:
    counted = window.pads if counts_padding else [(0, 0)] * len(window.pads)
    window = window.rounded_up(x.shape[2:]) if ceil_mode else window
    is_plain = len(window.kernel) <= 3 and set(window.dilations) == {1}
    if is_plain and divisor is None:
        if counted == window.pads:
            return _relax_pool("avg", x, window, count_include_pad=True)
        if not any(map(any, counted)) and not (ceil_mode and graph.is_static(*x.shape[2:])):
            return _relax_pool("avg", x, window, count_include_pad=False)
    means = (
        _relax_pool("avg", x, window, count_include_pad=True)
        if is_plain
        else mean(patches(x, window, 0), [-1])
    )
    counts = _counts(graph.static(x.shape[2:]), window, counted) if divisor is None else np.array(divisor)
    corrections = math.prod(window.kernel) / counts
    if (corrections == 1).all():
        return means
    return means * constant(corrections, x.dtype).unsqueeze(*range(x.ndim - corrections.ndim))


@operator("AveragePool")
def onnx_average_pool(
    x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Tensor:
    return average_pool(x, onnx_window(x, **attributes), bool(ceil_mode), bool(count_include_pad))


def adaptive_pool(x: Tensor, lengths: Sequence[int], is_average: bool) -> Tensor:
    """To these lengths of the last axes. Its windows may differ in size and overlap."""
    if set(lengths) == {1} and not graph.is_static(*x.shape[-len(lengths) :]):
        return (mean if is_average else largest)(x, range(-len(lengths), 0), True)
    sizes = graph.static(x.shape[-len(lengths) :])
    for axis, size, length in zip(
        range(x.ndim - len(lengths), x.ndim), sizes, graph.static(lengths), strict=True
    ):
        if not (size and length):
            raise Unsupported("it has no elements")
        steps = np.arange(length)[:, None]
        starts, ends = steps * size // length, -(-(steps + 1) * size // length)
        places, inner = starts + np.arange((ends - starts).max()), [1] * (x.ndim - axis - 1)
        windows = take(x, constant(np.minimum(places, ends - 1), "int64"), axis)
        if is_average:
            is_inside = constant(places < ends).reshape([*places.shape, *inner])
            counts = constant(ends - starts, x.dtype).reshape([length, *inner])
            x = total(where(is_inside, windows, 0), [axis + 1]) / counts
        else:
            x = largest(windows, [axis + 1])
    return x


@operator("LpPool")
def lp_pool(x: Tensor, *, ceil_mode: int = 0, p: float = 2, **attributes: Any) -> Tensor:
    window = onnx_window(x, **attributes)
    return p_norm(patches(x, window.rounded_up(x.shape[2:]) if ceil_mode else window, 0), p, [-1], False)


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.ndim), True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return largest(x, range(2, x.ndim), True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return p_norm(x, p, range(2, x.ndim), True)


@operator("MaxUnpool")
def max_unpool(x: Tensor, places: Tensor, output_shape: Tensor | None = None, **attributes: Any) -> Tensor:
    window = onnx_window(x, **attributes)
    spatial = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    shape = [
        *x.shape[:2],
        *((size - 1) * stride + kernel - sum(pads) for size, stride, kernel, pads in spatial),
    ]
    if output_shape is not None and not graph.same_shape(listed(output_shape), shape):
        raise Unsupported(
            "with another output_shape, the standard and onnxruntime read its indices differently"
        )
    zeros = x.like(0).broadcast_to([graph.product(shape)])
    return put_points(zeros, places.reshape([-1, 1]), x.reshape([-1])).reshape(shape)
