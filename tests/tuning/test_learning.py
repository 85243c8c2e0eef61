"""`tircost calibrate --learn`."""

import json

import pytest

import tuning_logs
from costmodel import Ranker
from costmodel.learning import local_model
from tircost import kernels
from tircost.tuning import corpus, learning
from tuning_logs.corpora.splits import is_held_out

ZEN = {"kind": "llvm", "mcpu": "znver3", "num-cores": 1}


@pytest.fixture(autouse=True)
def nothing_learned(tmp_path, monkeypatch):
    monkeypatch.setattr(local_model, "cache_dir", lambda: tmp_path)
    monkeypatch.delenv(local_model.SWITCH, raising=False)


@pytest.fixture(scope="module")
def measured():
    """Eight records of each of four kernels that are held out, and of four that are not."""
    log = tuning_logs.corpus("cpu-test")
    valid = log.records[~log.records.failed & ~log.records.cut_short]
    names = valid.kernel.drop_duplicates()
    chosen = names.groupby(is_held_out(names)).head(4)
    return log.subset(valid[valid.kernel.isin(chosen)].groupby("kernel").head(8))


@pytest.fixture(scope="module")
def backwards(measured):
    """A model that learned the opposite order, and times that are far too long."""
    return Ranker().fit(with_seconds(measured, 1e-4 / measured.records.seconds))


def with_seconds(log, seconds):
    changed = log.subset(None)
    changed.records = log.records.assign(seconds=seconds)
    return changed


def test_a_better_model_is_used_and_announced_unless_it_is_switched_off(
    measured, backwards, monkeypatch, capfd
):
    shipped = Ranker.pretrained(ZEN).trained_on
    found = learning.adapt(measured, ZEN, base=backwards, show=False)
    assert found.kept.spearman > found.shipped.spearman
    assert found.kept.seconds_error < found.shipped.seconds_error / 2
    assert Ranker.pretrained(ZEN).trained_on == Ranker.load(found.model).trained_on != shipped
    assert f"{found.model}. Set TIRCOST_LEARNED=0" in capfd.readouterr().err
    assert Ranker.pretrained(ZEN | {"mcpu": "skylake"}).trained_on == shipped
    assert Ranker.pretrained(ZEN, learned=False).trained_on == shipped
    monkeypatch.setenv("TIRCOST_LEARNED", "0")
    assert Ranker.pretrained(ZEN).trained_on == shipped


def test_a_model_that_is_worse_on_the_held_out_kernels_is_not_kept(measured, backwards):
    seconds = measured.records.seconds
    misleading = with_seconds(measured, seconds.where(is_held_out(measured.records.kernel), 1e-4 / seconds))
    backwards.save(local_model.path_of(ZEN))  # As if from an earlier run.
    found = learning.adapt(misleading, ZEN, base=Ranker().fit(measured), show=False)
    assert (found.kept, found.model) == (found.shipped, None)
    assert not local_model.path_of(ZEN).exists()


def test_a_damaged_model_gives_way_to_the_one_that_ships():
    local_model.folder_of(ZEN).mkdir(parents=True)
    local_model.path_of(ZEN).write_text("torn")
    with pytest.warns(UserWarning, match="--learn 0"):
        assert Ranker.pretrained(ZEN).trained_on["records"] > 10_000


def test_the_command_stops_and_goes_on_with_other_kernels(cli, fixed, monkeypatch):
    def open_measurer(target, settings, stop, *_):
        def interrupt(count, measurement):
            stop.interrupted |= count == 2 and not stopped
            return measurement

        return fixed(outcome=interrupt)["measurer"]

    monkeypatch.setattr(corpus, "open_measurer", open_measurer)
    monkeypatch.setattr(learning, "CANDIDATES", 2)
    monkeypatch.setattr(learning, "_specs", lambda: iter(["matmul:8x16x8", "reduce:8x16"]))
    stopped = None
    stopped = cli("calibrate", "--learn", 600, "--cores", 1, "--json")
    assert (stopped.returncode, json.loads(stopped.stdout)["records"]) == (130, 2)
    resumed = cli("calibrate", "--learn", 600, "--cores", 1, "--json")
    found = json.loads(resumed.stdout)
    assert (resumed.returncode, found["records"], found["new_records"], found["model"]) == (0, 4, 2, None)
    assert "too few kernels" in resumed.stderr
    assert cli("calibrate", "--learn", "nan").returncode == 2


def test_its_kernels_load_and_some_have_constant_weights():
    specs = [spec for spec, _ in zip(learning._specs(), range(12), strict=False)]
    constant = [kernels.load(spec) for spec in specs if "weights=constant" in spec]
    assert constant and all("layout_free_buffers" in each["main"].attrs for each in constant)


def test_the_last_fifth_of_the_time_is_for_stock_s_schedules(monkeypatch):
    phases = []

    def collect(folder, target, *, stock, time_limit, **_):
        phases.append((stock, time_limit))
        return corpus.Collected("none", stopped_by="time limit")

    monkeypatch.setattr(corpus, "collect", collect)
    learning.learn(10, 1, show=False)
    assert phases == [(False, 8), (True, 10)]
