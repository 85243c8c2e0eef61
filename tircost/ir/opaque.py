"""Operations that TVM's simplifier does not know, and so leaves as they are."""

from collections.abc import Callable
from typing import Any

import tvm


def _of_one_type(operands: Any) -> list[Any]:
    """TVM narrows a loop's variable to 32 bits, and casts it back only in operations that it knows."""
    widest = max((str(each.ty.dtype) for each in operands), key=lambda name: tvm.DataType(name).bits)
    return [each.astype(widest) for each in operands]


def opaque_operation(name: str, lowered: Callable[..., Any], is_test: bool = False) -> Callable[..., Any]:
    """It becomes `lowered` in TVM's last pass.

    A `Let` would hide an operand too, but TVM's time doubles with each one that is in another's value.
    """
    full_name = f"tirx.tircost_{name}"
    tvm.ir.register_op_attr(
        full_name, "TCallEffectKind", tvm.ir.Op.get("tirx.exp").get_attr("TCallEffectKind")
    )
    tvm.ir.register_op_attr(full_name, "TVectorizable", True)
    tvm.ir.register_op_attr(
        full_name, "default.FLowerIntrinsic", lambda call: lowered(*_of_one_type(call.args))
    )

    def call(*operands: Any) -> Any:
        element, by, lanes = str(operands[0].ty.dtype).partition("x")
        return tvm.ir.Call(full_name, operands, ret_ty=("bool" if is_test else element) + by + lanes)

    return call
