"""What a kernel gets when tuning gives it no schedule that a library can use. It is checked like any other."""

from typing import Any

from _tircost_base.errors import TircostError
from tircost.backend import backend_for
from tircost.compiler import building
from tircost.graph.dynamic_shapes.ranges import size_ranges
from tircost.measure.checking import check
from tircost.text import first_line
from tircost.tuning.ranges import fit_to_range
from tircost.tuning.tuner import Task, TuneResult


def _check_default_schedule(task: Task, result: TuneResult, target: Any) -> None:
    """A device that cannot run the kernel as it stands gives it this schedule as it is built."""
    try:
        plain = backend_for(target).default_schedule(task.mod["main"], target)
    except Exception as error:  # TVM reports an impossible schedule with errors of many types.
        raise TircostError(f"the kernel {task.name} has no schedule: {first_line(error)}") from None
    if plain:
        verdict = check(task.mod, plain, target)
        if not verdict.matches:
            raise TircostError(
                f"the kernel {task.name} has no schedule that is known to be right: {verdict.words}."
            )
        result.checked, result.check = True, verdict.words


def usable_schedules(mod: Any, tasks: list[Task], results: list[TuneResult], target: Any) -> dict[Task, Any]:
    """Each task's schedule. A result is changed to tell of its fallback."""
    lows = [each.low for each in size_ranges(mod["main"]).values()]
    owners = building.by_kernel(mod, tasks) if lows else {}
    for task, result in zip(tasks, results, strict=True):
        if result.schedule is None:
            _check_default_schedule(task, result, target)
        elif lows:
            kernels = [mod[name] for name in owners if owners[name] is task]
            fit_to_range(task, result, kernels, target, min(lows))
    return {task: result.schedule for task, result in zip(tasks, results, strict=True) if result.schedule}
