import pytest
from tvm import te, topi
from tvm.s_tir import meta_schedule as ms

import tircost
from tircost import kernels
from tircost.measure.checking import check
from tuning_logs import intrinsics
from tuning_logs.store.writer import as_module


def times(database):
    return [float(record.run_secs[0]) for record in database.get_all_tuning_records()]


def test_all_three_in_stock_tune_tir_and_again_on_its_database(tmp_path, target):
    mod = kernels.load("gather:40x16x12")
    parts = {"builder": tircost.Builder(1), "runner": tircost.Runner(), "cost_model": "random"}
    first = times(ms.tune_tir(mod, target, str(tmp_path), 1, strategy=tircost.SearchStrategy(), **parts))
    database = ms.tune_tir(mod, target, str(tmp_path), 50, strategy=tircost.SearchStrategy(), **parts)
    programs = [
        record.as_measure_candidate().sch.mod.script() for record in database.get_all_tuning_records()
    ]
    assert len(first) == 1
    assert len(set(programs)) == len(programs) <= 4
    assert max(times(database)) < 1


@pytest.mark.parametrize("ours", ["builder", "runner"])
@pytest.mark.slow
def test_each_half_works_with_stock_s_other_half(ours, tmp_path, target):
    quick = ms.runner.EvaluatorConfig(min_repeat_ms=1)
    if ours == "builder":
        spec, builder, runner = "dense:8x8x8", tircost.Builder(1), ms.runner.LocalRunner(120, quick)
    else:  # Stock's runner would fill the indices with floats' bits.
        spec, runner = "gather:40x16x12", tircost.Runner(1)
        builder = ms.builder.LocalBuilder(max_workers=1, timeout_sec=120, initializer=intrinsics.load)
    parts = {"builder": builder, "runner": runner, "cost_model": "random", "strategy": "replay-trace"}
    assert max(times(ms.tune_tir(kernels.load(spec), target, str(tmp_path), 2, **parts))) < 1


def test_a_wrong_candidate_never_reaches_stock_s_database(tmp_path, target, monkeypatch):
    monkeypatch.setattr("tircost.space.rules.stock._pads_a_sum", lambda kernel: False)
    a, b = (te.placeholder((17, 4), name=name) for name in "ab")
    # Stock computes the concatenation inside the sum's loops, and so leaves its second half unwritten.
    k = te.reduce_axis((0, 4))
    total = te.compute((17,), lambda i: te.sum(a[i, k] * b[0, k], k), "total")
    rest = te.placeholder((17,), name="rest")
    mod = as_module(te.create_prim_func([a, b, rest, topi.concatenate([total, rest])]))
    parts = {"builder": tircost.Builder(1), "runner": tircost.Runner()}
    parts["cost_model"] = ms.cost_model.RandomModel(seed=1)
    database = ms.tune_tir(mod, target, str(tmp_path), 4, strategy=tircost.SearchStrategy(4), seed=1, **parts)
    schedules = [record.as_measure_candidate().sch for record in database.get_all_tuning_records()]
    assert [check(mod, each, target).matches for each in schedules] == [True] * 4
