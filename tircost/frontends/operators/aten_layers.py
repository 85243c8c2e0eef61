"""ATen's layers: linear maps, convolutions, poolings, normalizations, attention and upsampling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from tircost.frontends.operators import (
    graph,
    linear,
    normalization,
    pooling,
    reductions,
    resize,
    resize_ranges,
    shapes,
)
from tircost.frontends.operators.graph import NotStatic, Unsupported
from tircost.frontends.operators.pooling import Window
from tircost.frontends.operators.table import movement, operator
from tircost.frontends.operators.tensor import Tensor, constant, where
from tircost.frontends.operators.transposed_convolution import transposed_convolution

LEAST_BAND, _MOST_BANDS = 256, 4  # Of the queries of a causal attention.


@movement(aten="linear")
def linear_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear.gemm(x, weight, bias, transB=weight.ndim == 2)


@movement(aten="addmm.default addmv baddbmm.default")
def add_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if alpha == 0:
        raise Unsupported("whether a product that is scaled by zero is read depends on the BLAS")
    return linear.gemm(a, b, bias, alpha=alpha, beta=beta)


def _window(rank: int, kernel: Sequence[int], strides: Any, padding: Any, dilations: Any = (1,)) -> Window:
    """One number serves every axis, and no stride means the kernel's size."""

    def each_axis(values: Sequence[int]) -> list[int]:
        return graph.static(list(values) * rank if len(values) == 1 else values)

    pads = [(size, size) for size in each_axis(padding)]
    return Window(each_axis(kernel), each_axis(strides or kernel), each_axis(dilations), pads)


@movement(aten="convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    rank = x.ndim - 2
    window = _window(rank, weight.shape[2:], strides, padding, dilations)
    if not is_transposed:
        return linear.convolution(x, weight, bias, window, groups)
    extras = list(output_padding) * rank if len(output_padding) == 1 else output_padding
    pads = [(before, after - extra) for (before, after), extra in zip(window.pads, extras, strict=True)]
    return transposed_convolution(x, weight, bias, replace(window, pads=pads), groups)


def _register_poolings(rank: int) -> None:
    def batched(x: Tensor) -> Tensor:
        return x.unsqueeze(*range(rank + 2 - x.ndim))

    def unbatched(result: Tensor, x: Tensor) -> Tensor:
        return result.reshape(result.shape[-x.ndim :])

    @operator(aten=f"max_pool{rank}d_with_indices")
    def max_pool(
        x: Tensor, kernel: Any, strides: Any, padding: Any, dilations: Any, ceil: bool
    ) -> list[Tensor]:
        image, window = batched(x), _window(rank, kernel, strides, padding, dilations)
        window = window.rounded_up(image.shape[2:]) if ceil else window
        peaks, numbers = (
            pooling.max_pool(image, window),
            pooling.element_numbers(image.shape, range(2, rank + 2)),
        )
        places = pooling.max_pool_places(image, window, peaks, numbers, last_nan=True)
        return [unbatched(peaks, x), unbatched(places, x)]

    @operator(aten=f"avg_pool{rank}d")
    def average_pool(x: Tensor, kernel: Any, strides: Any, padding: Any, *options: Any) -> Tensor:
        if not x.is_float:
            raise Unsupported("it averages integers")
        return unbatched(
            pooling.average_pool(batched(x), _window(rank, kernel, strides, padding), *options), x
        )

    @operator(aten=f"_adaptive_avg_pool{rank}d")
    def adaptive_average_pool(x: Tensor, lengths: Sequence[int]) -> Tensor:
        sizes = graph.static(x.shape[-rank:])
        if any(not length or size % length for size, length in zip(sizes, lengths, strict=True)):
            return pooling.adaptive_pool(x, lengths, is_average=True)
        kernel = [size // length for size, length in zip(sizes, lengths, strict=True)]
        return average_pool(x, kernel, kernel, [0], False, True)

    @operator(aten=f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(x: Tensor, lengths: Sequence[int]) -> list[Tensor | None]:
        return [pooling.adaptive_pool(x, lengths, is_average=False), None]


_register_poolings(2)
_register_poolings(3)


@operator(aten="native_layer_norm")
def native_layer_norm(x: Tensor, row: Sequence[int], scale: Any, bias: Any, epsilon: float) -> list[Tensor]:
    if x.is_empty:
        raise Unsupported("it has no elements")
    return normalization.layer_norm(x, -len(row), scale, bias, epsilon)


@operator(aten="layer_norm")
def layer_norm(x: Tensor, row: Sequence[int], scale: Any, bias: Any, epsilon: float, cudnn: bool) -> Tensor:
    return native_layer_norm(x, row, scale, bias, epsilon)[0]


@operator(aten="native_group_norm")
def group_norm(x: Tensor, scale: Any, bias: Any, *sizes_and_options: Any) -> list[Tensor]:
    batch, _channels, _pixels, groups, epsilon = sizes_and_options
    result = normalization.standardized_groups(x, groups, epsilon, scale, bias)
    statistics = normalization.statistics(normalization.in_groups(x, groups), [2, 3], epsilon)
    return [result, *(each.reshape([batch, groups]) for each in statistics)]


@operator(aten="_native_batch_norm_legit_no_training")
def batch_norm(
    x: Tensor, scale: Any, bias: Any, centre: Tensor, variance: Tensor, momentum: float, epsilon: float
) -> list[Tensor]:
    nothing = constant(np.zeros(0, x.dtype))
    return [normalization.batch_norm(x, scale, bias, centre, variance, epsilon), nothing, nothing]


@operator(aten="_native_batch_norm_legit.no_stats")
def batch_norm_by_own_statistics(
    x: Tensor, scale: Any, bias: Any, training: bool, momentum: float, epsilon: float
) -> list[Tensor]:
    """An instance norm arrives as this."""
    axes = [0, *range(2, x.ndim)]
    result = normalization.standardized_by_channel(x, axes, epsilon, scale, bias)
    return [result, *(each.reshape([-1]) for each in normalization.statistics(x, axes, epsilon))]


def _repeated_heads(x: Tensor, heads: int) -> Tensor:
    *batch, own, tokens, depth = x.shape
    spread = x.unsqueeze(-3).broadcast_to([*batch, own, heads // own, tokens, depth])
    return spread.reshape([*batch, heads, tokens, depth])


def _causal_in_bands(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """A band of queries leaves out the keys after its last. Each band is a kernel of its own, so they are few."""
    tokens, axis = query.shape[-2], query.ndim - 2
    count = min(tokens // LEAST_BAND, _MOST_BANDS)
    if count < 2:
        return linear.attention(query, key, value, None, True, scale)
    bands = []
    for first, end in pairwise(tokens * at // count for at in range(count + 1)):
        keys, values = (shapes.cut(each, axis, 0, end) for each in (key, value))
        bands.append(
            linear.attention(shapes.cut(query, axis, first, end), keys, values, None, True, scale, first)
        )
    return shapes.concatenate(bands, axis)


@operator(aten="scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout:
        raise Unsupported("it uses dropout. Call the model's eval() first")
    if not graph.same(key.shape[-2], value.shape[-2]):
        raise Unsupported("it may have more keys than values, or fewer")
    if enable_gqa and not graph.same(key.shape[-3], query.shape[-3]):
        key, value = (_repeated_heads(each, query.shape[-3]) for each in (key, value))
    if mask is not None:
        mask = where(mask, query.like(0), -math.inf) if mask.dtype == "bool" else mask.astype(query.dtype)
    is_fused_by_torch = query.ndim == 4 and graph.same(query.shape[-1], value.shape[-1])
    if is_causal and mask is None and not is_fused_by_torch:
        # Its plain kernel adds the mask, so a hidden score that is NaN stays NaN.
        sizes = [query.shape[-2], key.shape[-2]]
        is_seen = shapes.positions(sizes, 1) <= shapes.positions(sizes, 0)
        mask, is_causal = where(is_seen, query.like(0), -math.inf), False
    if is_causal and mask is None and graph.is_static(query.shape[-2], key.shape[-2]):
        return _causal_in_bands(query, key, value, scale)
    return linear.attention(query, key, value, mask, is_causal, scale)


@operator(aten="_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, is_causal: bool, *, attn_mask: Any, scale: Any
) -> list[Tensor | None]:
    """Its second result is only for gradients."""
    return [attention(query, key, value, attn_mask, dropout, is_causal, scale=scale, enable_gqa=True), None]


@operator(aten="_safe_softmax")
def safe_softmax(x: Tensor, axis: int, given_dtype: Any, *, dtype: str) -> Tensor:
    x = x.astype(dtype).widened()
    return where(reductions.largest(x, [axis], True).equal(-math.inf), 0, reductions.softmax(x, axis))


def _upsampling_steps(x: Tensor, lengths: Any, scales: Any) -> list[tuple[int, int, int, Any]]:
    """For each spatial axis, last first: the axis, its size, its new size, and the step between two outputs."""
    sizes = graph.static(x.shape[2:])
    lengths = lengths or [int(size * scale) for size, scale in zip(sizes, scales, strict=True)]
    real = np.float64 if x.dtype == "float64" else np.float32
    steps = [real(1 / each) for each in scales] if scales else np.divide(sizes, lengths, dtype=real)
    return list(zip(range(2, x.ndim), sizes, graph.static(lengths), steps, strict=True))[::-1]


def _varying_axes(x: Tensor, lengths: Any, scales: Any) -> list[tuple[int, Any, Any]]:
    """Each spatial axis, last first, with its new size and its scale. It is empty if no size varies."""
    sizes = x.shape[2:]
    if graph.is_static(*sizes, *(lengths or ())):
        return []
    if x.dtype == "float64" or any(each % 1 and each != 0.5 for each in scales or ()):
        raise NotStatic("with a size that varies, it needs whole scales or a half, and no float64")
    lengths = lengths or [resize.scaled_size(*each) for each in zip(sizes, scales, strict=True)]
    return list(zip(range(2, x.ndim), lengths, scales or [None] * len(sizes), strict=True))[::-1]


@movement(aten="upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def upsample_nearest(x: Tensor, lengths: Any, scales: Any) -> Tensor:
    if varying := _varying_axes(x, lengths, scales):
        for axis, length, scale in varying:
            x = resize_ranges.torch_nearest(x, axis, length, scale)
        return x
    for axis, size, length, step in _upsampling_steps(x, lengths, scales):
        if length in (size, 2 * size) and step != size / length:
            raise Unsupported("torch's kernels differ on a scale that does not fit the sizes")
        x = resize.picked(x, np.floor(np.arange(length, dtype="float32") * np.float32(step)), axis)
    return x


@operator(aten="upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")
def upsample_linear(x: Tensor, lengths: Any, align_corners: bool, scales: Any) -> Tensor:
    if not x.is_float:
        raise Unsupported("it interpolates integers")
    if varying := _varying_axes(x, lengths, scales):
        for axis, length, scale in varying:
            x = resize_ranges.torch_linear(x, axis, length, scale, align_corners)
        return x
    for axis, size, length, step in _upsampling_steps(x, lengths, scales):
        # The places are rounded as torch rounds them, and a weight of zero still passes a NaN on.
        real, at = type(step), np.arange(length, dtype=type(step))
        if length == size:
            places = at
        elif align_corners:
            places = at * (real(size - 1) / real(max(length - 1, 1)))
        else:
            places = np.maximum((np.float64(step) * (at + 0.5) - 0.5).astype(real), 0)
        before = np.minimum(np.floor(places), size - 1)
        share = np.clip(places - before, 0, 1).reshape([-1, *[1] * (x.ndim - axis - 1)])
        first, second = (resize.picked(x, each, axis) for each in (before, before + (length != size)))
        x = first * constant(1 - share, x.dtype) + second * constant(share, x.dtype)
    return x


def _register_antialiased(name: str, kernel: resize.Kernel, reach: int) -> None:
    @operator(aten=f"_upsample_{name}2d_aa.default")
    def convert(x: Tensor, lengths: Any, align_corners: bool, *scales: float | None) -> Tensor:
        if not x.is_float or align_corners:
            raise Unsupported("it interpolates integers, or aligns the corners")
        for axis, size, length, step in _upsampling_steps(x, lengths, all(scales) and scales):
            if length != size:
                places = float(step) * (np.arange(length) + 0.5) - 0.5
                taps = resize.taps_at(places, size, kernel, reach, max(float(step), 1), inside=True)
                x = resize.interpolated(x, axis, resize.without_zeros(taps))
        return x


_register_antialiased("bilinear", resize.triangle, 1)
_register_antialiased("bicubic", resize.cubic(-0.5), 2)
