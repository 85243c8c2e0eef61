"""A program at each stage of lowering, against its schedule and against the interpreter in conftest.py."""

import os
import random
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import tvm
from tvm import te
from tvm.s_tir import Schedule

import costmodel
import featurize
from tircost import kernels
from tircost.space.rules.gpu.dlight import Dlight
from tircost.space.rules.stock import Stock
from tircost.space.space import Space
from tuning_logs import intrinsics

SEEDS = int(os.environ.get("TIRCOST_LOWERED_SEEDS", 1))
TARGETS = {
    "cpu": {"kind": "llvm", "mcpu": "znver3", "num-cores": 4},
    "avx512": {"kind": "llvm", "mcpu": "znver4", "num-cores": 1},
    "arm": {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon", "+dotprod", "+v8.2a"]},
    "gpu": "nvidia/nvidia-a100",
}
SPECS = [
    *("matmul:24x40x18,then=bias+relu", "conv2d:1x7x7x4x8", "softmax:6x96", "reduce:4x9x200,op=sum,axes=2"),
    *(spec for spec in kernels.AWKWARD if not spec.startswith(("scatter", "sparse"))),
]
AMOUNTS = ["total_float_ops", "data_work", "total_bytes"]


def script(body, arguments="A: T.Buffer((64,), 'float32'), B: T.Buffer((64,), 'float32')"):
    lines = "\n".join(f"    {line}" for line in body.strip("\n").split("\n"))
    return tvm.script.from_source(f"@T.prim_func(s_tir=True)\ndef main({arguments}):\n{lines}")


@cache
def ranker(target):
    with warnings.catch_warnings(action="ignore", category=costmodel.DistantTargetWarning):
        return costmodel.Ranker.pretrained(TARGETS[target])


@cache
def lowered(spec, target, seed=0, own_gpu_rules=False):
    hardware = tvm.target.Target(TARGETS[target])
    rules = [Dlight(), Stock()] if target == "gpu" and not own_gpu_rules else None
    for candidate in Space(kernels.load(spec, target=hardware), hardware, rules).random(random.Random(seed)):
        try:
            return featurize.stages(candidate.schedule, hardware)
        except featurize.FeatureError:
            continue
    pytest.skip("TVM can lower no schedule of this kernel")


def totals(stages, target):
    frame = featurize.extract(stages.values(), TARGETS[target])
    return frame[~frame.untimed][AMOUNTS].groupby("candidate").sum().set_axis(list(stages))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("spec", SPECS)
def test_work_bytes_and_score_hold_at_every_stage(spec, target, seed):
    stages = lowered(spec, target, seed)
    assert {"scheduled", "UnrollLoop", "MakePackedAPI", "final"} <= stages.keys()
    found = totals(stages, target)
    shares = (found + 1) / (found.iloc[0] + 1)
    if "conv2d" in spec:  # Unrolling shows TVM the zeros of a padding, and it drops their updates.
        assert shares.stack().between(0.6, 1.001).all(), found
    else:
        np.testing.assert_allclose(shares[AMOUNTS[:2]], 1, rtol=0.01, err_msg=str(found))
    # Virtual threads cannot be told from a tile of one element, and the schedule counts a fetch for each.
    assert shares.total_bytes.between(0.6 if target == "gpu" or "conv2d" in spec else 0.99, 1.01).all(), found
    scores = pd.Series(ranker(target).predict(stages.values(), TARGETS[target]), list(stages))
    assert (scores - scores.iloc[0]).abs().max() < 0.5, scores


@pytest.mark.parametrize("spec", [SPECS[2], "matmul:32x32x64,dtype=float16"])
def test_our_own_gpu_schedules_keep_their_arithmetic_at_every_stage_and_as_text(spec):
    stages = lowered(spec, "gpu", own_gpu_rules=True)
    found = totals(stages, "gpu")
    shares = found / found.iloc[0]
    np.testing.assert_allclose(shares.total_float_ops, 1, rtol=0.01, err_msg=str(found))
    # Lowering hands a row's result to each of its threads, and those stores are counted.
    assert shares.data_work.between(0.99, 1.2).all(), found
    texts = {name: stages[name].script() for name in ("scheduled", "LowerOpaqueBlock", "final")}
    pd.testing.assert_frame_equal(totals(texts, "gpu"), found.loc[list(texts)])


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("spec", SPECS[:2])
def test_rows_count_what_the_text_does(spec, target, check_exact):
    stages = lowered(spec, target)
    for name in ("FlattenBuffer", "InjectVirtualThread", "UnrollLoop"):
        check_exact(stages[name]["main"], TARGETS[target])


def tiled_matmul(target):
    schedule = Schedule(kernels.load("matmul:32x64x16"))
    (block,) = schedule.get_child_blocks(schedule.get_sblock("root"))
    i, j, k = schedule.get_loops(block)
    i0, i1, i2, i3 = schedule.split(i, [2, 2, 4, 2])
    j0, j1 = schedule.split(j, [16, 4])
    k0, k1 = schedule.split(k, [4, 4])
    schedule.reorder(i0, i1, i2, j0, k0, k1, i3, j1)
    threads = schedule.fuse(i2, j0)
    schedule.reverse_compute_at(schedule.cache_write(block, 0, "local"), threads)
    if target == "gpu":
        for loop, axis in ((i0, "blockIdx.x"), (i1, "vthread.x"), (threads, "threadIdx.x")):
            schedule.bind(loop, axis)
    else:
        schedule.parallel(i0)
        schedule.vectorize(j1)
    schedule.annotate(i0, "pragma_auto_unroll_max_step", 16)
    schedule.annotate(i0, "pragma_unroll_explicit", 1)
    schedule.decompose_reduction(block, k0)
    return featurize.stages(schedule, TARGETS[target])


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_loops_of_a_tiled_matmul_come_back(target):
    def update(program):
        rows = featurize.statements(featurize.extract(program, TARGETS[target]))
        key = rows.work.idxmax()
        loops = featurize.loops(program).loc[key][["extent", "kind", "reduces"]]
        shown = [
            "executions",
            "float_ops",
            "recomputation",
            "allocation_bytes",
            "tile_elements",
            "local_bytes",
        ]
        return len(rows), loops.to_numpy().tolist(), rows.loc[key, shown].tolist()

    stages = tiled_matmul(target)
    assert len(featurize.extract(stages["final"])) > 10
    for name, program in stages.items():
        assert update(program) == update(stages["scheduled"]), name
        accesses = featurize.accesses(program)
        assert accesses.bytes.sum() == pytest.approx(featurize.extract(program).total_bytes.sum())


@pytest.mark.parametrize(
    "spec, target", [(SPECS[0], "cpu"), (SPECS[2], "gpu"), ("matmul:32x32x64,dtype=float16", "gpu")]
)
@pytest.mark.slow
def test_printed_text_gives_what_the_module_does(spec, target):
    stages = lowered(spec, target)
    for name in ("scheduled", "LowerOpaqueBlock", "UnrollLoop", "final"):
        live, text = (
            featurize.extract(each, TARGETS[target]).drop(columns="buffer")
            for each in (stages[name], stages[name].script().replace("\n", "\r\n"))
        )
        pd.testing.assert_frame_equal(live, text, obj=name)


def test_a_bound_vector_of_any_width_is_read():
    text = """@T.prim_func(s_tir=True)
def main(A: T.Buffer((8,), "float32"), B: T.Buffer((8,), "float32")):
    at: T.let[T.int32x3] = T.Ramp(0, 2, 3)
    A[at] = B[at]"""
    assert featurize.accesses(text).unique_elements.tolist() == [3, 3]


@pytest.mark.parametrize(
    "line, complaint",
    [
        ("open('{}', 'w')", "line 3 is not TVMScript"),
        ("T.evaluate(__import__('pathlib').Path('{}').touch())", "line 3 is not TVMScript"),
        ("T.evaluate(T.Buffer.__class__)", "line 3 is not TVMScript: it has Python that TVM does not print"),
        ("A[0] = = 1", "line 3 is not TVMScript: invalid syntax"),
    ],
)
def test_printed_text_is_not_run_as_python(line, complaint, tmp_path):
    text = f"@T.prim_func(s_tir=True)\ndef main(A: T.Buffer((1,), 'float32')):\n    {line.format(tmp_path / 'x')}"
    with pytest.raises(featurize.FeatureError, match=f"Program 0 cannot be read: {complaint}"):
        featurize.extract(text)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_zero_dim_buffer_has_stride_one_at_every_stage(target):
    x, gain = te.placeholder((64,), name="x"), te.placeholder((), name="gain")
    twice = te.compute((), lambda: gain() * 2, name="twice")
    schedule = Schedule(te.create_prim_func([x, gain, te.compute((64,), lambda i: x[i] * twice(), name="y")]))
    if target == "gpu":
        schedule.bind(schedule.add_unit_loop(schedule.get_sblock("twice")), "threadIdx.x")
        schedule.bind(schedule.get_loops("y")[0], "threadIdx.x")
    stages = featurize.stages(schedule, TARGETS[target])
    texts = {
        f"{name}, printed": stages[name].script() for name in ("FlattenBuffer", "StorageRewrite", "final")
    }
    for name, program in (stages | texts).items():
        found = featurize.accesses(program)
        scalars = found[found.unique_elements == 1]
        assert scalars[["stride", "innermost_stride"]].to_numpy().tolist() == [[1, 1]] * 3, name
        assert featurize.extract(program).write_stride.tolist() == [1, 1], name


def test_tensor_cores_keep_their_work():
    stages = lowered("matmul:32x32x64,dtype=float16", "gpu")
    for name, program in stages.items():
        rows = featurize.extract(program, TARGETS["gpu"])
        assert (rows.executions * rows.float_ops)[rows.tensorized].sum() == 2 * 32 * 32 * 64, name
        assert rows.exact.all(), name


def test_mma_instructions_keep_their_work_in_printed_text():
    text = """@T.prim_func(s_tir=True)
def main(A: T.Buffer((256,), "float16"), C: T.Buffer((256,), "float32")):
    x = T.launch_thread("threadIdx.x", 64)
    a = T.alloc_local((8,), "float16")
    c = T.alloc_local((8,), "float32")
    T.cuda.mma_fill_legacy(8, c.data, 0)
    T.ptx_legacy.ldmatrix(T.bool(False), 4, ".b16", a.data, 0, T.address_of(A[0]), x % 16 * 16)
    for k in range(3):
        T.ptx_legacy.mma("m16n8k16", "row", "col", "fp16", "fp16", "fp32", a.data, 0, a.data, 0, c.data, 0, False)
    T.cuda.mma_store_legacy(16, 16, T.address_of(C[0]), c.data, 0, 16)"""
    rows = featurize.extract(text, TARGETS["gpu"])
    assert rows.buffer.tolist() == ["c", "a", "c", "C"] and rows.exact.all()
    assert rows.total_float_ops.sum() == 2 * 3 * (2 * 16 * 8 * 16)  # For each of two warps.


@pytest.mark.parametrize("as_instructions", [False, True])
def test_a_pipeline_is_one_loop_again(as_instructions):
    schedule = Schedule(kernels.load("matmul:8x32x64"))
    (block,) = schedule.get_child_blocks(schedule.get_sblock("root"))
    i, j, k = schedule.get_loops(block)
    steps, _ = schedule.split(k, [None, 8])
    schedule.bind(i, "blockIdx.x")
    schedule.bind(j, "threadIdx.x")
    schedule.compute_at(fetch := schedule.cache_read(block, 1, "shared"), steps)
    schedule.bind(schedule.get_loops(fetch)[-1], "threadIdx.x")
    schedule.decompose_reduction(block, steps)
    for name, value in (("stage", [0, 2]), ("order", [0, 1]), ("async_stages", [0])):
        schedule.annotate(steps, f"software_pipeline_{name}", value)
    with tvm.transform.PassContext(config={"tirx.use_async_copy": as_instructions}):
        stages = featurize.stages(schedule, TARGETS["gpu"])
    text = stages["final"].script()
    assert ("cp_async_raw" in text) == as_instructions
    shown = ["executions", "pipeline_stages", "shared_bytes", "reduction_iterations", "total_bytes"]
    expected = featurize.extract(schedule, TARGETS["gpu"])[shown].to_numpy().tolist()
    for name, program in {**stages, "text": text}.items():
        rows = featurize.statements(featurize.extract(program, TARGETS["gpu"]))
        assert rows[shown].to_numpy().tolist() == expected, name


@pytest.mark.parametrize(
    "name, lanes, sign, target",
    [
        ("dot_16x4_avx512", 16, "u", "avx512"),
        ("dot_16x4_vnni", 16, "u", "avx512"),
        ("dot_4x4_i8i8s32_sdot", 4, "", "arm"),
        ("dot_4x4_i8i8s32_neon", 4, "", "arm"),
    ],
)
def test_dot_products_keep_their_work(name, lanes, sign, target):
    intrinsics.load()
    a, b = te.placeholder((8, 4), f"{sign}int8"), te.placeholder((32, 4), "int8")
    k = te.reduce_axis((0, 4))
    c = te.compute(
        (8, 32), lambda i, j: te.sum(a[i, k].astype("int32") * b[j, k].astype("int32"), k), name="C"
    )
    schedule = Schedule(te.create_prim_func([a, b, c]))
    outer, inner = schedule.split(schedule.get_loops("C")[1], [None, lanes])
    schedule.decompose_reduction("C", outer)
    schedule.tensorize(inner, name)
    for stage, program in featurize.stages(schedule, TARGETS[target]).items():
        rows = featurize.extract(program, TARGETS[target])
        assert (rows.executions * rows.int_mul).sum() == 8 * 32 * 4 and rows.exact.all(), stage
        assert rows.int_mul[rows.tensorized].sum() == rows.int_mul.sum(), stage


@pytest.mark.parametrize(
    "body",
    [
        'T.call_packed("tvm.contrib.sort.sort", A, B, 0, True)\nA[0] = B[0]',
        'for i in range(4):\n    T.call_extern("int32", "smooth", A.data, B.data)\n    A[i] = B[i]',
        'for i in range(4):\n    A[i] = T.call_extern("float32", "integrate", B[i])',
        'if T.call_extern("int32", "solve", A.data) == 0:\n    B[0] = A[0]',
    ],
)
def test_a_call_with_unknown_work_is_inexact_and_warns(body):
    for name, program in featurize.stages(script(body), TARGETS["cpu"]).items():
        rows = featurize.extract(program)
        assert rows.opaque.sum() == 1 and not rows.exact.any(), name
        with pytest.warns(costmodel.OpaqueCallWarning):
            ranker("cpu").predict(program, TARGETS["cpu"])


def test_a_program_that_only_calls_warns_and_one_that_calls_libm_does_not():
    with pytest.warns(costmodel.OpaqueCallWarning):
        ranker("cpu").predict(script('T.call_packed("tvm.contrib.sort.sort", A, B, 0, True)'), TARGETS["cpu"])
    stages = featurize.stages(script("for i in range(64):\n    A[i] = T.erf(T.exp(B[i]))"), TARGETS["cpu"])
    with warnings.catch_warnings(action="error"):
        ranker("cpu").predict(stages.values(), TARGETS["cpu"])
    assert featurize.extract(stages.values()).exact.all()


@pytest.mark.parametrize("routine", ["sigmoid", "rsqrt", "tanh", "tan", "exp"])
@pytest.mark.parametrize("loop", ["range(64)", "T.vectorized(64)", "T.thread_binding(64, 'threadIdx.x')"])
def test_a_routine_that_tvm_writes_out_is_still_one_call(routine, loop):
    target = TARGETS["gpu" if "thread" in loop else "cpu"]
    stages = featurize.stages(script(f"for i in {loop}:\n    A[i] = T.{routine}(B[i] * B[i])"), target)
    rows = featurize.statements(featurize.extract([stages["scheduled"], stages["final"]], target))
    before, after = rows[["total_float_ops", "float_math", "loads", "calls_per_element"]].to_numpy().tolist()
    assert before == after and before[:3] == [64, 1, 2]


@pytest.mark.parametrize("dtype", ["float32x4", "int8x16"])
@pytest.mark.parametrize("block", ["", "with T.sblock('b'):\n        v = T.axis.spatial(64, i)\n        "])
def test_vector_elements_are_computed_once(dtype, block):
    index = "v" if block else "i"
    body = f"for i in range(64):\n    {block}B[{index}] = A[{index}] + A[{index}]"
    program = script(body, f"A: T.Buffer((64,), '{dtype}'), B: T.Buffer((64,), '{dtype}')")
    assert featurize.extract(program).recomputation.tolist() == [1]


@pytest.mark.parametrize("copies", [1, 4, 40])
def test_unrolled_updates_of_a_threads_own_sum_take_no_shared_memory(copies):
    body = 'x = T.launch_thread("threadIdx.x", 64)\ntile = T.alloc_shared((64,), "float32")\n'
    body += 'total = T.alloc_local((1,), "float32")\ntile[x] = A[x]\ntotal[0] = T.float32(0)\n'
    body += "".join(f"total[0] = total[0] + tile[{at}]\n" for at in range(copies)) + "B[x] = total[0]"
    rows = featurize.extract(script(body), TARGETS["gpu"])
    assert len(rows) == copies + 3
    assert set(rows.shared_bytes) == {256} and set(rows.reducing_threads) == {1}


def test_a_sum_that_a_fused_loop_repeats_is_recomputed():
    body = """for i in range(64):
    total = T.alloc_buffer((1,), "float32")
    total[0] = T.float32(0)
    for k in range(8):
        total[0] = total[0] + A[i // 8 * 8 + k]
    B[i] = A[i] / total[0]"""
    assert featurize.extract(script(body)).recomputation.tolist() == [8, 8, 1]


def test_stores_that_only_look_alike_keep_their_own_work():
    rows = featurize.extract(
        script("for i in range(8):\n    A[i] = A[i] * B[i]\n    A[i] = A[i] / B[i] + T.float32(1)")
    )
    assert rows.statement.tolist() == [0, 1] and rows.total_float_ops.tolist() == [8, 16]


@pytest.mark.slow
def test_a_lowered_program_is_explained_by_its_statements():
    stages = tiled_matmul("cpu")
    before, after = (
        costmodel.explain_program(each, TARGETS["cpu"], ranker=ranker("cpu")).candidates[0]
        for each in (stages["scheduled"], stages["final"].script())
    )
    assert after.nest.count("% of the time") == before.nest.count("% of the time") == 3
    assert after.score == pytest.approx(before.score, abs=0.2)
