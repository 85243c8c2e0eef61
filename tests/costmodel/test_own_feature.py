"""A user's feature, from a log to a saved model, an explanation and the tuner."""

import zipfile

import numpy as np
import pytest
from sklearn.base import clone
from tvm.s_tir import meta_schedule as ms

import costmodel
import featurize
import tircost
import tuning_logs
from costmodel import Dataset, ModelError, Ranker
from costmodel.data import replayers

QUICK = {"n_estimators": 10, "colsample_bytree": 1, "colsample_bynode": 1}


def defined(factor, calls=None):
    @featurize.feature(unit="count")
    def mine(tables):
        """Secret sauce."""
        if calls is not None:
            calls.append(len(tables.stores))
        return factor * tables.accesses.lines.groupby(["candidate", "store"]).sum()

    return mine


def column(data, name="main.mine"):
    return data.arrays().inputs[:, data.inputs.index(name)]


def test_a_new_or_changed_feature_replays_nothing_and_is_never_stale(logs, monkeypatch):
    log = tuning_logs.read(logs)
    plain = Dataset.of(log)
    monkeypatch.delattr(replayers.LocalReplayers, "submit")
    first, second = (Dataset.of(log, extra=[defined(factor)]) for factor in (1, 2))
    assert column(first).all() and (column(second) == 2 * column(first)).all()
    odd = np.arange(len(log)) % 2 == 1
    for source in (plain, first):
        redone = Dataset.of(source.subset(odd), extra=second.extra)
        assert redone.inputs == second.inputs
        np.testing.assert_array_equal(redone.arrays().inputs, second.arrays().inputs[odd])
    assert Ranker(params=QUICK).fit(first).inputs == plain.inputs


@pytest.mark.slow
def test_a_saved_model_holds_the_name_and_asks_for_the_code(logs, tmp_path):
    log, mine = tuning_logs.read(logs / "matmul_256"), defined(1)
    ranker = clone(Ranker(extra=[mine], params=QUICK)).fit(log).adapt(log)
    ranker.save(path := tmp_path / "m")
    content = zipfile.ZipFile(path).read("model.json")
    assert b"mine" in content and b"sauce" not in content and b"lines.groupby" not in content
    with pytest.raises(ModelError, match=r"own feature mine.*extra=\[mine\]"):
        Ranker.load(path)
    loaded = Ranker.load(path, extra=[defined(1)])
    scores = loaded.predict(log.schedules(), log.records.target[0])
    np.testing.assert_array_equal(scores, ranker.predict_log(Dataset.of(log)))
    table = costmodel.explain(log, "best", ranker=loaded).contributions
    assert table.meaning["main.mine"].startswith("Secret sauce") and table.value["main.mine"] > 0
    assert table.baseline_value["main.mine"] > 0


def test_folds_learn_from_the_feature(logs):
    log = tuning_logs.read(logs)
    # Times that only the feature can tell.
    luck = lambda stores: np.sin(1e3 * stores.estimated_cycles.groupby("candidate").transform("sum"))  # noqa: E731

    @featurize.feature(unit="ratio")
    def oracle(tables):
        return luck(tables.stores)

    log.records["seconds"] = np.exp(luck(costmodel.featurize_log(log)).groupby("candidate").first())
    without, with_it = (
        costmodel.evaluate(Ranker(extra=extra, params=QUICK | {"eta": 0.5}), log) for extra in ([], [oracle])
    )
    assert with_it.spearman.mean() > 0.8 > 0.4 > without.spearman.mean()


def test_sources_without_tir_and_frames_without_the_column_are_refused(logs, cli, tmp_path):
    cli("features", logs / "matmul_256", "-o", tmp_path / "f.parquet")
    ranker, log = Ranker(extra=[defined(1)]), tuning_logs.read(logs / "matmul_256")
    with pytest.raises(ModelError, match="mine needs TIR"):
        ranker.fit(Dataset.read(tmp_path / "f.parquet"))
    with pytest.raises(ModelError, match="no column mine"):
        ranker.fit_frame(costmodel.featurize_log(log), log.records.seconds, log.records.workload)


@pytest.mark.parametrize("trained", [True, False])
def test_the_tuner_and_the_plugin_compute_it(logs, fixed, target, tmp_path, trained):
    log, calls = tuning_logs.read(logs / "matmul_256"), []
    ranker = Ranker(extra=[defined(1, calls)], params=QUICK)
    ranker = ranker.fit(log) if trained else ranker
    calls.clear()
    result = tircost.tune("matmul:16x16x16", target, work_dir=tmp_path, trials=10, model=ranker, **fixed())
    assert result.trials == 10 and calls
    calls.clear()
    tuning_logs.intrinsics.load()  # A context would import them, which is slow.
    context = ms.TuneContext(mod=result.schedule.mod, target=target, num_threads=1)
    plugin = costmodel.CostModel(ranker)
    assert plugin.predict(context, [ms.MeasureCandidate(result.schedule, [])]) > 0 and calls
