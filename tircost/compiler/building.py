"""From fused Relax and the tasks' schedules to a library."""

import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tvm
from tvm import relax
from tvm.support import cc

from _tircost_base import host_cpu
from _tircost_base.errors import TircostError
from tircost.backend import Stage, backend_for
from tircost.compiler import linking
from tircost.compiler.objects import ObjectCompiler, ObjectFile, has_separate_kernels, kernels_by_symbol
from tircost.compiler.pipeline import run_passes
from tircost.compiler.weight_file import StandIns
from tircost.graph import memory_sharing, standalone
from tircost.graph.dynamic_shapes import scheduling, upper_bounds
from tircost.graph.weight_packing import CompilePackings, pack_weights
from tircost.ir.attributes import IS_SCHEDULED, OP_PATTERN, OPAQUE, TASK
from tircost.ir.tir import kernels_of, program_key
from tircost.ir.walk import nodes
from tircost.measure.building import lowering
from tircost.measure.host_runs import compiled_packings
from tircost.text import first_line
from tircost.tuning.task import Task
from tuning_logs.store.writer import as_module


def by_kernel(mod: tvm.IRModule, tasks: Iterable[Task]) -> dict[str, Task]:
    """The task of each of the module's kernels that has one. Equal kernels share it."""
    by_program = {program_key(task.mod): task for task in tasks}
    kernels = kernels_of(upper_bounds.kernels_at_upper_bounds(mod))
    found = {name.name_hint: by_program.get(program_key(as_module(func))) for name, func in kernels}
    return {name: task for name, task in found.items() if task}


def _with_scheduled_kernels(mod: tvm.IRModule, schedules: Mapping[Task, Any]) -> tvm.IRModule:
    mod = mod.clone()
    for name, task in by_kernel(mod, schedules).items():
        # A pipeline that fuses again is to leave it alone.
        marks = {IS_SCHEDULED: True, OP_PATTERN: OPAQUE, TASK: task.name}
        if not (func := scheduling.scheduled(mod[name], schedules[task])).same_as(mod[name]):
            mod[name] = func.with_attr(marks)
    return mod


def with_schedules(
    mod: tvm.IRModule,
    schedules: Mapping[Task, Any],
    target: tvm.target.Target,
    compile_packings: CompilePackings = compiled_packings,
) -> tvm.IRModule:
    """The module with its scheduled kernels, and with their work on constant weights done."""
    instead = {pack_weights: partial(pack_weights, compile_packings=compile_packings)}
    return run_passes(_with_scheduled_kernels(mod, schedules), target, Stage.TUNE, instead)


def lowered_without_packing(
    mod: tvm.IRModule, schedules: Mapping[Task, Any], target: tvm.target.Target
) -> tvm.IRModule:
    """Its kernels are those of the library. No schedule is run to make it, so they need not be checked yet."""
    mod = with_schedules(mod, schedules, target, lambda splits: [lambda *_: None] * len(splits))
    return run_passes(mod, target, after=Stage.LOWER)


def tasks_by_symbol(mod: tvm.IRModule) -> dict[str, str]:
    return {name.name_hint: str(func.attrs[TASK]) for name, func in kernels_of(mod) if TASK in func.attrs}


def _scheduled_calls(mod: tvm.IRModule) -> Counter[str]:
    """For each task, the calls that reach a kernel with its schedule."""
    tasks = tasks_by_symbol(mod)
    called = [name.name_hint for name in nodes(mod["main"].body, tvm.ir.GlobalVar)]
    return Counter(tasks[name] for name in called if name in tasks)


def check_linker(target: tvm.target.Target, linker: str | None) -> None:
    host = backend_for(target).host_of(target)
    triple = host.attrs.get("mtriple") if host else None
    if linker is None and host_cpu.architecture(triple) != host_cpu.architecture():
        raise TircostError(
            f"a library for {triple} needs a cross compiler to link it. Name one with --linker, "
            f"such as {triple}-g++."
        )
    if linker and not shutil.which(linker):
        raise TircostError(f"the linker {linker} is not found.")
    if not linker and not cc.get_cc():
        raise TircostError("no C++ compiler is found to link the library.")


def _cause(error: Exception) -> str:
    """A compiler's own words follow TVM's heading."""
    _, heading, output = str(error).partition("Compilation error:")
    if not heading:
        return first_line(error)
    lines = output.partition("Command line:")[0].strip().splitlines() or [heading]
    return next((line for line in lines if "error" in line or "fatal" in line), lines[0])[:300]


class Built(NamedTuple):
    applied: Counter[str]  # For each task, the calls that use its schedule.
    tasks: dict[str, str]  # The task of each scheduled kernel, by its symbol.
    # As in `memory_sharing`, or None for a library that shares no memory with its caller.
    own_outputs: list[bool] | None
    objects: list[ObjectFile]


def _link_whole(mod: tvm.IRModule, target: Any, stand_ins: StandIns, path: Path, linker: str | None) -> None:
    with lowering(mod, target) as pipeline:
        executable = relax.build(mod, target, relax_pipeline=None, tir_pipeline=pipeline)
        standalone.require_standalone(mod, executable)
        linking.link(executable, stand_ins, path, linker)


def _bytecode(mod: tvm.IRModule, target: tvm.target.Target) -> Any:
    """An executable that calls the kernels by name, and holds none of them."""
    without_kernels = mod.clone()
    for name, func in kernels_of(mod):
        without_kernels[name] = relax.ExternFunc(str(func.attrs["global_symbol"]))
    executable = relax.build(without_kernels, target, relax_pipeline=None)
    standalone.require_standalone(mod, executable)
    return executable


def build(
    mod: tvm.IRModule,
    schedules: Mapping[Task, Any],
    target: tvm.target.Target,
    path: Path,
    linker: str | None = None,
    compiler: ObjectCompiler | None = None,
    compile_packings: CompilePackings = compiled_packings,
) -> Built:
    """Compile the model into a shared library. Without a `compiler`, all of its kernels are compiled at once."""
    runs_in_process, stand_ins = backend_for(target).runs_in_process, StandIns()
    try:
        mod = with_schedules(mod, schedules, target, compile_packings)
        shares_memory = runs_in_process and not memory_sharing.writes_in_place(mod)
        mod = run_passes(mod, target, after=Stage.LOWER)
        own_outputs = memory_sharing.own_outputs(mod) if shares_memory else None
        built = Built(_scheduled_calls(mod), tasks_by_symbol(mod), own_outputs, [])
        if linking.links_directly(linker):
            mod = stand_ins.put_into(mod)
        if compiler and has_separate_kernels(mod):
            executable, objects = _bytecode(mod, target), compiler.compile(kernels_by_symbol(mod))
            linking.link_objects(executable, stand_ins, objects, path)
            built.objects.extend(objects.values())
        else:
            _link_whole(mod, target, stand_ins, path, linker)
    except (OSError, TircostError):
        raise
    except Exception as error:  # TVM and the linker fail with errors of many types.
        raise TircostError(f"TVM cannot compile the model: {_cause(error)}") from None
    return built
