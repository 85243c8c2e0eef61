"""Runs the unscheduled kernel in a worker, and holds a candidate's outputs against it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from _tircost_base.workers import WorkerLost
from tircost.measure.failure import Failure, FailureKind
from tircost.measure.host_lowering import threads_cooperate
from tircost.measure.host_runs import PlainKernel, reference_outputs
from tircost.measure.measurer import QUICK_FLOPS, WHOLE_FLOPS, MeasureContext, Measurement, Settings
from tircost.measure.worker_calls import GRACE_SECONDS, await_result
from tircost.verify import samples
from tircost.verify.network_compare import largest_error
from tircost.verify.reference import Output, Reference, Request, Rounding, Run, as_sample, rounding_of
from tircost.verify.verdict import Unchecked, Unrunnable

_EXTREMES_WHOLE_FLOPS = 5e9  # A larger kernel's outputs for the extreme inputs are sampled.
_SAMPLE_STORES = 1e8  # What a sample may cost.
_ERROR_PLACES = 4096
_LONGEST_SECONDS = 1800.0


def budgets(context: MeasureContext) -> list[float]:
    """For each set of inputs. It is infinite for one whose outputs are compared whole."""
    ordinary, extreme = (
        (QUICK_FLOPS, QUICK_FLOPS) if context.is_hurried else (WHOLE_FLOPS, _EXTREMES_WHOLE_FLOPS)
    )
    limits = [extreme if each.is_extreme else ordinary for each in context.input_sets]
    return [math.inf if context.flops <= limit else _SAMPLE_STORES for limit in limits]


def _running(context: MeasureContext, rounding: Rounding, stop: Callable[[], bool]) -> Run:
    """Runs the unscheduled kernel in the context's worker, which keeps what it has built until it is closed."""

    def run(requests: Sequence[Request]) -> list[list[Output]]:
        worker = context.reference_worker
        kernel = PlainKernel(context.mod, context.flops, rounding) if worker.pid is None else None
        timeout = min(GRACE_SECONDS + context.flops / 1e7, _LONGEST_SECONDS)
        worker.submit(reference_outputs, kernel, requests, timeout=timeout)
        try:
            found = await_result(worker, stop)
        except WorkerLost as lost:
            found = "it is too slow" if lost.ran_out_of_time else str(lost)
        if isinstance(found, str):
            worker.close()
            raise Unchecked(f"the unscheduled kernel does not run on this machine's CPU ({found})")
        return found

    return run


def reference_of(context: MeasureContext, stop: Callable[[], bool]) -> Reference:
    """It leaves the context's worker open for `compare`, which closes it."""
    if context.expected is None:
        try:
            if threads_cooperate(context.mod):
                raise Unchecked("the kernel's own threads work together, so a CPU cannot run it")
            rounding = rounding_of(context.mod)
            reference = Reference(context.mod, context.target, context.input_sets, budgets(context), rounding)
            reference.prepare(_running(context, rounding, stop))
            context.expected = reference
        except Unchecked as reason:
            context.expected = reason
    if isinstance(context.expected, Unchecked):
        raise context.expected
    return context.expected


def compare(outputs: Any, context: MeasureContext, stop: Callable[[], bool]) -> str | None:
    """How a candidate's outputs differ from the unscheduled kernel's.

    It raises `Unrunnable` for a Failure in their place.
    """
    with context.reference_worker:
        reference = reference_of(context, stop)
        if isinstance(outputs, Failure):
            raise Unrunnable(outputs.detail)
        return reference.difference(outputs, _running(context, reference.rounding, stop))


def relative_error(exact: MeasureContext, other: MeasureContext) -> float:
    """How far one unscheduled kernel's outputs are from another's, as a share of their largest magnitude.

    It is taken on the ordinary inputs, and for a large kernel on a sample of the elements.
    """
    inputs = exact.input_sets[0]
    places = [samples.scattered(each["shape"], 0)[:_ERROR_PLACES] for each in inputs.plan if each["written"]]

    def values(context: MeasureContext) -> list[np.ndarray]:
        with context.reference_worker:
            (outputs,) = _running(context, rounding_of(context.mod), lambda: False)([Request(inputs, places)])
        return [as_sample(each)[1] for each in outputs]

    return max(largest_error(*pair)[1] for pair in zip(values(other), values(exact), strict=True))


def checks_below(context: MeasureContext, settings: Settings) -> float:
    """The time under which a candidate's output is checked before the time is believed."""
    possible = context.quick_to_check and not isinstance(context.expected, Unchecked)
    return context.best if settings.confirmation and settings.checks and possible else 0.0


def with_output_check(
    measurement: Measurement, outputs: Any, context: MeasureContext, stop: Callable[[], bool]
) -> Measurement:
    """The measurement with a note that its outputs are right, or a failure in its place."""
    try:
        difference = compare(outputs, context, stop)
    except Unchecked:
        return measurement
    except Unrunnable as reason:
        return Measurement(failure=Failure(FailureKind.RUN_ERROR, str(reason)))
    if difference:
        return Measurement(failure=Failure(FailureKind.WRONG_OUTPUT, difference))
    return Measurement(measurement.run_secs, notes=measurement.notes | {"checked": True})
