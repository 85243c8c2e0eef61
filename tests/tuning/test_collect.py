import json
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tvm

import tircost
import tuning_logs
from costmodel import Ranker
from tircost import kernels
from tircost.measure import cold_weights
from tircost.space.rules.stock import Stock
from tircost.tuning import corpus
from tuning_logs.store.log import GROUP


@pytest.fixture
def no_builds(monkeypatch, fixed):
    monkeypatch.setattr(corpus, "open_measurer", lambda *_: fixed()["measurer"])


@pytest.mark.usefixtures("no_builds")
def test_it_mixes_origins_and_cores_and_goes_on_where_it_stopped(tmp_path):
    options = {"specs": ["matmul:8x16x8", "reduce:64x64"], "cores": [1, 4], "show": False}
    options["target"] = "znver3"  # The number of the rule's guesses depends on it.
    tircost.collect(tmp_path, candidates=4, near_best=0, **options)
    before = (tmp_path / "database_tuning_record.json").read_bytes()
    summary = tircost.collect(tmp_path, candidates=12, **options)
    assert (summary.kernels, summary.records, summary.new_records) == (2, 24, 16)
    assert (tmp_path / "database_tuning_record.json").read_bytes().startswith(before)
    log = tuning_logs.read(tmp_path)
    assert pd.DataFrame(log.notes()).origin.value_counts().to_dict() == {
        "guess": 9,
        "random": 9,
        "near-best": 6,
    }
    assert {json.loads(text)["num-cores"] for text in log.records.target} == {1, 4}
    assert len({schedule.mod.script() for schedule in log.schedules()}) == 24
    assert tircost.collect(tmp_path, candidates=12, **options).new_records == 0


@pytest.mark.usefixtures("no_builds")
def test_guided_candidates_are_the_models_favourites_and_leave_the_rest_to_be_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tircost.backends.cpu.CpuBackend.rules", lambda _: [Stock()]
    )  # Its small spaces are soon used up.
    options = {"specs": ["matmul:32x64x32", "reduce:8x16"], "cores": [1], "show": False}
    tircost.collect(tmp_path / "guided", candidates=16, guided=0.25, **options)
    log = tuning_logs.read(tmp_path / "guided")
    rows = pd.DataFrame(log.notes()).assign(score=Ranker.pretrained(log.records.target[0]).predict_log(log))
    scores = rows[rows.kernel == "matmul:32x64x32"].groupby("origin").score
    assert scores.size().to_dict() == {"guided": 4, "near-best": 4, "random": 8}
    assert scores.min()["guided"] > scores.median()["random"]
    assert tircost.collect(tmp_path / "plain", candidates=16, **options).records == len(log)
    with pytest.raises(tircost.TircostError, match="the guided one at most the rest"):
        tircost.collect(tmp_path / "bad", guided=0.8, **options)


@pytest.mark.usefixtures("no_builds")
def test_kernels_come_from_the_seeded_generator(tmp_path):
    tircost.collect(tmp_path, kernel_count=2, candidates=1, seed=7, show=False)
    stream = kernels.generate(7)
    assert [each["kernel"] for each in tuning_logs.read(tmp_path).notes()] == [next(stream), next(stream)]


def test_a_model_stands_for_its_kernels(cli, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["": 17]>
    g (float[n, 32] x, float[32, 16] w) => (float[n, 16] y) { y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    options = [
        "-o",
        tmp_path / "log",
        "--candidates",
        2,
        "--cores",
        1,
        "--bind",
        "n=6",
        "--build-timeout",
        60,
    ]
    assert cli("collect", tmp_path / "m.onnx", *options).returncode == 0
    log = tuning_logs.read(tmp_path / "log")
    assert [(each["kernel"], each["variant"]) for each in log.notes()] == [
        ("m.onnx:matmul1", "int32-indices")
    ] * 2
    assert "6x32" in log.records.name[0]


def test_the_command_measures_on_several_threads(cli, tmp_path):
    patient = ["--build-timeout", 60, "--run-timeout", 60]
    done = cli("collect", "reduce:8x16", "-o", tmp_path, "--candidates", 2, "--cores", 2, *patient, "--json")
    assert json.loads(done.stdout)["records"] == 2
    records = tuning_logs.read(tmp_path).records
    assert not records.failed.any()
    assert set(records.device) == {json.loads(done.stdout)["device"]}
    assert cli("collect", "-o", tmp_path, "--cores", "many").returncode == 2


def test_cold_weights_are_timed_for_a_kernel_that_has_some(tmp_path):
    specs = ["matmul:1x128x128,weights=constant", "matmul:1x128x128"]
    options = {"specs": specs, "candidates": 1, "cores": [1], "cold_weights": True, "show": False}
    settings = replace(corpus.SETTINGS, build_timeout=30)
    tircost.collect(tmp_path, settings=settings, **options)
    with_weights, without = tuning_logs.read(tmp_path).notes()
    assert with_weights["cold_ratio"] > 0 and "cold_ratio" not in without
    with pytest.raises(tircost.TircostError, match="only on this machine's CPU"):
        tircost.collect(tmp_path, "a100", settings=settings, **options)


def test_each_cold_call_reads_other_memory_and_keeps_its_other_arguments():
    data, weight = (tvm.runtime.tensor(np.ones((64, 100), "float32")) for _ in range(2))
    calls = []
    cold_weights.cold_run(lambda *given: calls.append(given), [data, weight], [1], time.perf_counter)(3)
    assert all(given[0] is data and tuple(given[1].shape) == (64, 100) for given in calls)
    addresses = np.sort([given[1].data_ptr() for given in calls])
    assert np.diff(addresses).min() >= 64 * 100 * 4 and not (addresses % 64).any()


def test_drift_follows_the_leader_where_there_was_one_and_else_the_probe():
    records = pd.DataFrame({name: [*"aaabbb"] for name in GROUP})
    notes = [{"probe": 9.0, "drift": 4.0}, {"probe": 1.0, "drift": 2.0}, {"drift": 2.0}]
    notes += [{"probe": each} for each in (1.0, 1.0, 2.0)]
    found = corpus.drift(SimpleNamespace(records=records, notes=lambda: notes))
    assert found.tolist() == pytest.approx([0.5, 0.5, 0.5, 1, 1, 2**corpus.SENSITIVITY])


@pytest.mark.usefixtures("no_builds")
def test_at_a_lower_precision_it_measures_that_kernel_s_variants(tmp_path):
    options = {"specs": ["matmul:8x32x32"], "candidates": 1, "cores": [1], "show": False}
    tircost.collect(tmp_path, "znver5", precision="bfloat16", **options)
    assert "bfloat16-pairs" in {each.get("variant") for each in tuning_logs.read(tmp_path).notes()}


def test_with_stock_it_measures_only_metaschedule_s_candidates_of_the_kernel_itself(tmp_path):
    tircost.collect(tmp_path, specs=["softmax:8x32"], candidates=2, cores=[1], stock=True, show=False)
    notes = tuning_logs.read(tmp_path).notes()
    assert [(each["rule"], each.get("variant")) for each in notes] == [("stock", None)] * 2
