import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.utils.validation import check_is_fitted

from costmodel import Learner, ModelError, Ranker
from costmodel.metrics import spearman

SAVED = [Ridge(), xgboost.XGBRegressor(n_estimators=30, n_jobs=1)]
UNSAVED = [make_pipeline(ExtraTreesRegressor(10)), KNeighborsRegressor()]


def test_it_follows_scikit_learns_conventions(world):
    ranker = Ranker(3, learner=Ridge(alpha=2.0)).fit_frame(*world(0))
    check_is_fitted(ranker)
    assert not hasattr(ranker.learner, "coef_")
    twin = clone(ranker).set_params(learner__alpha=5.0)
    with pytest.raises(NotFittedError):
        check_is_fitted(twin)
    assert list(twin.get_params(deep=False)) == ["seed", "extra", "learner", "params"]
    assert (twin.seed, twin.get_params()["learner__alpha"], ranker.learner.alpha) == (3, 5.0, 2.0)
    with pytest.raises(ModelError, match="no parameter depth"):
        twin.set_params(depth=3)


@pytest.mark.parametrize("learner", SAVED + UNSAVED, ids=lambda each: type(each).__name__)
def test_any_regressor_ranks_and_explains_despite_gaps_and_failures(world, learner):
    features, seconds, groups = world(0)
    features, seconds[:3] = features.drop(index=[(5, 0), (9, 0)]), np.nan  # They have no second store.
    ranker, (test, times, _) = Ranker(learner=learner).fit_frame(features, seconds, groups), world(1, 1)
    scores = ranker.predict_frame(test)
    assert spearman(scores, times) > 0.8
    np.testing.assert_allclose(ranker.contributions(test).sum(axis=1), scores, atol=1e-4)
    assert ranker.importance().index[0].endswith("tile")
    np.testing.assert_array_equal(
        clone(ranker).fit_frame(features, seconds, groups).predict_frame(test), scores
    )


@pytest.mark.parametrize("learner", SAVED, ids=lambda each: type(each).__name__)
def test_a_learner_of_numbers_alone_is_saved(world, learner, tmp_path):
    ranker = Ranker(learner=learner).fit_frame(*world(0))
    ranker.save(tmp_path / "m")
    test = world(1)[0]
    np.testing.assert_array_equal(Ranker.load(tmp_path / "m").predict_frame(test), ranker.predict_frame(test))


def test_any_other_is_refused_and_the_old_file_stays(world, tmp_path):
    Ranker(learner=Ridge()).fit_frame(*world(0)).save(path := tmp_path / "m")
    before = path.read_bytes()
    with pytest.raises(ModelError, match=r"KNeighborsRegressor cannot be saved.*pickle"):
        Ranker(learner=KNeighborsRegressor()).fit_frame(*world(0)).save(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "rows", [lambda rows: rows[:4], lambda rows: [[0] * len(rows[0])] * 5, lambda _: None]
)
def test_a_damaged_linear_model_is_refused(world, tmp_path, rows):
    Ranker(learner=Ridge()).fit_frame(*world(0)).save(tmp_path / "m")
    with zipfile.ZipFile(tmp_path / "m") as old, zipfile.ZipFile(tmp_path / "bad", "w") as new:
        facts = json.loads(old.read("stage0.linear"))
        new.writestr("model.json", old.read("model.json"))
        new.writestr("stage0.linear", json.dumps(facts | {"rows": rows(facts["rows"])}))
    with pytest.raises(ModelError, match="damaged"):
        Ranker.load(tmp_path / "bad")


def test_xgboosts_parameters_win_in_either_spelling_and_are_saved(world, tmp_path):
    def fitted(**params):
        return Ranker(params={"n_estimators": np.int64(3)} | params).fit_frame(*world(0))

    spreads = [
        np.ptp(each.predict_frame(world(1)[0])) for each in (fitted(), fitted(eta=1), fitted(learning_rate=1))
    ]
    assert 3 * spreads[0] < spreads[1] == spreads[2]
    fitted(max_depth=1).save(tmp_path / "m")
    assert Ranker.load(tmp_path / "m").params == {"n_estimators": 3, "max_depth": 1}
    trees = xgboost.Booster(
        model_file=bytearray(zipfile.ZipFile(tmp_path / "m").read("stage0.ubj"))
    ).get_dump()
    assert [tree.count("leaf") for tree in trees] == [2, 2, 2]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"params": {"max_dept": 3}}, 'no parameter "max_dept"'),
        ({"params": {"max_depth": "deep"}}, "max_depth"),
        ({"params": {"n_estimators": 0}}, "n_estimators"),
        ({"params": {"objective": "rank:pairwise"}}, "objective"),
        ({"params": {"huber_slope": 0}}, "huber_slope"),
        ({"params": [3]}, "must be a dict"),
        ({"params": {"alpha": 1}, "learner": Ridge()}, "on it"),
        ({"learner": Ridge}, "such as Ridge"),
        ({"learner": LogisticRegression()}, "classifier"),
        ({"learner": Ridge(alpha=-1)}, "Ridge cannot be fitted.*alpha"),
    ],
)
def test_a_slip_is_named(world, arguments, cause):
    with pytest.raises(ModelError, match=cause):
        Ranker(**arguments).fit_frame(*world(0))


def test_an_untrained_ranker_learns_in_a_search_with_its_own_learner(world):
    learner, (features, seconds, _) = Learner(Ranker(learner=Ridge(alpha=1e-3))), world(1, groups=1)
    learner.observe(*world(0, groups=1, each=8)[:2], "kernel")
    assert spearman(learner.score(features, 50, group="kernel"), seconds) > 0.97  # Trees get far less from 8.
    assert learner.ranker().learner.alpha == 1e-3


def test_with_a_huber_slope_a_few_terrible_times_do_not_drown_the_rest():
    random = np.random.default_rng(0)
    features = pd.DataFrame({"size": random.random(400)}, pd.MultiIndex.from_product([range(400), [0]]))
    usual = np.exp(0.2 * features["size"].to_numpy())
    seconds = 1e-3 * usual * np.where(random.random(400) < 0.1, 50, 1)

    def error(frame, **params):
        ranker = Ranker(params={"n_estimators": 60} | params).fit_frame(frame, seconds, np.zeros(400))
        return np.std(ranker.predict_frame(frame) + np.log(usual))

    assert error(features, huber_slope=0.1) < error(features) / 2
    estimated = features.assign(estimated_cycles=usual**0.5)  # Then it is the default.
    assert error(estimated) < error(estimated, huber_slope=None) / 2
