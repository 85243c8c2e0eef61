"""TVM's lowering for a CPU, followed by the steps that help LLVM with what it leaves."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tircost.ir.expressions import dtype_of, operator_name
from tircost.ir.stack_sums import with_sums_on_stack
from tircost.ir.transposes import with_shuffled_columns

PIPELINE = "tircost.cpu"


def _with_rint(cast: Any) -> Any:
    """LLVM joins `rint` and a cast into one instruction. It does not for `nearbyint`, which differs only in a flag."""
    if not dtype_of(cast).startswith("int32") or operator_name(cast.value) != "tirx.nearbyint":
        return cast
    (value,) = cast.value.args
    return tirx.Cast(dtype_of(cast), tirx.call_llvm_pure_intrin(dtype_of(value), "llvm.rint", value))


@tirx.transform.prim_func_pass(opt_level=0)
def _for_llvm(func: tirx.PrimFunc, mod: tvm.IRModule, context: Any) -> tirx.PrimFunc:
    func = with_shuffled_columns(with_sums_on_stack(func))
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.Cast, _with_rint)))


def _pipeline() -> tuple[Any, Any, Any]:
    lowering, for_host, for_device = tirx.get_tir_pipeline("s_tir")
    return tvm.transform.Sequential([lowering, _for_llvm]), for_host, for_device


tirx.register_tir_pipeline(PIPELINE, _pipeline)
