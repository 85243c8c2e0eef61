"""What is measured, how carefully, and what comes back."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, Protocol

import tvm
from tvm.s_tir import meta_schedule as ms

from _tircost_base.workers import Worker
from tircost import kernels
from tircost.backend import backend_for
from tircost.measure.failure import Failure
from tircost.verify.inputs import InputSet, input_sets

# The unscheduled program of a larger kernel takes too long to be run for every new best.
QUICK_FLOPS = 1e9
WHOLE_FLOPS = 3e10  # A larger kernel is compared on a sample of its output elements.


class Stopped(Exception):
    """The time limit or Ctrl-C ended a wait."""


@dataclass(frozen=True)
class Settings:
    """All times are in seconds."""

    build_timeout: float = 10.0
    run_timeout: float = 10.0  # For one run; a second is added for each GFLOP of the kernel.
    timing: float = 0.02  # Spent on an ordinary candidate.
    confirmation: float = 0.1  # Spent again on a possible new best. With 0 it is not checked either.
    slow: float = 3.0  # A run this many times longer than the best is not repeated.
    cut: float = 0.25  # A run that is three times slower still is ended, once it has also lasted this long.
    cold_weights: bool = False  # Whether a kernel with constant weights is also timed with those in no cache.
    checks: bool = True  # Whether a possible new best's output is checked.


def _operations(mod: tvm.IRModule) -> float:
    """TVM's count, as in stock's GFLOP/s, unless data bounds a loop: TVM takes that one to be 2**31 long."""
    if ms.postproc.DisallowDynamicLoop().apply(tvm.s_tir.Schedule(mod)):
        with contextlib.suppress(Exception):
            return max(float(tvm.s_tir.analysis.estimate_tir_flops(mod)), 0.0)
    import featurize

    stores = featurize.extract(mod)
    return float(stores["executions"] @ stores["float_ops"])


@dataclass
class MeasureContext:
    """The unscheduled kernel whose candidates are measured, and the best time that it has had."""

    mod: tvm.IRModule
    target: tvm.target.Target
    best: float = math.inf
    leader: tvm.IRModule | None = None  # The candidate that took that time.
    is_hurried: bool = False  # Whether time is up, so that only a quick kernel is compared whole.
    plan: Any = field(init=False)
    flops: float = field(init=False)
    expected: Any = field(init=False, default=None)  # Its Reference once that is made, or why there is none.
    reference_worker: Worker = field(init=False, default_factory=Worker, repr=False)

    def __post_init__(self) -> None:
        self.plan = kernels.input_plan(self.mod["main"])
        self.flops = _operations(self.mod)

    def note(self, program: tvm.IRModule, seconds: float) -> None:
        if seconds < self.best:
            self.best, self.leader = seconds, program

    @cached_property
    def input_sets(self) -> list[InputSet]:
        """Those on which a candidate is checked."""
        return input_sets(self.mod["main"], self.plan, self.flops, backend_for(self.target).has_fast_math)

    @property
    def quick_to_check(self) -> bool:
        return self.flops <= QUICK_FLOPS


@dataclass(frozen=True)
class Measurement:
    """Either times, or a failure. `notes` go to the log's side file."""

    run_secs: list[float] | None = None
    failure: Failure | None = None
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return fmean(self.run_secs) if self.run_secs else math.inf


class Measurer(Protocol):
    device: str

    def measure(
        self, context: MeasureContext, programs: Sequence[tvm.IRModule]
    ) -> Iterator[tuple[int, Measurement]]:
        """Yield each program's position and result as soon as it is known, after telling `context.note`."""

    def check(self, context: MeasureContext, program: tvm.IRModule) -> str | None:
        """How the program's output differs from the unscheduled kernel's, or None.

        It raises `Unrunnable` if the program gives no output, and `Unchecked` if that cannot be compared.
        """

    def close(self) -> None: ...
