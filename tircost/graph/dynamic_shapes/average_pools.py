"""TVM's average pool works out each window's count from the image's size, even if it counts the padding too."""

from math import prod
from typing import Any

import tvm
from tvm import relax, te, tirx, topi

from tircost.ir.dataflow import static_shape
from tircost.ir.expressions import dtype_of, operator_name
from tircost.ir.rewrite import rewrite_calls

_POOLS = {f"relax.nn.avg_pool{rank}d" for rank in (1, 2, 3)}


def _means(image: te.Tensor, attrs: Any) -> te.Tensor:
    layout, shape = str(attrs.layout), list(image.shape)
    axes = [layout.index(each) for each in "DHW" if each in layout]
    before, after = [0] * len(shape), [0] * len(shape)
    for at, axis in enumerate(axes):
        before[axis], after[axis] = int(attrs.padding[at]), int(attrs.padding[len(axes) + at])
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


def divide_pools_by_constants(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """After layouts are chosen. Such a pool can then be tuned for a range of sizes."""

    def rewrite(builder: relax.BlockBuilder, call: Any) -> Any:
        if operator_name(call) not in _POOLS or static_shape(call.ty) is not None:
            return call
        if dtype_of(call) != "float32" or not _has_fixed_count(call):
            return call
        return builder.call_te(
            lambda image: _means(image, call.attrs), call.args[0], primfunc_name_hint="avg_pool"
        )

    return rewrite_calls(mod, rewrite)
