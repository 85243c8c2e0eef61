"""Learns a `TimeModel` from measured times.

Unlike the ranker's trees, these also learn each workload's level. Their errors on workloads that are held
out, half at a time, give the interval.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xgboost as xgb

import featurize
from costmodel.data.examples import Examples
from costmodel.data.inputs import needed_columns
from costmodel.learning import objective, threads
from costmodel.learning.boosting import Trees
from costmodel.learning.stages import Stage
from costmodel.learning.time_model import CALL_NS, ESTIMATE, RANGED_INPUTS, TimeModel, estimate_among
from costmodel.seconds.rates import kind_of

_MOST_EXAMPLES, _MOST_INPUTS = 60_000, 200
_REQUIRED_INPUTS = [*RANGED_INPUTS, "sum.data_work"]  # The last decides which store is the main one.
_LINEAR_BEYOND = 0.2  # Larger errors in log time count only linearly.
# The interval starts from these quantiles, which count as much as so many held-out workloads.
_PRIOR_QUANTILES, _PRIOR_WORKLOADS = (-0.7, 0.9), 4
# Trees pull a CPU's estimates towards the speed of the machines that they learned from, less so without these.
_OF_THE_MACHINE = {"cpu_kind", "machine_lanes", "registers", "rate.estimated_ns", "rate.estimated_cycles"}
_CARRY_OVER = 0.4  # Of a CPU's time model.
_NARROWEST = 0.02
_WORKLOADS_FOR_DEPTH = {3: 0, 5: 12, 7: 200}  # The fewest that trees of each depth need.
_TREES = {"tree_method": "hist", "base_score": 0, "max_bin": 64, "subsample": 0.8, "colsample_bytree": 0.3}


@dataclass(frozen=True)
class _Sample:
    matrix: np.ndarray
    label: np.ndarray  # The log time that is still to be explained.
    weight: np.ndarray
    cut_short: np.ndarray
    workloads: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(each[rows] for each in vars(self).values()))

    @property
    def workload_count(self) -> int:
        return len(np.unique(self.workloads))


def _sample(examples: Examples, estimate_column: int, seed: int) -> _Sample:
    """The examples that have a time, or as many as are worth holding in memory."""
    rows = np.flatnonzero(~np.isnan(examples.seconds))
    rows = np.sort(np.random.default_rng(seed).permutation(rows)[:_MOST_EXAMPLES])
    matrix = np.concatenate([block for _, block in examples.matrix.take(examples.rows[rows])])
    seconds = examples.seconds[rows]
    label = np.log(seconds * 1e9 / (np.nan_to_num(matrix[:, estimate_column]) + CALL_NS))
    weight = objective.labels(seconds, examples.groups[rows])[1]
    return _Sample(matrix, label, weight, examples.cut_short[rows], examples.workloads[rows])


def _fit_trees(sample: _Sample, rounds: int, **parameters: Any) -> Stage:
    def gradients(scores: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        error = scores.ravel() - sample.label
        error = np.where(sample.cut_short, error.clip(max=0), error)
        weight = sample.weight / np.hypot(1, error / _LINEAR_BEYOND)
        return weight * error, weight

    with threads.limited(threads.for_training(sample.matrix.size)):
        data = xgb.QuantileDMatrix(sample.matrix, max_bin=_TREES["max_bin"])
        booster = xgb.train(_TREES | parameters, data, rounds, obj=gradients)
    return Stage(Trees(booster), np.arange(sample.matrix.shape[1]))


def _fit_log_factor(sample: _Sample, seed: int) -> Stage:
    """What carries over to new workloads grows with their number."""
    count = sample.workload_count
    rounds = int(np.clip(14 * np.sqrt(count), 30, 600))
    depth = max(depth for depth, workloads in _WORKLOADS_FOR_DEPTH.items() if count >= workloads)
    # Large errors weigh so little that trees alone would not move a few records that are all far off.
    whole = sample.label[~sample.cut_short]
    level = float(np.median(whole)) if len(whole) else 0.0
    return _fit_trees(
        sample, rounds, base_score=level, max_depth=depth, eta=0.1, min_child_weight=4, seed=seed
    )


def _useful_inputs(sample: _Sample, names: list[str], seed: int, without: Collection[str]) -> list[str]:
    """Those of our own features that a few quick trees gain most from."""
    screen = _fit_trees(sample, int(np.clip(sample.workload_count, 8, 60)), max_depth=7, eta=0.2, seed=seed)
    assert screen.predictor is not None
    gains, built_in = screen.predictor.gains(), set(featurize.describe().index) - set(without)
    used = [names[at] for at in np.argsort(-gains, kind="stable") if gains[at] > 0]
    chosen = [name for name in used if needed_columns([name])[0] in built_in][:_MOST_INPUTS]
    return [name for name in names if name in {*chosen, *_REQUIRED_INPUTS, estimate_among(names)}]


def _held_out_errors(sample: _Sample, seed: int) -> _Sample:
    """The whole times of each half of the workloads, labelled with what the other half leaves unexplained."""
    if sample.workload_count < 2:
        return sample[np.zeros(0, int)]
    numbers = np.unique(sample.workloads, return_inverse=True)[1]
    half = np.random.default_rng(seed).permutation(sample.workload_count)[numbers] % 2 == 0
    errors = sample.label.copy()
    for held in (half, ~half):
        errors[held] -= _fit_log_factor(sample[~held], seed).score(sample.matrix[held])
    return replace(sample, label=errors)[~sample.cut_short]


def _fit_error_scale(sample: _Sample, errors: _Sample, seed: int) -> Stage:
    """Few workloads tell nothing of which programs are harder, and leave it at zero."""
    rounds = min(errors.workload_count // 2, 60)
    if rounds < 10:
        return _fit_trees(sample[np.arange(1)], 1, max_depth=1, eta=0)
    sizes = np.log(np.abs(errors.label) + 0.1)
    sized = replace(errors, label=sizes - np.median(sizes), weight=np.ones(len(sizes)))
    return _fit_trees(sized, rounds, max_depth=3, eta=0.1, min_child_weight=60, seed=seed)


def _quantiles(time_model: TimeModel, errors: _Sample) -> tuple[float, float]:
    if not len(errors.label):
        return time_model.quantiles
    found = np.quantile(errors.label / time_model.error_scale(errors.matrix), [0.05, 0.95])
    trust = errors.workload_count / (errors.workload_count + _PRIOR_WORKLOADS)
    low, high = trust * found + (1 - trust) * np.array(time_model.quantiles)
    return min(float(low), -_NARROWEST), max(float(high), _NARROWEST)


def _ranges(sample: _Sample, inputs: list[str], old: TimeModel | None) -> dict[str, tuple[float, float]]:
    ranges = dict(old.ranges) if old else {}
    for name in RANGED_INPUTS:
        values = sample.matrix[:, inputs.index(name)]
        values = values[values > 0]
        if len(values):
            low, high = map(float, np.quantile(values, [0.001, 0.999]))
            least, most = ranges.get(name, (low, high))
            ranges[name] = min(low, least), max(high, most)
    return ranges


def learn(
    examples: Examples,
    names: list[str],
    learned: dict[str, Any],
    seed: int,
    old: TimeModel | None = None,
    without: Collection[str] = (),
) -> TimeModel | None:
    """A new correction, or `old` with one more stage. `learned` is the provenance of the examples.

    A new one reads none of the features `without`.
    """
    if not {*_REQUIRED_INPUTS, *(old.inputs if old else ())} <= set(names):
        return old
    sample = _sample(examples, names.index(estimate_among(old.inputs if old else names)), seed)
    inputs = old.inputs if old else _useful_inputs(sample, names, seed, without)
    sample = replace(sample, matrix=sample.matrix[:, [names.index(name) for name in inputs]])
    if old:
        sample = replace(sample, label=sample.label - old.log_factor(sample.matrix))
    ranges, is_cpu = _ranges(sample, inputs, old), estimate_among(inputs) == ESTIMATE
    if is_cpu and not old:
        unread = [not _OF_THE_MACHINE.isdisjoint([name, *needed_columns([name])]) for name in inputs]
        sample.matrix[:, unread] = 0
    errors = _held_out_errors(sample, seed)
    kinds = [*(old.kinds if old else ()), *(kind_of(target or None) for target in learned["targets"])]
    time_model = TimeModel(
        inputs,
        [*(old.stages if old else [_fit_error_scale(sample, errors, seed)]), _fit_log_factor(sample, seed)],
        old.quantiles if old else _PRIOR_QUANTILES,
        ranges,
        sorted(set(kinds)),
        sorted({*(old.devices if old else ()), *filter(None, learned["devices"])}),
        old.corpus_cpus if old else {},
        carry_over=old.carry_over if old else _CARRY_OVER if is_cpu else 1.0,
    )
    return replace(time_model, quantiles=_quantiles(time_model, errors))
