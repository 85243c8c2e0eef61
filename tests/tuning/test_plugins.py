import pytest
from tvm.s_tir import meta_schedule as ms

import tircost
from tircost import kernels
from tuning_logs import intrinsics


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
def test_each_half_works_with_stock_s_other_half(ours, tmp_path, target):
    quick = ms.runner.EvaluatorConfig(min_repeat_ms=1)
    if ours == "builder":
        spec, builder, runner = "dense:8x8x8", tircost.Builder(1), ms.runner.LocalRunner(120, quick)
    else:  # Stock's runner would fill the indices with floats' bits.
        spec, runner = "gather:40x16x12", tircost.Runner(1)
        builder = ms.builder.LocalBuilder(max_workers=1, timeout_sec=120, initializer=intrinsics.load)
    parts = {"builder": builder, "runner": runner, "cost_model": "random", "strategy": "replay-trace"}
    assert max(times(ms.tune_tir(kernels.load(spec), target, str(tmp_path), 2, **parts))) < 1
