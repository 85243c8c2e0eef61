"""Fits a new model, or corrects a fitted one with local measurements."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from costmodel.data.examples import Examples
from costmodel.data.inputs import ESTIMATES
from costmodel.learning import objective, regressors
from costmodel.learning.boosting import Trees
from costmodel.learning.stages import Stage, Storable, TrainingProblem, score
from costmodel.learning.store_network import StoreNetwork

# A model file may hold any of these.
PREDICTORS: list[type[Storable]] = [Trees, regressors.Linear, StoreNetwork]

# How far the old model's scores are expected to need rescaling, as a standard deviation around 1.
_SLOPE_PRIOR_STD = 0.25
# A stage fitted to very few examples holds much noise, and loses up to `_MAX_SHRINKAGE` of its weight.
_FEW_EXAMPLES, _MAX_SHRINKAGE = 200, 0.6
# xgboost counts a split's gain as if its tree took the whole step. This share of it is really removed.
REAL_GAIN = 1 - (1 - objective.RATE) ** 2


def start(inputs: Sequence[str]) -> list[Stage]:
    """The features' own estimate of the time, if they have one.

    Trees are flat beyond what they have seen. The estimate carries on to larger kernels and more cores.
    """
    return [Stage(None, np.array([inputs.index(name)])) for name in ESTIMATES if name in inputs][:1]


def fit(
    examples: Examples, inputs: Sequence[str], seed: int, show_progress: bool = False, **method: Any
) -> list[Stage]:
    return correct(start(inputs), examples, seed, show_progress=show_progress, **method)


def correct(
    stages: Sequence[Stage],
    examples: Examples,
    seed: int,
    quick: bool = False,
    show_progress: bool = False,
    **method: Any,
) -> list[Stage]:
    """Rescale `stages` by how well they predict the examples, and add one stage for what they miss.

    Few examples leave the scale near 1. Many can take it to 0, which leaves a fresh model. `method` is a
    problem's `learner` or `params`.
    """
    label, weight = objective.labels(examples.seconds, examples.groups)
    groups = np.unique(examples.groups, return_inverse=True)[1]

    timed = weight * examples.timed  # Any other label is no speed to fit a scale to.
    old = np.concatenate([score(stages, block) for _, block in examples.blocks()])
    label, old = objective.centred(label, timed, groups), objective.centred(old, timed, groups)

    slope = _slope(old, label, timed)
    missed = label - slope * old
    problem = TrainingProblem(
        examples,
        examples.varying_columns(),
        missed,
        weight,
        seed,
        quick,
        show_progress,
        bool(stages and slope),
        **method,
    )
    added = Stage(Trees.fit(problem) if problem.learner is None else regressors.fit(problem), problem.columns)
    if not slope:
        return [added]

    if all(stage.predictor is None for stage in stages):
        gain = objective.removed(label, missed, timed, objective.huber_slope_of(problem)) / REAL_GAIN
        return [*(replace(stage, weight=slope, gain=gain) for stage in stages), added]
    # The better the old model is, the less a correction from few examples counts.
    explained = objective.removed(label, missed, timed) / (timed @ label**2 + 1e-9)
    scarcity = _FEW_EXAMPLES / (_FEW_EXAMPLES + len(examples))
    kept = [replace(stage, weight=stage.weight * slope, gain=stage.gain * slope**2) for stage in stages]
    return [*kept, replace(added, weight=float(1 - _MAX_SHRINKAGE * explained * scarcity))]


def _slope(old: np.ndarray, label: np.ndarray, weight: np.ndarray) -> float:
    """The least-squares scale from old scores to labels, drawn towards 1 as far as the labels are noisy."""
    spread, agreement = weight * old @ old, weight * old @ label
    residual = label - old * agreement / (spread + 1e-9)
    # Four imagined results with a variance of a quarter keep the noise large until a few say otherwise.
    noise = (weight @ residual**2 + 1) / (len(label) + 4)
    prior = noise / _SLOPE_PRIOR_STD**2
    return float(np.clip((agreement + prior) / (spread + prior), 0, 1))
