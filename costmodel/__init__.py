"""Learns from tuning logs which schedules are fast. Only `CostModel` and replaying a log need TVM."""

from typing import TYPE_CHECKING

from _tircost_base import lazy as _lazy

if TYPE_CHECKING:
    from costmodel.dataset import Dataset
    from costmodel.errors import DistantTargetWarning, ModelError
    from costmodel.evaluation import evaluate
    from costmodel.explain_result import Explanation
    from costmodel.explaining import explain, explain_program
    from costmodel.extraction import featurize_log
    from costmodel.learner import Learner
    from costmodel.plugin import CostModel
    from costmodel.ranker import Ranker

# They load on first use: a worker that only replays needs no xgboost.
_MODULES = {
    "CostModel": ".plugin",
    "Dataset": ".dataset",
    "DistantTargetWarning": ".errors",
    "Explanation": ".explain_result",
    "Learner": ".learner",
    "ModelError": ".errors",
    "Ranker": ".ranker",
    "evaluate": ".evaluation",
    "explain": ".explaining",
    "explain_program": ".explaining",
    "featurize_log": ".extraction",
}
__all__ = [
    "CostModel",
    "Dataset",
    "DistantTargetWarning",
    "Explanation",
    "Learner",
    "ModelError",
    "Ranker",
    "evaluate",
    "explain",
    "explain_program",
    "featurize_log",
]
__getattr__, __dir__ = _lazy.exports(__name__, _MODULES)
