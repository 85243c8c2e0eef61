"""The CPU model: the analytic estimate, a network that corrects each store, and trees for what is left.

The trees and the intervals learn from the network's errors on workloads that a member of it did not see.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from costmodel.data.examples import Examples
from costmodel.learning import objective, training
from costmodel.learning.boosting import Trees
from costmodel.learning.stages import Stage, TrainingProblem, score
from costmodel.learning.time_model import TimeModel
from costmodel.pretrained import network_training
from costmodel.seconds import fitting
from featurize.features import CPU_DETAIL_COLUMNS

_NETWORK_WEIGHT = 0.7  # In a score. The trees make up the rest, and err elsewhere.
_TREES = objective.CPU_PARAMS | {"n_estimators": 400, "eta": 0.08}


def _is_for_trees(name: str) -> bool:
    """Only the network has learned to do without the columns that an older feature file lacks."""
    view, _, column = name.partition(".")
    return view != "rest" and (column == "cpu_kind" or column not in CPU_DETAIL_COLUMNS)


def _score_stages(
    examples: Examples, names: list[str], network: network_training.Fitted, seed: int, show_progress: bool
) -> list[Stage]:
    (estimate,) = training.start(names)
    label, weight = objective.labels(examples.seconds, examples.groups)
    timed, groups = weight * examples.timed, np.unique(examples.groups, return_inverse=True)[1]
    estimated = np.concatenate([score([estimate], block) for _, block in examples.blocks()])
    label, *missed = (
        objective.centred(label - start, timed, groups)
        for start in (0, estimated, estimated + _NETWORK_WEIGHT * network.held_out)
    )
    removed = -np.diff([timed @ each**2 for each in (label, *missed)]).clip(max=0) / training.REAL_GAIN
    columns = np.array([at for at in examples.varying_columns() if _is_for_trees(names[at])])
    problem = TrainingProblem(
        examples, columns, missed[-1], weight, seed, show_progress=show_progress, params=_TREES
    )
    shares = network.predictor.gains()
    predictor = replace(network.predictor, input_gains=shares * removed[1] / _NETWORK_WEIGHT**2)
    return [
        replace(estimate, gain=float(removed[0])),
        Stage(predictor, network.columns, _NETWORK_WEIGHT),
        Stage(Trees.fit(problem), columns),
    ]


def _time_model(
    examples: Examples, names: list[str], network: network_training.Fitted, learned: dict[str, Any], seed: int
) -> TimeModel:
    trees = fitting.learn(
        replace(examples, seconds=examples.seconds * np.exp(network.held_out)),
        names,
        learned,
        seed,
        without=CPU_DETAIL_COLUMNS,
    )
    assert trees is not None
    wanted = [names[at] for at in network.columns]
    inputs = list(dict.fromkeys([*trees.inputs, *wanted]))
    slowing = Stage(network.predictor, np.array(list(map(inputs.index, wanted))), weight=-1.0)
    return replace(trees, inputs=inputs, stages=[*trees.stages, slowing])


def fit(
    examples: Examples, names: list[str], learned: dict[str, Any], seed: int, show_progress: bool = False
) -> tuple[list[Stage], TimeModel]:
    """`learned` is the provenance of the examples."""
    network = network_training.fit(examples, names, seed, network_training.Settings(), show_progress)
    stages = _score_stages(examples, names, network, seed, show_progress)
    return stages, _time_model(examples, names, network, learned, seed)
