"""A user's parameters for xgboost, laid over ours."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xgboost as xgb

from costmodel.errors import ModelError
from costmodel.learning import threads

# Given both spellings, xgboost takes one of them in silence.
_ALIASES = {
    "learning_rate": "eta",
    "reg_lambda": "lambda",
    "reg_alpha": "alpha",
    "min_split_loss": "gamma",
    "random_state": "seed",
    "n_jobs": "nthread",
    "num_boost_round": "n_estimators",
}


def as_json(params: Mapping[str, Any] | None) -> dict[str, Any]:
    """As JSON can hold them. A grid of parameters is often made with numpy."""
    return {name: np.asarray(value).tolist() for name, value in (params or {}).items()}


def merged(ours: dict[str, Any], rounds: int, theirs: Mapping[str, Any] | None) -> tuple[dict[str, Any], int]:
    parameters = ours | {_ALIASES.get(name, name): value for name, value in as_json(theirs).items()}
    rounds = parameters.pop("n_estimators", rounds)
    return parameters, rounds


def check(params: Any) -> None:
    """Try them on two rows, so that a slip costs no extraction and is not passed over with a warning."""
    if not isinstance(params, Mapping):
        raise ModelError(f"params must be a dict of xgboost's parameters; got {params!r}.")
    parameters, rounds = merged({"max_bin": 64}, 1, params)
    if type(rounds) is not int or rounds < 1:
        raise ModelError(f"n_estimators must be a whole number above 0, not {rounds!r}.")
    slope = parameters.pop("huber_slope", None)
    if slope is not None and (type(slope) not in (int, float) or not slope > 0):
        raise ModelError(f"huber_slope must be None or a number above 0, not {slope!r}.")
    if "objective" in parameters or parameters.get("booster", "gbtree") != "gbtree":
        raise ModelError(
            "params cannot change the objective or the booster. Give learner=xgboost.XGBRegressor(...) for that."
        )
    try:
        with threads.limited(1), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows = xgb.QuantileDMatrix(np.eye(2), np.arange(2), max_bin=parameters["max_bin"])
            xgb.train(parameters | {"validate_parameters": True, "verbosity": 1}, rows, 1)
    except (ValueError, TypeError) as error:
        cause = re.sub(r"^\[.*?\] \S+: ", "", str(error).strip().partition("\n")[0])
        raise ModelError(f"xgboost refuses params: {cause}") from None
    for warning in caught:
        if unknown := re.search(r"Parameters: \{ (.*) \} are not used", str(warning.message)):
            raise ModelError(f"xgboost has no parameter {unknown[1]}.")
