import zipfile

import numpy as np
import orjson
import pandas as pd
import pyarrow.parquet as pq
import pytest

import featurize
import tuning_logs
from costmodel import Dataset, ModelError, Ranker, featurize_log
from costmodel.data import inputs
from costmodel.data.examples import Examples
from costmodel.data.matrix import Matrix
from costmodel.learning import provenance
from costmodel.learning.store_network import StoreNetwork
from costmodel.pretrained import network_training
from featurize.features import CPU_DETAIL_COLUMNS
from tircost import kernels

ZEN3 = {"kind": "llvm", "mcpu": "znver3", "num-cores": 1}


def made_up(seed, groups=150, each=8, stores=3):
    """Each store takes `exp(spills)` times its estimate, and twice as long again on the second kind of CPU."""
    rng, count = np.random.default_rng(seed), groups * each
    owners, group = np.repeat(np.arange(count), stores), np.repeat(np.arange(groups), each)
    estimate = rng.uniform(1e3, 1e4, len(owners))
    frame = pd.DataFrame({"estimated_ns": estimate, "estimated_cycles": estimate, "is_gpu": False})
    frame = frame.assign(
        spills=rng.random(len(owners)), noise=rng.random(len(owners)), cpu_kind=group[owners] % 2
    )
    seconds = np.bincount(owners, estimate * np.exp(frame.spills) * (1 + frame.cpu_kind)) * 1e-9
    names = inputs.input_names(frame)
    matrix = inputs.build(frame, owners, count, names)
    return matrix, names, seconds, group


@pytest.fixture(scope="module")
def fitted():
    matrix, names, seconds, groups = made_up(0)
    settings = network_training.Settings(members=2, widths=(16, 8), epochs=30, batch=4, noise=0.02)
    return network_training.fit(Examples.select(Matrix.of(matrix), seconds, groups), names, 0, settings)


def test_it_learns_each_stores_correction_and_each_kinds_speed(fitted):
    matrix, names, seconds, _ = made_up(1)
    estimate = matrix[:, names.index("sum.estimated_ns")] * 1e-9
    errors = np.log(estimate / seconds) - fitted.predictor.score(matrix[:, fitted.columns])
    assert np.log(estimate / seconds).std() > 0.3
    assert np.abs(errors).mean() < 0.06
    weightiest = pd.Series(fitted.predictor.gains(), np.array(names)[fitted.columns]).nlargest(3)
    assert set(weightiest.index) == {"main.spills", "second.spills", "rest.spills"}


def test_held_out_scores_come_from_single_members(fitted):
    matrix, *_ = made_up(0)
    network = fitted.predictor
    alone = [
        StoreNetwork(network.encode, [(w[[at]], b[[at]]) for w, b in network.layers], network.input_gains)
        for at in range(2)
    ]
    whose = np.array([each.score(matrix[:, fitted.columns]) == fitted.held_out for each in alone])
    assert whose.any(axis=0).all()
    assert whose.mean(axis=1) == pytest.approx(0.5, abs=0.05)


def test_contributions_blame_the_store_that_changed(fitted):
    matrix, names, *_ = made_up(1, groups=1, each=1)
    used = list(np.array(names)[fitted.columns])
    pair = np.repeat(matrix[:, fitted.columns], 2, axis=0)
    pair[:, used.index("second.spills")] = 0.1, 0.9
    scores, shares = fitted.predictor.score(pair), fitted.predictor.contributions(pair)
    assert shares.sum(axis=1) == pytest.approx(scores)
    change = np.diff(shares, axis=0)[0, used.index("second.spills")]
    assert change == pytest.approx(scores[1] - scores[0], rel=0.25)
    assert change < -0.1


def test_the_rest_is_the_stores_after_the_second():
    frame = pd.DataFrame(
        {"work": [9, 1, 1, 1, 9, 1], "estimated_cycles": [1, 8, 2, 2, 1, 1], "x": [1, 2, 1e3, 1e5, 5, 6]}
    )
    matrix = inputs.build(frame, np.array([0, 0, 0, 0, 1, 1]), 2, ["second.x", "rest.x"])
    np.testing.assert_allclose(matrix, [[2, 1e4], [6, np.nan]], rtol=1e-5)
    assert np.isnan(inputs.build(frame[4:], np.array([0, 0]), 1, ["rest.x"])).all()


def test_a_score_does_not_depend_on_the_batch():
    ranker = Ranker.pretrained(ZEN3)
    programs = [kernels.load(each) for each in ("matmul:64x64x64", "softmax:8x96", "conv2d:1x8x8x8x8")]
    together = ranker.predict(programs * 7, ZEN3)
    assert together.tolist() == [ranker.predict(each, ZEN3)[0] for each in programs] * 7


def test_the_pretrained_model_ranks_an_older_feature_file(cli, logs, tmp_path):
    log = tuning_logs.read(logs)
    ranker, features = Ranker.pretrained(ZEN3), featurize_log(log)
    older = ranker.predict_frame(features.drop(columns=list(set(CPU_DETAIL_COLUMNS) - {"cpu_kind"})))
    scores = pd.DataFrame({"older": older, "whole": ranker.predict_frame(features)}, log.records.index)
    assert 0.93 < scores.groupby(log.records.workload).corr().xs("older", level=1).whole.mean() < 1
    assert cli("features", logs, "-o", tmp_path / "whole.parquet").returncode == 0
    pq.write_table(
        pq.read_table(tmp_path / "whole.parquet").drop_columns(CPU_DETAIL_COLUMNS),
        tmp_path / "old.parquet",
    )
    assert ranker.predict_log(Dataset.read(tmp_path / "old.parquet")) == pytest.approx(older, abs=1e-4)


def test_a_users_feature_keeps_a_name_that_a_later_column_took(logs, tmp_path):
    @featurize.feature("count")
    def tile_use(tables):
        return tables.stores.executions

    log = tuning_logs.read(logs)
    data, program = Dataset.of(log, extra=[tile_use]), kernels.load("matmul:8x8x8")
    Ranker(extra=[tile_use]).fit(data).save(tmp_path / "m")
    ranker = Ranker.load(tmp_path / "m", extra=[tile_use])
    assert ranker.input_frame(featurize.extract(program, extra=[tile_use]))["main.tile_use"][0] == 8**3
    assert "tile_use" not in inputs.needed_columns(ranker._time_model.inputs)
    pretrained = Ranker.pretrained(ZEN3)
    assert pretrained.predict_log(data) == pytest.approx(pretrained.predict_log(log))


def test_a_dataset_gets_the_inputs_that_a_model_asks_for(logs):
    log, ranker = tuning_logs.read(logs), Ranker.pretrained(ZEN3)
    fewer = Dataset.of(log, [name for name in ranker.inputs if not name.startswith("rest.")])
    assert ranker.predict_log(fewer) == pytest.approx(ranker.predict_log(log))


@pytest.mark.parametrize(
    "change",
    [
        lambda facts: facts["layers"].pop(),
        lambda facts: facts["layers"][1][0].pop(),
        lambda facts: facts["kinds"].pop(),
        lambda facts: facts["scales"][4].__setitem__(0, 0),
        lambda facts: facts["layers"][0][1][0][0].__setitem__(0, None),
    ],
)
def test_a_damaged_network_is_refused(change, tmp_path):
    with (
        zipfile.ZipFile(provenance.pretrained_path(ZEN3)) as whole,
        zipfile.ZipFile(tmp_path / "m", "w") as changed,
    ):
        for name in whole.namelist():
            content = whole.read(name)
            if name == "stage1.network":
                change(facts := orjson.loads(content))
                content = orjson.dumps(facts)
            changed.writestr(name, content)
    with pytest.raises(ModelError, match="damaged"):
        Ranker.load(tmp_path / "m")
