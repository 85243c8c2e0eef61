"""Images keep their channels last between convolutions, if that saves more than the conversions cost.

A convolution's tile has its lanes along the filters. With channels first, it transposes all that it writes, and
each term of its sum is in another line of the cache.
"""

from functools import reduce
from typing import Any

import tvm
from tvm import relax, tirx

from tircost.graph.transposes import moved_elements, with_fewer_transposes
from tircost.ir.blocks import blocks_of
from tircost.ir.dataflow import (
    bindings_of,
    element_count,
    input_dependent,
    is_kernel_call,
    kernel_called,
    kernel_inputs,
)
from tircost.ir.expressions import constant_or, dtype_of, operator_name
from tircost.ir.rewrite import rewrite_calls
from tircost.ir.walk import nodes

_TERMS_A_WRITE, _MOST_WRITES = 64, 4  # A deeper sum loses more for each result, up to a point.


def _is_elementwise(access: Any, buffer: Any, block: Any) -> bool:
    """Whether the block's axes index the whole buffer, in order."""
    axes = [each.var for each in block.iter_vars]
    in_order = len(access.indices) == len(axes) and all(map(tirx.Var.same_as, axes, access.indices))
    extents = [constant_or(each.dom.extent, -1) for each in block.iter_vars]
    return in_order and [constant_or(size, None) for size in buffer.shape] == extents


def _clip_operator(func: Any, arguments: list[Any]) -> Any:
    """The operator for a kernel that bounds its first argument by one value, as ONNX's Clip is imported."""
    blocks = blocks_of(func) if isinstance(func, tirx.PrimFunc) else []
    if len(blocks) != 1 or len(func.params) != len(arguments) + 1:
        return None
    block, store = blocks[0], blocks[0].body
    if block.init is not None or not isinstance(store, tirx.BufferStore):
        return None
    operator = {tirx.Max: relax.op.maximum, tirx.Min: relax.op.minimum}.get(type(store.value))
    if operator is None or not isinstance(store.value.a, tvm.ir.TensorLoad):
        return None
    load, limit = store.value.a, store.value.b
    if not (load.source.same_as(func.params[0]) and store.buffer.same_as(func.params[-1])):
        return None
    if not (_is_elementwise(load, load.source, block) and _is_elementwise(store, store.buffer, block)):
        return None
    if isinstance(limit, tirx.FloatImm):
        return operator(arguments[0], relax.const(limit.value, dtype_of(limit)))
    is_scalar = isinstance(limit, tvm.ir.TensorLoad) and not limit.indices and len(arguments) == 2
    return operator(*arguments) if is_scalar else None


def _with_clips_as_operators(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM converts the layout back for every call of a kernel, since it cannot see inside."""

    def rewrite(builder: relax.BlockBuilder, call: Any) -> Any:
        if not is_kernel_call(call):
            return call
        clip = _clip_operator(mod[kernel_called(call)], kernel_inputs(call))
        return call if clip is None else clip

    return rewrite_calls(mod, rewrite, only={"main"})


def _calls_in_each_run(mod: tvm.IRModule, operator: str) -> list[Any]:
    varying = input_dependent(mod["main"])
    return [
        each.value
        for each in bindings_of(mod["main"])
        if each.var in varying and operator_name(each.value) == operator
    ]


def _cost_with_channels_first(convolution: Any) -> float:
    terms = element_count(convolution.args[1], first_axis=1)
    return element_count(convolution) * min(max(terms / _TERMS_A_WRITE, 1), _MOST_WRITES)


def _with_each_transpose_once(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM's pass hashes all weights, so it runs only if a value is transposed twice."""
    calls = nodes(mod["main"].body, relax.Call)
    operands = [each.args[0] for each in calls if operator_name(each) == "relax.permute_dims"]
    return relax.transform.EliminateCommonSubexpr()(mod) if len(set(operands)) < len(operands) else mod


def _with_channels_last(mod: tvm.IRModule, axes: str) -> tvm.IRModule:
    """For the convolutions over these spatial axes."""
    convolution = f"relax.nn.conv{len(axes)}d"
    calls = nodes(mod["main"].body, relax.Call)
    found = [each.attrs for each in calls if operator_name(each) == convolution]
    if len(found) < 2 or any(each.data_layout != f"NC{axes}" for each in found):
        return mod
    prepared = _with_clips_as_operators(mod)
    try:
        converted = relax.transform.ConvertLayout({convolution: [f"N{axes}C", f"{axes}IO"]})(prepared)
    except tvm.error.InternalError:  # Some operators refuse some layouts.
        return mod
    converted = with_fewer_transposes(_with_each_transpose_once(converted))
    saved = sum(map(_cost_with_channels_first, _calls_in_each_run(mod, convolution)))
    return converted if moved_elements(converted["main"]) - moved_elements(mod["main"]) < saved else mod


def put_channels_last(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    return reduce(_with_channels_last, ("W", "HW", "DHW"), mod)
