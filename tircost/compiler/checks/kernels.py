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
from tircost.compiler.checks.kernel_worker import Compiled
from tircost.compiler.objects import ObjectCompiler, has_separate_kernels, kernels_by_symbol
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


def _is_prepacked(kernel: Any, program: tvm.IRModule) -> bool:
    return LAYOUT_FREE_BUFFERS in program["main"].attrs and LAYOUT_FREE_BUFFERS not in kernel.attrs


def _takes_the_same_arguments(kernel: Any, program: tvm.IRModule) -> bool:
    """One for a range of sizes may take further sizes."""
    own = weights.timed_part(program) if _is_prepacked(kernel, program) else program
    return len(kernel.params) == len(own["main"].params)


@dataclass
class KernelChecker:
    """Calling it gives the verdicts of the proposals that match."""

    mod: tvm.IRModule
    target: tvm.target.Target
    compiler: ObjectCompiler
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
        kernels = {
            symbol: kernel
            for symbol, kernel in kernels_by_symbol(lowered).items()
            if symbol in owners and _takes_the_same_arguments(kernel, owners[symbol].schedule.mod)
        }
        objects = self.compiler.try_to_compile(kernels)
        library = Path(tempfile.mkdtemp(dir=self.folder), "kernels.so")
        if objects:
            dirty_scratch.link(objects, library)
        found: dict[Task, list[Compiled | None]] = {}
        for symbol, kernel in kernels.items():
            is_prepacked = _is_prepacked(kernel, owners[symbol].schedule.mod)
            is_unset = objects.get(symbol) in self.compiler.with_unset_registers
            compiled = Compiled(library, symbol, is_prepacked, is_strict(lowered), is_unset)
            found.setdefault(owners[symbol].task, []).append(compiled if symbol in objects else None)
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
        calls = ((each.context, rounding_of(each.task.mod), each.schedule.mod, own) for each, own in jobs)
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
