"""Adapts the pretrained model to this machine: measures kernels, and keeps what helps on held-out ones."""

import math
import time
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import costmodel
import tuning_logs
from _tircost_base.errors import TircostError
from _tircost_base.files import replacing
from _tircost_base.progress import progress
from costmodel import Dataset, Ranker
from costmodel.evaluation import rankable
from costmodel.learning import local_model, provenance
from costmodel.learning.objective import CPU_PARAMS
from costmodel.metrics import FEWEST_RECORDS
from costmodel.seconds import estimating
from tircost import kernels, targets
from tircost.kernels.spec import Spec
from tircost.tuning import corpus
from tuning_logs.corpora.splits import is_held_out, kernels_of

_SEED = 7919  # Not one that the shipped corpus was generated from.
CANDIDATES = 12  # More kernels teach more than more candidates of each.
STOCK_SHARE = 0.2  # Of the time. With none of stock's schedules, adapting makes their estimates worse.
_MOST_KERNELS = 5000
_FEWEST_KERNELS = 4  # On each side of the split.
_WITH_WEIGHTS = ("matmul", "conv1d", "conv2d", "conv3d", "depthwise")


@dataclass(frozen=True)
class Quality:
    """Of one model, on the held-out kernels."""

    top1: float
    spearman: float
    seconds_error: float  # The median of the larger time over the smaller, of the estimated and the measured.


@dataclass(frozen=True)
class Adaptation:
    ranker: Ranker
    kernels: int  # How many were held out.
    before: Quality
    after: Quality


@dataclass(frozen=True)
class Learned:
    log: Path
    records: int
    new_records: int = 0
    held_out_kernels: int = 0
    shipped: Quality | None = None  # None if nothing was tested: it was interrupted, or has too few kernels.
    kept: Quality | None = None  # Of the model that later commands use.
    model: Path | None = None  # None if that is the one that ships.
    interrupted: bool = False


def learn(seconds: float, cores: int | None = None, *, show: bool = True) -> Learned:
    """Measure for `seconds` more, and then adapt to all that this and earlier calls have measured.

    Kernels run on one thread and on `cores`, in turn. After Ctrl-C the records are kept, and nothing is adapted.
    """
    if not 0 <= seconds < math.inf:
        raise TircostError(f"the seconds to learn for must be a number from 0 up, not {seconds}.")
    target = targets.resolve("native", cores)
    folder = local_model.folder_of(target) / "log"
    log = _read(folder)
    before, interrupted = len(log or ()), False
    if seconds:
        interrupted = _measure(folder, target, seconds, show)
        log = _read(folder)
    records = len(log or ())
    if log is None or interrupted:
        in_use = local_model.find(target)
        return Learned(folder, records, records - before, model=in_use, interrupted=interrupted)
    return replace(adapt(corpus.without_drift(log), target, show=show), new_records=records - before)


def _read(folder: Path) -> tuning_logs.Log | None:
    records = folder / "database_tuning_record.json"
    return tuning_logs.read(folder) if records.is_file() and records.stat().st_size else None


def _specs() -> Iterator[str]:
    """Generated kernels. Most of those with weights have constant ones, as in a network."""
    for position, text in enumerate(islice(kernels.generate(_SEED), _MOST_KERNELS)):
        has_constant_weights = position % 3 and Spec.parse(text).family in _WITH_WEIGHTS
        yield f"{text},weights=constant" if has_constant_weights else text


def _remaining_specs(log: tuning_logs.Log | None) -> Iterator[str]:
    """The kernels that the log lacks. One that a stop left half measured stays so."""
    measured = set() if log is None else set(kernels_of(log)["kernel"])
    return (spec for spec in _specs() if spec not in measured)


def _measure(folder: Path, target: Any, seconds: float, show: bool) -> bool:
    """Whether it was interrupted."""
    started, shown = time.monotonic(), 0
    with progress("Seconds of measuring", math.ceil(seconds), show) as advance:

        def show_time() -> None:
            nonlocal shown
            elapsed = math.ceil(min(time.monotonic() - started, seconds))
            advance(elapsed - shown)
            shown = elapsed

        for stock, until in ((False, seconds * (1 - STOCK_SHARE)), (True, seconds)):
            # No kernel takes less than half a second.
            enough = list(islice(_remaining_specs(_read(folder)), math.ceil(2 * seconds)))
            if not enough:
                break
            collected = corpus.collect(
                folder,
                target,
                specs=enough,
                candidates=CANDIDATES,
                thin=stock,
                stock=stock,
                cores=sorted({1, targets.cores_of(target)}),
                time_limit=until,
                started=started,
                show=False,
                on_progress=show_time,
            )
            if collected.stopped_by == "interrupted":
                return True
    return False


def adapt(log: tuning_logs.Log, target: Any, *, base: Ranker | None = None, show: bool = True) -> Learned:
    """Adapt `base`, or the model that ships. The target's CPU gets the best of that and the model that it had."""
    base = base or Ranker.load(provenance.pretrained_path(target))
    path, folder = local_model.path_of(target), Path(log.records["source"].iloc[0]).parent
    best = best_adaptation(log, base, _earlier_model(path, base), show)
    if best is None:
        return Learned(folder, len(log), model=local_model.find(target))
    result = Learned(folder, len(log), held_out_kernels=best.kernels, shipped=best.before, kept=best.after)
    if best.after == best.before:
        path.unlink(missing_ok=True)
        return result
    with replacing(path) as scratch:  # `save` would not overwrite a damaged file.
        best.ranker.save(scratch)
    return replace(result, model=path)


def best_adaptation(
    log: tuning_logs.Log, base: Ranker, rivals: Sequence[Ranker] = (), show: bool = True
) -> Adaptation | None:
    """Adapt `base` to three quarters of the kernels, and test it on the rest beside `base` and `rivals`.

    Scores and seconds come from separate trees, so the best of each is taken. A kernel stays on its side of the
    split as the log grows. None if either side has too few kernels.
    """
    names = kernels_of(log)["kernel"]
    is_valid = ~log.records["failed"] & ~log.records["cut_short"]
    is_rankable = is_valid.groupby(log.records["workload"]).transform("sum") >= FEWEST_RECORDS
    held_out = is_held_out(names)
    tested, trained = (names[is_rankable & side].nunique() for side in (held_out, ~held_out))
    if min(tested, trained) < _FEWEST_KERNELS:
        return None

    learner = copy(base)
    learner.params = CPU_PARAMS
    rivals = [*rivals, learner.adapt(log.subset(~held_out), show_progress=show)]
    before, *found = qualities([base, *rivals], log.subset(held_out & is_valid))
    kept, best = copy(base), before
    for rival, quality in zip(rivals, found, strict=True):
        if quality.top1 >= best.top1 and quality.spearman > best.spearman:
            kept._stages, kept.trained_on = rival._stages, rival.trained_on
            best = replace(best, top1=quality.top1, spearman=quality.spearman)
        if quality.seconds_error < best.seconds_error:
            kept._time_model, kept.trained_on = rival._time_model, rival.trained_on
            best = replace(best, seconds_error=quality.seconds_error)
    return Adaptation(kept, tested, before, best)


def _earlier_model(path: Path, base: Ranker) -> list[Ranker]:
    """The model of an earlier run, if it opens and takes the same inputs."""
    try:
        earlier = Ranker.load(path)
    except costmodel.ModelError:
        return []
    return [earlier] if earlier.inputs == base.inputs else []


def qualities(rankers: list[Ranker], log: tuning_logs.Log) -> list[Quality]:
    """Of models with the same inputs, on records that all have a time."""
    data = Dataset.of(log, rankers[0].inputs)
    parts = [
        (target, records["seconds"].to_numpy(), costmodel.featurize_log(log, records))
        for target, records in log.records.groupby("target")
    ]
    found = []
    for ranker in rankers:
        table, errors = rankable(costmodel.evaluate(ranker, data)), []
        for target, measured, features in parts:
            estimates = estimating.from_features(ranker._time_model, features, len(measured), target)
            errors += list(np.abs(np.log(estimates.table["seconds"].to_numpy() / measured)))
        error = math.exp(np.median(errors))
        found.append(Quality(float(table["top1"].mean()), float(table["spearman"].mean()), error))
    return found
