import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost

import tuning_logs
from costmodel import Learner, ModelError, Ranker, featurize_log
from costmodel.learning import objective
from costmodel.metrics import spearman

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def ranker(world):
    return Ranker().fit_frame(*world(0))


def quality(ranker, data):
    return spearman(ranker.predict_frame(data[0]), data[1])


def test_it_ranks_a_group_that_it_has_not_seen(ranker, world):
    assert quality(ranker, world(1, groups=1)) > 0.9
    assert ranker.importance().index[0].endswith("tile")


def test_a_good_estimate_gets_its_share_of_the_importance(world, tmp_path):
    features, seconds, groups = world(0)
    features["estimated_cycles"] = features.executions * np.exp(-2 * features.tile)
    Ranker().fit_frame(features, seconds, groups).save(tmp_path / "m")
    # The estimate knows `tile`, which makes four fifths of the variance, and over half of the spread.
    assert 0.5 < Ranker.load(tmp_path / "m").importance()["rate.estimated_cycles"] < 0.8


def test_a_seed_fixes_the_result(ranker, world, tmp_path):
    ranker.save(tmp_path / "a")
    for seed, same in ((0, True), (1, False)):
        other = Ranker(seed).fit_frame(*world(0))
        other.save(tmp_path / "b")
        assert np.array_equal(*(each.predict_frame(world(1)[0]) for each in (ranker, other))) == same
        assert ((tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()) == same


def test_a_failure_is_labelled_below_every_valid_time_of_its_group():
    label, _ = objective.labels(np.array([1e-3, 5.0, np.nan, 1.0, 1.0, np.nan]), np.array([0, 0, 0, 1, 1, 1]))
    assert label[2] < label[:2].min()
    assert label[5] < label[3:5].min()


def test_fast_candidates_weigh_more_and_a_group_as_the_root_of_its_size():
    seconds, groups = np.array([1.0, 4.0, *[3.0] * 8]), np.array([0] * 2 + [1] * 8)
    _, weight = objective.labels(seconds, groups)
    assert (weight[0] / weight[1], weight[2:].sum() / weight[:2].sum()) == pytest.approx((2, 2))


@pytest.mark.parametrize("failure", [np.nan, 0.0, -1.0, 1e10, np.inf, None])
def test_what_failed_is_ranked_last(world, failure):
    features, seconds, groups = world(0)
    failed = features.xs(1, level="store").noise.to_numpy() > 0.8
    seconds = [failure if bad else time for bad, time in zip(failed, seconds, strict=True)]
    scores = Ranker().fit_frame(features, seconds, groups).predict_frame(features)
    assert np.median(scores[failed]) < np.quantile(scores[~failed], 0.05)


def test_candidates_line_up_with_times_in_filtered_shuffled_and_flat_frames(world):
    features, seconds, groups = world(0)
    some = np.random.default_rng(0).permutation(len(seconds))[:150]
    labels = [f"kernel {group}" for group in groups]
    flat = features.xs(1, level="store")
    for frame, *rest in [
        (features.loc[some], seconds[some], groups[some]),
        (features.sample(frac=1, random_state=0), pd.Series(seconds, index=some[0] + np.arange(200)), labels),
        (flat, seconds, pd.DataFrame({"workload": labels, "device": None})),
    ]:
        assert quality(Ranker().fit_frame(frame, *rest), world(1, groups=1)) > 0.9


def test_a_series_whose_index_holds_the_candidates_is_aligned(ranker, world):
    features, seconds, groups = world(0)
    table = pd.DataFrame({"seconds": seconds, "group": groups}).sort_values("seconds")
    named = features.rename(index="c{}".format, level="candidate"), table.rename(index="c{}".format)
    for frame, rows in [(features, table), named]:
        for labels in (rows.group, rows[["group"]]):
            scores = Ranker().fit_frame(frame, rows.seconds, labels).predict_frame(features)
            np.testing.assert_array_equal(scores, ranker.predict_frame(features))


def test_a_logs_records_line_up_whether_they_were_sorted_before_or_after_featurizing(logs):
    log = tuning_logs.read(logs / "matmul_256")
    records = log.records.sort_values("seconds")
    for features in (featurize_log(log), featurize_log(log, records)):
        fitted = Ranker().fit_frame(features, records.seconds, records.workload)
        assert spearman(fitted.predict_log(log), log.records.seconds.to_numpy()) > 0.9


def test_a_time_that_was_cut_short_is_learned_as_a_lower_bound(world):
    features, seconds, groups = world(0)
    # These runs were ended early, so what is logged is far below every true time.
    ended = features.xs(1, level="store").noise.to_numpy() > 0.7
    logged, test = np.where(ended, seconds / 20, seconds), world(1, groups=1, each=200)
    assert quality(Ranker().fit_frame(features, logged, groups, cut_short=ended), test) > 0.9
    assert quality(Ranker().fit_frame(features, logged, groups), test) < 0.7
    # A bound above the true times is still learned.
    logged = np.where(ended, seconds * 50, seconds)
    scores = Ranker().fit_frame(features, logged, groups, cut_short=ended).predict_frame(features)
    assert np.median(scores[ended]) < scores[~ended].min()


def test_a_candidate_with_no_store_still_gets_a_score(ranker, world):
    features, seconds, groups = world(0)
    gappy = features.drop(index=[0, 7, 199])
    scores = ranker.predict_frame(gappy, count=200)
    assert np.isfinite(scores).all()
    assert scores[8] == ranker.predict_frame(features)[8]
    assert quality(Ranker().fit_frame(gappy, seconds, groups), world(1, groups=1)) > 0.9
    assert ranker.predict_frame(features.iloc[:0]).shape == (0,)


def test_untimed_stores_are_ignored(ranker, world):
    features = world(1)[0].assign(untimed=False)
    extra = features.xs(1, level="store", drop_level=False).rename({1: 2}, level="store")
    both = pd.concat([features, extra.assign(untimed=True, executions=10**6, tile=0.0)])
    np.testing.assert_array_equal(ranker.predict_frame(both), ranker.predict_frame(features))


def test_features_are_found_by_name(ranker, world):
    features = world(1)[0]
    changed = features[features.columns[::-1]].assign(newer=np.inf)
    np.testing.assert_array_equal(ranker.predict_frame(changed), ranker.predict_frame(features))
    with pytest.raises(ModelError, match="missing: spills"):
        ranker.predict_frame(features.drop(columns="spills"))


def test_bad_training_data_is_explained(world):
    features, seconds, groups = world(0)
    for arguments, cause in [
        ((features, seconds[:5], groups), "5 times but 200 groups"),
        ((features, seconds[:5], groups[:5]), "200 candidates"),
        ((features, seconds * np.nan, groups), "nothing to learn"),
        ((features, seconds, range(200)), "nothing to learn"),
        ((features.iloc[:0], [], []), "nothing to learn"),
        ((features, ["fast"] * 200, groups), "one number a candidate"),
        ((features[["buffer"]], seconds, groups), "no numeric column"),
    ]:
        with pytest.raises(ModelError, match=cause):
            Ranker().fit_frame(*arguments)
    with pytest.raises(ModelError, match="not trained"):
        Ranker().predict_frame(features)


def test_a_saved_model_is_json_and_xgboost(ranker, world, tmp_path):
    adapted = ranker.adapt_frame(*world(2, groups=1, tile=1.0))
    adapted.save(tmp_path / "m")
    loaded = Ranker.load(tmp_path / "m")
    np.testing.assert_array_equal(loaded.predict_frame(world(1)[0]), adapted.predict_frame(world(1)[0]))
    with zipfile.ZipFile(tmp_path / "m") as archive:
        assert json.loads(archive.read("model.json"))["trained_on"]["records"] == 250
        assert xgboost.Booster(model_file=bytearray(archive.read("stage1.ubj"))).num_boosted_rounds() > 0


def test_a_version_1_model_opens():
    features = pd.DataFrame(
        {"tile": [0.1, 0.9], "spills": [0.9, 0.1], "executions": 100, "estimated_cycles": [90, 41]}
    )
    slow, fast = Ranker.load(FIXTURES / "version1.model").predict_frame(features)
    assert fast - slow > 1.5


def test_contributions_sum_to_the_score(ranker, world):
    adapted, features = ranker.adapt_frame(*world(2, tile=1.0)), world(1, each=3)[0]
    np.testing.assert_allclose(
        adapted.contributions(features).sum(axis=1), adapted.predict_frame(features), atol=1e-4
    )


def test_the_notebook_view_keeps_text_as_text(world):
    ranker = Ranker().fit_frame(*world(0, groups=1))
    ranker.trained_on["credits"] = ["<script>"]
    assert "&lt;script&gt;" in ranker._repr_html_()


def test_a_few_results_do_not_erase_a_model(ranker, world):
    before, test = ranker.predict_frame(world(1)[0]), world(1, groups=1, each=200)
    assert quality(ranker.adapt_frame(*world(2, groups=1, each=8)), test) > quality(ranker, test) - 0.02
    np.testing.assert_array_equal(ranker.predict_frame(world(1)[0]), before)


@pytest.mark.parametrize("machine", [{"spills": 1.0}, {"tile": -2.0, "spills": 1.0}])
@pytest.mark.parametrize("count", [40, 300])
def test_an_adapted_model_is_no_worse_than_the_old_or_a_fresh_one(ranker, world, machine, count):
    local, test = world(2, groups=1, each=count, **machine), world(1, groups=1, each=200, **machine)
    best = max(quality(ranker, test), quality(Ranker().fit_frame(*local), test))
    assert quality(ranker.adapt_frame(*local), test) > best - 0.03


@pytest.mark.parametrize("start", ["trained", "untrained"])
def test_a_learner_improves_as_results_arrive(ranker, world, start):
    learner = Learner(ranker if start == "trained" else Ranker())
    features, seconds, _ = world(1, groups=1, each=200, spills=2.0)
    learner.observe(features.loc[:7], [np.nan] * 8, "other")
    assert spearman(learner.score(features, 200), seconds) < 0.6
    for batch in range(8):
        learner.observe(*world(10 + batch, groups=1, each=8, spills=2.0)[:2], "kernel")
    assert spearman(learner.score(features, 200, group="kernel"), seconds) > 0.85
    assert spearman(learner.ranker().predict_frame(features), seconds) > 0.85


@pytest.mark.slow
def test_frames_need_no_tvm(tmp_path):
    code = """
import sys, costmodel, pandas as pd
frame = pd.DataFrame({"x": range(9)})
costmodel.Ranker().fit_frame(frame, range(1, 10), [0] * 9).save(sys.argv[1])
costmodel.Ranker.load(sys.argv[1]).predict_frame(frame)
sys.exit("tvm" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "m"]).returncode == 0
