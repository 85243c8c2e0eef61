"""A scalar that differs from one layer to the next becomes a tensor, so that the layers can share a kernel.

TVM writes a scalar into its kernel. A model with one scale for each weight, as a quantizer writes by default, would
have a kernel to schedule, compile and check for each of its layers.
"""

from collections import defaultdict
from typing import Any

import tvm
from tvm import relax

from tircost.ir.dataflow import bindings_of, definition, is_constant_tensor, shape_of
from tircost.ir.expressions import dtype_of, operator_name
from tircost.ir.rewrite import rewrite_calls

_ARITHMETIC = {"relax.add", "relax.subtract", "relax.multiply"}
_FEWEST_VALUES = 3


def _scalars_of_layers(main: relax.Function) -> set[Any]:
    """Those that have the same place in several formulas, and seldom the same value. A formula's own numbers repeat."""
    values, alike = relax.analysis.get_var2val(main), defaultdict(list)
    for call in (each.value for each in bindings_of(main) if operator_name(each.value) in _ARITHMETIC):
        operands = [definition(each, values) for each in call.args]
        for scalar, other in (operands, operands[::-1]):
            if is_constant_tensor(scalar) and not scalar.ty.ndim:
                alike[operator_name(call), operator_name(other), dtype_of(call), str(shape_of(call))].append(
                    scalar
                )
    found = set()
    for scalars in alike.values():
        distinct = len({each.value.numpy().item() for each in scalars})
        if distinct >= _FEWEST_VALUES and 2 * distinct > len(scalars):
            found.update(scalars)
    return found


def load_scalars_of_layers(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    scalars = _scalars_of_layers(mod["main"])

    def rewrite(builder: relax.BlockBuilder, call: Any) -> Any:
        if operator_name(call) not in _ARITHMETIC or scalars.isdisjoint(call.args):
            return call
        operands = [
            relax.const(each.value.numpy().reshape(1), dtype_of(each)) if each in scalars else each
            for each in call.args
        ]
        result = relax.Call(call.op, operands)
        return result if call.ty.ndim else relax.op.reshape(builder.emit(result), [])

    return rewrite_calls(mod, rewrite, only={"main"}) if scalars else mod
