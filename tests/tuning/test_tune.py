import json
import math
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tvm
from tvm.s_tir import meta_schedule as ms

import costmodel
import tircost
import tuning_logs
from tircost import TircostError, kernels
from tircost.measure import Failure, FailureKind, Measurement
from tircost.tuning.journal import Journal

KERNEL = "matmul:16x24x32"
RECORDS = "database_tuning_record.json"


def lines(folder):
    return (folder / RECORDS).read_bytes().splitlines()


def test_a_seed_fixes_the_search(tmp_path, target, fixed):
    runs = []
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        tircost.tune(KERNEL, target, work_dir=tmp_path / name, trials=14, seed=seed, **fixed())
        runs.append(lines(tmp_path / name))
    assert runs[0] == runs[1] != runs[2]


def test_it_goes_on_after_a_torn_line_and_logs_nothing_twice(tmp_path, target, fixed, monkeypatch):
    def every_third_fails(count, measurement):
        return measurement if count % 3 else Measurement(failure=Failure(FailureKind.RUN_CRASH, "SIGSEGV"))

    tircost.tune(KERNEL, target, work_dir=tmp_path, trials=12, **fixed(outcome=every_third_fails))
    before = lines(tmp_path)
    (tmp_path / RECORDS).write_bytes(b"\n".join(before)[:-40])
    observed, observe = [], costmodel.Learner.observe

    def spy(self, features, seconds, *rest, **named):
        observed.append(len(seconds))
        observe(self, features, seconds, *rest, **named)

    monkeypatch.setattr(costmodel.Learner, "observe", spy)
    result = tircost.tune(KERNEL, target, work_dir=tmp_path, trials=20, **fixed())
    assert lines(tmp_path)[:11] == before[:11]
    assert observed[0] == 11
    assert result.trials == len(result.log) == 20
    assert result.failures == {"run crash: SIGSEGV": 3}
    assert len({schedule.mod.script() for schedule in result.log.schedules()}) == 20

    again = fixed()
    assert tircost.tune(KERNEL, target, work_dir=tmp_path, trials=20, **again).seconds == result.seconds
    assert not again["measurer"].seen


def test_a_work_directory_of_version_1_is_continued(tmp_path, fixed):
    shutil.copytree(Path(__file__).parent / "work-dir-1", tmp_path, dirs_exist_ok=True)
    options = fixed(scale=100)
    result = tircost.tune("matmul:4x4x4", "llvm", cores=1, work_dir=tmp_path, trials=3, **options)
    assert len(options["measurer"].seen) == 1
    assert result.seconds == pytest.approx(result.log.records.seconds[:2].min())


def test_stock_opens_the_directory_and_finds_our_winner(tmp_path, target, fixed):
    result = tircost.tune(KERNEL, target, work_dir=tmp_path, trials=10, **fixed())
    theirs = ms.database.JSONDatabase(work_dir=str(tmp_path)).query_schedule(
        kernels.load(KERNEL), target, "main"
    )
    assert theirs.mod.script() == result.schedule.mod.script()
    assert result.seconds == pytest.approx(result.log.records.seconds.min())


def test_it_ends_when_the_space_or_the_progress_does(tmp_path, target, fixed):
    small = tircost.tune("elementwise:4x8,then=relu", target, work_dir=tmp_path, trials=99, **fixed())
    assert (small.stopped_by, small.trials <= 4) == ("space exhausted", True)
    flat = fixed(outcome=lambda *_: Measurement([1.0]))
    stalled = tircost.tune(KERNEL, target, work_dir=tmp_path, trials=99, patience=6, **flat)
    assert (stalled.stopped_by, stalled.trials) == ("no progress", 12)


def test_ctrl_c_keeps_the_best_so_far(tmp_path, target, fixed):
    def interrupting(count, measurement):
        if count == 6:
            os.kill(os.getpid(), signal.SIGINT)
        return measurement

    handler = signal.getsignal(signal.SIGINT)
    result = tircost.tune(KERNEL, target, work_dir=tmp_path, trials=99, **fixed(outcome=interrupting))
    assert (result.stopped_by, result.trials, len(lines(tmp_path))) == ("interrupted", 6, 6)
    assert signal.getsignal(signal.SIGINT) is handler


def test_the_time_limit_counts_from_the_start_and_lifts_the_limit_on_trials(tmp_path, target, fixed):
    result = tircost.tune(
        KERNEL, target, work_dir=tmp_path, time_limit=5, started=time.monotonic() - 5, **fixed()
    )
    assert (result.stopped_by, result.trials) == ("time limit", 0)
    assert result.schedule is not None


def test_zero_trials_give_a_right_schedule_with_no_measurement(tmp_path, target, fixed):
    result = tircost.tune(KERNEL, target, work_dir=tmp_path, trials=0, effort=fixed()["effort"])
    assert math.isnan(result.seconds)
    assert lines(tmp_path) == []
    a, b, c = kernels.make_arrays(kernels.input_plan(result.schedule.mod))
    tensors = [tvm.runtime.tensor(each) for each in (a, b, c)]
    result.build()(*tensors)
    np.testing.assert_allclose(tensors[2].numpy(), a @ b, atol=1e-4)


def test_the_budget_goes_to_the_task_with_most_to_gain(tmp_path, target, fixed):
    specs = {"matmul:8x8x8": 1, "matmul:16x16x16": 500, "matmul:32x32x32": 1}
    tasks = [tircost.Task(spec, kernels.load(spec), weight) for spec, weight in specs.items()]
    tasks.append(tircost.Task("open", kernels.load("pad_layout:nxm")))
    light, frequent, large, symbolic = tircost.tune_tasks(
        tasks, target, work_dir=tmp_path, trials=36, **fixed()
    )
    assert light.trials == 1 and large.trials >= 1
    assert frequent.trials == 35 - large.trials >= 28
    assert symbolic.schedule is None
    assert "symbolic" in symbolic.reason


@pytest.mark.slow
def test_with_no_valid_candidate_it_says_why(tmp_path, target, fixed):
    failing = fixed(
        outcome=lambda *_: Measurement(failure=Failure(FailureKind.BUILD_ERROR, "no such intrinsic"))
    )
    with pytest.raises(TircostError, match=r"all \d+ candidates failed.*no such intrinsic"):
        tircost.tune(KERNEL, target, work_dir=tmp_path / "a", time_limit=600, **failing)
    external = tvm.script.from_source("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((16,), "float32")):
    with T.sblock("call"):
        T.reads()
        T.writes(A[0:16])
        T.evaluate(T.call_extern("int32", "elsewhere", A.data))
""")
    unlinked = tircost.tune(external, target, work_dir=tmp_path / "c", trials=0)
    assert not unlinked.checked
    assert unlinked.check.startswith("not checked: the unscheduled kernel does not run")
    with pytest.raises(TircostError, match="binds none to a GPU's threads"):
        tircost.tune(external, "a100", work_dir=tmp_path / "c", trials=0)
    cramped = {"kind": "cuda", "arch": "sm_80", "max_threads_per_block": 1, "max_shared_memory_per_block": 1}
    plain = tircost.tune("matmul:4x4x4", cramped, work_dir=tmp_path / "b", trials=4, **fixed())
    assert "sampled schedules failed because" in plain.reason


def test_two_runs_cannot_share_a_directory(tmp_path, target, fixed):
    with Journal(tmp_path, None), pytest.raises(TircostError, match="another run"):
        tircost.tune(KERNEL, target, work_dir=tmp_path, trials=1, **fixed())


@pytest.mark.parametrize("spec", [*kernels.AWKWARD, "dense:8x16x16"])
@pytest.mark.slow
def test_awkward_kernels_tune_and_give_right_results(spec, tmp_path, target, fixed):
    result = tircost.tune(spec, target, work_dir=tmp_path, trials=2, effort=fixed()["effort"], show=False)
    assert result.checked
    assert not result.failures


def test_the_command(cli, tmp_path):
    script = tmp_path / "kernel.py"
    script.write_text(kernels.load("pad_layout:nxm").script())
    options = ["--work-dir", tmp_path / "run", "--cores", 1, "--trials", 1]
    refused = cli("tune", script, *options)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "symbolic" in refused.stderr
    done = cli("tune", script, *options, "--bind", "n=6", "--bind", "m=10", "--json")
    facts = json.loads(done.stdout)
    assert (facts["trials"], facts["checked"]) == (1, True)
    assert "trials 1, best" in done.stderr
    assert kernels.load(facts["schedule"])
    assert tuning_logs.read(tmp_path / "run").records.device.str.len().all()
    assert "matches" in cli("tune", script, *options, "--bind", "n=6,m=10").stdout


def test_a_terminal_gets_a_table(tmp_path, target, fixed, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    tircost.tune(KERNEL, target, work_dir=tmp_path, trials=2, **fixed() | {"show": True})
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("GFLOP/s", "failures", KERNEL, "\x1b["))


@pytest.mark.slow
def test_the_command_survives_kill_9_and_stops_at_ctrl_c(command, tmp_path, monkeypatch):
    # TVM and xgboost import these if they can, which would delay the first measurement.
    (slow := tmp_path / "slow").mkdir()
    for name in ("torch", "sklearn"):
        (slow / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    monkeypatch.setenv("PYTHONPATH", str(slow), prepend=os.pathsep)

    def run_until(count, number):
        arguments = ["tune", "matmul:8x8x12", "--work-dir", tmp_path, "--cores", "1", "--time-limit", "600"]
        process = psutil.Popen(
            [*command, *arguments, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        while not (tmp_path / RECORDS).exists() or len(lines(tmp_path)) < count:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        workers = process.children(recursive=True)
        process.send_signal(number)
        stdout, stderr = process.communicate(timeout=60)  # The pipes close when the last worker has ended.
        assert workers
        return process.returncode, stdout, stderr

    run_until(2, signal.SIGKILL)
    before = lines(tmp_path)
    status, stdout, stderr = run_until(len(before) + 1, signal.SIGINT)
    facts, records = json.loads(stdout), tuning_logs.read(tmp_path).records
    assert (status, facts["stopped_by"], facts["trials"]) == (130, "interrupted", len(records))
    assert facts["seconds"] == pytest.approx(records.seconds.min())
    assert lines(tmp_path)[:2] == before[:2]
    assert b"Traceback" not in stderr
