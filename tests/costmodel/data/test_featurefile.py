from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xgboost

import tuning_logs
from costmodel import Dataset, ModelError, Ranker
from costmodel.data import extraction, featurefile, matrix, replayers


@pytest.fixture
def parquet(cli, logs, tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "_BATCH_RECORDS", 10)
    monkeypatch.setattr(featurefile, "_GROUP_ROWS", 1)
    assert cli("features", logs, "--device", "zen", "-o", tmp_path / "f.parquet").returncode == 0
    return tmp_path / "f.parquet"


def test_the_file_is_streamed_and_has_each_records_facts(parquet, logs):
    assert pq.read_metadata(parquet).num_row_groups == 5
    columns = ["workload", "target", "device", "seconds", "line"]
    found = pd.read_parquet(parquet).groupby("candidate")[columns].first()
    pd.testing.assert_frame_equal(
        found, tuning_logs.read(logs, device="zen").records[columns], check_names=False
    )


def test_training_from_the_file_replays_nothing_and_gives_the_same_model(cli, parquet, logs, monkeypatch):
    assert cli("train", logs, "--device", "zen", "-o", parquet.with_name("a")).returncode == 0
    monkeypatch.delattr(replayers.LocalReplayers, "submit")
    monkeypatch.setattr(featurefile, "_GROUP_ROWS", 7)  # Reads then end inside records.
    assert cli("train", parquet, "--no-cache", "-o", parquet.with_name("b")).returncode == 0
    assert parquet.with_name("a").read_bytes() == parquet.with_name("b").read_bytes()


@pytest.mark.slow
def test_inputs_beyond_the_memory_limit_train_through_external_memory(parquet, monkeypatch):
    monkeypatch.setattr(matrix, "_BLOCK_BYTES", 50_000)
    made, external = [], xgboost.ExtMemQuantileDMatrix
    monkeypatch.setattr(xgboost, "ExtMemQuantileDMatrix", lambda *a, **k: made.append(1) or external(*a, **k))
    held, spilled = Dataset.read(parquet), Dataset.read(parquet, max_bytes=60_000)
    np.testing.assert_array_equal(*(np.concatenate(list(data.matrix)) for data in (held, spilled)))
    scores = [Ranker().fit(data).predict_log(data) for data in (held, spilled)]
    assert made == [1]
    assert np.corrcoef(*scores)[0, 1] > 0.98


def test_a_filtered_copy_is_read(parquet):
    table = pd.read_parquet(parquet)
    table[table.candidate % 2 == 0].to_parquet(parquet)
    assert len(Dataset.read(parquet, parquet)) == 48


@pytest.mark.slow
def test_a_reordered_or_joined_copy_holds_the_same_records(parquet):
    table, whole = pd.read_parquet(parquet), Dataset.read(parquet)
    shuffled = table.sample(frac=1, random_state=0)
    for copy in (shuffled, shuffled.reset_index(), table.sort_values(["store", "candidate"])):
        copy.to_parquet(parquet)
        data = Dataset.read(parquet)
        assert data.inputs == whole.inputs
        assert data.records.seconds.equals(whole.records.seconds)
        np.testing.assert_array_equal(*(np.concatenate(list(each.matrix)) for each in (data, whole)))
    pd.concat([table, table.assign(source="other"), table]).to_parquet(parquet)
    assert len(Dataset.read(parquet)) == 3 * len(whole)
    table[table.store > 0].to_parquet(parquet)
    with pytest.warns(UserWarning, match="lack some of their rows"):
        Dataset.read(parquet)


def test_a_version_1_file_opens():
    data = Dataset.read(Path(__file__).parents[1] / "fixtures" / "version1.parquet")
    assert (len(data), data.format, data.credits) == (6, "metaschedule", ["tircost"])
    assert np.isfinite(Ranker().fit(data).predict_log(data)).all()


def test_a_bad_file_is_explained(parquet):
    whole, table = parquet.read_bytes(), pq.read_table(parquet)
    for damaged in (whole[:-100], whole[:30] + bytes(300) + whole[330:]):
        parquet.write_bytes(damaged)
        with pytest.raises(ModelError, match="damaged"):
            Dataset.read(parquet)
    pq.write_table(table.replace_schema_metadata({"tircost": '{"version": 2}'}), parquet)
    with pytest.raises(ModelError, match="version 2"):
        Dataset.read(parquet)
    pq.write_table(table.drop_columns("seconds"), parquet)
    with pytest.raises(ModelError, match="no column seconds"):
        Dataset.read(parquet)
