import zipfile
from copy import copy
from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import te
from tvm.s_tir import Schedule

import costmodel
import featurize
import tuning_logs
from costmodel import Dataset, ModelError, Ranker
from costmodel.seconds import calibration, estimating
from costmodel.seconds.cold_cache import weight_bytes
from tircost import kernels, targets
from tircost.space.space import Space
from tircost.space.variants import forms

ZEN = {"kind": "llvm", "mcpu": "znver3", "num-cores": 1}
SLOWER = dict.fromkeys(("ghz", "l2_gbs", "l3_gbs", "memory_gbs"), 0.5)


def tiled(size, lanes=16, parallel=False):
    sch = Schedule(kernels.load(f"matmul:{size}x{size}x{size}"))
    i, j, k = sch.get_loops("C")
    (io, ii), (jo, ji) = sch.split(i, [None, 4]), sch.split(j, [None, lanes])
    sch.reorder(jo, io, k, ii, ji)
    sch.unroll(ii)
    sch.vectorize(ji)
    if parallel:
        sch.parallel(jo)
    sch.decompose_reduction("C", k)
    return sch.mod


def causes(program, target=ZEN):
    found = estimating.estimate(None, program, target).causes.iloc[0]
    return found / found.sum()


@pytest.fixture(scope="module")
def samples():
    """Records of three kernels that no shipped model has learned from."""
    names = ("matmul_256", "batch_matmul_12x64", "conv2d_14x256_1x1")
    log = tuning_logs.read(*(tuning_logs.samples_dir() / name for name in names))
    return log.subset(log.records[~log.records.failed].groupby("workload").head(16))


def test_times_that_were_measured(shipped, samples):
    found = shipped.estimate(list(samples.schedules()), ZEN)
    measured = samples.records["seconds"].to_numpy()
    assert list(found.columns) == ["seconds", "low", "high", "note"] and not found["note"].any()
    assert np.median(np.abs(np.log(found["seconds"] / measured))) < np.log(1.4)
    assert ((found["low"] < measured) & (measured < found["high"])).mean() > 0.7
    assert (found["high"] / found["low"]).median() < 3.5


def test_different_programs_compare(shipped):
    def product(a, b):
        k = te.reduce_axis((0, a.shape[1]))
        return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], k))

    a, b, v = te.placeholder((128, 128)), te.placeholder((128, 128)), te.placeholder((128, 1))
    orders = [
        te.create_prim_func([a, b, v, y]) for y in (product(product(a, b), v), product(a, product(b, v)))
    ]
    dear, cheap, small, padded = shipped.estimate([*orders, tiled(128), tiled(256)], ZEN)["seconds"]
    assert dear > 5 * cheap
    assert 6 < padded / small < 16
    assert 2 * 128**3 / small < 110e9  # The core's peak is 102 GFLOP/s.


def test_a_lowered_program_takes_as_long(shipped):
    lowered = list(featurize.stages(tiled(64), ZEN).values())[-1]
    first, last = shipped.estimate([tiled(64), lowered], ZEN)["seconds"]
    assert last == pytest.approx(first, rel=0.1)


def test_no_program_and_no_work(shipped):
    assert shipped.estimate([], ZEN).empty
    idle = tvm.tirx.PrimFunc([], tvm.tirx.Evaluate(0))
    found = shipped.estimate([idle, tiled(64)], ZEN)
    assert 0 < found["low"][0] < found["seconds"][0] < 1e-7 < found["seconds"][1]


def test_each_cause_is_named():
    assert causes(tiled(64)).idxmax() == "arithmetic"
    assert causes(kernels.load("softmax:16x256")).idxmax() == "libm"
    assert causes(tiled(64), ZEN | {"num-cores": 4})["idle"] == pytest.approx(0.75, abs=0.02)
    assert causes(tiled(256, parallel=True), ZEN | {"num-cores": 4})["idle"] == 0
    assert causes(kernels.load("elementwise:8192x8192,then=relu")).idxmax() == "memory"
    assert causes(tiled(256, lanes=128))["spills"] > 0.2
    assert causes(tiled(64, lanes=2))["scalar"] > 0.2


def test_cores_share_the_memory(shipped):
    sch = Schedule(kernels.load("elementwise:8192x8192,then=relu"))
    sch.parallel(sch.get_loops(sch.get_child_blocks(sch.get_sblock("root"))[0])[0])
    one, eight = (
        shipped.estimate([sch, tiled(512, parallel=True)], ZEN | {"num-cores": cores})["seconds"]
        for cores in (1, 8)
    )
    assert (one / eight)[0] < 4 < (one / eight)[1]


def test_uncertainty_widens_the_interval_and_says_why(shipped):
    def width(program, target=ZEN, **how):
        (row,) = shipped.estimate(program, target, **how).itertuples()
        return row.high / row.low, row.note

    rows = te.placeholder((te.var("n"), 8192))
    open_size = te.create_prim_func([rows, te.compute(rows.shape, lambda i, j: rows[i, j] * 2)])
    usual, note = width(open_size, bindings={"n": 64})
    assert note == ""
    for (wider, note), words in [
        (width(open_size), "inexact"),
        (width(kernels.load("matmul:32768x32768x32768")), "its time is far from the training data"),
        (width(open_size, ZEN | {"mcpu": "haswell"}, bindings={"n": 64}), "no training data from haswell"),
    ]:
        assert wider > 1.2 * usual and words in note


def test_cold_weights(shipped):
    dense = kernels.load("dense:1x1024x1024")
    name, fetching = dense["main"].params[1].name, 4 * 2**20 / 22e9
    warm, *colds = (
        shipped.estimate(dense, ZEN, cold=cold)["seconds"][0] for cold in (False, True, [1], [name])
    )
    assert colds == [colds[0]] * 3
    assert max(warm, fetching) < colds[0] <= warm + fetching
    with pytest.raises(ModelError, match="arguments are"):
        shipped.estimate(dense, ZEN, cold=["nothing"])


def test_a_calibration_applies_to_its_own_cpu_and_leaves_scores(shipped, calibrate):
    program, other = tiled(128), ZEN | {"mcpu": "znver2"}
    before = [shipped.estimate(program, each)["seconds"][0] for each in (ZEN, other)]
    score = shipped.predict(program, ZEN)
    calibrate(**SLOWER)
    after = [shipped.estimate(program, each)["seconds"][0] for each in (ZEN, other)]
    assert after == pytest.approx([2 * before[0], before[1]])
    assert shipped.predict(program, ZEN) == score
    assert costmodel.explain_program(program, ZEN).candidates[0].roofline.peak_gflops == pytest.approx(51.2)


@pytest.mark.parametrize("text", ["", "[]", '{"format": "tircost calibration", "version": 1}'])
def test_a_damaged_calibration_is_left_out(shipped, calibrate, text):
    before = shipped.estimate(tiled(64), ZEN)
    calibrate(**SLOWER).write_text(text)
    with pytest.warns(UserWarning, match="calibrate` again"):
        assert shipped.estimate(tiled(64), ZEN).equals(before)


@pytest.mark.slow
def test_a_model_learns_a_slower_machine_once(shipped, samples, calibrate, tmp_path):
    data = Dataset.of(samples)
    slow = replace(data, records=data.records.assign(seconds=3 * data.records["seconds"], device="slow"))
    programs, measured = list(samples.schedules()), slow.records["seconds"].to_numpy()
    for ranker in (Ranker().fit(slow), shipped.adapt(slow)):
        ranker.save(tmp_path / "slow.model")
        found = Ranker.load(tmp_path / "slow.model").estimate(programs, ZEN)
        assert np.median(found["seconds"] / measured) == pytest.approx(1, abs=0.2)
        path = calibrate(device="slow", **SLOWER)
        assert ranker.estimate(programs, ZEN).equals(found)
        path.unlink()


def test_a_model_without_seconds_borrows_the_shipped_ones(shipped, request):
    released = Ranker.load(request.path.parents[1] / "costmodel" / "fixtures" / "0.1.0" / "adapted.model")
    assert released.estimate(tiled(64), ZEN).equals(shipped.estimate(tiled(64), ZEN))


def test_a_released_feature_file_is_ranked_by_the_shipped_model(shipped, request):
    data = Dataset.read(request.path.parents[1] / "costmodel" / "fixtures" / "0.1.0" / "features.parquet")
    assert costmodel.evaluate(shipped, data)["spearman"].mean() > 0.6


def test_a_model_whose_seconds_are_damaged_is_refused(shipped, tmp_path):
    shipped.save(tmp_path / "whole")
    with zipfile.ZipFile(tmp_path / "whole") as whole, zipfile.ZipFile(tmp_path / "damaged", "w") as damaged:
        for name in whole.namelist():
            damaged.writestr(name, whole.read(name).replace(b'"quantiles":[-', b'"quantiles":['))
    with pytest.raises(ModelError, match="damaged one"):
        Ranker.load(tmp_path / "damaged")


def test_a_gpu_kernel(shipped):
    sch = Schedule(kernels.load("elementwise:8192x8192,then=relu"))
    loops = sch.get_loops(sch.get_child_blocks(sch.get_sblock("root"))[0])
    for loop, axis in zip(
        sch.split(sch.fuse(*loops), [None, 1024]), ("blockIdx.x", "threadIdx.x"), strict=True
    ):
        sch.bind(loop, axis)
    a100, t4 = (shipped.estimate(sch, f"nvidia/nvidia-{card}")["seconds"][0] for card in ("a100", "t4"))
    assert 0.7 < a100 / (2 * 4 * 8192**2 / 1560e9) < 3
    assert t4 > 2.5 * a100


@pytest.mark.parametrize(
    ("options", "explicit", "compiler"),
    [
        ({"mcpu": "znver3"}, 32, 32),
        ({"mcpu": "znver4"}, 64, 64),
        ({"mcpu": "sapphirerapids"}, 64, 32),
        ({"mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-v1"}, 16, 32),
        ({"mtriple": "riscv64-linux-gnu", "mcpu": "generic-rv64", "mattr": ["+v", "+zvl256b"]}, 32, 32),
    ],
)
def test_vector_widths(options, explicit, compiler):
    machine = featurize.machine({"kind": "llvm", "mtriple": "x86_64-linux-gnu"} | options)
    assert (machine.explicit_vector_bytes, machine.compiler_vector_bytes) == (explicit, compiler)


@pytest.mark.parametrize("mcpu", ["znver4", "sapphirerapids"])
@pytest.mark.parametrize("marked", [False, True])
def test_llvm_makes_those_widths(mcpu, marked):
    target = tvm.target.Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": mcpu})
    sch = Schedule(kernels.load("elementwise:4096,then=square"))
    if marked:
        (loop,) = sch.get_loops(sch.get_child_blocks(sch.get_sblock("root"))[0])
        sch.vectorize(sch.split(loop, [None, 16])[1])
    machine = featurize.machine(target)
    expected = machine.explicit_vector_bytes if marked else machine.compiler_vector_bytes
    assert ("zmm" in tvm.tirx.build(sch.mod, target).inspect_source("asm")) == (expected == 64)


def test_a_transformed_weight_is_what_comes_cold():
    target = targets.resolve(ZEN, 1)
    kernel = kernels.load("conv2d:1x8x8x32x32,weights=constant")
    programs = {
        str(each.variant).partition("+")[0]: next(iter(Space(each.mod, target).first())).mod
        for each in forms(kernel, target)
    }
    found = weight_bytes([programs[name] for name in ("None", "winograd-4")], target)
    plain, transformed = np.array(found) / (4 * 32 * 32)
    assert (
        plain == 9 and 36 <= transformed < 36 + 9
    )  # The plain taps are read only for a square with an outlier.


@pytest.mark.parametrize("routine", ["sin", "cos", "exp", "atan", "erf", "log1p"])
def test_libm_is_priced_when_its_operand_is_a_loop_variable(shipped, routine):
    call, x = getattr(tvm.tirx, routine), te.placeholder((64, 256), "float32")
    bodies = [
        lambda i, j: call(x[i, j]),
        lambda i, j: x[i, j] * call((i + j).astype("float32")),
        lambda i, j: x[i, j] * call(x[i, 0] / tvm.tirx.power(tvm.tirx.const(1e4), j.astype("float32"))),
        lambda i, j: x[i, j] * call(i.astype("float32")),
    ]
    programs = [te.create_prim_func([x, te.compute(x.shape, body)]) for body in bodies]
    assert list(featurize.extract(programs, ZEN)["calls_per_element"]) == [1, 1, 2, 1 / 256]
    loaded, counted, nested, hoisted = shipped.estimate(programs, ZEN)["seconds"]
    assert nested > counted > max(loaded / 2, 4 * hoisted)


def test_one_record_a_kernel_adapts_the_seconds_and_leaves_the_scores(shipped):
    log = tuning_logs.read(tuning_logs.samples_dir())
    winners = log.subset(log.records.groupby("workload")["seconds"].idxmin())
    winners.records = winners.records.assign(seconds=20 * winners.records["seconds"])
    adapted, programs = shipped.adapt(winners), list(winners.schedules())
    ratios = adapted.estimate(programs, ZEN)["seconds"] / winners.records["seconds"].to_numpy()
    assert np.median(ratios) == pytest.approx(1, abs=0.2)
    assert list(adapted.predict(programs, ZEN)) == list(shipped.predict(programs, ZEN))
    assert adapted.trained_on["records"] == shipped.trained_on["records"] + len(winners)


def test_a_calibration_counts_from_the_machine_that_the_model_learned_from(shipped, calibrate, tmp_path):
    slower = calibration.load(calibrate(**SLOWER).stem).typical
    ranker = copy(shipped)
    ranker._time_model = replace(shipped._time_model, corpus_cpus={"znver3": slower})
    ranker.save(tmp_path / "model")
    ranker, program = Ranker.load(tmp_path / "model"), tiled(128, lanes=2)  # Far from any roof.
    on_that_machine = ranker.estimate(program, ZEN)["seconds"][0]
    calibrate().unlink()
    assert ranker.estimate(program, ZEN)["seconds"][0] == pytest.approx(on_that_machine)
    calibrate()
    assert ranker.estimate(program, ZEN)["seconds"][0] == pytest.approx(on_that_machine / 2)


def test_the_shipped_model_knows_zen_5_and_was_not_trained_on_its_test_set(shipped):
    log = tuning_logs.corpus("cpu-zen5-test")
    assert not set(log.records["workload"]) & set(shipped.trained_on["workloads"])
    guesses = log.records[~log.records["failed"]].groupby("workload").head(1).head(20)
    found = shipped.estimate(list(log.schedules(guesses)), guesses["target"].iloc[0])
    assert np.median(np.abs(np.log(found["seconds"] / guesses["seconds"].to_numpy()))) < np.log(1.25)
    assert not found["note"].str.contains("no training data").any()


def test_each_routine_of_libm_has_its_own_price():
    x = te.placeholder((64, 256), "float32")

    def libm_ns(call):
        program = te.create_prim_func([x, te.compute(x.shape, lambda i, j: call(x[i, j]))])
        (row,) = featurize.extract([program], ZEN).itertuples()
        assert row.calls_per_element == 1
        return row.libm_share * row.estimated_ns

    found = {
        name: libm_ns(getattr(tvm.tirx, name)) for name in ("exp", "tanh", "sin", "tan", "atan", "asinh")
    }
    assert [each / found["exp"] for each in found.values()] == pytest.approx([1, 1, 1.5, 2, 3, 5])


def test_only_a_part_of_a_correction_holds_on_another_kind_of_cpu(samples, tmp_path):
    data, other = Dataset.of(samples), ZEN | {"mcpu": "haswell"}
    found = []
    for slowdown in (2, 64):  # Both are clear of the machine's peak.
        slow = replace(data, records=data.records.assign(seconds=slowdown * data.records["seconds"]))
        Ranker().fit(slow).save(tmp_path / "model")
        ranker = Ranker.load(tmp_path / "model")
        found.append([ranker.estimate(tiled(256), each)["seconds"][0] for each in (ZEN, other)])
    assert np.divide(found[1], found[0]) == pytest.approx([32, 4], rel=0.1)
