"""A max pool takes the maximum of its window's rows first, and then that of its columns.

Windows that overlap then share the first step. It needs no padded copy of the image either: in place of a row of the
padding it reads the nearest row again, which changes no maximum.
"""

from functools import reduce
from typing import Any

import tvm
from tvm import relax, te, tirx, topi

from tircost.ir.dataflow import shape_of
from tircost.ir.expressions import operator_name
from tircost.ir.rewrite import rewrite_calls

_MOST_ROWS = 16  # Each is a term of one expression.


def _in_two_steps(image: te.Tensor, attrs: Any) -> te.Tensor:
    (rows, columns), (down, across) = map(int, attrs.pool_size), map(int, attrs.strides)
    top, left, bottom, right = map(int, attrs.padding)
    axis, shape = str(attrs.layout).index("H"), list(image.shape)
    height = shape[axis]
    shape[axis] = (height + top + bottom - rows) // down + 1

    def largest(*index: Any) -> Any:
        places = (tirx.max(tirx.min(index[axis] * down + row - top, height - 1), 0) for row in range(rows))
        return reduce(tirx.max, (image[(*index[:axis], each, *index[axis + 1 :])] for each in places))

    by_rows = te.compute(shape, largest, name="rows_max")
    return topi.nn.pool2d(
        by_rows, (1, columns), (1, across), (1, 1), (0, left, 0, right), "max", layout=str(attrs.layout)
    )


def _suits(call: Any) -> bool:
    attrs, shape = call.attrs, shape_of(call.args[0])
    if attrs.ceil_mode or set(map(int, attrs.dilation)) != {1} or not str(attrs.layout).isalpha():
        return False
    if shape is None or not isinstance(shape[str(attrs.layout).index("H")], int):
        return False
    rows, (top, _, bottom, _) = int(attrs.pool_size[0]), map(int, attrs.padding)
    return max(top, bottom, 1) < rows <= _MOST_ROWS and str(attrs.out_layout) == str(attrs.layout)


def pool_rows_first(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """After layouts are chosen."""

    def rewrite(builder: relax.BlockBuilder, call: Any) -> Any:
        if operator_name(call) != "relax.nn.max_pool2d" or not _suits(call):
            return call
        return builder.call_te(
            lambda image: _in_two_steps(image, call.attrs), call.args[0], primfunc_name_hint="max_pool2d"
        )

    return rewrite_calls(mod, rewrite)
