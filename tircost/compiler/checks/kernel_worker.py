"""Checks one kernel in one process, which goes on to the next: `measure/checking.py` starts three for each."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import tvm

from tircost.compiler.checks import dirty_scratch
from tircost.compiler.freed_memory import WORTH_GIVING_BACK, give_back_memory
from tircost.compiler.packings import Packing
from tircost.graph.ieee import strict_kernel
from tircost.ir.tensors import copied
from tircost.measure import MeasureContext, kernel_runner
from tircost.measure.building import compile_kernel
from tircost.measure.checking import matching
from tircost.measure.host_lowering import DIRT, on_host, with_dirty_scratch
from tircost.measure.host_runs import PlainKernel, schedule_outputs
from tircost.measure.measurer import QUICK_FLOPS
from tircost.measure.reference_runs import budgets
from tircost.targets import cores_of
from tircost.verify.inputs import Arguments
from tircost.verify.reference import Reference, Request, Rounding
from tircost.verify.verdict import Verdict


class Compiled(NamedTuple):
    """A program as a network's library has it."""

    library: Path
    name: str
    packing: Packing | None  # With one, the kernel is only the part that runs on each call.
    is_strict: bool  # Whether it keeps IEEE's rules. The unscheduled kernel then has to as well.
    uses_unset_registers: bool  # No run of this code can choose what those hold.


def needs_program(compiled: Compiled | None) -> bool:
    """Whether the check has to build the program itself, with its scratch memory filled."""
    return compiled is None or compiled.uses_unset_registers


def _whole(compiled: Compiled) -> Callable[..., Any]:
    """A function of the kernel's own arguments."""
    function, packing = dirty_scratch.kernel(compiled.library, compiled.name), compiled.packing
    if packing is None:
        return function
    once = packing.load()
    packed_from: list[Any] = []
    prepared: list[Any] = []

    def both(*arguments: Any) -> None:
        given = [arguments[at] for at in packing.weights]
        if not packed_from or not all(new is old for new, old in zip(given, packed_from, strict=True)):
            packed_from[:] = given
            prepared[:] = [
                copied(np.broadcast_to(np.array(DIRT, dtype), shape)) for dtype, shape in packing.prepared
            ]
            once(*given, *prepared)
        function(*([*arguments, *prepared][at] for at in packing.sources))

    return both


def _with_dirty_scratch(context: MeasureContext, program: tvm.IRModule) -> Any:
    """As in `recheck_with_dirty_scratch`. It is empty if there is nothing to compare."""
    dirty = with_dirty_scratch(on_host(program)) if context.flops <= QUICK_FLOPS else None
    outputs = [] if dirty is None else schedule_outputs(dirty, 0, [Request(context.input_sets[0])], 0)
    return [] if isinstance(outputs, str) else outputs


def _verdict(
    context: MeasureContext, rounding: Rounding, program: tvm.IRModule | None, compiled: Compiled | None
) -> Verdict | None:
    rewrite = (lambda func: strict_kernel(func, on_cpu=True)) if compiled and compiled.is_strict else None
    arguments = Arguments(tvm.cpu())
    plain = PlainKernel(context.mod, context.flops, rounding, rewrite, arguments)
    reference = Reference(context.mod, context.target, context.input_sets, budgets(context), rounding)
    reference.prepare(plain)
    if program is not None and reference.difference(_with_dirty_scratch(context, program), plain):
        return None
    function = (
        _whole(compiled) if compiled else compile_kernel(program, context.target, checked=False)["main"]
    )
    outputs = [kernel_runner.outputs_of(function, inputs, arguments) for inputs in context.input_sets]
    return None if reference.difference(outputs, plain) else matching(reference)


def verdict_if_right(
    context: MeasureContext, rounding: Rounding, program: tvm.IRModule | None, compiled: Compiled | None
) -> Verdict:
    """The process ends if the program differs, or if anything fails: it may have written anywhere.

    The program is None unless it is needed, since it is slow to send.
    """
    kernel_runner.silence()
    kernel_runner.set_threads(cores_of(context.target))
    before = psutil.Process().memory_info().rss
    with suppress(Exception):  # TVM fails with errors of many types.
        if verdict := _verdict(context, rounding, program, compiled):
            if psutil.Process().memory_info().rss > before + WORTH_GIVING_BACK:
                give_back_memory()
            return verdict
    os._exit(1)
