"""`tircost tune` for a GPU of this machine, from the target to the winner, with a stand-in for the device."""

import json
from pathlib import Path

import pytest

import tircost
import tuning_logs
from _tircost_base import workers
from tircost import TircostError, kernels, targets
from tircost.measure import LocalMeasurer, MeasureContext
from tircost.search.strategy import Effort

KERNEL = "matmul:16x16x16"
QUICK = {"effort": Effort(first=6, generations=0), "show": False}


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    fault = tmp_path_factory.mktemp("gpu") / "fault"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).with_name("stand_in"))
        patch.setenv("STAND_IN_FAULT", str(fault))
        patch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
        patch.setattr(workers, "_fork_server", None)
        server = workers.warm_up()
        import stand_in_gpu

        stand_in_gpu.install(patch.setattr)
        yield fault
        server.disown()


@pytest.fixture(autouse=True)
def fault(gpu):
    gpu.write_text("")
    return gpu.write_text


@pytest.mark.slow
def test_the_command_asks_the_gpu_and_checks_its_winner_there(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tircost.tuning.tuner.Effort", lambda: QUICK["effort"])
    done = cli("tune", KERNEL, "--target", "cuda", "--trials", 3, "--work-dir", tmp_path, "--json")
    facts, log = json.loads(done.stdout), tuning_logs.read(tmp_path)
    target = json.loads(facts["target"])
    assert (target["arch"], target["max_threads_per_block"], target["max_shared_memory_per_block"]) == (
        "sm_86",
        256,
        8192,
    )
    assert (facts["check"], facts["failures"]) == ("matches the unscheduled kernel's", {})
    assert facts["seconds"] == pytest.approx(log.records.seconds.min())
    assert list(log.records.device) == ["Stand-in (with launches)"] * 3
    assert not log.records.cut_short.any()
    assert "threadIdx.x" in Path(facts["schedule"]).read_text()


@pytest.mark.parametrize(("tag", "words"), [("a100", "is sm_86, not sm_80"), ("rtx 3070", "of only 256")])
def test_a_target_for_another_card_is_refused(tag, words, tmp_path):
    with pytest.raises(TircostError, match=words):
        tircost.tune(KERNEL, tag, work_dir=tmp_path, trials=1, **QUICK)


@pytest.mark.slow
def test_a_candidate_that_nvcc_refuses_fails_with_nvcc_s_error(fault, tmp_path):
    fault("nvcc refuses")
    with pytest.raises(TircostError, match="all 2 candidates failed"):
        tircost.tune(KERNEL, "cuda", work_dir=tmp_path, trials=2, **QUICK)
    assert set(tuning_logs.read(tmp_path).records.cause) == {
        'build error: error: identifier "x" is undefined'
    }


def test_with_no_compiler_it_stops_and_blames_nothing(fault, tmp_path):
    fault("no compiler")
    with pytest.raises(TircostError, match=r"cannot be built or run at all.*nvcc"):
        tircost.tune(KERNEL, "cuda", work_dir=tmp_path, trials=2, **QUICK)
    assert not (tmp_path / "database_tuning_record.json").read_text()


def test_a_device_that_is_lost_between_candidates_is_not_their_failure(fault):
    target = targets.resolve("cuda")
    mod = kernels.load("scatter_nd:8x4x2", target=target)
    measurer, subject = LocalMeasurer(target, workers=1), MeasureContext(mod, target)
    assert [each.failure for _, each in measurer.measure(subject, [mod])] == [None]
    fault("lost")
    subject.best = float("inf")
    with pytest.raises(TircostError, match="unspecified launch failure"):
        list(measurer.measure(subject, [mod]))
