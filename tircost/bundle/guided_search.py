"""What earlier rounds measured, and the candidates that the model expects to be faster still."""

import math
from typing import Any

import tvm

import costmodel
import tuning_logs
from tircost.bundle.export_workers import ExportCandidate
from tircost.search.scoring import LearningScorer
from tircost.search.strategy import Effort, Search
from tircost.space.space import Space
from tircost.tuning.journal import as_logged, rows_of


def measured(
    log: "tuning_logs.Log | None", mod: tvm.IRModule, target: tvm.target.Target
) -> list[tuple[Any, Any]]:
    """The log's rows for this kernel and target, each with its schedule."""
    if log is None:
        return []
    rows = rows_of(log, as_logged(log, [mod], target)[0], target)
    pairs = zip(rows.itertuples(), log.schedules(rows), strict=True)
    return [(row, schedule) for row, schedule in pairs if schedule is not None]


class GuidedSearch:
    """One kernel's search under the model, which first learns from `earlier`, the output of `measured`."""

    def __init__(
        self,
        space: Space,
        ranker: "costmodel.Ranker | None",
        earlier: list[tuple[Any, Any]],
        seen: set[int],
        seed: int,
    ) -> None:
        scorer = LearningScorer(costmodel.Learner(ranker, seed), space.target)
        self._search, self._seen = Search(space, scorer, seed + len(seen)), seen
        for row, schedule in earlier:
            self._search.observe(schedule, math.inf if row.failed else row.seconds)
        taught = [(row, schedule) for row, schedule in earlier if not row.blameless]
        for device in sorted({row.device for row, _ in taught}):
            own = [(each.mod, row.seconds, row.cut_short) for row, each in taught if row.device == device]
            programs, seconds, cut_short = zip(*own, strict=True)
            scorer.learn(programs, seconds, cut_short, device)

    def propose(self, count: int) -> tuple[list[ExportCandidate], str]:
        """The model's best candidates that are not among `seen`, and why there may be none."""
        usual = Effort()
        self._search.effort = Effort(offspring=max(usual.offspring, count), pool=max(usual.pool, 3 * count))
        while batch := self._search.propose(count):
            if new := [ExportCandidate.of(each, "model") for each in batch if each.key not in self._seen]:
                return new, ""
        return [], self._search.space.why_empty()
