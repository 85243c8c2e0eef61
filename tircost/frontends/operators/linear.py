"""Matmuls, convolutions and attention. Products of 16-bit floats are summed in float32."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from tvm import relax, te, tirx

from tircost.frontends.operators import graph
from tircost.frontends.operators.arithmetic import scaled
from tircost.frontends.operators.dequantized import integer_convolution, integer_product
from tircost.frontends.operators.graph import Unsupported
from tircost.frontends.operators.low_bit import LowBitMatrix
from tircost.frontends.operators.normalization import by_channel
from tircost.frontends.operators.pooling import Window, onnx_window
from tircost.frontends.operators.reductions import largest, softmax
from tircost.frontends.operators.shapes import ZeroPadded, positions
from tircost.frontends.operators.table import movement, operator
from tircost.frontends.operators.tensor import Tensor, emit, listed, where
from tircost.ir.expressions import HALVES


def _sum_dtype(x: Tensor) -> str:
    return "float32" if x.dtype in HALVES else x.dtype


def product(a: Tensor, b: Tensor) -> Tensor:
    """numpy's matmul, in the type of its sums."""
    if a.dtype != b.dtype or a.dtype == "bool":
        raise Unsupported(f"its operands are {a.dtype} and {b.dtype}")
    if isinstance(b, LowBitMatrix) and b.is_transposed and graph.same(a.shape[-1], b.shape[0]):
        return b.rows.products(a)
    graph.broadcast_shape(a.shape[:-2], b.shape[:-2])
    if (of_bytes := integer_product(a, b)) is not None:
        return of_bytes
    result = emit(relax.op.matmul(a.expr, b.expr, _sum_dtype(a) if a.dtype in HALVES else None))
    return result.like(0).broadcast_to(result.shape) if a.is_empty else result


@movement("MatMul", "matmul mm.default bmm.default mv dot")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return product(a, b).astype(a.dtype)


def transposed(x: Tensor) -> Tensor:
    return x.moveaxis(-1, -2)


@movement("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """With a `beta` of 0, `c` is not read."""
    if not a.is_float and (alpha % 1 or beta % 1):
        raise Unsupported("it scales integers by a fraction")
    result = scaled(product(transposed(a) if transA else a, transposed(b) if transB else b), alpha)
    if c is not None and beta != 0:
        result = result + scaled(c.widened(), beta)
    return result.astype(a.dtype)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return emit(relax.op.einsum([each.expr for each in operands], equation.replace(" ", "")))


def convolution_sums(x: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    if not 1 <= len(window.kernel) <= 3:
        raise Unsupported("it has more than three spatial axes")
    build = getattr(relax.op.nn, f"conv{len(window.kernel)}d")
    out_dtype = _sum_dtype(x) if x.dtype in (*HALVES, "int32") else None
    return emit(
        build(
            x.expr,
            weight.expr,
            window.strides,
            window.flat_pads,
            window.dilations,
            groups,
            out_dtype=out_dtype,
        )
    )


def _with_padding_in_window(x: Tensor, window: Window) -> tuple[Tensor, Window]:
    if not isinstance(x, ZeroPadded) or not graph.is_static(*chain(*x.widths)) or any(chain(*x.widths[:2])):
        return x, window
    pads = [(a + c, b + d) for (a, b), (c, d) in zip(window.pads, x.widths[2:], strict=True)]
    return x.inner, replace(window, pads=pads)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int) -> Tensor:
    x, window = _with_padding_in_window(x, window)
    sums_of = partial(convolution_sums, window=window, groups=groups)
    sums = integer_convolution(x, weight, sums_of)
    sums = sums_of(x, weight) if sums is None else sums
    return (sums if bias is None else sums + by_channel(bias.widened(), x.ndim)).astype(x.dtype)


def window_of(x: Tensor, weight: Tensor, attributes: dict[str, Any]) -> Window:
    defaults: dict[str, Any] = {"kernel_shape": graph.static(weight.shape[2:])}
    return onnx_window(x, **(defaults | attributes))


@movement("Conv")
def onnx_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **attributes: Any
) -> Tensor:
    return convolution(x, weight, bias, window_of(x, weight, attributes), group)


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
    """For windows that neither overlap nor leave gaps. `columns` has a channel for each tap and filter."""
    (batch, channels, *sizes), rank = columns.shape, len(kernel)
    filters = channels // math.prod(kernel)
    pairs = [axis for at in range(rank) for axis in (rank + 2 + at, 1 + at)]
    windows = columns.reshape([batch, *kernel, filters, *sizes]).transpose([0, rank + 1, *pairs])
    return windows.reshape([batch, filters, *(size * taps for size, taps in zip(sizes, kernel, strict=True))])


def transposed_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    """The window's padding is cropped from the result. It is negative where the result has more elements.

    Each pixel's products are made first. A convolution over inserted zeros would multiply those too.
    """
    (channels, filters, *kernel), ones = weight.shape, [1] * (x.ndim - 2)
    pointwise = Window(ones, ones, ones, [(0, 0)] * len(ones))
    abut = list(window.spans) == list(window.strides) == kernel and not any(map(any, window.pads))
    if groups == 1 and abut and graph.is_static(*x.shape[1:]):
        weight = weight.moveaxis(1, -1).reshape([channels, -1]).moveaxis(0, 1)
        sums = _side_by_side(convolution_sums(x, weight.reshape([-1, channels, *ones]), pointwise, 1), kernel)
    else:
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


def attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: Any, first: int = 0
) -> Tensor:
    """The last two axes are tokens and depth. A query that `bias` hides every key from gets zeros.

    `first` is the first query's position among the keys.
    """
    scale = 1 / math.sqrt(graph.static(query.shape[-1:])[0] or 1) if scale is None else scale
    scores = product(query, transposed(key)) * scale
    if causal:
        queries = positions(scores.shape[-2:], 0)
        is_seen = positions(scores.shape[-2:], 1) <= (queries + first if first else queries)
        if bias is None:
            scores = where(is_seen, scores, -math.inf)
        else:
            bias = where(is_seen, bias, -math.inf)
    if bias is None:
        return product(softmax(scores, -1), value)
    # The hidden rows are found in the bias, which is far smaller than the scores.
    sees_any = largest(bias.not_equal(-math.inf), [-1], True)
    return product(softmax(scores + where(sees_any, bias, 0), -1), value) * sees_any.astype(value.dtype)
