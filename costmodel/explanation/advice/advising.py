"""Chooses the edits that are worth telling of."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

import featurize
from _tircost_base import targets
from costmodel.explanation.advice import decisions, primitives
from costmodel.explanation.advice.edit import Edit
from costmodel.ranker import Ranker
from costmodel.seconds import estimating
from featurize.features.causes import CAUSES
from featurize.walker import as_programs
from tuning_logs.formats.workloads import Workload

_WORTHWHILE = 1.12  # A smaller gain is within the model's error.
_PIECES = 3
_VECTOR_MATH_SPEEDUP = 6  # Of a polynomial in vectors, over a call to libm for each lane.
_SHARED_BYTES = 48 * 1024  # What any GPU gives a block.


@dataclass(frozen=True)
class Advice:
    words: str
    gain: float  # How many times faster the program is expected to be.
    cause: str  # The one that loses most time.
    steps: str = ""  # As Python, on a Schedule called `sch`.
    program: Any = field(
        default=None, repr=False
    )  # The IRModule with the change made, if it is a schedule's.

    def __str__(self) -> str:
        return f"{self.words}: about {self.gain:.2g}x faster, with less time in {CAUSES[self.cause]}."

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "program"}


def edits_of(programs: list[Any], target: Any, workload: Workload | None = None) -> tuple[Any, list[Edit]]:
    """One program, and its edits. Given the workload that a Schedule started from, its trace is edited too."""
    import tvm

    (program,), target = as_programs(programs), target or None
    module = program if isinstance(program, tvm.IRModule) else tvm.IRModule({"main": program})
    stores = featurize.statements(featurize.extract(module, target))
    found = list(primitives.edits(module, stores[~stores["untimed"]], featurize.machine(target)))
    if workload is not None:
        found += decisions.edits(workload.module(), programs[0].trace)
    return module, found


def _buildable(features: pd.DataFrame, count: int) -> np.ndarray:
    """A schedule lets a vectorized or a parallel loop stand inside another, and the compiler then refuses it."""
    nested = features[["vectorized_loops", "parallel_loops"]].max(axis=1).groupby(level=0).max()
    return (nested.reindex(range(count)) <= 1).to_numpy()


def _lowers(program: Any, target: Any) -> bool:
    try:
        featurize.stages(program, targets.parse(target or "llvm"))
    except featurize.FeatureError:
        return False
    return True


def _launchable(features: pd.DataFrame, count: int) -> np.ndarray:
    """Whether an edit leaves a GPU's blocks as they were: the steps that fetch together count on their size."""
    stores = featurize.statements(features).groupby(level=0)
    threads = stores["threads"].agg(frozenset).reindex(range(count))
    shared = stores["shared_bytes"].max().reindex(range(count))
    was_unbound = max(threads[0]) <= 1
    return (((threads == threads[0]) | was_unbound) & (shared <= max(shared[0], _SHARED_BYTES))).to_numpy()


def _of_libm(causes: pd.Series) -> Advice:
    saved = causes["libm"] * (1 - 1 / _VECTOR_MATH_SPEEDUP)
    words = "Compute exp, log, tanh and erf as polynomials in vectors, as `tircost tune` does"
    return Advice(words, float(causes.sum() / (causes.sum() - saved)), "libm")


def _most_reduced_cause(before: pd.Series, after: pd.Series) -> str:
    """The cause that loses most time. Idle threads wait less for any faster work, which is not their doing."""
    saved = before - after
    saved["idle"] = (before["idle"] / before.sum() - after["idle"] / after.sum()) * before.sum()
    return str(saved.idxmax())


def advise(ranker: Ranker, program: Any, edits: list[Edit], target: Any) -> list[Advice]:
    """The best few, each of which stands alone.

    The best of many predictions tends to be too hopeful. So a gain is the lesser of the score's and the estimate's.
    """
    programs = [program, *(each.program for each in edits)]
    features = featurize.extract(programs, target or None, extra=ranker._custom_features)
    if 0 not in features.index.get_level_values(0):
        return []
    estimates = estimating.from_features(ranker._time_model, features, len(programs), target or None)
    seconds, causes = estimates.table["seconds"].to_numpy(), estimates.causes
    scores = ranker.predict_frame(features, len(programs))
    gains = np.minimum(np.exp(scores - scores[0]), seconds[0] / seconds)
    gains *= _buildable(features, len(programs))
    if featurize.machine(target or None).is_gpu:
        gains *= _launchable(features, len(programs))
    best: dict[str, Advice] = {}
    # An edit is not to blame if TVM refuses the program too.
    was_lowered = cache(lambda: _lowers(program, target))
    for at in np.argsort(-gains[1:], kind="stable"):
        edit, gain = edits[at], float(gains[at + 1])
        if gain < _WORTHWHILE or len(best) == _PIECES:
            break
        if edit.topic not in best and (_lowers(edit.program, target) or not was_lowered()):
            cause = _most_reduced_cause(causes.iloc[0], causes.iloc[at + 1])
            best[edit.topic] = Advice(edit.words, gain, cause, edit.steps, edit.program)
    ranked = sorted([_of_libm(causes.iloc[0]), *best.values()], key=lambda each: -each.gain)
    return [each for each in ranked if each.gain >= _WORTHWHILE][:_PIECES]
