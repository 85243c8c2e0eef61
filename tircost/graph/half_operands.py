"""A matmul of widened 16-bit floats takes them as they were, so that tensor cores can do it.

Its products and its float32 sums stay the same. Attention is imported with all of its operands widened.
"""

from typing import Any

import tvm
from tvm import relax

from featurize.machines import machine
from tircost.backend import Pass
from tircost.ir.dataflow import bindings_of, bound_value, widened_half
from tircost.ir.expressions import HALVES, dtype_of, operator_name
from tircost.ir.rewrite import rewrite_calls
from tircost.ir.walk import nodes

# Each of them only moves the elements of its first argument.
_MOVES = {
    f"relax.{name}"
    for name in (
        "permute_dims",
        "reshape",
        "expand_dims",
        "squeeze",
        "broadcast_to",
        "repeat",
        "strided_slice",
    )
}


def _narrow_dtype(builder: relax.BlockBuilder, value: Any) -> str | None:
    """The 16-bit type that a float32 value was widened from, if it was."""
    call = bound_value(builder, value)
    if operator_name(call) in _MOVES:
        return _narrow_dtype(builder, call.args[0])
    half = widened_half(call)
    return None if half is None else dtype_of(half)


def _narrowed(builder: relax.BlockBuilder, value: Any) -> Any:
    call = bound_value(builder, value)
    if operator_name(call) not in _MOVES:
        return call.args[0]
    first, *rest = call.args
    return builder.emit(relax.Call(call.op, [_narrowed(builder, first), *rest], call.attrs))


def _rounded_softmaxes(func: relax.Function) -> dict[Any, str]:
    """Each softmax whose one use is a matmul that is then only scaled and rounded, with the type of that rounding."""
    users: dict[Any, list[Any]] = {each: [None] for each in nodes(func.body.body, tvm.ir.Var)}
    for binding in bindings_of(func):
        for variable in nodes(binding.value, tvm.ir.Var):
            users.setdefault(variable, []).append(binding)

    def only_user(binding: Any) -> Any:
        found = users.get(binding.var, []) if binding is not None else []
        return found[0] if len(found) == 1 else None

    def is_call(binding: Any, name: str) -> bool:
        return binding is not None and operator_name(binding.value) == name

    rounded = {}
    for binding in bindings_of(func):
        product = only_user(binding)
        if is_call(binding, "relax.nn.softmax") and is_call(product, "relax.matmul"):
            last = only_user(product)
            last = only_user(last) if is_call(last, "relax.multiply") else last
            if is_call(last, "relax.astype"):
                rounded[binding.var] = dtype_of(last.value)
    return rounded


def narrow_operands(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """Attention's weights are rounded to the type of its values and its result, as torch's kernels round them."""
    card, softmaxes = machine(target).gpu, _rounded_softmaxes(mod["main"])

    def rewrite(builder: relax.BlockBuilder, call: Any) -> Any:
        if operator_name(call) != "relax.matmul" or dtype_of(call) != "float32":
            return call
        left, right = call.args
        dtype = _narrow_dtype(builder, right)
        if dtype is None or not card.has_tensor_cores(dtype):
            return call
        if _narrow_dtype(builder, left) == dtype:
            left = _narrowed(builder, left)
        elif softmaxes.get(left) == dtype:
            left = builder.emit(relax.op.astype(left, dtype))
        else:
            return call
        return relax.op.matmul(left, _narrowed(builder, right), "float32")

    return relax.transform.DeadCodeElimination()(rewrite_calls(mod, rewrite, only={"main"}))


def for_halves(step: Pass) -> Pass:
    """The pass, for a network that has 16-bit floats of a type which the card's tensor cores take."""

    def conditional(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
        dtypes = {dtype_of(each) for each in nodes(mod["main"].body, tvm.ir.Var)} & set(HALVES)
        return step(mod, target) if any(map(machine(target).gpu.has_tensor_cores, dtypes)) else mod

    return conditional
