"""What tuning a kernel gives back."""

from dataclasses import dataclass, field
from functools import cached_property
from math import nan
from pathlib import Path
from typing import Any, Self

import tvm

import tuning_logs
from _tircost_base.errors import TircostError
from tircost.measure.building import compile_kernel
from tircost.tuning.display import result_html
from tircost.tuning.task import Task


@dataclass
class TuneResult:
    """A kernel's winner, and how the search went."""

    name: str
    target: tvm.target.Target
    work_dir: Path
    schedule: Any = field(repr=False)  # A Schedule, or None.
    seconds: float  # NaN when the schedule is the model's choice, with no measurement.
    gflops: float
    trials: int  # Records in the work directory, of earlier runs too.
    failures: dict[str, int]  # By cause.
    checked: bool  # Whether its output matched the unscheduled kernel's. If not, it is that kernel itself.
    stopped_by: str  # trials, time limit, interrupted, no progress, space exhausted or failures
    reason: str | None = None  # Why there is no schedule, or only the plain one.
    weight: float = 1.0
    check: str = "not checked"  # How its output was compared, or why it was not.
    rule: str | None = None  # Of the schedule. Not every log's records name one.
    variant: str | None = None  # That it is a schedule of, or None for the kernel as it was given.
    # With a `precision`, the largest difference from the float32 kernel, as a share of the largest output.
    relative_error: float = nan
    # For a range of sizes, the program that serves it. `schedule` and `seconds` are then those of the largest sizes.
    ranged_program: tvm.IRModule | None = field(default=None, repr=False)

    @classmethod
    def empty(cls, task: Task, target: Any, work_dir: Path, stopped_by: str, reason: str) -> Self:
        """The result of a task that cannot be tuned at all."""
        return cls(task.name, target, work_dir, None, nan, nan, 0, {}, False, stopped_by, reason, task.weight)

    @cached_property
    def log(self) -> "tuning_logs.Log":
        """The work directory's records."""
        return tuning_logs.read(self.work_dir)

    def _repr_html_(self) -> str:
        return result_html(self)

    @property
    def program(self) -> tvm.IRModule:
        """The winner's TIR."""
        if self.schedule is None:
            raise TircostError(f"{self.name} has no schedule: {self.reason}.")
        return self.schedule.mod if self.ranged_program is None else self.ranged_program

    def build(self) -> tvm.runtime.Executable:
        """The winner, compiled. Call it with one `tvm.runtime.tensor` for each of the kernel's buffers."""
        return tvm.runtime.Executable(compile_kernel(self.program, self.target))
