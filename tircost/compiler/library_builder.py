"""Builds a network's libraries, with no schedule, no trial and all trials, and keeps the fastest."""

import math
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from tvm.s_tir.analysis import estimate_tir_flops

import costmodel
from _tircost_base.progress import stage
from tircost import targets
from tircost.backend import backend_for
from tircost.compiler import building, library
from tircost.compiler.checks.harness import Harness
from tircost.compiler.checks.kernels import KernelChecker
from tircost.compiler.fallbacks import usable_schedules
from tircost.compiler.fused_network import FusedNetwork
from tircost.compiler.linking import links_directly
from tircost.compiler.objects import ObjectCompiler, ObjectFile
from tircost.compiler.packings import PackingCompiler
from tircost.ir.tir import program_key
from tircost.measure.host_runs import compiled_packings
from tircost.tuning.tuner import Task, TuneResult, cache_winners, tune_tasks

# The last steps take about this share of the time that the library with no trial took, and these seconds more.
_FINISHING, _TIMING_SECONDS = 0.3, 3.0
# The untuned library does about 1e9 operations a second. It is built for the report only up to this count.
_UNTUNED_FLOPS = 5e9
_NOISE, _NOISE_SECONDS = 0.01, 5e-5  # By these, two timings of one library differ.


def _kernel_facts(results: list[TuneResult], target: Any) -> dict[str, dict[str, Any]]:
    """What `tircost profile` shows beside each scheduled kernel's time."""
    results = [each for each in results if each.schedule]
    if not results:
        return {}
    with warnings.catch_warnings(action="ignore"):  # Tuning has warned of a distant target.
        predicted = costmodel.Ranker.pretrained(target).estimate(
            [each.schedule for each in results], target, cold=True
        )
    return {
        each.name: {"task": each.name, "predicted": _number(seconds), "alone": _number(each.seconds)}
        for each, seconds in zip(results, predicted["seconds"], strict=True)
    }


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def stopped_by(results: list[TuneResult]) -> str:
    reasons = {each.stopped_by for each in results}
    return next(
        (each for each in ("interrupted", "time limit", "trials") if each in reasons), "space exhausted"
    )


class Library(NamedTuple):
    path: Path
    results: list[TuneResult]
    schedules: dict[Task, Any]
    applied: Mapping[str, int]
    objects: list[ObjectFile]

    @property
    def programs(self) -> dict[Task, Any]:
        return {task: program_key(each.mod) for task, each in self.schedules.items()}


@dataclass
class LibraryBuilder:
    """`options` are those of `tune_tasks`."""

    fused: FusedNetwork
    target: Any
    harness: Harness
    options: dict[str, Any]

    @property
    def show(self) -> bool:
        return bool(self.options.get("show", True))

    @cached_property
    def _compiler(self) -> ObjectCompiler | None:
        if not (backend_for(self.target).runs_in_process and links_directly(self.options.get("linker"))):
            return None
        return ObjectCompiler(self.target, self.harness.folder / "objects", self.options["reuse"], self.show)

    @cached_property
    def _packings(self) -> PackingCompiler:
        return PackingCompiler(self.harness.folder / "packings", self.options["reuse"])

    def _build(self, name: str, schedules: dict[Task, Any], results: list[TuneResult]) -> Library:
        path, linker = self.harness.folder / f"{name}.so", self.options.get("linker")
        pack = self._packings.compile if self._compiler else compiled_packings
        with stage("building the library", self.show):
            built = building.build(self.fused.mod, schedules, self.target, path, linker, self._compiler, pack)
            facts = _kernel_facts(results, self.target)
        kernels = {symbol: facts[task] for symbol, task in built.tasks.items() if task in facts}
        library.describe(path, self.target, self.harness.network, built.own_outputs, kernels)
        return Library(path, results, schedules, built.applied, built.objects)

    def _tuned(self, name: str, **changed: Any) -> Library:
        checker = None
        if self._compiler and not targets.why_not_here(self.target):
            checker = KernelChecker(
                self.fused.mod, self.target, self._compiler, self._packings, self.harness.folder, self.show
            )
        results = tune_tasks(self.fused.tasks, self.target, **self.options | changed, _check_together=checker)
        return self._build(
            name, usable_schedules(self.fused.mod, self.fused.tasks, results, self.target), results
        )

    @property
    def _reuses(self) -> bool:
        unusual = ("model", "effort", "measurer", "rpc")
        return self.options["reuse"] and all(self.options.get(each) is None for each in unusual)

    def _with_no_trial(self) -> Library:
        unused = dict.fromkeys(("measurer", "rpc", "key"))
        folder = self.harness.folder / "no-trial"
        return self._tuned(folder.name, work_dir=folder, trials=0, reuse=self._reuses, **unused)

    def keep_kernels(self, built: Library) -> None:
        """Of a library that was not found wrong."""
        if self._compiler:
            self._compiler.keep(built.objects)
            self._packings.keep()

    def untuned(self) -> Path:
        """The library with no schedule."""
        if not (path := self.harness.folder / "untuned.so").exists():
            self._build(path.stem, {}, [])
        return path

    def untuned_seconds(self) -> float:
        if self.options.get("trials") == 0:  # It would double the time of a small network's build.
            return math.nan
        if sum(each.weight * estimate_tir_flops(each.mod) for each in self.fused.tasks) > _UNTUNED_FLOPS:
            self.harness.note("The untuned library was not built, since it would be slow to run.")
            return math.nan
        (run,) = self.harness.run(self.untuned(), self.harness.samples[:1], is_timed=True)
        if run.failure:
            self.harness.note(f"The untuned library was not run: {run.failure}")
        return run.seconds

    def _faster(self, first: Library, tuned: Library) -> Library:
        """Kernels that are faster alone can be slower together, as when their weights leave the cache."""
        if first.programs == tuned.programs:
            return tuned
        times = self.harness.in_turns([first.path, tuned.path], self.target)
        before, after = map(geometric_mean, times) if times else (math.nan, math.nan)
        if not after > before * (1 + _NOISE) + _NOISE_SECONDS:
            return tuned
        self.harness.notes.append(
            f"With the measured schedules the network took {after / before:.3g} times as long, so the library "
            "has those that are chosen with no trial."
        )
        if self._reuses:  # Or the next library with no trial would be the slower one.
            cache_winners(self.fused.tasks, first.results, self.target, bool(self.options.get("exact_math")))
        results = [
            replace(own, trials=each.trials, failures=each.failures, stopped_by=each.stopped_by)
            for own, each in zip(first.results, tuned.results, strict=True)
        ]
        return first._replace(results=results)

    def fastest(self, runs_here: bool) -> Library:
        first, began, limit = None, time.monotonic(), self.options["time_limit"]
        # It comes first, so that a model which cannot be compiled says so before it is tuned.
        if self.options.get("trials") != 0:
            if not runs_here:
                self.untuned()
            else:
                first = self._with_no_trial()
                if stopped_by(first.results) == "interrupted":
                    return first
        if limit is not None and limit > 0:
            limit -= min(_FINISHING * (time.monotonic() - began) + _TIMING_SECONDS, limit / 2)
        tuned = self._tuned("tuned", time_limit=limit)
        if not runs_here or not any(each.trials for each in tuned.results):
            return tuned
        return self._faster(first or self._with_no_trial(), tuned)
