"""Times schedules of one kernel in turns, so that the machine's drift falls on all alike. For a worker."""

import timeit
from functools import partial
from typing import Any

import numpy as np
import tvm

from tircost import kernels, targets
from tircost.ir.weights import timed_part
from tircost.measure import kernel_runner

_ROUNDS = 61
_WINDOW_SECONDS = 0.003
_GAIN_ROUNDS = 9
_SHORT_WINDOW_SECONDS, _KERNEL_SECONDS, _QUIET_SHARE = 0.0006, 1.0, 0.2
_QUIET_ROUNDS = 7, 31
_built: list[Any] = []


def in_turns(programs: list[Any], base: int, with_numpy: bool) -> list[float]:
    """Each program's time: the median of its ratio to `programs[base]` within a round, times that one's."""
    target, plan = targets.resolve("native"), kernels.input_plan(programs[base])
    kernel_runner.set_threads(targets.cores_of(target))
    place, runs = kernel_runner.KernelRunner(plan, target, tvm.cpu()), []
    for program in programs:
        place.take(place.compile(timed_part(program), 0), program)
        runs.append(place.run)
    if with_numpy:
        a, b, c = kernels.make_arrays(plan)
        runs.append(lambda calls: timeit.timeit(partial(np.matmul, a, b, c), number=calls) / calls)
    calls = [max(int(_WINDOW_SECONDS / min(run(1), run(1))), 1) for run in runs]
    times = np.array([[run(count) for run, count in zip(runs, calls, strict=True)] for _ in range(_ROUNDS)])
    return list(np.median(times / times[:, [base]], axis=0) * np.median(times[:, base]))


def build_all(programs: list[Any], kernel: Any, target: Any) -> None:
    """For `least_disturbed`."""
    kernel_runner.set_threads(targets.cores_of(target))
    place = kernel_runner.KernelRunner(kernels.input_plan(kernel), target, tvm.cpu())
    for program in programs:
        place.build(program, 0)
        _built.append(place.run)


def least_disturbed() -> list[float]:
    """Each built program's time in its better rounds. Another tenant slows some programs more than others."""
    firsts = np.array([min(run(1), run(1)) for run in _built])
    calls = (_SHORT_WINDOW_SECONDS // firsts).clip(1).astype(int)

    def window(run: Any, count: int) -> float:
        run(1)  # The last program has left other data in the caches.
        return run(int(count))

    rounds = int(np.clip(_KERNEL_SECONDS / (firsts @ (calls + 1)), *_QUIET_ROUNDS))
    times = [list(map(window, _built, calls)) for _ in range(rounds)]
    return list(np.quantile(times, _QUIET_SHARE, axis=0))


def gain(kernel: Any, before: Any, after: Any) -> float:
    """How many times faster `after` is, on one thread."""
    kernel_runner.set_threads(1)
    runs = []
    place = kernel_runner.KernelRunner(kernels.input_plan(kernel), targets.resolve("native", 1), tvm.cpu())
    for program in (before, after):
        place.take(place.compile(timed_part(program), 0), program)
        runs.append(place.run)
    calls = [max(int(_WINDOW_SECONDS / run(1)), 1) for run in runs]
    return float(np.median([runs[0](calls[0]) / runs[1](calls[1]) for _ in range(_GAIN_ROUNDS)]))
