"""What the features expect of LLVM, beside what it does, and the instructions that follow from that."""

import re

import pytest
import tvm
from tvm.s_tir import Schedule

import featurize
from tircost import kernels
from tircost.measure.building import compile_kernel

AVX2 = {"kind": "llvm", "mcpu": "znver3", "num-cores": 1}


def nest(inner, size=(96, 192, 256), options=""):
    """A matmul whose innermost loops are `inner`: `k64 i4u j16v` is an axis, an extent and a mark each."""
    schedule = Schedule(kernels.load("matmul:{}x{}x{}".format(*size) + options))
    outer, loops = dict(zip("ijk", schedule.get_loops("C"), strict=True)), []
    for axis, extent, mark in reversed(re.findall(r"([ijk])(\d+)([uv]?)", inner)):
        outer[axis], loop = schedule.split(outer[axis], [None, int(extent)])
        loops.insert(0, (loop, mark))
    schedule.reorder(*outer.values(), *(loop for loop, _ in loops))
    for loop, mark in loops:
        {"u": schedule.unroll, "v": schedule.vectorize, "": lambda _: None}[mark](loop)
    schedule.decompose_reduction("C", outer["k"])
    return schedule


def update(schedule):
    rows = featurize.extract(schedule, AVX2)
    return rows.loc[rows.work.idxmax()]


@pytest.mark.parametrize(
    "inner, body, hot_loop, how",
    [
        ("i4 j16v", 64, 256, ""),
        ("i96 k4 j8v", 32, 96, ""),
        ("j192 i4u", 4, 192, "loop"),
        (
            "j8 i16u",
            128,
            256,
            "loop",
        ),  # One vector is left of the loop, so the reduction becomes the hot one.
        ("j32 k32u i8u", 256, 32, "loop"),
        ("i4u j8u", 32, 256, "packs"),
        ("k256", 1, 256, ""),
    ],
)
def test_llvm_makes_the_body_that_the_features_expect(inner, body, hot_loop, how):
    row = update(schedule := nest(inner))
    assert (row.body_elements, row.hot_loop_extent) == (body, hot_loop)
    assert (row.compiler_vectorizes_loop, row.compiler_packs) == (how == "loop", how == "packs")
    ir = compile_kernel(schedule.mod, tvm.target.Target(AVX2), checked=False).inspect_source("ll")
    blocks = [re.findall(r"call [^@]*@llvm\.fmuladd\.(?:v(\d+))?f32", each) for each in ir.split("\n\n")]
    lanes = max(([int(count or 1) for count in block] for block in blocks), key=sum)
    assert body <= sum(lanes) < body * hot_loop
    assert min(max(lanes), 8) == row.simd_width


def test_spills_grow_with_the_tile_and_with_each_unrolled_update():
    fits, large = update(nest("i4u j16v")), update(nest("i12u j32v"))
    assert fits.spills_per_element == fits.reloads_per_element == 0
    # 12 registers of the 48 for the results can be kept, and the rest are stored in each step.
    assert large.spills_per_element == pytest.approx((48 - 12) / 384, rel=0.01)
    assert update(nest("k4u i12u j32v")).spills_per_element > 0.8 * large.spills_per_element


def test_a_gather_that_the_hot_loop_does_not_move_is_paid_once():
    moved, hoisted = (update(nest(inner, options=",layout=nt")) for inner in ("j8v", "i96 k4u j8v"))
    assert moved.gathered_per_element == 1
    assert hoisted.gathered_per_element == pytest.approx(1 / 96)


def test_a_short_loop_is_masked_and_a_long_one_ends_in_scalars():
    short, long = (update(nest(f"j{n} k8u i4u", (96, n * 4, 256))) for n in (7, 19))
    assert (short.simd_is_masked, short.simd_width) == (True, 7)
    assert (long.simd_is_masked, long.simd_width) == (False, 19 / 5)


def test_a_repeated_reduction_is_hoisted_only_if_it_unrolls():
    def row_sums(length):
        return tvm.script.from_source(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((64, {length}), "float32"), B: T.Buffer((64, 4096), "float32")):
    total = T.alloc_buffer((64,), "float32")
    for i, j in T.grid(64, 4096):
        total[i] = T.float32(0)
        for k in range({length}):
            total[i] = total[i] + A[i, k]
        B[i, j] = total[i]
""")

    assert update(row_sums(16)).hoisted_iterations == 4096
    assert update(row_sums(2048)).hoisted_iterations == 1


def test_loops_that_hold_another_store_are_not_the_stores_own():
    schedule = nest("k8 i4u j16v")
    alone = update(schedule)
    assert (alone.own_iterations, alone.shared_reduction) == (256 * 64, 1)
    schedule.compute_at(schedule.cache_read("C_update", 2, "global"), schedule.get_loops("C_update")[2])
    packed = update(schedule)
    assert (packed.own_iterations, packed.shared_reduction) == (8 * 64, 32)
