"""The variants that put other blocks in place of a kernel's own."""

import re

import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi

from tests.space.running import assert_same, on_both_cpus, outputs
from tircost import kernels, targets
from tircost.measure.host_lowering import on_host
from tircost.space.space import Space
from tircost.space.variants import forms
from tuning_logs.store.writer import as_module

AVX2, AVX512 = (targets.resolve({"kind": "llvm", "mcpu": each}, 1) for each in ("znver3", "skylake-avx512"))
has_avx2 = pytest.mark.skipif(
    not tvm.target.codegen.target_has_features("avx2", targets.resolve()), reason="this CPU has no AVX2"
)


def variants(kernel, target=AVX2, **options):
    return {form.variant: form.mod for form in forms(kernel, target, **options)[1:]}


def best_guess(mod, target=AVX2):
    return Space(mod, target).first()[0].mod


def integer_matmul(first, second, shift=0, k=51):
    a, b, r = te.placeholder((7, k), first), te.placeholder((k, 43), second), te.reduce_axis((0, k))
    wide = te.compute(a.shape, lambda i, j: a[i, j].astype("int32") - shift)
    c = te.compute((7, 43), lambda i, j: te.sum(wide[i, r] * b[r, j].astype("int32"), r))
    return as_module(te.create_prim_func([a, b, c]))


@has_avx2
@pytest.mark.parametrize(("first", "shift"), [("uint8", 0), ("int8", 0), ("uint8", 200)])
def test_pairs_are_exact_where_a_sum_of_two_products_overflows_16_bits(first, shift):
    mod = variants(integer_matmul(first, "int8", shift), exact_math=True)["int16-pairs"]
    rng, ends = np.random.default_rng(0), np.iinfo(first)
    a, b = (
        rng.choice([ends.min, ends.max], (7, 51)).astype(first),
        rng.choice([-128, 127], (51, 43)).astype("int8"),
    )
    built, c = tvm.tirx.build(best_guess(mod), AVX2), tvm.runtime.empty((7, 43), "int32")
    built(tvm.runtime.tensor(a), tvm.runtime.tensor(b), c)
    np.testing.assert_array_equal(c.numpy(), (a.astype(int) - shift) @ b)


@has_avx2
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_pairs_take_a_convolution(layout):
    kernel = kernels.load(f"conv2d:1x7x9x5x19,stride=2,layout={layout},dtype=int8,then=bias,weights=constant")
    assert_same(outputs(best_guess(variants(kernel)["int16-pairs"]), kernel), outputs(kernel))


def test_pairs_need_small_operands_and_the_instruction():
    assert not variants(integer_matmul("uint16", "int8")) and not variants(integer_matmul("int8", "int32"))
    assert not variants(integer_matmul("int8", "int8"), targets.resolve("llvm -mtriple=aarch64-linux-gnu"))
    wide = best_guess(variants(integer_matmul("uint8", "int8"), AVX512)["int16-pairs"], AVX512)
    assert "vpmaddwd\t%zmm" in tvm.tirx.build(wide, AVX512).inspect_source("s")


@pytest.mark.parametrize(
    ("cpu", "first", "name", "code"),
    [
        ("znver4", "uint8", "byte-quads", "vpdpbusd.*zmm"),
        ("alderlake", "uint8", "byte-quads", "vpdpbusd.*ymm"),
        ("znver4", "int16", "int16-pairs", "vpdpwssd.*zmm"),
    ],
)
def test_stock_builds_vnni_and_any_cpu_can_check_it(cpu, first, name, code):
    kernel, target = integer_matmul(first, "int8"), targets.resolve({"kind": "llvm", "mcpu": cpu}, 1)
    program = best_guess(variants(kernel, target)[name], target)
    assert re.search(code, tvm.tirx.build(program, target).inspect_source("s"))
    assert_same(outputs(on_host(program), kernel), outputs(kernel))


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (lambda byte: byte.astype("int8"), "byte-quads"),
        (lambda byte: (byte << 4).astype("int8") >> 4, "byte-quads"),
        (lambda byte: (byte + tirx.const(200, "uint8")).astype("int32") - 200, "int16-pairs"),
        (lambda byte: byte.astype("int8").astype("int32") + byte.astype("int32"), "int16-pairs"),
        (lambda byte: (byte & 15) + tirx.const(200, "uint8"), "byte-quads"),
    ],
    ids=["a cast", "a signed half", "a sum", "both signs", "no wrapping"],
)
def test_a_value_that_wraps_around_is_not_taken_for_a_byte_with_no_sign(data, name):
    a, b, r = te.placeholder((4, 8), "uint8"), te.placeholder((8, 32), "int8"), te.reduce_axis((0, 8))
    c = te.compute((4, 32), lambda i, j: te.sum(data(a[i, r]).astype("int32") * b[r, j].astype("int32"), r))
    kernel, target = as_module(te.create_prim_func([a, b, c])), targets.resolve("znver4", 1)
    ((found, mod),) = variants(kernel, target).items()
    assert found == name
    assert_same(outputs(on_host(best_guess(mod, target)), kernel), outputs(kernel))


def test_no_variant_has_a_buffer_that_its_indices_cannot_reach():
    assert variants(kernels.load("conv2d:1x8x8x7000x7000"))
    assert not variants(kernels.load("conv2d:1x8x8x12000x12000"))


@on_both_cpus
def test_independent_sums_are_separated_and_an_argmax_is_not(cpu):
    kernel = kernels.load("group_norm:2x5x7x16")
    space = Space(variants(kernel, exact_math=True)["separate-sums"], cpu)
    assert space.is_guided
    assert_same(outputs(space.first()[0].mod, kernel), outputs(kernel))
    x = te.placeholder((4, 9))
    assert not variants(as_module(te.create_prim_func([x, topi.argmax(x, 1)])))


def wide_kernel(function, dtype="float32"):
    x = te.placeholder([tirx.const(size, "int64") for size in (13, 37)], dtype)
    return as_module(te.create_prim_func([x, function(x)]))


@on_both_cpus
def test_32_bit_indices_let_an_awkward_size_be_peeled(cpu):
    kernel = wide_kernel(lambda x: topi.matmul(x, x, transp_a=True))
    narrow, wide = best_guess(variants(kernel)["int32-indices"], cpu), best_guess(kernel, cpu)
    assert "partition_hint" in narrow.script() and "partition_hint" not in wide.script()
    for each in (narrow, wide):
        assert_same(outputs(each, kernel), outputs(kernel))


@pytest.mark.parametrize(("size", "is_narrowed"), [(40_000, True), (50_000, False)])
def test_indices_are_narrowed_only_if_their_products_fit(size, is_narrowed):
    x = te.placeholder([tirx.const(size + 1, "int64")])
    y = te.compute([tirx.const(size, "int64")], lambda i: x[i * (size + 1) // (size + 3)])
    assert bool(variants(as_module(te.create_prim_func([x, y])))) == is_narrowed


def test_a_condition_is_no_64_bit_data():
    kernel = wide_kernel(
        lambda x: te.compute(x.shape, lambda *at: tirx.Select((x[at] > 0).astype("int64") > 0, x[at], -x[at]))
    )
    assert_same(outputs(variants(kernel)["int32-indices"], kernel), outputs(kernel))


def test_64_bit_data_is_not_narrowed():
    assert not variants(wide_kernel(lambda x: x + x, "int64"))
    assert not variants(
        wide_kernel(lambda x: (x.astype("int64") * x.astype("int64")).astype("float32"), "int32")
    )
