"""Fills a bundle with candidates."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import tvm

import costmodel
import tuning_logs
from _tircost_base.errors import TircostError
from _tircost_base.progress import progress
from _tircost_base.workers import Worker, WorkerLost, map_unordered, usable_cores
from tircost import kernels, targets
from tircost.bundle import devices, export_workers, folder, guided_search, reference
from tircost.bundle.export_workers import CALL_SECONDS, ExportCandidate, ExportKernel
from tircost.bundle.runner.store import RESULTS, Bundle, read_results
from tircost.ir.tir import program_key
from tircost.space.space import Space
from tircost.text import cause_in
from tircost.tuning.task import task_of

# Sources compress well together, and an export that is stopped loses one shard at most.
_SHARD = 64
_DRAWS_PER_CALL = 16
# Candidates that fail to build, with none that does, after which a kernel is given up.
_HOPELESS = 32


def _entry(workload: Any, target: tvm.target.Target, bindings: Mapping[str, int] | None) -> ExportKernel:
    task = task_of(workload, target, bindings)
    kernels.input_plan(task.mod)  # It names any symbolic size that has no binding.
    return ExportKernel.of(task.name, task.mod, target)


class _Export:
    def __init__(self, bundle: Bundle, workers: list[Worker], seed: int, build_timeout: float) -> None:
        self.bundle, self.workers, self.seed, self.build_timeout = bundle, workers, seed, build_timeout
        self.seen: defaultdict[str, set[int]] = defaultdict(set)
        self.waiting: Counter[str] = Counter()
        measured = read_results(bundle.folder / RESULTS)
        for shard in bundle.shards():
            self.seen[shard.workload].update(entry["key"] for entry in shard.candidates)
            self.waiting[shard.workload] += sum(entry["id"] not in measured for entry in shard.candidates)

    def random(self, kernel: ExportKernel, count: int) -> tuple[list[ExportCandidate], str]:
        """New candidates, which do not depend on the number of workers, and why there may be none."""
        seen, why = self.seen[kernel.id], ""
        calls = [
            (kernel, f"{self.seed} {len(seen)} {start}", min(_DRAWS_PER_CALL, count - start), seen)
            for start in range(0, count, _DRAWS_PER_CALL)
        ]
        found: dict[int, ExportCandidate] = {}
        for _, outcome in sorted(map_unordered(self.workers, export_workers.draw, calls, CALL_SECONDS)):
            drawn, why = ([], f"sampling failed: {outcome}") if isinstance(outcome, WorkerLost) else outcome
            found = found | {each.key: each for each in drawn}
        return list(found.values()), why

    def _scalars(self, kernel: ExportKernel) -> dict[int, float]:
        """Write the kernel's own file if it is new, and return the values of its scalar arguments."""
        if not folder.has_workload(self.bundle, kernel.id):
            try:
                description = self.workers[0].call(reference.describe, kernel.name, kernel.mod)
            except Exception as error:
                raise _NoReference(cause_in(error)) from None
            folder.add_workload(self.bundle, kernel.id, description)
        return reference.scalars(self.bundle.workload(kernel.id)["inputs"])

    def fill(
        self,
        kernel: ExportKernel,
        wanted: int,
        propose: Callable[[int], tuple[list[ExportCandidate], str]],
        advance: Callable[[int], None],
    ) -> dict[str, Any]:
        """Add candidates until `wanted` of them await a result."""
        before, note = self.waiting[kernel.id], ""
        failures: Counter[str] = Counter()
        while (missing := wanted - self.waiting[kernel.id]) > 0:
            drawn, why = propose(min(missing, _SHARD))
            if not drawn:
                note = (
                    "its space has no more candidates"
                    if self.seen[kernel.id]
                    else f"no valid candidate: {why}"
                )
                break
            self.seen[kernel.id].update(each.key for each in drawn)
            try:
                scalars = self._scalars(kernel)
            except _NoReference as error:
                note = f"its right output cannot be computed on the CPU: {error}"
                break
            lowered, failed = export_workers.lowered(self.workers, kernel, drawn, scalars, self.build_timeout)
            failures += failed
            if lowered:
                folder.add_shard(self.bundle, kernel.id, lowered)
                self.waiting[kernel.id] += len(lowered)
                advance(len(lowered))
            elif failures.total() >= _HOPELESS * (1 + self.waiting[kernel.id] - before):
                break
        added = self.waiting[kernel.id] - before
        advance(wanted - added)
        if failures:
            note = "; ".join(filter(None, [note, f"unbuilt: {failures.most_common(1)[0][0]}"]))
        counts = {"added": added, "waiting": self.waiting[kernel.id], "unbuilt": failures.total()}
        return {"workload": kernel.name, **counts, "note": note}


class _NoReference(Exception):
    pass


@folder.user_errors()
def export_bundle(
    workloads: Iterable[Any],
    target: Any,
    out: str | os.PathLike[str],
    *,
    candidates: int = 128,
    best: bool = False,
    ranker: "costmodel.Ranker | None" = None,
    log: tuning_logs.Log | None = None,
    cores: int | None = None,
    bindings: Mapping[str, int] | None = None,
    seed: int = 0,
    build_timeout: float = 20.0,
    show_progress: bool = False,
) -> pd.DataFrame:
    """Add to the bundle in `out` until each workload has `candidates` that await a result.

    A workload is a built-in's spec, a TVMScript file, a PrimFunc or an IRModule. No candidate that `log` has
    is exported again. Candidates are random, or the best under `ranker` (with `best`, the pretrained one)
    once it has learned from `log`.

    The frame has a row for each workload: the candidates `added` and `waiting`, those left out as `unbuilt`,
    and a `note` on any shortfall.
    """
    resolved = targets.resolve(target, cores)
    devices.require_runner(resolved)
    if candidates < 1:
        raise TircostError(f"candidates must be 1 or more, not {candidates}.")
    chosen = {kernel.id: kernel for kernel in (_entry(each, resolved, bindings) for each in workloads)}
    if not chosen:
        raise TircostError("there is no kernel to export.")
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker()) for _ in range(usable_cores())]
        export = _Export(folder.open_for_export(Path(out), resolved), workers, seed, build_timeout)
        advance = stack.enter_context(progress("Exporting", candidates * len(chosen), show_progress))
        rows, best = [], best or ranker is not None
        for kernel in chosen.values():
            earlier, seen = guided_search.measured(log, kernel.mod, resolved), export.seen[kernel.id]
            seen.update(program_key(schedule.mod) for _, schedule in earlier)
            propose = (
                guided_search.GuidedSearch(Space(kernel.mod, resolved), ranker, earlier, seen, seed).propose
                if best
                else partial(export.random, kernel)
            )
            rows.append(export.fill(kernel, candidates, propose, advance))
        return pd.DataFrame(rows)
