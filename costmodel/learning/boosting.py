"""The learner that tircost uses: xgboost's boosted trees."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import xgboost as xgb

from _tircost_base.files import scratch_folder
from _tircost_base.progress import progress
from costmodel.learning import objective, threads, tree_validation
from costmodel.learning.parameters import merged
from costmodel.learning.stages import TrainingProblem

_LOADED = 8  # Trees never change, and one build asks for the pretrained model several times.


class Trees:
    suffix: ClassVar[str] = "ubj"

    def __init__(self, booster: xgb.Booster) -> None:
        # Scoring is quick, and OpenMP's idle threads would spin beside a kernel that is being timed.
        booster.set_param({"nthread": 1})
        self._booster = booster

    @classmethod
    def fit(cls, problem: TrainingProblem) -> Self:
        """In memory, through external memory if the examples are on disk, or on Dask."""
        examples = problem.examples
        parameters, rounds = objective.settings(problem)
        parameters, rounds = merged(parameters | {"seed": problem.seed}, rounds, problem.params)
        if examples.client is not None:
            from costmodel.learning.distributed import boost_on_cluster

            return cls(boost_on_cluster(problem, parameters, rounds))
        if not examples.matrix.on_disk:
            return cls(_boost(problem, parameters, rounds, None))
        with scratch_folder() as folder:
            return cls(_boost(problem, parameters, rounds, folder / "pages"))

    @classmethod
    @lru_cache(_LOADED)
    def load(cls, content: bytes, width: int) -> Self:
        tree_validation.check(content, width)
        with threads.limited(1):
            return cls(xgb.Booster(model_file=bytearray(content)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in a forked worker must be loaded on one thread too."""
        return self.load, (self.dump(), self._booster.num_features())

    def dump(self) -> bytes:
        return bytes(self._booster.save_raw("ubj"))

    def score(self, inputs: np.ndarray) -> np.ndarray:
        return self._booster.inplace_predict(inputs)

    def contributions(self, inputs: np.ndarray) -> np.ndarray:
        with threads.limited(1):
            return self._booster.predict(xgb.DMatrix(inputs), pred_contribs=True)

    def gains(self) -> np.ndarray:
        gains = np.zeros(self._booster.num_features())
        for name, gain in self._booster.get_score(importance_type="total_gain").items():
            gains[int(name.removeprefix("f"))] = np.sum(gain)
        return gains


class _DataIterator(xgb.DataIter):
    def __init__(self, problem: TrainingProblem, pages: Path | None) -> None:
        super().__init__(cache_prefix=str(pages) if pages else None, on_host=False)
        self._problem, self._facts = problem, objective.dmatrix_fields(problem)
        self.reset()

    def reset(self) -> None:
        self._blocks = self._problem.examples.blocks()

    def next(self, input_data: Callable[..., None]) -> bool:
        for rows, block in self._blocks:
            facts = {name: values[rows] for name, values in self._facts.items()}
            input_data(data=block.take(self._problem.columns, axis=1), **facts)
            return True
        return False


class _ProgressCallback(xgb.callback.TrainingCallback):
    def __init__(self, advance: Callable[[int], None]) -> None:
        self._advance = advance

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        self._advance(1)
        return False


def _boost(
    problem: TrainingProblem, parameters: dict[str, Any], rounds: int, pages: Path | None
) -> xgb.Booster:
    matrix = xgb.ExtMemQuantileDMatrix if pages else xgb.QuantileDMatrix
    count = threads.for_training(len(problem.examples) * len(problem.columns))
    with threads.limited(count), progress("Training", rounds, problem.show_progress) as advance:
        data = matrix(_DataIterator(problem, pages), max_bin=parameters["max_bin"])
        return xgb.train(
            dtrain=data,
            num_boost_round=rounds,
            callbacks=[_ProgressCallback(advance)],
            **objective.loss(parameters),
        )
