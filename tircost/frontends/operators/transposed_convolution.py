"""Transposed convolutions, which never multiply the zeros that a stride inserts.

One is a plain convolution for each phase of its stride. Else each pixel's products are made, and the windows added up.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from operator import floordiv, mod
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tircost.frontends.operators import graph
from tircost.frontends.operators.graph import Unsupported
from tircost.frontends.operators.linear import convolution_sums, window_of
from tircost.frontends.operators.normalization import by_channel
from tircost.frontends.operators.pooling import Window, onnx_window
from tircost.frontends.operators.shapes import flip
from tircost.frontends.operators.table import movement, operator
from tircost.frontends.operators.tensor import Tensor, emit, listed

_MOST_PRODUCTS = 1.3  # Of the phases, over those of the pixels. A small image has much padding.


def _overlapped(columns: Tensor, filters: int, window: Window) -> Tensor:
    """Adds up the windows of a transposed convolution. `columns` has a channel for each filter and tap."""
    spatial = zip(columns.shape[2:], window.strides, window.spans, window.pads, strict=True)
    lengths = [
        graph.simplified((size - 1) * stride + span - sum(pads)) for size, stride, span, pads in spatial
    ]
    # With no dilation, only every stride-th tap reaches an output.
    steps = [stride if gap == 1 else 1 for stride, gap in zip(window.strides, window.dilations, strict=True)]

    def overlap(source: te.Tensor, shape: Any) -> te.Tensor:
        counts = [-(-size // step) for size, step in zip(window.kernel, steps, strict=True)]
        turns = [te.reduce_axis((0, tirx.const(count, "int64")), "tap") for count in counts]

        def element(*index: Any) -> Any:
            batch, channel, *places = index
            inside = []
            for axis, (stride, size) in enumerate(zip(window.strides, window.kernel, strict=True)):
                padded = places[axis] + window.pads[axis][0]
                tap = padded % steps[axis] + turns[axis] * steps[axis]
                start = padded - tap * window.dilations[axis]
                channel, places[axis] = channel * size + tap, start // stride
                inside += [tap < size, start % stride == 0, start >= 0, places[axis] < source.shape[axis + 2]]
            term = source[(batch, channel, *places)]
            return te.sum(tirx.if_then_else(tirx.all(*inside), term, tirx.const(0, columns.dtype)), turns)

        return te.compute(list(shape), element, name="overlap")

    shape = graph.shape_expression([columns.shape[0], filters, *lengths])
    return emit(graph.current().builder.call_te(overlap, columns.expr, shape))


def _side_by_side(columns: Tensor, kernel: list[int]) -> Tensor:
    """`columns` has a channel for each place in a window of that size, and for each filter."""
    (batch, channels, *sizes), rank = columns.shape, len(kernel)
    filters = channels // math.prod(kernel)
    pairs = [axis for at in range(rank) for axis in (rank + 2 + at, 1 + at)]
    windows = columns.reshape([batch, *kernel, filters, *sizes]).transpose([0, rank + 1, *pairs])
    return windows.reshape([batch, filters, *(size * taps for size, taps in zip(sizes, kernel, strict=True))])


def _phase_window(x: Tensor, weight: Tensor, window: Window) -> Window | None:
    """That of the plain convolution which gives the outputs at each phase of the stride, if that is the better way."""
    widths = list(chain(*window.pads))
    if window.spans != list(window.kernel) or any(map(mod, window.kernel, window.strides)):
        return None
    if not graph.is_static(*widths) or min(widths) < 0:
        return None
    taps, ones = list(map(floordiv, window.kernel, window.strides)), [1] * len(window.kernel)
    pads = [
        (max(count - 1 - before // stride, 0), max(count - 1 - after // stride, 0))
        for count, stride, (before, after) in zip(taps, window.strides, window.pads, strict=True)
    ]
    plain, sizes = Window(taps, ones, ones, pads), x.shape[2:]
    fixed = [(new, old) for new, old in zip(plain.output(sizes), sizes, strict=True) if graph.is_static(old)]
    if math.prod(new for new, _ in fixed) > _MOST_PRODUCTS * math.prod(old for _, old in fixed):
        return None
    # The weights multiply a padding of zeros, which would turn an infinite one into NaN.
    is_safe = not any(chain(*pads)) or (weight.known is not None and np.isfinite(weight.known).all())
    return plain if is_safe else None


def _by_phases(x: Tensor, weight: Tensor, window: Window, plain: Window) -> Tensor:
    """Each phase has filters of its own, with every stride-th tap in reverse."""
    (channels, filters, *_), taps, strides = weight.shape, plain.kernel, list(window.strides)
    places = range(2, 2 * x.ndim - 2, 2)
    weight = weight.reshape([channels, filters, *chain(*zip(taps, strides, strict=True))])
    weight = weight.transpose([*(at + 1 for at in places), 1, 0, *places]).reshape([-1, channels, *taps])
    weight = flip(weight, [2 + at for at, count in enumerate(taps) if count > 1])
    result = _side_by_side(convolution_sums(x, weight, plain, 1), strides)
    # What is left to crop, once the plain window's smaller padding has spared whole strides.
    surplus = np.array(window.pads) - (np.array(taps)[:, None] - 1 - plain.pads) * np.array(strides)[:, None]
    if not surplus.any():
        return result
    starts, afters = surplus.T.tolist()
    ends = [graph.expression(size - after) for size, after in zip(result.shape[2:], afters, strict=True)]
    return emit(
        relax.op.strided_slice(result.expr, list(range(2, x.ndim)), starts, ends, assume_inbound=True)
    )


def transposed_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    """The window's padding is cropped from the result. It is negative where the result has more elements."""
    (channels, filters, *kernel), ones = weight.shape, [1] * (x.ndim - 2)
    if groups == 1 and (plain := _phase_window(x, weight, window)):
        sums = _by_phases(x, weight, window, plain)
    else:
        pointwise = Window(ones, ones, ones, [(0, 0)] * len(ones))
        weight = weight.reshape([groups, channels // groups, filters * math.prod(kernel)]).moveaxis(1, 2)
        columns = convolution_sums(x, weight.reshape([-1, channels // groups, *ones]), pointwise, groups)
        sums = _overlapped(columns, groups * filters, window)
    return (sums if bias is None else sums + by_channel(bias.widened(), x.ndim)).astype(x.dtype)


@movement("ConvTranspose")
def onnx_transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    **attributes: Any,
) -> Tensor:
    window = window_of(x, weight, attributes)
    extras, pads = output_padding or [0] * (x.ndim - 2), list(window.pads)
    for axis, (size, stride, span) in enumerate(zip(x.shape[2:], window.strides, window.spans, strict=True)):
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(pads)] if output_shape else size * stride
            (surplus,) = graph.static([graph.simplified((size - 1) * stride + span + extras[axis] - wanted)])
            if surplus < 0 and not output_shape:
                raise Unsupported("its stride is longer than its kernel, so SAME padding is negative")
            halves = (surplus // 2, surplus - surplus // 2)
            pads[axis] = (0, surplus) if surplus < 0 else halves if auto_pad == "SAME_UPPER" else halves[::-1]
    pads = [(before, after - extra) for (before, after), extra in zip(pads, extras, strict=True)]
    return transposed_convolution(x, weight, bias, replace(window, pads=pads), group)


@operator("Col2Im")
def fold_columns(columns: Tensor, image_shape: Tensor, block_shape: Tensor, **attributes: Any) -> Tensor:
    window, sizes = onnx_window(columns, listed(block_shape), **attributes), listed(image_shape)
    counts, pads = window.output(sizes), []
    # The last window may end before the image does.
    for size, count, stride, span, (before, _) in zip(
        sizes, counts, window.strides, window.spans, window.pads, strict=True
    ):
        pads.append((before, (count - 1) * stride + span - before - size))
    channels = columns.shape[1] // math.prod(window.kernel)
    return _overlapped(columns.reshape([*columns.shape[:2], *counts]), channels, replace(window, pads=pads))
