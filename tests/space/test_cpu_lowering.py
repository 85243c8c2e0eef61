"""What is done to a lowered kernel before LLVM sees it."""

import re

import numpy as np
import pytest
import tvm
from tvm import te, tirx

from tests.space.emulated import attention
from tests.space.running import AVX2, AVX512, assert_same, on_both_cpus, outputs
from tircost import kernels, targets
from tircost.measure.building import compile_kernel
from tircost.space.space import Space
from tircost.space.variants import forms
from tuning_logs.store.writer import as_module


def kernel_of(given, shape, element):
    x = te.placeholder(given.shape, str(given.dtype), "x")
    return as_module(te.create_prim_func([x, te.compute(shape, lambda *index: element(x, *index), "y")]))


def transposing(given):
    return kernel_of(given, given.shape[::-1], lambda x, i, j: x[j, i])


def result(program, given, like):
    found = tvm.runtime.tensor(np.zeros_like(like, order="C"))
    compile_kernel(program, targets.resolve())(tvm.runtime.tensor(given), found)
    return found.numpy()


@pytest.mark.parametrize("dtype", ["float32", "uint8", "float16", "int64", "bool"])
@pytest.mark.parametrize("shape", [(24, 40), (16, 512), (21, 70), (12, 20)])
def test_a_tile_is_transposed_whatever_its_type_and_size(shape, dtype):
    given = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 250, shape).astype(dtype)
    program = Space(transposing(given), AVX512).first()[0].mod
    np.testing.assert_array_equal(result(program, given, given.T), given.T)


@on_both_cpus
def test_a_transposed_tile_is_not_put_together_from_single_elements(cpu):
    program = Space(transposing(np.zeros((72, 88), "float32")), cpu).first()[0].mod
    code = compile_kernel(program, cpu).inspect_source("s")
    assert 0 < len(re.findall(r"\tv(perm|unpck|shuf|insert|blend|gather|movss|movlh|movhl)", code)) <= 24


@on_both_cpus
def test_a_padded_image_is_transposed_by_shuffles_too(cpu):
    """Some inserts are left, for the short ends of the results. With no shuffles there are 170 or more."""
    kernel = kernels.load("depthwise:1x28x28x64,stride=2,layout=nchw")
    program = Space(kernel, cpu).first()[0].mod
    assert len(re.findall(r"\tv(insertps|gather)", compile_kernel(program, cpu).inspect_source("s"))) < 100
    assert_same(outputs(program, kernel), outputs(kernel))


def test_rounding_to_an_integer_takes_one_instruction_and_ties_go_to_even():
    given = np.arange(-32, 32, dtype="float32") / 4
    kernel = kernel_of(given, given.shape, lambda x, i: tirx.nearbyint(x[i]).astype("int32"))
    program, wanted = Space(kernel, AVX2).first()[0].mod, np.rint(given).astype("int32")
    code = compile_kernel(program, AVX2).inspect_source("s")
    assert "vcvtps2dq" in code and "vround" not in code
    np.testing.assert_array_equal(result(program, given, wanted), wanted)


def assembly_of_a_tile(width, lanes):
    """Its sums are vectors of `lanes`, and are written out a whole row at a time."""
    schedule = tvm.s_tir.Schedule(kernels.load(f"matmul:8x{width}x384"))
    block = schedule.get_sblock("C")
    copy = schedule.cache_write(block, 0, "global")
    rows, columns, terms = schedule.get_loops(block)
    vectors, within = schedule.split(columns, [None, lanes])
    schedule.reorder(terms, rows, vectors, within)
    schedule.unroll(rows)
    schedule.unroll(vectors)
    schedule.vectorize(within)
    copied_rows, row = schedule.get_loops(copy)
    schedule.unroll(copied_rows)
    schedule.vectorize(row)
    schedule.decompose_reduction(block, terms)
    return compile_kernel(schedule.mod, targets.resolve("znver5", 1), checked=False).inspect_source("asm")


def test_sums_that_are_read_in_a_wider_odd_vector_are_not_taken_apart():
    assembly = assembly_of_a_tile(48, 16)
    assert "vfmadd" in assembly and "vinsertps" not in assembly


@pytest.mark.parametrize(("lanes", "is_on_heap"), [(16, False), (64, True)])
def test_only_sums_of_one_register_each_move_to_the_stack(lanes, is_on_heap):
    assert ("TVMBackendAllocWorkspace" in assembly_of_a_tile(64, lanes)) == is_on_heap


def test_a_tile_that_does_not_divide_a_shared_band_keeps_its_sums_on_the_stack():
    kernel = forms(attention(1, 1500, 128, 64, "float32"), AVX512)[-1].mod
    (plan,) = Space(kernel, AVX512).sketches
    best = plan.guesses()[0]
    assert 1500 % plan.chosen(best)["method 0"].rows == 0
    plan._options[0][1] = plan.chosen(best)["method 0"]._replace(rows=7, vectors=3)
    bands = plan.like({"bands 3": "4"})
    program = plan.replay(kernel, (1, *bands[1:]), 1)[0].mod
    code = compile_kernel(program, AVX512, checked=False).inspect_source("ll")
    on_heap = re.findall(r"%(\w+) = .*\(i32 1, i32 %dev_id, i64 \d+", code)
    assert "weights" in on_heap and not [each for each in on_heap if "reindex" in each]
