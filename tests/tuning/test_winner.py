"""Which schedule a run hands out, given the kernel and what its work directory holds."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm.s_tir import Schedule

import tircost
import tuning_logs
from tircost import kernels, targets
from tircost.bundle import guided_search
from tircost.measure import Failure, FailureKind, Measurement
from tircost.search.scoring import LearningScorer
from tircost.search.strategy import Effort
from tircost.space.sketch import Rule, Sketch
from tircost.verify.verdict import Unchecked
from tuning_logs.store.writer import as_module

QUICK = {"effort": Effort(first=6, generations=0), "show": False}
RECORDS = "database_tuning_record.json"
ACCUMULATE = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((16, 16)), B: T.Buffer((16, 16)), C: T.Buffer((16, 16))):
    for i, j, k in T.grid(16, 16, 16):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
"""
IN_PLACE = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,))):
    for i in range(64):
        with T.sblock("A"):
            vi = T.axis.spatial(64, i)
            A[vi] = A[vi] * 2
"""
PREFIX_SUM = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,)), B: T.Buffer((64,))):
    for i in range(64):
        for j in range(i + 1):
            with T.sblock("B"):
                vi = T.axis.spatial(64, i)
                vj = T.axis.reduce(64, j)
                with T.init():
                    B[vi] = 0
                B[vi] = B[vi] + A[vj]
"""
BARE_LOOP = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64,)), B: T.Buffer((64,))):
    for i in range(64):
        B[i] = A[63 - i]
"""
LOOKUP = """
@T.prim_func(s_tir=True)
def main(table: T.Buffer((100, 128)), at: T.Buffer((1,), "int64"), row: T.Buffer((128,))):
    T.func_attr({"layout_free_buffers": [0]})
    for i in range(128):
        with T.sblock("row"):
            vi = T.axis.spatial(128, i)
            row[vi] = table[at[0], vi]
"""


def module(text):
    return as_module(tvm.script.from_source(text))


def run(result):
    """The arguments before and after a call of the winner."""
    before = kernels.make_arrays(kernels.input_plan(result.schedule.mod), 7)
    tensors = [tvm.runtime.tensor(each) for each in before]
    result.build()(*tensors)
    return before, [each.numpy() for each in tensors]


def cached_in_nothing(mod):
    schedule = Schedule(mod)
    schedule.cache_write(schedule.get_sblock("C"), 0, "global")
    return schedule.trace


def split(mod, factor=2, block="C"):
    schedule = Schedule(mod)
    schedule.split(schedule.get_loops(schedule.get_sblock(block))[0], [None, factor])
    return schedule.trace


@pytest.mark.parametrize("trials", [0, 2])
@pytest.mark.parametrize(
    ("text", "right"),
    [
        (ACCUMULATE, lambda a, b, c: c + a @ b),
        (IN_PLACE, lambda a: 2 * a),
        (PREFIX_SUM, lambda a, b: a.cumsum()),
        (BARE_LOOP, lambda a, b: a[::-1]),
        (LOOKUP, lambda table, at, row: table[at[0]]),
    ],
    ids=["accumulate", "in place", "prefix sum", "bare loop", "lookup"],
)
@pytest.mark.slow
def test_an_odd_kernel_gets_a_right_schedule(text, right, trials, tmp_path, target):
    result = tircost.tune(module(text), target, work_dir=tmp_path, trials=trials, **QUICK)
    before, after = run(result)
    np.testing.assert_allclose(after[-1], right(*before), atol=1e-4)
    assert (result.checked, result.failures) == (True, {})
    assert (result.reason is None) == (text != PREFIX_SUM)


class Wrong(Rule):
    def sketches(self, kernel, target):
        yield Sketch(cached_in_nothing(kernel))


@pytest.mark.parametrize("trials", [0, 1])
def test_the_plain_schedule_is_left_when_all_others_are_wrong(trials, tmp_path, target, monkeypatch):
    monkeypatch.setattr("tircost.backends.cpu.CpuBackend.rules", lambda _: [Wrong()])
    result = tircost.tune(module(ACCUMULATE), target, work_dir=tmp_path, trials=trials, **QUICK)
    (a, b, c), after = run(result)
    np.testing.assert_allclose(after[2], c + a @ b, atol=1e-4)
    assert "plain schedule" in result.reason
    assert math.isnan(result.seconds)


@pytest.mark.parametrize(
    ("name", "trials"), [("native", 0), ("native", 4), ("llvm -mtriple=aarch64-linux-gnu", 0)]
)
@pytest.mark.filterwarnings("ignore:the pretrained model")
def test_a_wrong_record_is_marked_and_the_next_best_wins(name, trials, tmp_path):
    mod, target, writer = module(ACCUMULATE), targets.resolve(name, 1), tuning_logs.Writer(tmp_path)
    writer.add(mod, cached_in_nothing(mod), target, [1e-9], checked=True)
    writer.add(mod, split(mod, 4), target, [2.0])
    writer.add(mod, split(mod, 2), target, [1.0])
    lines, database = (tmp_path / RECORDS).read_bytes(), tuning_logs.Database(tmp_path)
    assert len(database) == 3
    with pytest.warns(UserWarning, match="set aside: wrong output"):
        result = tircost.tune(mod, target, work_dir=tmp_path, trials=trials, **QUICK)
    records = result.log.records
    assert (tmp_path / RECORDS).read_bytes().splitlines()[1:3] == lines.splitlines()[1:]
    assert list(records.failed) == [True] + [False] * (len(records) - 1)
    assert records.cause[0].startswith("wrong output")
    assert result.checked
    assert result.seconds == pytest.approx(records.seconds.min())
    assert (result.seconds == 1.0) == (trials == 0)
    assert database.query_schedule(mod, target, "main").mod.script() == result.schedule.mod.script()


def test_a_merged_copy_keeps_stock_from_a_wrong_record(tmp_path, target):
    mod, writer = module(ACCUMULATE), tuning_logs.Writer(tmp_path / "log")
    writer.mark_wrong(writer.add(mod, cached_in_nothing(mod), target, [1e-9]), "wrong output")
    writer.add(mod, split(mod), target, [1.0])
    tuning_logs.merge(tuning_logs.read(tmp_path / "log"), tmp_path / "copy")
    stock = tvm.s_tir.meta_schedule.database.JSONDatabase(work_dir=str(tmp_path / "copy"))
    assert float(stock.query_tuning_record(mod, target, "main").run_secs[0]) == 1.0


def test_a_winner_that_is_found_wrong_at_the_end_gives_way(tmp_path, target, fixed):
    options, verdicts = fixed(), iter(["1 of 2 elements of output 0 differ", None])
    options["measurer"].check = lambda subject, program: next(verdicts)
    with pytest.warns(UserWarning, match="set aside"):
        result = tircost.tune("matmul:16x16x16", target, work_dir=tmp_path, trials=4, **options)
    records = result.log.records
    assert (records.failed.sum(), result.seconds) == (1, pytest.approx(records.seconds.min()))


def test_a_wrong_record_of_a_huge_kernel_is_found_even_when_time_is_up(tmp_path, target, monkeypatch):
    """All of this kernel is taken for too much, so it is compared on a sample."""
    monkeypatch.setattr("tircost.measure.reference_runs.QUICK_FLOPS", 0)
    monkeypatch.setattr("tircost.measure.measurer.QUICK_FLOPS", 0)
    mod, writer = module(ACCUMULATE), tuning_logs.Writer(tmp_path)
    writer.add(mod, cached_in_nothing(mod), target, [1e-9])
    writer.add(mod, split(mod), target, [1.0])
    with pytest.warns(UserWarning, match="set aside: wrong output"):
        result = tircost.tune(mod, target, work_dir=tmp_path, trials=0, time_limit=1e-9, **QUICK)
    assert (result.seconds, result.checked) == (1.0, True)


@pytest.mark.parametrize("name", ["native", "a100"])
def test_with_no_check_there_is_only_the_kernel_itself(name, tmp_path, fixed):
    def cannot_check(subject, program):
        raise Unchecked("it is too slow to run")

    options = fixed() | {"work_dir": tmp_path, "trials": 6}
    options["measurer"].check = cannot_check
    task = tircost.Task("k", kernels.load("matmul:16x16x16"))
    (result,) = tircost.tune_tasks([task], targets.resolve(name, 2 if name == "native" else None), **options)
    assert not result.checked and not result.log.records.failed.any()
    if name == "a100":
        assert result.schedule is None and "too slow to run" in result.reason
    else:
        assert result.schedule.mod.script() == task.mod.script() and "as it was given" in result.reason


def test_the_records_of_a_kernel_with_other_names_are_used(tmp_path, target):
    first, second = module(ACCUMULATE), module(ACCUMULATE.replace('"C"', '"other"').replace("A", "X"))
    tuning_logs.Writer(tmp_path).add(first, split(first), target, [1.0])
    result = tircost.tune(second, target, work_dir=tmp_path, trials=0, **QUICK)
    assert (result.trials, result.seconds, result.checked) == (1, 1.0, True)
    assert len(guided_search.measured(result.log, second, target)) == 1


@pytest.mark.parametrize("other", ["workload", "target", "device"])
def test_records_of_something_else_do_not_count_and_it_says_so(other, tmp_path, target, fixed):
    mod = module(ACCUMULATE)
    logged = module(ACCUMULATE.replace("] * B", "] - B")) if other == "workload" else mod
    writer = tuning_logs.Writer(tmp_path, "elsewhere" if other == "device" else "fixed")
    writer.add(logged, split(logged), targets.resolve("native", 2) if other == "target" else target, [1e-12])
    with pytest.warns(UserWarning, match=f"are for another {other}"):
        result = tircost.tune(mod, target, work_dir=tmp_path, trials=1, **fixed())
    assert (result.trials, len(result.log), result.seconds > 1e-12) == (1, 2, True)


def test_a_record_that_carries_code_is_skipped_and_named(tmp_path, target, fixed):
    mod = module(ACCUMULATE)
    schedule = Schedule(mod)
    schedule.annotate(schedule.get_loops(schedule.get_sblock("C"))[0], "pragma_import_llvm", "not LLVM")
    tuning_logs.Writer(tmp_path).add(mod, schedule.trace, target, [1e-12])
    with pytest.warns(UserWarning, match=f"{RECORDS}:1 is skipped.*carries code"):
        result = tircost.tune(mod, target, work_dir=tmp_path, trials=2, **fixed())
    assert "not LLVM" not in result.schedule.mod.script()


def test_the_model_learns_lower_bounds_as_such_and_nothing_blameless(tmp_path, target, fixed, monkeypatch):
    outcomes = {
        1: Measurement(failure=Failure(FailureKind.BUILD_TIMEOUT, "over 10 s")),
        2: Measurement([0.25], notes={"cut_short": True}),
        3: Measurement([0.5], notes={"cut_short": True, "probe": 1e-6}),
        4: Measurement(failure=Failure(FailureKind.RUN_CRASH, "SIGSEGV")),
    }
    taught = []
    monkeypatch.setattr(LearningScorer, "learn", lambda _, programs, *rest: taught.append(rest))
    for _ in range(2):  # As they are measured, and as they are read back.
        options = fixed(outcome=lambda count, _: outcomes[count])
        tircost.tune_tasks(
            [tircost.Task("k", module(ACCUMULATE))], target, work_dir=tmp_path, trials=4, **options
        )
    assert taught == [((0.25, 0.5, math.inf), (True, False, False))] * 2


@pytest.mark.parametrize("workload", ["best.py", "link.py", "matmul:4x4x4"])
def test_a_user_s_best_py_is_not_overwritten(workload, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "best.py").write_text(IN_PLACE)
    (tmp_path / "link.py").symlink_to("best.py")
    done = cli("tune", workload, "--work-dir", ".", "--trials", 0)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert (tmp_path / "best.py").read_text() == IN_PLACE


@pytest.mark.slow
def test_tuning_leaves_the_global_generators_alone(tmp_path):
    program = f"""
import json, random, numpy as np
import tircost
state = lambda: (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])
before = state()
tircost.tune("matmul:4x4x4", trials=1, cores=1, work_dir={str(tmp_path)!r}, show=False)
print(json.dumps([a == b for a, b in zip(before, state())]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert json.loads(done.stdout) == [True] * 3
