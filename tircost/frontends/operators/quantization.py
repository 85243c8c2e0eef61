"""Quantization to integers, and arithmetic on quantized tensors. Sums are exact, and never saturate."""

from typing import Any

import numpy as np
from tvm import relax

from tircost.frontends.operators import graph
from tircost.frontends.operators.arithmetic import clip, maximum, minimum, round_to_even
from tircost.frontends.operators.dequantized import (
    BYTES,
    Dequantized,
    ScaledSums,
    SignedSteps,
    narrow_weight,
    widened_bytes,
)
from tircost.frontends.operators.graph import Unsupported
from tircost.frontends.operators.indexing import take
from tircost.frontends.operators.linear import convolution_sums, window_of
from tircost.frontends.operators.low_bit import BITS, WORD_BITS, LowBitMatrix, PackedRows, packed, unsigned
from tircost.frontends.operators.normalization import affine, by_channel
from tircost.frontends.operators.reductions import largest, smallest
from tircost.frontends.operators.shapes import arange
from tircost.frontends.operators.table import movement
from tircost.frontends.operators.tensor import INTEGERS, Tensor, constant, elements, emit, where

_MOST_STEPS = 2**17  # With any zero point, it is beyond 16 bits.


def _along(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, shaped to broadcast with `x`."""
    if block_size:
        return take(parameter, arange(x.shape[axis]) / block_size, axis)
    if graph.same(graph.product(parameter.shape), 1):
        return parameter.reshape([])
    return parameter.reshape([-1 if each == x.axis(axis) else 1 for each in range(x.ndim)])


def _of_full_rank(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """As `_along`. A scalar would be written into the kernel, which no other layer could then share."""
    parameter = _along(parameter, x, axis, block_size)
    return parameter if parameter.ndim else parameter.reshape([1] * x.ndim)


def _is_zero(zero_point: Tensor | None) -> bool:
    return zero_point is None or (zero_point.known is not None and not zero_point.known.any())


def _is_constant(parameter: Tensor | None, values: np.ndarray) -> bool:
    known = 0 if parameter is None else parameter.known
    return known is not None and bool(np.all(known == values))


def saturated(steps: Tensor, zero_point: Tensor | None, dtype: str, origin: int = 0) -> Tensor:
    """`origin` is the number that stands for no steps."""
    if dtype not in INTEGERS or np.iinfo(dtype).bits > 16:
        raise Unsupported(f"the type {dtype} is not supported")
    if dtype == "int8" and steps.known is None and (zero_point is None or zero_point.known is not None):
        moved = constant(np.int32(128)) if zero_point is None else zero_point.astype("int32") + 128
        return SignedSteps(saturated(steps, moved, "uint8", origin))
    if steps.is_float:  # Integers saturate in fewer instructions.
        steps = round_to_even(clip(steps, -_MOST_STEPS, _MOST_STEPS)).astype("int32")
    if zero_point is not None and not _is_zero(zero_point):
        steps = steps + zero_point.astype(steps.dtype)
    limited = clip(steps, origin + np.iinfo(dtype).min, origin + np.iinfo(dtype).max)
    return (limited - origin if origin else limited).astype(dtype)


@movement("QuantizeLinear com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: str | None = None,
    saturate: int = 1,
    precision: str | None = None,
) -> Tensor:
    dtype = output_dtype or ("uint8" if zero_point is None else zero_point.dtype)
    zero_point = None if zero_point is None else _of_full_rank(zero_point, x, axis, block_size)
    scale = _of_full_rank(scale, x, axis, block_size).astype("float32")
    if isinstance(x, Dequantized) and x.known is None and dtype in BYTES:
        same = x.with_steps_as(dtype)
        if _is_constant(scale, same.scale) and _is_constant(zero_point, same.zero_point):
            return SignedSteps(x.steps) if (x.steps.dtype, dtype) == ("uint8", "int8") else same.steps
    found = x.in_steps_of(scale.known) if isinstance(x, ScaledSums) and scale.known is not None else None
    steps, origin = found or (x.astype("float32") / scale, 0)
    return saturated(steps, zero_point, dtype, origin)


def packed_rows(x: Tensor, scales: Tensor, zero_points: Tensor | None, block: int) -> PackedRows:
    """From a constant matrix that has an element for each step."""
    bits, steps = BITS[x.dtype], elements(x)
    if zero_points is None:
        zero_points = constant(np.zeros(scales.shape, steps.dtype))
    zeros = unsigned(elements(zero_points))
    own = None if (zeros == 2 ** (bits - 1)).all() else constant(zeros)
    return PackedRows(packed(unsigned(steps), bits), bits, x.shape[1], block, scales, own)


def _low_bit_matrix(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int, block_size: int, dtype: str
) -> LowBitMatrix | None:
    """For a weight that has blocks, or fewer than 8 bits. Without blocks, a whole row is one."""
    parts = [each for each in (x, scale, zero_point) if each is not None]
    if x.ndim != 2 or x.is_empty or x.dtype not in BITS or any(each.known is None for each in parts):
        return None
    per_word = WORD_BITS // BITS[x.dtype]
    if block_size % per_word or (not block_size and BITS[x.dtype] == 8):
        return None
    along = x.axis(axis) if block_size else 1 - x.axis(axis)
    steps, *parameters = map(elements, parts)
    if along == 0:
        steps, parameters = steps.T, [each.T for each in parameters]
    if not block_size:
        block_size = steps.shape[1] + -steps.shape[1] % per_word
        parameters = [np.broadcast_to(each.reshape(-1, 1), (len(steps), 1)) for each in parameters]
    scales, *zero_points = map(constant, parameters)
    rows = packed_rows(constant(steps), scales, zero_points[0] if zero_points else None, block_size)
    return LowBitMatrix(rows, dtype, along == 0)


@movement("DequantizeLinear com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: str | None = None,
) -> Tensor:
    matrix = _low_bit_matrix(x, scale, zero_point, axis, block_size, output_dtype or scale.dtype)
    if matrix is not None:
        return matrix
    if not block_size and output_dtype in (None, "float32") and Dequantized.suits(x, scale, zero_point):
        zero_point = constant(0) if zero_point is None else zero_point
        scales, zeros = (elements(_of_full_rank(each, x, axis)) for each in (scale, zero_point))
        return Dequantized(x, scales, zeros.astype("int32"))
    exact = "int32" if "int" in x.dtype else "float32"
    steps = x.astype(exact)
    if zero_point is not None and not _is_zero(zero_point):
        steps = steps - _along(zero_point.astype(exact), x, axis, block_size)
    values = steps.astype("float32") * _along(scale.astype("float32"), x, axis, block_size)
    return values.astype(output_dtype or scale.dtype)


@movement("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> list[Tensor]:
    axes = range(x.ndim)
    low, high = minimum(smallest(x, axes), 0), maximum(largest(x, axes), 0)
    scale = where(high.equal(low), 1, (high - low) / 255)
    zero_point = saturated(-low / scale, None, "uint8")
    return [saturated(x / scale, zero_point, "uint8"), scale, zero_point]


def _less_zero_point(x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    if zero_point is not None:
        zero_point = zero_point.astype("int32")
        zero_point = zero_point if zero_point.ndim > 1 else _along(zero_point, x, axis, 0)
    return widened_bytes(x, zero_point)


@movement("MatMulInteger com.microsoft.MatMulInteger16")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    left, right = _less_zero_point(a, a_zero, -2), _less_zero_point(b, b_zero, -1)
    sums = emit(relax.op.matmul(left.expr, right.expr, "int32"))
    return sums.astype("uint32") if a.dtype == b.dtype == "uint16" else sums


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """From integers to floats."""
    sums = integer_matmul(a, b, a_zero, b_zero).astype("float32")
    return affine(sums, a_scale.widened() * b_scale.widened(), bias).astype(b_scale.dtype)


def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """It quantizes `a` first, over the range of its values."""
    steps, scale, zero_point = dynamic_quantize(a)
    return scaled_matmul(steps, b, scale, b_scale, zero_point, b_zero, bias)


@movement("ConvInteger")
def integer_convolution(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    **attributes: Any,
) -> Tensor:
    window = window_of(x, weight, attributes)
    zero = constant(0) if weight_zero is None else weight_zero
    if isinstance(x, SignedSteps):
        x, x_zero = x.unsigned, (constant(0) if x_zero is None else x_zero).astype("int32") + 128
    if weight.known is None or zero.known is None or weight.is_empty:
        weight = _less_zero_point(weight, weight_zero, 0)
    else:
        weight = narrow_weight(weight.known, elements(_along(zero, weight, 0, 0)))
    return convolution_sums(_less_zero_point(x, x_zero, 1), weight, window, group)


@movement("QLinearMatMul")
def quantized_matmul(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = inputs
    rows = a_scale if a_scale.ndim > 1 else _along(a_scale, a, -2, 0)
    factor = rows.widened() * b_scale.widened() / scale.widened()
    return saturated(
        integer_matmul(a, b, a_zero, b_zero).astype("float32") * factor, zero_point, zero_point.dtype
    )


@movement("QLinearConv")
def quantized_convolution(*inputs: Tensor, **attributes: Any) -> Tensor:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero_point, *bias = inputs
    sums = integer_convolution(x, weight, x_zero, weight_zero, **attributes)
    if bias:
        sums = sums + by_channel(bias[0], x.ndim)
    factor = by_channel(x_scale * weight_scale / scale, x.ndim)
    return saturated(sums.astype("float32") * factor, zero_point, zero_point.dtype)
