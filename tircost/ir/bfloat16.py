"""Rounding to bfloat16 on a CPU.

TVM computes that type in float32, and drops each rounding that is not stored into an argument. Its rounding also
turns some NaNs into numbers. So as a kernel is built, each cast gets an operand that is rounded already.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tircost.ir.expressions import all_constant, dtype_of, intrinsic_name
from tircost.ir.opaque import opaque_operation

_MAGNITUDE, _INFINITY, _QUIET, _UPPER_HALF = 0x7FFFFFFF, 0x7F800000, 0x00400000, 0xFFFF0000


def rounded(value: Any) -> Any:
    """A float32 with no more digits than a bfloat16 has."""
    return tirx.Cast("float32", tirx.Cast("bfloat16", value))


def is_widened(value: Any) -> bool:
    """Whether it is a bfloat16 that was cast to float32."""
    return isinstance(value, tirx.Cast) and (dtype_of(value), dtype_of(value.value)) == (
        "float32",
        "bfloat16",
    )


def rounded_load(value: Any) -> Any:
    """The load that is the argument of `rounded`, or None for any other value."""
    load = value.value.value if is_widened(value) and isinstance(value.value, tirx.Cast) else None
    return load if isinstance(load, tvm.ir.TensorLoad) and dtype_of(load) == "float32" else None


def bits_of(widened: Any) -> Any:
    """As a uint16."""
    return (tirx.reinterpret("uint32", widened) >> tirx.const(16, "uint32")).astype("uint16")


def _to_nearest_even(value: Any) -> Any:
    kind = dtype_of(value).replace("float", "uint")
    bits, lanes = tirx.Var("bits", kind), tvm.DataType(kind).lanes

    def number(constant: int) -> Any:
        scalar = tirx.const(constant, "uint32")
        return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar

    is_nan = bits & number(_MAGNITUDE) > number(_INFINITY)
    raised = bits + number(0x7FFF) + (bits >> number(16) & number(1))
    result = tirx.Select(is_nan, bits | number(_QUIET), raised) & number(_UPPER_HALF)
    return tirx.reinterpret(dtype_of(value), tirx.Let(bits, tirx.reinterpret(kind, value), result))


_round = opaque_operation("round_to_bfloat16", _to_nearest_even)


def rounded_to_bits(cast: Any) -> Any:
    """In a lowered kernel, the float32 that `bits_of` has rounded to give this cast, or None for any other cast."""
    shift = cast.value
    if not dtype_of(cast).startswith("uint16") or not isinstance(shift, tirx.RShift):
        return None
    amount = shift.b.value if isinstance(shift.b, tirx.Broadcast) else shift.b
    if intrinsic_name(shift.a) != "reinterpret" or not all_constant([amount]) or int(amount) != 16:
        return None
    (rounding,) = shift.a.args
    return rounding.args[0] if intrinsic_name(rounding) == "tircost_round_to_bfloat16" else None


def with_roundings(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    def cast(node: Any) -> Any:
        if not dtype_of(node).startswith("bfloat16"):
            return node
        wide = node.value.astype(dtype_of(node).replace("bfloat16", "float32"))
        return tirx.Cast(dtype_of(node), _round(wide))

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.Cast, cast)))
