import json
import os

import numpy as np
import pandas as pd
import pytest

import costmodel
import featurize
import tuning_logs
from costmodel import Dataset, ModelError, Ranker
from costmodel.data import extraction, replayers


@pytest.fixture
def cache(tmp_path, monkeypatch):
    for module in ("costmodel.data.cache", "_tircost_base.cache_folder"):
        monkeypatch.setattr(f"{module}.cache_dir", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "features"


@pytest.fixture
def replayed(monkeypatch):
    """The sizes of the chunks that were replayed, which happens in this process, for speed."""
    sizes = []
    monkeypatch.setattr(
        replayers.Replayer,
        "extract",
        lambda _, chunk: sizes.append(len(chunk)) or replayers._in_worker(chunk),
    )
    return sizes


def test_workers_give_what_extract_gives_in_the_order_asked(logs, monkeypatch):
    monkeypatch.setattr(extraction, "_BATCH_RECORDS", 7)
    log = tuning_logs.read(logs)
    records = log.records.sample(18, random_state=0)
    expected = featurize.extract(list(log.schedules(records)), records.target.iloc[0])
    pd.testing.assert_frame_equal(costmodel.featurize_log(log, records, cache=False, workers=2), expected)


def test_the_cache_goes_by_content_and_walker(tmp_path, copy_log, cache, replayed, monkeypatch):
    first = costmodel.featurize_log(tuning_logs.read(copy_log(tmp_path / "a", records=6)))
    longer = tuning_logs.read(copy_log(tmp_path / "b", records=8))
    pd.testing.assert_frame_equal(costmodel.featurize_log(longer).loc[:5], first)
    again = costmodel.featurize_log(longer, longer.records.iloc[[5, 5, 0]])
    pd.testing.assert_frame_equal(again.loc[1], first.loc[5])
    assert replayed == [6, 2]
    costmodel.featurize_log(longer, cache=False)
    monkeypatch.setattr(featurize, "VERSION", featurize.VERSION + 1)
    costmodel.featurize_log(longer)
    assert replayed == [6, 2, 8]
    monkeypatch.setattr("costmodel.data.cache.walker_build", lambda: "another")
    costmodel.featurize_log(longer)
    assert replayed == [6, 2, 8, 8]


def test_a_damaged_or_unwritable_cache_costs_only_time(tmp_path, copy_log, cache, replayed, monkeypatch):
    log = tuning_logs.read(copy_log(tmp_path / "a", records=3))
    expected = costmodel.featurize_log(log)
    (part,) = cache.rglob("*.parquet")
    whole = part.read_bytes()
    for damaged in (whole[:100], whole[:40] + bytes(400) + whole[440:]):
        part.write_bytes(damaged)
        pd.testing.assert_frame_equal(costmodel.featurize_log(log), expected)
    monkeypatch.setattr("costmodel.data.cache.cache_dir", lambda: part)
    pd.testing.assert_frame_equal(costmodel.featurize_log(log), expected)


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, copy_log, cache, replayed, monkeypatch):
    log = tuning_logs.read(copy_log(tmp_path / "a", records=3))
    for row in (0, 1):
        costmodel.featurize_log(log, log.records.iloc[[row]])
    for part in cache.rglob("*.parquet"):
        os.utime(part, (1, 1))
    monkeypatch.setenv("TIRCOST_CACHE_MB", str(2.5 * part.stat().st_size / 2**20))
    for row in (0, 2, 0, 2):
        costmodel.featurize_log(log, log.records.iloc[[row]])
    assert len(replayed) == 3
    assert len(list(cache.rglob("*.parquet"))) == 2


def crash_on_row_2(chunk):
    if 2 in chunk.rows:
        os.abort()
    return replayers._in_worker(chunk)


@pytest.mark.slow
def test_a_crash_or_a_bad_trace_costs_one_record(tmp_path, copy_log, model, monkeypatch):
    path = copy_log(tmp_path / "a", records=5) / "database_tuning_record.json"
    lines = path.read_text().splitlines()
    lines[4] = lines[4].replace('"Split"', '"Splat"')
    path.write_text("\n".join(lines))
    crash_on_row_2.__module__ = "tests.costmodel.data.test_logs"
    monkeypatch.setattr(replayers, "_in_worker", crash_on_row_2)
    log = tuning_logs.read(path)
    data = Dataset.of(log, cache=False)
    assert np.isnan(Ranker.load(model).predict_log(data)).tolist() == [False, False, True, False, True]
    assert log.problems.line.tolist() == [3, 5]
    assert "crashed" in log.problems.reason[0]


def test_a_model_knows_what_it_was_trained_on(logs, model):
    ranker, log = Ranker.load(model), tuning_logs.read(logs)
    table = costmodel.evaluate(ranker, log)
    assert table.in_training.tolist() == [True, True, False]
    assert (table.spearman[:2] > 0.8).all()
    assert json.loads(ranker.trained_on["targets"][0])["mcpu"] == "znver3"
    assert ranker.trained_on["records"] == 32
    schedules, target = list(log.schedules(log.records[:3])), log.records.target[0]
    np.testing.assert_array_equal(ranker.predict(iter(schedules), target), ranker.predict_log(log)[:3])
    assert (
        ranker.predict(schedules[0].mod, target).shape == ranker.predict(schedules[0], target).shape == (1,)
    )
    assert ranker.predict(schedules[0].mod["main"], target).shape == (1,)
    assert ranker.predict([], target).shape == (0,)


def test_folds_never_split_a_workload_even_across_devices(logs, monkeypatch):
    log, seen, fit = tuning_logs.read(logs), [], Ranker._fit_scores
    log.records["device"] = np.resize(["a", "b"], len(log))
    monkeypatch.setattr(
        Ranker,
        "_fit_scores",
        lambda self, data, _: seen.append(data.records.workload.tolist()) or fit(self, data),
    )
    table = costmodel.evaluate(Ranker(), log)
    assert [(len(each), len(set(each))) for each in seen] == [(32, 2)] * 3
    assert table.records.tolist() == [8] * 6
    with pytest.raises(ModelError, match="3 workloads"):
        costmodel.evaluate(Ranker(), log, folds=4)


def test_only_a_candidates_own_failure_is_learned(logs):
    log = tuning_logs.read(logs)
    log.records.loc[:4, ["seconds", "failed"]] = np.nan, True
    log.records.loc[:1, "blameless"] = True
    examples = Dataset.of(log).examples()
    assert (len(examples), np.isnan(examples.seconds).sum()) == (46, 3)


def test_a_replaying_process_is_replaced_in_time_and_gives_the_same_features(logs, monkeypatch):
    monkeypatch.setattr(replayers, "_RECORDS_PER_PROCESS", 4)
    chunk, replayer, seen = next(tuning_logs.read(logs).chunks(size=2)), replayers.Replayer(), []
    for _ in range(3):
        seen.append((replayer.extract(chunk).parts[0].features(), replayer._worker.pid))
    replayer.close()
    assert seen[0][1] == seen[1][1] != seen[2][1]
    assert seen[0][0].equals(seen[2][0])


def test_a_mask_in_another_order_picks_the_same_records(logs):
    data = Dataset.read(logs)
    fast = data.records.seconds.sort_values() < data.records.seconds.median()
    assert data.subset(fast).records.seconds.max() < data.records.seconds.median()


@pytest.mark.parametrize("column", ["device", "target"])
def test_times_from_two_machines_are_not_compared(logs, column):
    data = Dataset.read(logs / "matmul_256")
    data.records[column] = ["a", "b"] * 8
    assert data.examples().groups.tolist() == [0, 1] * 8
