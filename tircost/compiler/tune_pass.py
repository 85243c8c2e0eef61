"""Tuning as one pass in a user's own Relax pipeline."""

# ruff: noqa: E402  TVM's version is checked before anything imports it.

import os
import warnings
from typing import Any

from _tircost_base.files import scratch_folder
from _tircost_base.install import require_tvm
from tircost.ir.attributes import is_scheduled

require_tvm()

import tvm

from tircost import targets
from tircost.compiler import building, pipeline
from tircost.compiler.tvm_warnings import without_tvm_warnings
from tircost.graph.precision import check_precision, with_precision
from tircost.ir.tir import symbolic_sizes
from tircost.tuning.tuner import tune_tasks


@tvm.transform.module_pass(opt_level=0, name="tircost.TunePass")
class TunePass:
    """Gives each kernel of a Relax module a checked schedule, and sets `tirx.is_scheduled` on it.

    It belongs after fusion, and fuses a module that is not yet. With no `trials` it uses the records in `work_dir`,
    and else the model's choice. The other options are those of `tune_tasks`. `results` has the last run's.
    """

    def __init__(
        self,
        target: Any,
        work_dir: str | os.PathLike[str] | None = None,
        trials: int | None = 0,
        **options: Any,
    ) -> None:
        self.target = targets.resolve(target, options.pop("cores", None))
        self._precision = options.pop("precision", None)
        check_precision(self._precision, self.target)
        self._work_dir, self._trials = work_dir, trials
        self._options: dict[str, Any] = {"reuse": True} | options
        self.results: list[Any] = []

    def transform_module(self, mod: tvm.IRModule, _context: Any) -> tvm.IRModule:
        # The pipeline's own context would change, or watch, the lowering of every candidate.
        with without_tvm_warnings(), tvm.transform.PassContext(), scratch_folder() as scratch:
            mod = pipeline.run_passes(with_precision(mod, self._precision), self.target)
            tasks = [
                each for each in pipeline.tasks_of(mod, self.target) if not is_scheduled(each.mod["main"])
            ]
            if open_sizes := [each for each in tasks if symbolic_sizes(each.mod["main"])]:
                names = ", ".join(each.name for each in open_sizes)
                warnings.warn(f"kernels with symbolic sizes are left as they are: {names}.", stacklevel=1)
            tasks = [each for each in tasks if each not in open_sizes]
            self.results = tune_tasks(
                tasks, self.target, work_dir=self._work_dir or scratch, trials=self._trials, **self._options
            )
            for result in (each for each in self.results if each.schedule is None or not each.checked):
                warnings.warn(f"the kernel {result.name}: {result.reason or result.check}.", stacklevel=1)
            schedules = {
                task: each.schedule for task, each in zip(tasks, self.results, strict=True) if each.schedule
            }
            return building.with_schedules(mod, schedules, self.target)
