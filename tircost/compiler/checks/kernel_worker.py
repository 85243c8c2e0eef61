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
from tircost.graph.ieee import strict_kernel
from tircost.ir import weights
from tircost.ir.tensors import copied
from tircost.ir.tir import signature
from tircost.measure import MeasureContext, kernel_runner
from tircost.measure.building import compile_kernel
from tircost.measure.checking import matching
from tircost.measure.host_lowering import DIRT, on_host, with_dirty_scratch
from tircost.measure.host_runs import PlainKernel, compiled_packing, schedule_outputs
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
    is_prepacked: bool  # Whether it is only the part that runs on each call.
    is_strict: bool  # Whether it keeps IEEE's rules. The unscheduled kernel then has to as well.
    uses_unset_registers: bool  # No run of this code can choose what those hold.


def _whole(program: tvm.IRModule, compiled: Compiled) -> Callable[..., Any]:
    """A function of the kernel's own arguments."""
    function = dirty_scratch.kernel(compiled.library, compiled.name)
    parts = weights.split(program) if compiled.is_prepacked else None
    if parts is None:
        return function
    once, shapes = compiled_packing(parts), signature(parts.once)[len(parts.weights) :]
    packed_from: list[Any] = []
    prepared: list[Any] = []

    def both(*arguments: Any) -> None:
        given = [arguments[at] for at in parts.weights]
        if not packed_from or not all(new is old for new, old in zip(given, packed_from, strict=True)):
            packed_from[:] = given
            prepared[:] = [copied(np.broadcast_to(np.array(DIRT, dtype), shape)) for dtype, shape in shapes]
            once(*given, *prepared)
        function(*([*arguments, *prepared][at] for at in parts.sources))

    return both


def _with_dirty_scratch(context: MeasureContext, program: tvm.IRModule) -> Any:
    """As in `recheck_with_dirty_scratch`. It is empty if there is nothing to compare."""
    dirty = with_dirty_scratch(on_host(program)) if context.flops <= QUICK_FLOPS else None
    outputs = [] if dirty is None else schedule_outputs(dirty, 0, [Request(context.input_sets[0])], 0)
    return [] if isinstance(outputs, str) else outputs


def _verdict(
    context: MeasureContext, rounding: Rounding, program: tvm.IRModule, compiled: Compiled | None
) -> Verdict | None:
    rewrite = (lambda func: strict_kernel(func, on_cpu=True)) if compiled and compiled.is_strict else None
    arguments = Arguments(tvm.cpu())
    plain = PlainKernel(context.mod, context.flops, rounding, rewrite, arguments)
    reference = Reference(context.mod, context.target, context.input_sets, budgets(context), rounding)
    reference.prepare(plain)
    needs_filling = compiled is None or compiled.uses_unset_registers
    if needs_filling and reference.difference(_with_dirty_scratch(context, program), plain):
        return None
    if compiled is None:
        function = compile_kernel(program, context.target, checked=False)["main"]
    else:
        function = _whole(program, compiled)
    outputs = [kernel_runner.outputs_of(function, inputs, arguments) for inputs in context.input_sets]
    return None if reference.difference(outputs, plain) else matching(reference)


def verdict_if_right(
    context: MeasureContext, rounding: Rounding, program: tvm.IRModule, compiled: Compiled | None
) -> Verdict:
    """The process ends if the program differs, or if anything fails: it may have written anywhere."""
    kernel_runner.silence()
    kernel_runner.set_threads(cores_of(context.target))
    before = psutil.Process().memory_info().rss
    with suppress(Exception):  # TVM fails with errors of many types.
        if verdict := _verdict(context, rounding, program, compiled):
            if psutil.Process().memory_info().rss > before + WORTH_GIVING_BACK:
                give_back_memory()
            return verdict
    os._exit(1)
