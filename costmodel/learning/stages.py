"""A model's score is the weighted sum of its stages: an estimate, and what learners fitted to correct it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from costmodel.data.examples import Examples


@dataclass(frozen=True)
class TrainingProblem:
    """What a learner is to predict. Only differences of `label` within a group matter."""

    examples: Examples
    columns: np.ndarray  # The inputs to use, which are those that vary.
    label: np.ndarray  # For an example that is not `timed`, only the most that it can be.
    weight: np.ndarray
    seed: int
    quick: bool = False  # A search is waiting, so take a few hundredths of a second.
    show_progress: bool = False
    has_start: bool = False  # Whether `label` is what an estimate or an earlier model has missed.
    learner: Any = None  # The user's regressor, or
    params: Mapping[str, Any] | None = None  # the user's parameters for xgboost.


class Predictor(Protocol):
    """What a learner has fitted. `inputs` are float32, one row a candidate, with NaN for what it lacks."""

    suffix: ClassVar[str]  # Of its members in a model file, so it never changes.

    def dump(self) -> bytes: ...

    def score(self, inputs: np.ndarray) -> np.ndarray: ...

    def contributions(self, inputs: np.ndarray) -> np.ndarray:
        """Each input's share of each score, and in a last column the constant."""

    def gains(self) -> np.ndarray:
        """The weighted squared error that each input removed."""


class Storable(Predictor, Protocol):
    @classmethod
    def load(cls, content: bytes, width: int) -> Self:
        """What `dump` gave, for `width` inputs. Anything else must raise, and run no code."""


@dataclass(frozen=True)
class Stage:
    # Without a predictor, the stage is minus the log of its one input, an estimated time.
    predictor: Predictor | None
    columns: np.ndarray  # The positions, among the model's inputs, of those that this stage takes.
    weight: float = 1.0
    gain: float = 0.0  # The error that an estimate removed.

    def score(self, matrix: np.ndarray) -> np.ndarray:
        if self.predictor is not None:
            return self.predictor.score(matrix.take(self.columns, axis=1))
        estimate = matrix[:, self.columns[0]].astype(float)
        return -np.log(np.where(estimate > 0, estimate, 1.0))

    def contributions(self, matrix: np.ndarray) -> np.ndarray:
        if self.predictor is not None:
            return self.predictor.contributions(matrix[:, self.columns])
        return np.column_stack([self.score(matrix), np.zeros(len(matrix))])


def score(stages: Sequence[Stage], matrix: np.ndarray) -> np.ndarray:
    total = np.zeros(len(matrix))
    for stage in stages if len(matrix) else ():
        total += stage.weight * stage.score(matrix)
    return total


def contributions(stages: Sequence[Stage], matrix: np.ndarray) -> np.ndarray:
    """Each input's share of each score (its SHAP value), and in a last column the constant."""
    total = np.zeros((len(matrix), matrix.shape[1] + 1))
    for stage in stages if len(matrix) else ():
        total[:, [*stage.columns, -1]] += stage.weight * stage.contributions(matrix)
    return total


def gains(stages: Sequence[Stage], width: int) -> np.ndarray:
    """The squared error that each input removed."""
    total = np.zeros(width)
    for stage in stages:
        if stage.predictor is None:
            total[stage.columns] += stage.gain
        else:
            total[stage.columns] += stage.weight**2 * stage.predictor.gains()
    return total
