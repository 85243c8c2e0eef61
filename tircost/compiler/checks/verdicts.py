"""Whether a library's outputs are right, and where they first go wrong."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm

from _tircost_base.errors import TircostError
from tircost.compiler.checks.harness import Harness, Run
from tircost.compiler.fused_network import FusedNetwork
from tircost.frontends.network import Arrays
from tircost.tuning.task import Task
from tircost.verify.network_compare import Explanation, NetworkTolerance, is_alike, largest_error
from tircost.verify.network_inputs import NetworkSample

# It builds the library with no schedule at all. That is slow, and seldom needed.
Untuned = Callable[[], Path]


class Finding(Enum):
    """About one output, on one sample."""

    RIGHT = auto()
    WRONG = auto()
    NO_EVIDENCE = auto()  # Anything would have passed, or nothing says what is right.
    DOUBTFUL = auto()  # It differs, but as the reference does from itself.


class Errors(NamedTuple):
    """On the ordinary samples."""

    absolute: float = math.nan
    relative: float = math.nan  # As a share of the output's largest magnitude.


class NetworkVerdict(NamedTuple):
    matches: bool | None
    errors: Errors = Errors()
    sample: NetworkSample | None = None  # On which it is wrong.


def _errors(samples: Sequence[NetworkSample], runs: Sequence[Run]) -> Errors:
    absolute = relative = 0.0
    for sample, run in zip(samples, runs, strict=True):
        if sample.is_extreme:
            continue
        if run.outputs is None:
            return Errors()
        for name, wanted in sample.outputs.items():
            if not is_alike(run.outputs[name], wanted):
                return Errors(math.inf, math.inf)
            error, share = largest_error(run.outputs[name], wanted)
            absolute, relative = max(absolute, error), max(relative, share)
    return Errors(absolute, relative)


def _still_wrong(
    harness: Harness, sample: NetworkSample, found: Arrays, wrong: Mapping[str, np.ndarray]
) -> set[str] | None:
    """Of the outputs with `wrong` elements, those that a second implementation does not clear.

    An extreme value can fail a library only where both implementations agree. None says that there is no second.
    """
    if not wrong or not harness.network.has_quirks:
        return set(wrong)
    second, rounding = harness.reference.second_opinion(sample), harness.rounding_on(sample)
    if second is None:
        return None if sample.is_extreme else set(wrong)
    left = set()
    for name, elements in wrong.items():
        theirs, wanted = second[name], sample.outputs[name]
        if not is_alike(theirs, wanted):
            elements = elements & (not sample.is_extreme)
        elif sample.is_extreme:
            elements = elements & ~rounding.exceeded(theirs, wanted) & rounding.exceeded(found[name], theirs)
        elif not rounding.exceeded(found[name], theirs).any():
            continue
        if elements.any():
            left.add(name)
    return left


def _explained(harness: Harness, sample: NetworkSample, found: Arrays) -> dict[str, Finding]:
    """For outputs that are further off than the plain margin."""
    explanations = harness.reference.explain(sample, found, harness.rounding_on(sample))
    wrong = {name: each.unexplained for name, each in explanations.items() if each.unexplained.any()}
    left = _still_wrong(harness, sample, found, wrong) or set()

    def finding(name: str, explanation: Explanation) -> Finding:
        if name in left:
            return Finding.DOUBTFUL if explanation.could_be_chance else Finding.WRONG
        is_void = not explanation.can_fail or (sample.is_extreme and name in wrong)
        return Finding.NO_EVIDENCE if is_void else Finding.RIGHT

    spread = max(each.relative_spread for each in explanations.values())
    if not wrong and sample is harness.samples[0]:
        harness.note(
            f"The network magnifies rounding: {harness.reference.network.reference} differs from itself by "
            f"{spread:.2g} of the output's largest value."
        )
    return {name: finding(name, each) for name, each in explanations.items()}


def _close(sample: NetworkSample, name: str, rounding: NetworkTolerance) -> Finding:
    """For an output within the plain margin. On extreme values it may be all NaN, or all but zero."""
    if not sample.is_extreme:
        return Finding.RIGHT
    wanted = sample.outputs[name]
    telling = rounding.exceeded(np.zeros_like(wanted), wanted) & np.isfinite(wanted)
    return Finding.RIGHT if telling.any() else Finding.NO_EVIDENCE


def _with_the_references_nans(found: Arrays, sample: NetworkSample) -> Arrays:
    """Whether an infinity turns into NaN depends on how a formula is arranged: torch's `gelu(inf)` is NaN.

    So with no second opinion, a NaN that the reference makes is not asked for. One that it passes on is.
    """
    if any(np.isnan(each).any() for each in sample.inputs.values()):
        return found
    return {name: np.where(np.isnan(each), each, found[name]) for name, each in sample.outputs.items()}


def findings_on(harness: Harness, sample: NetworkSample, found: Arrays | None) -> dict[str, Finding]:
    """By output. `found` is None if the library failed. The reference runs again only if something differs."""
    rounding, wanted = harness.rounding_on(sample), sample.outputs
    if found is None or not all(is_alike(found[name], each) for name, each in wanted.items()):
        is_excused = sample.is_extreme and (
            harness.reference.is_undefined(sample)
            or (harness.network.has_quirks and harness.reference.second_opinion(sample) is None)
        )
        return dict.fromkeys(wanted, Finding.NO_EVIDENCE if is_excused else Finding.WRONG)
    if sample.is_extreme and not harness.network.has_quirks:
        found = _with_the_references_nans(found, sample)
    differing = {name: found[name] for name in wanted if rounding.exceeded(found[name], wanted[name]).any()}
    findings = {name: _close(sample, name, rounding) for name in wanted if name not in differing}
    if not differing:
        return findings
    if harness.reference.is_undefined(sample):
        return findings | dict.fromkeys(differing, Finding.NO_EVIDENCE)
    return findings | _explained(harness, sample, differing)


def _compared(harness: Harness, runs: Sequence[Run]) -> NetworkVerdict:
    """`matches` is None, with a sample to look at more closely, if the outputs alone do not settle it."""
    errors, unproven, doubtful = _errors(harness.samples, runs), set(harness.samples[0].outputs), None
    for sample, run in zip(harness.samples, runs, strict=True):
        findings = findings_on(harness, sample, run.outputs)
        if Finding.WRONG in findings.values():
            if run.failure:
                harness.note(f"The library failed{sample.label}: {run.failure}")
            return NetworkVerdict(False, errors, sample)
        if Finding.DOUBTFUL in findings.values() and not sample.is_extreme:
            doubtful = doubtful or sample
        unproven -= {name for name, each in findings.items() if each is Finding.RIGHT}
    if doubtful or unproven:
        return NetworkVerdict(None, errors, doubtful or harness.samples[0])
    return NetworkVerdict(True, errors)


def verdict_on_host(harness: Harness) -> NetworkVerdict:
    """Of a library for another machine. The network on this one's CPU can fail it, but not pass it."""
    if not harness.samples or (runs := harness.on_host()) is None:
        return NetworkVerdict(None)
    verdict = _compared(harness, runs)
    if verdict.matches is False:
        return verdict
    if verdict.matches:
        harness.note(
            "Compiled for this machine's CPU with no schedules, the network matches "
            f"{harness.reference.network.reference}."
        )
    return NetworkVerdict(None)


def verdict_on(
    harness: Harness,
    runs: Sequence[Run],
    fused: FusedNetwork,
    schedules: Mapping[Task, Any],
    untuned: Untuned,
) -> NetworkVerdict:
    """True or False, for a library that runs here. It is an error if nothing can tell which."""
    verdict = _compared(harness, runs)
    if verdict.matches is not None:
        return verdict
    assert verdict.sample is not None
    steps = (
        None
        if harness.reference.is_undefined(verdict.sample)
        else harness.check_each_operator(verdict.sample)
    )
    if steps is None:
        raise TircostError(
            f"the library cannot be compared with {harness.reference.network.reference}, whose own outputs are a "
            "matter of chance on the inputs that were tried. Give inputs such as the model is meant for."
        )
    if steps.first_wrong or harness.wrong_kernel(verdict.sample, untuned(), fused.mod, schedules):
        return verdict._replace(matches=False)
    harness.note("Its outputs alone do not tell, so each operator and each kernel was compared by itself.")
    return NetworkVerdict(True, verdict.errors)


def first_difference(
    harness: Harness,
    sample: NetworkSample,
    mod: tvm.IRModule,
    schedules: Mapping[Task, Any],
    untuned: Untuned | None,
) -> str:
    """A library for another machine has no `untuned`, and its import is at fault."""
    found = None
    if untuned is not None:
        findings = findings_on(harness, sample, harness.run(untuned(), [sample])[0].outputs)
        if Finding.WRONG not in findings.values():
            found = harness.wrong_kernel(sample, untuned(), mod, schedules)
    found = found or harness.wrong_operator(sample, list(schedules)) or "no single kernel that could be found"
    return f"{found},{sample.label}" if sample.label else found
