"""The model that scores candidates."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Mapping
from copy import copy
from html import escape
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

import featurize
from costmodel.data import frames, inputs
from costmodel.data.dataset import Dataset
from costmodel.data.examples import Examples
from costmodel.data.matrix import Matrix
from costmodel.errors import DistantTargetWarning, ModelError
from costmodel.learning import local_model, modelfile, parameters, provenance, regressors, stages, training
from costmodel.learning.time_model import TimeModel
from costmodel.seconds import estimating, fitting
from featurize.custom import CustomFeature, Extra, as_features
from featurize.frames import ONLY_CALLS
from featurize.walker import as_programs

if TYPE_CHECKING:
    from tuning_logs import Log

_PARAMETERS = ("seed", "extra", "learner", "params")


class Ranker:
    """Scores the candidate schedules of a workload: higher is faster.

    A score estimates log speed, so a candidate that scores 0.7 above another should be twice as fast.
    `inputs` names what a fitted model needs, and `trained_on` says what it learned from.

    `extra` lists the user's own features. `params` are xgboost's, laid over ours, and `learner` is a
    scikit-learn regressor to use in its place.
    """

    def __init__(
        self, seed: int = 0, extra: Extra = None, learner: Any = None, params: Mapping[str, Any] | None = None
    ) -> None:
        self.seed, self.extra, self.learner, self.params = seed, extra, learner, params
        self._custom_features: tuple[CustomFeature, ...] = ()  # Those that it was fitted with.
        self.inputs: list[str] = []
        self.trained_on: dict[str, Any] = {}
        self._stages: list[stages.Stage] = []
        self._time_model: TimeModel | None = None  # Only a log teaches one: a frame's times have no unit.

    @property
    def fitted(self) -> bool:
        return bool(self._stages)

    def __sklearn_is_fitted__(self) -> bool:
        return self.fitted

    def __sklearn_tags__(self) -> Any:
        from sklearn.base import BaseEstimator  # Only scikit-learn asks.

        return BaseEstimator().__sklearn_tags__()

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, and with `deep` the learner's own as `learner__name`."""
        inner = self.learner.get_params() if deep and hasattr(self.learner, "get_params") else {}
        own = {name: getattr(self, name) for name in _PARAMETERS}
        return own | {f"learner__{name}": value for name, value in inner.items()}

    def set_params(self, **params: Any) -> Self:
        """Change what `get_params` gives, for the next `fit`."""
        for name in sorted(params, key=len):  # A new learner comes before its own parameters.
            if name not in self.get_params():
                raise ModelError(f"a Ranker has no parameter {name}. It has {', '.join(self.get_params())}.")
            if name in _PARAMETERS:
                setattr(self, name, params[name])
            else:
                self.learner.set_params(**{name.removeprefix("learner__"): params[name]})
        return self

    def _untrained(self) -> Self:
        return type(self)(self.seed).set_params(**self.get_params(deep=False))

    def _learner_options(self) -> dict[str, Any]:
        """The user's way of learning, checked."""
        if self.learner is not None and self.params:
            raise ModelError("params are for the default learner. Set those of your own learner on it.")
        if self.learner is not None:
            regressors.check(self.learner)
        elif self.params is not None:
            parameters.check(self.params)
        return {"learner": self.learner, "params": self.params}

    def _features_to_extract(self) -> tuple[CustomFeature, ...]:
        return self._custom_features if self.fitted else as_features(self.extra)

    def _training_data(self, log: Log | Dataset, show_progress: bool = False) -> Dataset:
        self._learner_options()  # A slip is better found before the extraction.
        return Dataset.of(log, extra=as_features(self.extra), show_progress=show_progress)

    def _input_names(self, features: pd.DataFrame) -> list[str]:
        own = [each.name for each in as_features(self.extra)]
        if missing := [name for name in own if name not in features]:
            raise ModelError(f"the frame has no column {missing[0]}. Extract it with extra=[{missing[0]}].")
        return inputs.input_names(features, own=own)

    def _require_fitted(self) -> None:
        if not self.fitted:
            raise ModelError("this Ranker is not trained. Call fit, Ranker.load or Ranker.pretrained.")

    def fit(self, log: Log | Dataset, *, show_progress: bool = False) -> Self:
        """Learn from a log's records, forgetting anything learned before."""
        data = self._training_data(log, show_progress)
        self._fit_scores(data, show_progress)
        own = [each.name for each in self._custom_features]
        self._time_model = fitting.learn(
            data.examples(), self.inputs, self.trained_on, self.seed, without=own
        )
        return self

    def _fit_scores(self, data: Dataset, show_progress: bool = False) -> Self:
        """`fit` without what only `estimate` needs."""
        examples = data.examples()
        return self._fit_examples(examples, data.inputs, provenance.of_dataset(data, examples), show_progress)

    def fit_frame(self, features: pd.DataFrame, seconds: Any, groups: Any, *, cut_short: Any = None) -> Self:
        """Learn from a frame like `featurize.extract`'s, and one time and group label for each candidate.

        Times compare only within a group. NaN, zero, negative and huge times are failures, and those marked
        `cut_short` are lower bounds. A Series whose index holds just the frame's candidates is aligned.
        """
        names = self._input_names(features)
        if not names:
            raise ModelError("the frame has no numeric column to learn from.")
        examples = _examples(features, seconds, groups, cut_short, names)
        return self._fit_examples(examples, names, provenance.of_frame(examples))

    def _fit_examples(
        self, examples: Examples, names: list[str], learned: dict[str, Any], show_progress: bool = False
    ) -> Self:
        self._stages = training.fit(examples, names, self.seed, show_progress, **self._learner_options())
        self.inputs, self.trained_on, self._custom_features = names, learned, as_features(self.extra)
        self._time_model = None
        return self

    def _adapted_to(self, examples: Examples, learned: dict[str, Any], show_progress: bool = False) -> Self:
        adapted, method = self._untrained(), self._learner_options()
        adapted._stages = training.correct(
            self._stages, examples, self.seed, show_progress=show_progress, **method
        )
        adapted._custom_features, adapted._time_model = self._custom_features, self._time_model
        adapted.inputs, adapted.trained_on = self.inputs, provenance.joined(self.trained_on, learned)
        return adapted

    def adapt(self, log: Log | Dataset, *, show_progress: bool = False) -> Self:
        """A new model: this one, corrected by a log's records. A few dozen are enough.

        A record that is its workload's only one says nothing about order, and corrects only the seconds.
        """
        data = self._dataset(log, show_progress)
        examples = data.examples(keep_lone=True)
        learned = provenance.of_dataset(data, examples)
        time_model = fitting.learn(examples, self.inputs, learned, self.seed, self._time_model)
        if time_model is self._time_model or examples.has_order:
            adapted = self._adapted_to(data.examples(), learned, show_progress)
        else:
            adapted = copy(self)
            adapted.trained_on = provenance.joined(self.trained_on, learned)
        adapted._time_model = time_model
        return adapted

    def adapt_frame(
        self, features: pd.DataFrame, seconds: Any, groups: Any, *, cut_short: Any = None
    ) -> Self:
        """`adapt`, with the arguments of `fit_frame`."""
        self._require_fitted()
        examples = _examples(features, seconds, groups, cut_short, self.inputs)
        return self._adapted_to(examples, provenance.of_frame(examples))

    def predict(self, programs: Any, target: Any, bindings: dict[str, int] | None = None) -> np.ndarray:
        """One score for each PrimFunc, IRModule, Schedule, MeasureCandidate or printed program."""
        self._require_fitted()
        programs = as_programs(programs)
        features = featurize.extract(programs, target, bindings, self._custom_features)
        if features.attrs.get(ONLY_CALLS):
            frames.warn_of_opaque_call()
        return self.predict_frame(features, len(programs))

    def estimate(
        self,
        programs: Any,
        target: Any,
        bindings: dict[str, int] | None = None,
        *,
        cold: bool | Collection[int | str] = False,
    ) -> pd.DataFrame:
        """Each program's `seconds`, a 90% interval from `low` to `high`, and a `note` if that is widened.

        Caches are warm, as in tuning. `cold` gives the positions or names of arguments that come from main
        memory, or is True for the weights.
        """
        self._require_fitted()
        return estimating.estimate(self._time_model, programs, target, bindings, cold).table

    def predict_frame(self, features: pd.DataFrame, count: int | None = None) -> np.ndarray:
        """One score for each candidate in the frame. Give `count` to score those with no rows too."""
        self._require_fitted()
        return stages.score(self._stages, frames.to_matrix(features, self.inputs, count))

    def _dataset(self, log: Log | Dataset, show_progress: bool = False) -> Dataset:
        self._require_fitted()
        return Dataset.of(
            log,
            self.inputs,
            self.trained_on.get("format"),
            self._custom_features,
            show_progress=show_progress,
        )

    def predict_log(self, log: Log | Dataset, *, show_progress: bool = False) -> np.ndarray:
        """One score for each of a log's records, or NaN where it cannot be replayed."""
        return self._dataset(log, show_progress).score(lambda block: stages.score(self._stages, block))

    def input_frame(self, features: pd.DataFrame, count: int | None = None) -> pd.DataFrame:
        """What the model sees of each candidate in the frame: one column for each of `inputs`."""
        self._require_fitted()
        return pd.DataFrame(frames.to_matrix(features, self.inputs, count), columns=self.inputs)

    def contributions(self, features: pd.DataFrame, count: int | None = None) -> pd.DataFrame:
        """Each input's share of each candidate's score. With the column `bias`, a row sums to the score."""
        shares = stages.contributions(self._stages, self.input_frame(features, count).to_numpy())
        return pd.DataFrame(shares, columns=[*self.inputs, "bias"])

    def importance(self) -> pd.Series:
        """Each input's share of the error that training removed, largest first."""
        self._require_fitted()
        gains = pd.Series(stages.gains(self._stages, len(self.inputs)), self.inputs, name="importance")
        return (gains / (gains.sum() or 1)).sort_values(ascending=False, kind="stable")

    def save(self, path: str | os.PathLike[str]) -> None:
        self._require_fitted()
        stored = modelfile.StoredModel(
            seed=int(self.seed),
            trained_on=self.trained_on,
            inputs=self.inputs,
            extra=[each.name for each in self._custom_features],
            params=parameters.as_json(self.params) or None,
            stages=self._stages,
            time_model=self._time_model,
        )
        modelfile.write(path, stored)

    @classmethod
    def load(cls, path: str | os.PathLike[str], extra: Extra = None) -> Self:
        """A file holds only the names of the user's own features, so `extra` must give them again."""
        stored = modelfile.read(path)
        needed = inputs.needed_columns(stored.inputs)
        custom = {each.name: each for each in as_features(extra) if each.name in needed}
        if missing := ", ".join(name for name in stored.extra if name not in custom):
            raise ModelError(
                f"{path}: the model needs your own feature {missing}, whose code no model file holds."
                f" Define it in Python, and call Ranker.load(path, extra=[{', '.join(stored.extra)}])."
            )
        ranker = cls(stored.seed).set_params(extra=list(custom.values()) or None, params=stored.params)
        ranker.inputs, ranker.trained_on = stored.inputs, stored.trained_on
        ranker._stages, ranker._time_model = stored.stages, stored.time_model
        ranker._custom_features = tuple(custom.values())
        return ranker

    @classmethod
    def pretrained(cls, target: Any, *, learned: bool = True) -> Self:
        """The CPU or GPU model that ships with tircost. Warns if the target is far from its training data.

        With `learned`, it is that model as `tircost calibrate --learn` adapted it to the target's CPU, if it did.
        """
        ranker = cls._learned_for(target) if learned else None
        ranker = ranker or cls.load(provenance.pretrained_path(target))
        if distance := provenance.distance(target, ranker.trained_on["targets"]):
            message = f"the pretrained model {distance}. Adapt it with `tircost train --from pretrained`."
            warnings.warn(message, DistantTargetWarning, stacklevel=2)
        return ranker

    @classmethod
    def _learned_for(cls, target: Any) -> Self | None:
        path = local_model.find(target)
        if path is None:
            return None
        try:
            ranker = cls.load(path)
        except ModelError as error:
            advice = "The model that ships is used. Run `tircost calibrate --learn 0` to adapt it again."
            warnings.warn(f"{error} {advice}", stacklevel=3)
            return None
        local_model.announce(path)
        return ranker

    def __repr__(self) -> str:
        state = f", {len(self.inputs)} inputs, {self.trained_on['records']} records" if self.fitted else ""
        chosen = (f"{name}={value!r}" for name, value in self.get_params(False).items() if value is not None)
        return f"Ranker({', '.join(chosen)}{state})"

    def _repr_html_(self) -> str:
        if not self.fitted:
            return f"<code>{escape(repr(self))}</code>, not trained"
        facts = provenance.summary(self.trained_on)
        facts["weightiest inputs"] = ", ".join(self.importance().index[:5])
        return pd.Series(facts).to_frame("Ranker").to_html()


def _examples(
    features: pd.DataFrame, seconds: Any, groups: Any, cut_short: Any, names: list[str]
) -> Examples:
    seconds, cut_short = frames.to_outcomes(features, seconds, cut_short)
    groups = frames.to_groups(frames.aligned(features, groups))
    if len(seconds) != len(groups):
        raise ModelError(
            f"there are {len(seconds)} times but {len(groups)} groups. Give one of each a candidate."
        )
    matrix = Matrix.of(frames.to_matrix(features, names, len(seconds)))
    return Examples.select(matrix, seconds, groups, cut_short=cut_short)
