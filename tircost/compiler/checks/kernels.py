"""Checks a network's schedules on all cores, each in the very code that its library will have.

So a kernel is compiled once. This can only pass a schedule: whatever else happens, `measure/checking.py` decides.
"""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm

from _tircost_base.progress import progress
from _tircost_base.workers import PRELOADED, map_unordered
from tircost.compiler import building
from tircost.compiler.checks import dirty_scratch, kernel_worker
from tircost.compiler.checks.kernel_worker import Compiled, needs_program
from tircost.compiler.objects import ObjectCompiler, has_separate_kernels, kernels_by_symbol
from tircost.compiler.packings import PackingCompiler
from tircost.graph.ieee import is_strict
from tircost.ir import weights
from tircost.ir.attributes import LAYOUT_FREE_BUFFERS
from tircost.ir.tir import signature
from tircost.measure.worker_calls import GRACE_SECONDS
from tircost.tuning.task import Task
from tircost.tuning.winner import Proposal
from tircost.verify.reference import rounding_of
from tircost.verify.verdict import Verdict

PRELOADED.extend([kernel_worker.__name__, ObjectCompiler.__module__])


def _parts(kernel: Any, program: tvm.IRModule) -> weights.Split | None:
    """None unless the library's kernel is only the program's part that runs on each call."""
    return None if LAYOUT_FREE_BUFFERS in kernel.attrs else weights.split(program)


@dataclass
class KernelChecker:
    """Calling it gives the verdicts of the proposals that match."""

    mod: tvm.IRModule
    target: tvm.target.Target
    compiler: ObjectCompiler
    packings: PackingCompiler
    folder: Path
    show: bool

    def _compiled(self, proposals: Sequence[Proposal]) -> dict[Task, list[Compiled | None]]:
        """Each task's kernels in the library. One that did not compile is None."""
        schedules = {each.task: each.schedule for each in proposals}
        by_name = {each.task.name: each for each in proposals}
        lowered = building.lowered_without_packing(self.mod, schedules, self.target)
        if not has_separate_kernels(lowered):
            return {}
        owners = {symbol: by_name[task] for symbol, task in building.tasks_by_symbol(lowered).items()}
        kernels = {}
        splits: dict[str, weights.Split] = {}
        for symbol, kernel in kernels_by_symbol(lowered).items():
            if symbol in owners:
                parts = _parts(kernel, program := owners[symbol].schedule.mod)
                # One for a range of sizes may take further sizes.
                if len(kernel.params) == len((parts.each_call if parts else program)["main"].params):
                    kernels[symbol] = kernel
                    splits |= {symbol: parts} if parts else {}
        # These come first, so that their workers have ended before the others start.
        packings = dict(zip(splits, self.packings.try_to_compile(list(splits.values())), strict=True))
        objects = self.compiler.try_to_compile(kernels)
        library = Path(tempfile.mkdtemp(dir=self.folder), "kernels.so")
        if objects:
            dirty_scratch.link(objects, library)
        found: dict[Task, list[Compiled | None]] = {}
        for symbol in kernels:
            is_unset = objects.get(symbol) in self.compiler.with_unset_registers
            compiled = Compiled(library, symbol, packings.get(symbol), is_strict(lowered), is_unset)
            is_whole = symbol in objects and (symbol not in splits or packings[symbol])
            found.setdefault(owners[symbol].task, []).append(compiled if is_whole else None)
        return found

    def __call__(self, proposals: Sequence[Proposal]) -> dict[Task, Verdict]:
        fitting = [each for each in proposals if signature(each.schedule.mod) == signature(each.task.mod)]
        with self.compiler:
            return self._matches(fitting)

    def _matches(self, proposals: Sequence[Proposal]) -> dict[Task, Verdict]:
        compiled: dict[Task, list[Compiled | None]] = {}
        with suppress(Exception):  # If the library cannot be built, its own build says why.
            compiled = self._compiled(proposals)
        jobs = [
            (proposal, each)
            for proposal in sorted(proposals, key=lambda each: -each.context.flops)
            if None not in compiled.get(proposal.task, ())
            for each in compiled.get(proposal.task, [None])
        ]
        calls = (
            (each.context, rounding_of(each.task.mod), each.schedule.mod if needs_program(own) else None, own)
            for each, own in jobs
        )
        timeout = GRACE_SECONDS + max((each.context.flops for each in proposals), default=0) / 1e8
        matches, doubted = {}, set()
        with progress("checking", len(jobs), self.show) as advance:
            for at, outcome in map_unordered(
                self.compiler.workers, kernel_worker.verdict_if_right, calls, timeout
            ):
                if isinstance(outcome, Verdict):
                    matches[jobs[at][0].task] = outcome
                else:
                    doubted.add(jobs[at][0].task)
                advance(1)
        return {task: verdict for task, verdict in matches.items() if task not in doubted}
