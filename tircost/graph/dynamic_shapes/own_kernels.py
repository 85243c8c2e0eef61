"""Kernels in place of those of TVM's that do not suit a size that varies.

Its average pool works out each window's count from the image's size, even if it counts the padding too. Its repeat
has a result of the size `2 * n`, which its fusion fails to match with `n * 2`.
"""

from functools import partial
from math import prod
from typing import Any

import tvm
from tvm import relax, te, tirx, topi

from tircost.ir.dataflow import shape_of, static_shape, window_pads
from tircost.ir.expressions import dtype_of, operator_name
from tircost.ir.rewrite import rewrite_calls

_POOLS = {f"relax.nn.avg_pool{rank}d" for rank in (1, 2, 3)}


def _means(image: te.Tensor, attrs: Any) -> te.Tensor:
    layout, shape = str(attrs.layout), list(image.shape)
    axes = [layout.index(each) for each in "DHW" if each in layout]
    before, after = window_pads(layout, attrs.padding)
    for at, axis in enumerate(axes):
        room = shape[axis] + before[axis] + after[axis] - attrs.pool_size[at]
        shape[axis] = tvm.sym.Analyzer().simplify(room // attrs.strides[at] + 1)
    padded = topi.nn.pad(image, before, after)
    taps = [te.reduce_axis((0, tirx.const(size, "int64")), "tap") for size in attrs.pool_size]

    def window(*index: Any) -> Any:
        places = {
            axis: index[axis] * step + tap for axis, step, tap in zip(axes, attrs.strides, taps, strict=True)
        }
        return te.sum(padded[tuple(places.get(axis, each) for axis, each in enumerate(index))], taps)

    sums, count = te.compute(shape, window, name="pool_sum"), prod(map(int, attrs.pool_size))
    return te.compute(shape, lambda *index: sums[index] / tirx.const(count, "float32"), name="pool_avg")


def _has_fixed_count(call: Any) -> bool:
    attrs = call.attrs
    is_plain = str(attrs.layout).isalpha() and str(attrs.out_layout) == str(attrs.layout)
    return (
        is_plain and attrs.count_include_pad and not attrs.ceil_mode and set(map(int, attrs.dilation)) == {1}
    )


def _repeated(x: te.Tensor, shape: Any, attrs: Any) -> te.Tensor:
    axis, times = int(attrs.axis) % len(shape), int(attrs.repeats)
    return te.compute(
        list(shape), lambda *at: x[(*at[:axis], at[axis] // times, *at[axis + 1 :])], name="repeat"
    )


def legalize_for_ranges(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """After layouts are chosen."""

    def rewrite(builder: relax.BlockBuilder, call: Any) -> Any:
        if shape_of(call) is None or static_shape(call.ty) is not None:
            return call
        name, attrs = operator_name(call), call.attrs
        if name == "relax.repeat" and attrs.axis is not None:
            repeat = partial(_repeated, attrs=attrs)
            return builder.call_te(repeat, call.args[0], call.ty.shape, primfunc_name_hint="repeat")
        if name in _POOLS and dtype_of(call) == "float32" and _has_fixed_count(call):
            return builder.call_te(
                lambda image: _means(image, attrs), call.args[0], primfunc_name_hint="avg_pool"
            )
        return call

    return rewrite_calls(mod, rewrite)
