"""What the model learns, and with which settings."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from costmodel.learning.stages import TrainingProblem

# A failed candidate counts as this much slower, in log speed, than its group's slowest.
_FAILURE_MARGIN = 0.5
# Its error counts for at most this much in one round. Failures that have a pattern still sink to the bottom,
# but those that strike at random, as in many public logs, do not drown the times.
_FAILURE_PULL = 0.5
# A candidate weighs its relative speed to this power, since a search chooses among the fast ones.
_FOCUS, _LEAST_WEIGHT = 0.5, 0.15
_FAILED, _CUT_SHORT, _TIMED = np.arange(3, dtype=np.float32)
_GROUPS_FOR_DEPTH = {5: 0, 6: 50, 7: 400}  # The fewest that trees of each depth need.
RATE = 0.05  # The share of its own step that each tree takes.
# The large errors on poor schedules would drown the small ones among near-best ones. With no start, all are large.
_HUBER_SLOPE = 0.1
# For the pretrained CPU model.
CPU_PARAMS = {"huber_slope": 0.06, "min_child_weight": 4}


def labels(seconds: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each candidate's label and weight. A failure's time is NaN, and every group has a valid time.

    The label is log speed relative to the group's best. Scores are read as log speeds elsewhere.
    """
    speed = pd.Series(-np.log(seconds))
    grouped = speed.groupby(groups)
    label = speed.fillna(grouped.transform("min") - _FAILURE_MARGIN) - grouped.transform("max")
    weight = np.exp(_FOCUS * label).clip(lower=_LEAST_WEIGHT)
    # A group counts as the square root of its size: the thousandth candidate teaches little.
    weight *= np.sqrt(grouped.transform("size")) / weight.groupby(groups).transform("sum")
    return label.to_numpy(), (weight / weight.mean()).to_numpy()


def dmatrix_fields(problem: TrainingProblem) -> dict[str, np.ndarray]:
    """The arguments of a DMatrix that `gradients` reads back.

    Groups and outcomes travel in fields that nothing else uses: xgboost's own groups have one weight each.
    """
    examples = problem.examples
    groups = np.unique(examples.groups, return_inverse=True)[1]
    return {
        "label": problem.label,
        "weight": problem.weight,
        "label_lower_bound": groups.astype(np.float32),
        "label_upper_bound": np.select([examples.timed, examples.cut_short], [_TIMED, _CUT_SHORT], _FAILED),
    }


def centred(values: np.ndarray, weight: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each value less the weighted mean of its group. Groups are numbered from 0."""
    return values - (np.bincount(groups, weight * values) / np.bincount(groups, weight).clip(1e-12))[groups]


def gradients(scores: np.ndarray, data: Any, huber_slope: float = np.inf) -> tuple[np.ndarray, np.ndarray]:
    """Squared error after each group's mean error is taken off.

    Only differences within a group matter, so no tree is spent on telling how good a workload's best is.
    An error beyond `huber_slope` counts only linearly.
    """
    weight, groups = data.get_weight(), data.get_float_info("label_lower_bound").astype(np.intp)
    outcome = data.get_float_info("label_upper_bound")
    error = centred(scores.ravel() - data.get_label(), weight * (outcome == _TIMED), groups)
    error = np.where(outcome == _FAILED, error.clip(0, _FAILURE_PULL), error)
    error = np.where(outcome == _CUT_SHORT, error.clip(0), error)  # It may be any amount slower.
    weight = weight / np.hypot(1, error / huber_slope)
    return weight * centred(error, weight, groups), weight


def huber_slope_of(problem: TrainingProblem) -> float:
    usual = _HUBER_SLOPE if problem.has_start and problem.learner is None else np.inf
    return (problem.params or {}).get("huber_slope", usual) or np.inf


def removed(before: np.ndarray, after: np.ndarray, weight: np.ndarray, huber_slope: float = np.inf) -> float:
    """By how much the loss falls between these errors, in the units of a tree's gain."""
    first, second = (2 * each**2 / (1 + np.hypot(1, each / huber_slope)) for each in (before, after))
    return max(float(weight @ (first - second)), 0)


def loss(parameters: dict[str, Any]) -> dict[str, Any]:
    """The arguments `params` and `obj` of xgboost's `train`. It is our objective that takes `huber_slope`."""
    others = dict(parameters)
    return {
        "obj": partial(gradients, huber_slope=others.pop("huber_slope", None) or np.inf),
        "params": others,
    }


def settings(problem: TrainingProblem) -> tuple[dict[str, Any], int]:
    """xgboost's parameters and number of rounds.

    What carries over to new workloads grows with the number of groups. Many candidates of a few would only
    teach a large model their peculiarities.
    """
    common, groups = {"tree_method": "hist", "base_score": 0}, problem.examples.groups
    if problem.quick:
        small = {"max_bin": 16, "max_depth": 4, "eta": 0.2, "lambda": 10, "colsample_bytree": 0.1}
        return common | small, 16
    count = len(np.unique(groups))
    parameters = common | {
        "max_bin": 64,
        "max_depth": max(depth for depth, needed in _GROUPS_FOR_DEPTH.items() if count >= needed),
        "eta": RATE,
        "min_child_weight": 8 if len(groups) > 200 else 1,
        "subsample": 0.8,
        "colsample_bytree": 0.4,
        "colsample_bynode": 0.4,
        "huber_slope": huber_slope_of(problem),
    }
    return parameters, int(np.clip(45 * np.sqrt(count), 200, 1200))
