"""The schedule that a task hands out: the fastest record that is right, or else the model's best that is."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from random import Random
from typing import Any, NamedTuple

import tvm_ffi

from _tircost_base.progress import progress
from tircost.measure import MeasureContext, Measurer
from tircost.measure.checking import recheck_with_dirty_scratch, verdict_on
from tircost.measure.failure import Failure, FailureKind
from tircost.space.rules.plain import LAST_RESORTS
from tircost.space.space import Candidate, Space
from tircost.space.variants.variant import Form
from tircost.tuning.journal import Journal, Record
from tircost.tuning.stop import Stop
from tircost.tuning.task import Task, TaskTuner
from tircost.tuning.winner_cache import EARLIER
from tircost.verify.verdict import MATCHES, Outcome, Verdict

_CHOICES = 4  # Of the model's, that are tried before the plain schedule.
_VARIANT_CHOICES = 2  # If these are wrong, it is most likely the variant that is.
_MOST_UNCHECKED = 4  # After so many, no other is likely to be checked, and each try may take a minute.
_UNCHECKABLE = "only the kernel as it was given is left: no schedule of it could be checked"


class Winner(NamedTuple):
    schedule: Any  # None if there is none.
    seconds: float = math.nan
    verdict: Verdict = Verdict(Outcome.UNCHECKED, "there is no schedule")
    reason: str | None = None  # Why there is no schedule, or only the plain one.
    rule: str | None = None
    variant: str | None = None


class Proposal(NamedTuple):
    """The model's first choice for a task, before its check."""

    task: Task
    context: MeasureContext
    schedule: Any


# It gives the verdicts of those that match. The others are checked one by one, as without it.
JointCheck = Callable[[Sequence[Proposal]], Mapping[Task, Verdict]]
_Choice = tuple[Form, Candidate, str | None]  # With the reason why only the plain schedule is left.


def _is_the_kernel(schedule: Any, tuner: TaskTuner) -> bool:
    return bool(tvm_ffi.structural_equal(schedule.mod["main"].body, tuner.task.mod["main"].body, True))


def _may_be_handed_out(schedule: Any, verdict: Verdict, tuner: TaskTuner) -> bool:
    """The kernel as it was given is its own definition, so it alone needs no check."""
    return _is_the_kernel(schedule, tuner) if verdict.matches is None else verdict.matches


@dataclass
class WinnerSelector:
    journal: Journal
    measurer: Measurer | None
    stop: Stop
    # By task, how many schedules could not be checked, and why the last one could not.
    _unchecked: Counter[TaskTuner] = field(default_factory=Counter)
    _why_unchecked: dict[TaskTuner, str] = field(default_factory=dict)
    _found: dict[TaskTuner, Winner] = field(default_factory=dict)
    _choices: dict[TaskTuner, Iterator[_Choice]] = field(
        default_factory=dict
    )  # Of those that made a proposal.

    def _verdict(self, tuner: TaskTuner, form: Form, schedule: Any) -> Verdict:
        """A check goes past the time limit, since nothing is handed out without one. It then takes a sample."""
        context = tuner.context
        if self._unchecked[tuner] >= _MOST_UNCHECKED and not _is_the_kernel(schedule, tuner):
            return Verdict(Outcome.UNCHECKED, self._why_unchecked[tuner])
        context.is_hurried = self.stop()
        with self.stop.overtime():
            verdict = verdict_on(context, schedule, self.measurer, self.stop, form.mod)
        if verdict.matches is None:
            self._unchecked[tuner] += 1
            self._why_unchecked[tuner] = verdict.detail
        return verdict

    def fastest(self, tuner: TaskTuner, records: list[Record]) -> Record | None:
        """The fastest record that may be handed out. Those found wrong become failures, here and in the log."""
        timed = [each for each in records if each.schedule is not None and not each.failure]
        for record in sorted(timed, key=tuner.seconds_in_use):
            if record.verdict is None:
                record.verdict = self._verdict(tuner, record.form, record.schedule)
            elif record.verdict is MATCHES:  # As it was measured.
                with self.stop.overtime():
                    record.verdict = recheck_with_dirty_scratch(
                        MATCHES, tuner.context, record.schedule, self.stop
                    )
            if _may_be_handed_out(record.schedule, record.verdict, tuner):
                return record
            if record.verdict.matches is False:
                self._set_aside(tuner, record, record.verdict)
        return None

    def _set_aside(self, tuner: TaskTuner, record: Record, verdict: Verdict) -> None:
        kind = FailureKind.WRONG_OUTPUT if verdict.is_wrong else FailureKind.UNRUNNABLE
        record.seconds, record.failure = math.inf, Failure(kind, verdict.detail)
        if verdict.is_wrong:
            self.journal.mark_wrong(record)
        warnings.warn(
            f"the fastest record of {tuner.task.name} is set aside: {record.failure}.", stacklevel=1
        )

    def check_together(self, tuners: Sequence[TaskTuner], check: JointCheck, show: bool) -> None:
        """Settle the tasks whose first choice is right. `winner` then has nothing left to do for them."""
        firsts: dict[TaskTuner, _Choice] = {}
        with progress("scheduling", len(tuners), show) as advance:
            for tuner in tuners:
                if known := self._known(tuner):
                    self._found[tuner] = known
                elif first := next(choices := self._unmeasured(tuner), None):
                    firsts[tuner], self._choices[tuner] = first, chain([first], choices)
                    tuner.context.is_hurried = self.stop()
                advance(1)
        proposals = [Proposal(each.task, each.context, first[1].schedule) for each, first in firsts.items()]
        verdicts = check(proposals) if proposals else {}
        for tuner, (form, candidate, reason) in firsts.items():
            if verdict := verdicts.get(tuner.task):
                self._found[tuner] = Winner(
                    candidate.schedule, math.nan, verdict, reason, candidate.rule, form.variant
                )

    def winner(self, tuner: TaskTuner) -> Winner:
        """It goes into the cache, unless a faster one is known to be there."""
        found = self._found.get(tuner) or self._known(tuner) or self._first_right_choice(tuner)
        is_better = not tuner.cached or found.seconds < tuner.cached.seconds
        if tuner.winner_cache and found.verdict.matches and not found.reason and is_better:
            form_tuner = next(each for each in tuner.form_tuners if each.form.variant == found.variant)
            tuner.winner_cache.put(form_tuner, found.schedule, found.verdict.words, found.seconds)
            if tuner.neighbours and math.isfinite(found.seconds):
                tuner.neighbours.put(form_tuner, found.schedule)
        return found

    def _known(self, tuner: TaskTuner) -> Winner | None:
        """What takes no search."""
        if record := self.fastest(tuner, tuner.records):
            assert record.verdict is not None
            reason, rule = tuner.tuner_of(record).space.last_resort, record.notes.get("rule")
            return Winner(record.schedule, record.seconds, record.verdict, reason, rule, record.form.variant)
        all_failed = all(each.failure or each.schedule is None for each in tuner.records)
        if all_failed and tuner.failed_now and not any(each.is_wrong for each in tuner.records):
            cause, count = tuner.failures.most_common(1)[0]
            return Winner(None, reason=f"all {tuner.trials} candidates failed, {count} of them with: {cause}")
        if all_failed and self.stop.interrupted:
            return Winner(None, reason="it was interrupted before its first measurement")
        if (cached := tuner.cached) and not tuner.failures:
            verdict = Verdict(Outcome.MATCHES, cached.check + EARLIER)
            candidate, variant = cached.candidate, cached.form_tuner.form.variant
            return Winner(candidate.schedule, verdict=verdict, rule=candidate.rule, variant=variant)
        return None

    def _first_right_choice(self, tuner: TaskTuner) -> Winner:
        refusal = None
        for form, candidate, reason in self._choices.get(tuner) or self._unmeasured(tuner):
            verdict = self._verdict(tuner, form, candidate.schedule)
            if _may_be_handed_out(candidate.schedule, verdict, tuner):
                reason = _UNCHECKABLE if verdict.matches is None else reason
                return Winner(candidate.schedule, math.nan, verdict, reason, candidate.rule, form.variant)
            refusal = f"none that was tried passed its check, and of the last: {verdict.words}"
        return Winner(None, reason=refusal or tuner.original.space.why_empty())

    def _unmeasured(self, tuner: TaskTuner) -> Iterator[_Choice]:
        """The model's choices for each form, hurried if time is up, and then the plain schedule."""
        for form_tuner in tuner.by_estimate():
            hurry = self.stop()
            count = _CHOICES if form_tuner is tuner.original else _VARIANT_CHOICES
            with self.stop.overtime():
                chosen = form_tuner.choose(count, hurry)
            yield from ((form_tuner.form, each, form_tuner.space.last_resort) for each in chosen)
        reason = "only the plain schedule is left: the search found no other that is right"
        for rule in LAST_RESORTS:
            space = Space(tuner.task.mod, tuner.context.target, [rule])
            yield from ((tuner.original.form, each, reason) for each in islice(space.random(Random(0)), 1))
