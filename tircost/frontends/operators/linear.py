"""Matmuls, convolutions and attention. Products of 16-bit floats are summed in float32."""

import math
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from tvm import relax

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
from tircost.frontends.operators.tensor import Tensor, emit, where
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
