"""TVM's lowering for a CPU, followed by the steps that help LLVM with what it leaves."""

from typing import Any

import tvm
from tvm import tirx

from tircost.ir.attributes import COMPACTED
from tircost.ir.llvm_imports import with_imports
from tircost.ir.stack_sums import with_sums_on_stack
from tircost.ir.tir import kernels_of
from tircost.ir.transposes import with_shuffled_columns

PIPELINE = "tircost.cpu"
_COMPACTION = "s_tir.CompactBufferAllocation"


@tirx.transform.prim_func_pass(opt_level=0)
def _for_llvm(func: tirx.PrimFunc, mod: tvm.IRModule, context: Any) -> tirx.PrimFunc:
    return with_imports(with_shuffled_columns(with_sums_on_stack(func)))


def _keeping_compacted_buffers(lowering: Any) -> Any:
    """Under loops that end early, TVM would give a buffer a size that varies, and may be negative."""

    def lower(mod: tvm.IRModule, context: Any) -> tvm.IRModule:
        functions = dict(mod.functions_items())
        compacted = {name: functions.pop(name) for name, func in kernels_of(mod) if COMPACTED in func.attrs}
        if not compacted:
            return lowering(mod)
        lowered, skipped = lowering(tvm.IRModule(functions, mod.attrs)), [*context.disabled_pass, _COMPACTION]
        with tvm.transform.PassContext(context.opt_level, disabled_pass=skipped, config=dict(context.config)):
            lowered.update(lowering(tvm.IRModule(compacted, mod.attrs)))
        return lowered

    return tvm.transform.module_pass(lower, opt_level=0)


def _pipeline() -> tuple[Any, Any, Any]:
    lowering, for_host, for_device = tirx.get_tir_pipeline("s_tir")
    return tvm.transform.Sequential([_keeping_compacted_buffers(lowering), _for_llvm]), for_host, for_device


tirx.register_tir_pipeline(PIPELINE, _pipeline)
