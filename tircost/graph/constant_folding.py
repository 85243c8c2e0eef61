"""Kernels whose arguments are all constant are run as the network is compiled.

TVM's own folding compiles a kernel anew for each of its calls, which takes most of a deep network's import.
"""

from contextlib import suppress
from typing import Any

import tvm
from tvm import relax, tirx

from tircost.graph.ieee import is_strict, strict_kernel
from tircost.ir.bfloat16 import with_roundings
from tircost.ir.dataflow import (
    bound_value,
    is_constant_tensor,
    is_kernel_call,
    kernel_called,
    kernel_inputs,
    static_shape,
)
from tircost.ir.expressions import operator_name
from tircost.ir.rewrite import rewrite_calls
from tircost.ir.tensors import has_bytes, transposed, zero_tensor

_HOST = {"kind": "llvm", "opt-level": 1}  # A kernel runs once or a few times, so vectorizing it does not pay.


def _compiled(func: tirx.PrimFunc, strict: bool) -> Any:
    """None for a kernel that a CPU cannot run."""
    with suppress(Exception), tvm.target.Target(_HOST) as host:  # TVM has errors of many types.
        func = with_roundings(func).with_attr("global_symbol", "main")
        return tirx.build(strict_kernel(func, on_cpu=True) if strict else func, host)["main"]
    return None


def fold_transposes(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """While the module is made of Relax operators. numpy is done before a kernel for it would be compiled."""

    def fold(builder: relax.BlockBuilder, call: Any) -> Any:
        if operator_name(call) != "relax.permute_dims":
            return call
        operand = bound_value(builder, call.args[0])
        if not is_constant_tensor(operand) or not has_bytes(operand.value):
            return call
        axes = None if call.attrs.axes is None else list(map(int, call.attrs.axes))
        return relax.const(transposed(operand.value, axes))

    return rewrite_calls(mod, fold)


def fold_constants(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """After operators have become kernels. TVM's folding still has to follow, for what this leaves."""
    kernels: dict[Any, Any] = {}

    def fold(builder: relax.BlockBuilder, call: Any) -> Any:
        if not is_kernel_call(call):
            return call
        inputs = [bound_value(builder, each) for each in kernel_inputs(call)]
        shape = static_shape(call.ty_args[0])
        if shape is None or not inputs or not all(map(is_constant_tensor, inputs)):
            return call
        name = kernel_called(call)
        if name not in kernels:
            kernels[name] = _compiled(mod[name], is_strict(mod))
        if kernels[name] is None:
            return call
        result = zero_tensor(shape, str(call.ty_args[0].dtype))
        kernels[name](*(each.value for each in inputs), result)
        return relax.const(result)

    return rewrite_calls(mod, fold)
