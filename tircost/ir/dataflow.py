"""A Relax function's values: their shapes, what they are bound to, and where they are used."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any

import tvm
from tvm import relax

from tircost.ir.expressions import HALVES, all_constant, constant_or, dtype_of, operator_name
from tircost.ir.walk import nodes


def shape_of(value: Any) -> list[Any] | None:
    """A tensor's sizes, or None if they are not known. Each is an int, or an expression if it is symbolic."""
    kind = value.ty
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        return None
    return [constant_or(size, size) for size in kind.shape.values]


def element_count(value: Any, first_axis: int = 0) -> int:
    """A symbolic size counts as 1."""
    return prod(size for size in (shape_of(value) or ())[first_axis:] if isinstance(size, int))


def permutation_of(transpose: Any) -> list[int]:
    """For each axis of a `permute_dims`'s result, that of its operand."""
    rank, axes = transpose.ty.ndim, transpose.attrs.axes
    return list(range(rank))[::-1] if axes is None else [int(each) % rank for each in axes]


def window_pads(layout: str, padding: Any) -> tuple[list[int], list[int]]:
    """What a convolution or a pool adds before and after each axis of its data."""
    spatial, widths = [each for each in "DHW" if each in layout], list(map(int, padding))
    before, after = (dict(zip(spatial, widths[at:], strict=False)) for at in (0, len(spatial)))
    return [before.get(each, 0) for each in layout], [after.get(each, 0) for each in layout]


def widened_half(call: Any) -> Any:
    """The 16-bit floats that a call casts to float32, or None for any other call."""
    is_cast = operator_name(call) == "relax.astype" and dtype_of(call) == "float32"
    return call.args[0] if is_cast and dtype_of(call.args[0]) in HALVES else None


def static_shape(kind: Any) -> list[int] | None:
    """The sizes of a tensor type, or None unless they are all constant."""
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        return None
    return list(map(int, kind.shape.values)) if all_constant(kind.shape.values) else None


def is_constant_tensor(value: Any) -> bool:
    return isinstance(value, tvm.ir.GenericConst)


def is_kernel_call(value: Any) -> bool:
    """Whether it is a `call_tir`."""
    return operator_name(value) == "relax.call_tir"


def kernel_called(call: Any) -> tvm.ir.GlobalVar:
    """The kernel that a `call_tir` runs. The module has its function under this name."""
    return call.args[0]


def kernel_inputs(call: Any) -> list[Any]:
    """The values that a `call_tir` gives its kernel."""
    return list(call.args[1].fields)


def relax_functions(mod: tvm.IRModule) -> list[tuple[Any, relax.Function]]:
    """Each Relax function of a module, after its `GlobalVar`."""
    return [(name, func) for name, func in mod.functions_items() if isinstance(func, relax.Function)]


def bindings_of(func: relax.Function) -> list[Any]:
    """In order. Each has a `var` and its `value`. Those inside the branches of an `If` are left out."""
    return [binding for block in func.body.blocks for binding in block.bindings]


def kernel_calls(func: relax.Function) -> dict[Any, Any]:
    """Each `call_tir` in order, by the variable that it is bound to."""
    return {each.var: each.value for each in bindings_of(func) if is_kernel_call(each.value)}


def use_counts(func: relax.Function) -> Counter[Any]:
    """How often each variable is used. To be returned is a use."""
    values = [binding.value for binding in bindings_of(func)]
    return Counter(nodes([func.body.body, *values], tvm.ir.Var))


def input_dependent(func: relax.Function) -> set[Any]:
    """The variables that vary from call to call: the parameters, and all that is computed from them."""
    found = set(func.params)
    for binding in bindings_of(func):
        if not found.isdisjoint(nodes(binding.value, tvm.ir.Var)):
            found.add(binding.var)
    return found


def definition(value: Any, values: Mapping[Any, Any]) -> Any:
    """What a variable is bound to, through other variables. `values` is from `relax.analysis.get_var2val`."""
    while isinstance(value, tvm.ir.Var) and value in values:
        value = values[value]
    return value


def bound_value(builder: relax.BlockBuilder, value: Any) -> Any:
    """As `definition`, in the function that a builder is writing."""
    while isinstance(value, tvm.ir.Var):
        bound = builder.lookup_binding(value)
        if bound is None:
            break
        value = bound
    return value
