"""The attributes of kernels and the annotations of loops that TVM's passes read."""

from typing import Any

from tvm import tirx

from tircost.ir.walk import contains

HOST_ONLY = "tircost.host_only"  # Names the operator of a kernel whose plain loops no GPU threads can share.
IS_SCHEDULED = "tirx.is_scheduled"
# How TVM's fusion sees a kernel. It joins a contraction with the maps after it, and an opaque one with nothing.
OP_PATTERN, ELEMENTWISE, INJECTIVE, CONTRACTION, OPAQUE = "op_pattern", 0, 2, 4, 8
# The positions of the arguments that are constant weights, whose layout a schedule may choose.
LAYOUT_FREE_BUFFERS = "layout_free_buffers"
# Lowering splits a loop with this annotation wherever a comparison inside it changes its value.
LOOP_PARTITION_HINT = "pragma_loop_partition_hint"
# Our own. It marks a block whose body has loops that a variant has scheduled. A rule only places it.
COMPOUND = "tircost.compound"
# The stages of a pipelined loop that may use `cp.async`. They do only in a build with `tirx.use_async_copy`.
ASYNC_STAGES = "software_pipeline_async_stages"
# Our own. It marks a loop whose kernel is to be built so.
ASYNC_COPY = "tircost.async_copy"
# Our own. In a library, it names the task whose schedule a kernel has.
TASK = "tircost.task"
# Our own. It marks a kernel in a library whose arguments need no check.
TRUSTS_ARGUMENTS = "tircost.trusts_arguments"
# Our own. It marks a kernel whose scratch buffers have their sizes, which lowering is to leave.
COMPACTED = "tircost.compacted"
# Our own. It marks a matmul by 4-bit weights whose model allows the activations to be quantized to int8.
MAY_QUANTIZE = "tircost.may_quantize"
# Our own. It marks the block that then multiplies them.
NIBBLE_DOT = "tircost.nibble_dot"
# Our own. It marks a sum that reads far rows of a matrix side by side, one for each value of the axis that it gives.
STREAM_AXIS = "tircost.stream_axis"
# Our own. It marks a kernel that is no task, and gets vector math as a task's variant does.
VECTOR_MATH = "tircost.vector_math"


def is_scheduled(func: tirx.PrimFunc) -> bool:
    return IS_SCHEDULED in func.attrs


def uses_async_copy(func: tirx.PrimFunc) -> bool:
    return contains(func.body, tirx.For, lambda loop: ASYNC_COPY in loop.annotations)


def layout_free_buffers(func: tirx.PrimFunc) -> list[Any]:
    """The arguments that are constant weights."""
    return [func.params[int(at)] for at in func.attrs.get(LAYOUT_FREE_BUFFERS, ())]
