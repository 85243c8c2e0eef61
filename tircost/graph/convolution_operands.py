"""A convolution of quantized data reads bytes, so that activations stay that small between layers.

TVM would fuse their widening into the kernel that made them.
"""

from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx, topi

from tircost.ir.dataflow import bound_value, is_constant_tensor, shape_of, window_pads
from tircost.ir.expressions import dtype_of, operator_name
from tircost.ir.rewrite import rewrite_calls

_CONVOLUTIONS = {f"relax.nn.conv{rank}d" for rank in (1, 2, 3)}


def _bytes_and_zero(builder: relax.BlockBuilder, value: Any) -> tuple[Any, Any] | None:
    """If the value is bytes that are widened, less one number or none."""
    call, zero = bound_value(builder, value), None
    if operator_name(call) == "relax.permute_dims":  # Where the layout changes.
        found = _bytes_and_zero(builder, call.args[0])
        return found and (builder.emit(relax.op.permute_dims(found[0], call.attrs.axes)), found[1])
    if operator_name(call) == "relax.subtract":
        call, zero = bound_value(builder, call.args[0]), call.args[1]
        if set(shape_of(zero) or ()) - {1} or shape_of(zero) is None:
            return None
    if operator_name(call) != "relax.astype" or dtype_of(call.args[0]) not in ("int8", "uint8"):
        return None
    return (call.args[0], zero) if shape_of(call.args[0]) == shape_of(value) else None


def _only_element(tensor: te.Tensor) -> Any:
    return tensor[(0,) * len(tensor.shape)]


def _pads(attrs: Any) -> tuple[list[int], list[int]]:
    return window_pads(str(attrs.data_layout), attrs.padding)


def _convolution(padded: te.Tensor, weight: te.Tensor, attrs: Any, dtype: str) -> te.Tensor:
    layouts = str(attrs.data_layout), str(attrs.kernel_layout)
    return topi.nn.conv(padded, weight, attrs.strides, 0, attrs.dilation, attrs.groups, *layouts, dtype)


def _padded_with_zero_point(builder: relax.BlockBuilder, call: Any, steps: Any, zero: Any) -> Any:
    """The bytes with their padding, or None unless the zero point is known to be such a byte."""
    dtype, value = dtype_of(steps), None if zero is None else bound_value(builder, zero)
    is_widened = (
        value is not None and operator_name(value) == "relax.astype" and dtype_of(value.args[0]) == dtype
    )
    if not (value is None or is_widened or _is_byte(value, dtype)):
        return None

    def kernel(data: te.Tensor, *zeros: te.Tensor) -> te.Tensor:
        fill = _only_element(zeros[0]).astype(dtype) if zeros else tirx.const(0, dtype)
        return topi.nn.pad(data, *_pads(call.attrs), fill)

    return builder.emit_te(kernel, steps, *([] if zero is None else [zero]), primfunc_name_hint="pad")


def _of_widened_bytes(builder: relax.BlockBuilder, call: Any, steps: Any, zero: Any) -> Any:
    """The kernel widens the bytes, and takes the zero point from them."""
    wide, pads = dtype_of(call.args[0]), _pads(call.attrs)
    # A kernel for a range of sizes cannot pad what it has computed.
    sides = zip(shape_of(steps) or (), *pads, strict=True)
    pads_a_range = any(any(each) and not isinstance(size, int) for size, *each in sides)
    if pads_a_range and (padded := _padded_with_zero_point(builder, call, steps, zero)) is not None:
        steps, pads = padded, ([0] * steps.ty.ndim, [0] * steps.ty.ndim)

    def kernel(data: te.Tensor, weight: te.Tensor, *zeros: te.Tensor) -> te.Tensor:
        def centred(*index: Any) -> Any:
            value = data[index].astype(wide)
            return value - _only_element(zeros[0]) if zeros else value

        padded = topi.nn.pad(te.compute(data.shape, centred, name="centred"), *pads)
        return _convolution(padded, weight, call.attrs, dtype_of(call))

    zeros = [] if zero is None else [zero]
    return builder.call_te(kernel, steps, call.args[1], *zeros, primfunc_name_hint="quantized_conv")


def _of_bytes(builder: relax.BlockBuilder, call: Any, steps: Any, zero: Any, weight: np.ndarray) -> Any:
    """The kernel multiplies the bytes themselves, padded with the zero point, whose share of each sum is constant."""
    attrs, zero_point = call.attrs, 0 if zero is None else int(zero.value.numpy().item())

    def kernel(data: te.Tensor, weight: te.Tensor) -> te.Tensor:
        padded = topi.nn.pad(data, *_pads(attrs), tirx.const(zero_point, dtype_of(steps)))
        return _convolution(padded, weight, attrs, dtype_of(call))

    sums = builder.call_te(kernel, steps, call.args[1], primfunc_name_hint="quantized_conv")
    if not zero_point:
        return sums
    summed = tuple(at for at, each in enumerate(str(attrs.kernel_layout)) if each != "O")
    shares = (weight.astype("int64").sum(summed) * zero_point).astype(dtype_of(call))
    shape = [-1 if each == "C" else 1 for each in str(attrs.data_layout)]
    return relax.op.subtract(sums, relax.const(shares.reshape(shape)))


def _is_byte(value: Any, dtype: str) -> bool:
    limits = np.iinfo(dtype)
    return is_constant_tensor(value) and value.value.numpy().item() in range(limits.min, limits.max + 1)


def _gives_exact_sums(call: Any, weight: Any) -> bool:
    """Whether the zero point may come out of the sums: the weight is bytes, or floats that are small and whole."""
    if not is_constant_tensor(weight) or dtype_of(call.args[0]) != dtype_of(call):
        return False
    if dtype_of(weight) != "float32":
        return dtype_of(weight) == "int8" and dtype_of(call) == "int32"
    filters = np.moveaxis(weight.value.numpy(), str(call.attrs.kernel_layout).index("O"), 0)
    largest_sums = 255 * abs(filters).reshape(len(filters), -1).sum(1)
    return bool((filters == filters.round()).all() and (largest_sums < 2**24).all())


def read_bytes_in_place(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """After layouts are chosen, and the transposes of constants are folded."""

    def rewrite(builder: relax.BlockBuilder, call: Any) -> Any:
        if operator_name(call) not in _CONVOLUTIONS or dtype_of(call) not in ("int32", "float32"):
            return call
        found, layout = _bytes_and_zero(builder, call.args[0]), str(call.attrs.data_layout)
        is_plain = (layout + str(call.attrs.kernel_layout)).isalpha() and str(call.attrs.out_layout) == layout
        if found is None or not is_plain:
            return call
        steps, zero = found
        weight, value = (
            bound_value(builder, call.args[1]),
            None if zero is None else bound_value(builder, zero),
        )
        if _gives_exact_sums(call, weight) and (zero is None or _is_byte(value, dtype_of(steps))):
            return _of_bytes(builder, call, steps, value, weight.value.numpy())
        return _of_widened_bytes(builder, call, steps, zero)

    return relax.transform.DeadCodeElimination()(rewrite_calls(mod, rewrite))
