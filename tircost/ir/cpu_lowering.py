"""TVM's lowering for a CPU, followed by the steps that help LLVM with what it leaves."""

from typing import Any

import tvm
from tvm import tirx

from tircost.ir.llvm_imports import with_imports
from tircost.ir.stack_sums import with_sums_on_stack
from tircost.ir.transposes import with_shuffled_columns

PIPELINE = "tircost.cpu"


@tirx.transform.prim_func_pass(opt_level=0)
def _for_llvm(func: tirx.PrimFunc, mod: tvm.IRModule, context: Any) -> tirx.PrimFunc:
    return with_imports(with_shuffled_columns(with_sums_on_stack(func)))


def _pipeline() -> tuple[Any, Any, Any]:
    lowering, for_host, for_device = tirx.get_tir_pipeline("s_tir")
    return tvm.transform.Sequential([lowering, _for_llvm]), for_host, for_device


tirx.register_tir_pipeline(PIPELINE, _pipeline)
