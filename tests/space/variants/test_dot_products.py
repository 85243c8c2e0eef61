"""Instructions that this machine may lack are found in the assembly, and run as plain arithmetic."""

import re

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import te, topi

import featurize
from costmodel import Ranker
from tests.space.running import assert_same, outputs
from tests.space.variants.test_algorithms import best_guess, integer_matmul, variants
from tircost import kernels, targets
from tircost.ir import weights
from tircost.ir.blocks import outer_blocks
from tircost.measure import MeasureContext
from tircost.measure.building import compile_kernel
from tircost.measure.checking import verdict_on
from tircost.measure.host_lowering import on_host
from tircost.space.space import Space
from tircost.space.variants import forms
from tircost.tuning.task import at_precision, task_of
from tircost.tuning.tuner import favourites

ZEN3, ZEN5, XEON = (targets.resolve(each, 1) for each in ("znver3", "znver5", "sapphirerapids"))
N1, V1 = (
    targets.resolve({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": each}, 1)
    for each in ("neoverse-n1", "neoverse-v1")
)


def run_here(program, *arrays):
    tensors = list(map(tvm.runtime.tensor, arrays))
    compile_kernel(on_host(program), targets.resolve())(*tensors)
    return tensors[-1].numpy()


def assembly(program, target):
    return tvm.tirx.build(program, target).inspect_source("s")


@pytest.mark.parametrize(
    ("target", "data", "weight", "code"),
    [
        (ZEN5, "int8", "int8", "vpdpbusd"),
        (N1, "int8", "int8", r"\bsdot"),
        (N1, "uint8", "int8", r"\bsdot"),
        (N1, "uint8", "uint8", r"\budot"),
        (V1, "uint8", "int8", "usdot"),
    ],
)
def test_bytes_of_either_sign_are_summed_exactly(target, data, weight, code):
    program = best_guess(variants(integer_matmul(data, weight), target)["byte-quads"], target)
    assert re.search(code, assembly(program, target))
    rng = np.random.default_rng(0)
    a, b = (
        rng.choice([np.iinfo(kind).min, np.iinfo(kind).max, 3], shape).astype(kind)
        for kind, shape in ((data, (7, 51)), (weight, (51, 43)))
    )
    np.testing.assert_array_equal(run_here(program, a, b, np.zeros((7, 43), "int32")), a.astype(int) @ b)


@pytest.mark.parametrize(("target", "code"), [(ZEN5, "vdpbf16ps.*zmm"), (V1, "bfdot")])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_bfloat16_is_multiplied_in_pairs(target, code, dtype):
    task = at_precision(task_of(f"matmul:7x43x51,dtype={dtype}", target, {}), "bfloat16")
    program = best_guess(variants(task.mod, target)["bfloat16-pairs"], target)
    assert re.search(code, assembly(program, target))
    rng = np.random.default_rng(0)
    shapes = [tuple(map(int, each.shape)) for each in task.mod["main"].params]
    a, b = (rng.normal(size=each).astype(dtype) for each in shapes[:2])
    a[0, 0], a[1, -1] = np.nan, np.inf
    wanted = np.matmul(*(each.astype(ml_dtypes.bfloat16).astype("float64") for each in (a, b)))
    np.testing.assert_allclose(run_here(program, a, b, np.zeros(shapes[2], "float32")), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("target", "dtype", "form", "depth"),
    [
        (ZEN5, "int8", "byte-quads", 62),
        (ZEN3, "int8", "int16-pairs", 32),
        (ZEN5, "float32", "bfloat16-pairs", 47),
    ],
)
def test_an_operand_that_lies_in_rows_is_transposed_in_registers(target, dtype, form, depth):
    task = task_of(f"batch_matmul:2x24x43x{depth},layout=nt,dtype={dtype}", target, {})
    program = best_guess(variants(at_precision(task, "bfloat16").mod, target)[form], target)
    code = compile_kernel(program, target).inspect_source("s")
    assert "dots_words" in program.script() and re.search("unpck[lh]", code)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, (2, rows, depth)).astype(dtype) for rows in (24, 43))
    found = run_here(program, a, b, np.zeros((2, 24, 43), dtype.replace("int8", "int32")))
    np.testing.assert_array_equal(found, a.astype(int) @ b.swapaxes(1, 2))


def pairs_with_a_bias(depth):
    a, b, bias = (te.placeholder(each, "float32") for each in ((5, depth), (depth, 32), (32,)))
    total = (topi.matmul(a, b) + bias).astype("bfloat16")
    task = at_precision(task_of(te.create_prim_func([a, b, bias, total]), ZEN5, {}), "bfloat16")
    return best_guess(variants(task.mod, ZEN5)["bfloat16-pairs"], ZEN5)


@pytest.mark.parametrize("depth", [24, 64])
def test_x86_rounds_the_operands_of_pairs_in_one_instruction(depth):
    assert "vcvtneps2bf16" in compile_kernel(pairs_with_a_bias(depth), ZEN5).inspect_source("s")


@pytest.mark.skipif(bool(targets.why_not_here(ZEN5)), reason="it runs AVX-512's bfloat16 instructions")
def test_that_instruction_rounds_ties_to_even_and_is_kept_from_a_subnormal_result():
    a, b = np.zeros((5, 64), "float32"), np.ones((64, 32), "float32")
    a[:3, 0] = 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38
    a.view("uint32")[3, 0] = 0x7F800001
    arrays = a, b, np.full(32, 2.0**-130, "float32"), np.zeros((5, 32), ml_dtypes.bfloat16)
    tensors = list(map(tvm.runtime.tensor, arrays))
    compile_kernel(pairs_with_a_bias(64), ZEN5)(*tensors)
    found = tensors[-1].numpy().astype("float64")[:, 0]
    np.testing.assert_array_equal(found, [1, 1 + 2**-6, np.inf, np.nan, 2.0**-130])


def test_a_convolution_in_pairs_passes_the_check_that_unrounded_operands_fail():
    spec = "conv2d:1x9x9x15x32,stride=2,then=bias+relu,weights=constant"
    kernel = at_precision(task_of(spec, ZEN5, {}), "bfloat16").mod
    form = variants(kernel, ZEN5)["bfloat16-pairs"]
    assert verdict_on(MeasureContext(kernel, ZEN5), Space(form, ZEN5).first()[0].schedule, form=form).matches
    unrounded = kernels.load(spec)
    schedule = Space(unrounded, ZEN5).first()[0].schedule
    assert verdict_on(MeasureContext(kernel, ZEN5), schedule, form=unrounded).matches is False


def test_the_model_takes_pairs_where_they_are_faster():
    def choice(target):
        task = at_precision(task_of("matmul:192x512x512,weights=constant", target, {}), "bfloat16")
        return favourites([task], target, Ranker.pretrained(target))[0]

    program, variant = choice(ZEN5)
    assert variant == "bfloat16-pairs"
    stores = featurize.extract(program, ZEN5)
    assert (stores["dots"] * stores["executions"]).sum() == 192 * 512 * 512 / 2
    assert choice(XEON)[1] == choice(ZEN3)[1] == "wide-operands"


@pytest.mark.parametrize("spec", ["dense:9x64x36", "conv2d:1x7x7x6x19"])
def test_the_correction_for_constant_weights_is_made_once(spec):
    kernel = kernels.load(f"{spec},dtype=int8,weights=constant,then=bias")
    form = variants(kernel, ZEN5)["byte-quads"]
    schedule = Space(form, ZEN5).first()[0].schedule
    assert "dots_excess" in [each.name for each in weights.split(schedule.mod).each_call["main"].params]
    assert verdict_on(MeasureContext(kernel, ZEN5), schedule, form=form).matches


@pytest.mark.parametrize(("rows", "stored"), [(2, "int8"), (9, "int32")])
def test_without_vnni_weights_that_few_rows_use_stay_bytes(rows, stored):
    kernel = kernels.load(f"dense:{rows}x40x37,dtype=int8,weights=constant")
    program = best_guess(variants(kernel, ZEN3)["int16-pairs"], ZEN3)
    arguments = {each.name: str(each.dtype) for each in weights.split(program).each_call["main"].params}
    assert arguments["dots_weights"] == stored
    assert_same(outputs(on_host(program), kernel), outputs(kernel))


@pytest.mark.parametrize(
    ("target", "channels", "dtype", "variant"),
    [
        (ZEN5, 3, "int8", "byte-quads"),
        (N1, 4, "int8", "byte-quads"),
        (ZEN3, 1, "int8", "int16-pairs"),
        (ZEN5, 2, "bfloat16", "bfloat16-pairs"),
    ],
)
def test_a_stem_whose_channels_fit_one_lane_is_built(target, channels, dtype, variant):
    kernel = kernels.load(f"conv2d:1x9x9x{channels}x32,stride=2,dtype={dtype},weights=constant")
    form = variants(kernel, target)[variant]
    schedule = Space(form, target).first()[0].schedule
    compile_kernel(schedule.mod, target)
    assert verdict_on(MeasureContext(kernel, target), schedule, form=form).matches


def test_with_vnni_no_form_of_a_layer_of_bytes_needs_stock_s_slow_search():
    for spec in ("conv2d:1x7x7x16x32", "depthwise:1x7x7x32"):
        found = forms(kernels.load(f"{spec},dtype=int8"), ZEN5)
        assert all(Space(each.mod, ZEN5).is_guided for each in found)


@pytest.mark.parametrize(
    ("target", "spec"),
    [
        (ZEN5, "conv2d:1x5x7x2x5,weights=constant,then=bias"),
        (ZEN5, "conv2d:1x5x4x1x100"),
        (ZEN3, "attention_scores:3x100x1x16"),
        (ZEN3, "matmul:1x20x3"),
    ],
)
def test_a_panel_that_is_only_partly_filled_is_built(target, spec):
    kernel = kernels.load(f"{spec},dtype=int8")
    program = best_guess(forms(kernel, target)[-1].mod, target)
    compile_kernel(program, target)
    assert_same(outputs(on_host(program), kernel), outputs(kernel))


def loops_around_sums(program):
    """For each sum of dot products, its loops of more than one turn."""
    schedule = tvm.s_tir.Schedule(program)
    sums = [each for each in outer_blocks(schedule) if schedule.get(each).name_hint == "dots_sums_update"]
    loops = [map(schedule.get, schedule.get_loops(each)) for each in sums]
    return [[loop for loop in each if loop.extent > 1] for each in loops]


@pytest.mark.parametrize(("target", "outermost"), [(ZEN5, [3, 7]), (ZEN3, [7, 12])])
def test_with_wide_vectors_a_whole_image_uses_a_panel_before_the_next_is_read(target, outermost):
    x, w = te.placeholder((1, 7, 7, 64), "uint8"), te.placeholder((3, 3, 64, 192), "int8")
    kernel = task_of(te.create_prim_func([x, w, topi.nn.conv2d_nhwc(x, w, 1, 1, 1, "int32")]), ZEN5, {}).mod
    form = next(
        form for name, form in variants(kernel, target).items() if name in ("byte-quads", "int16-pairs")
    )
    assert [int(each.extent) for each in loops_around_sums(best_guess(form, target))[0][:2]] == outermost


def test_one_row_reads_its_weights_as_one_stream():
    kernel = kernels.load("dense:1x1024x512,dtype=int8,weights=constant")
    program = best_guess(variants(kernel, ZEN5)["byte-quads"], ZEN5)
    assert loops_around_sums(program)[0][0].extent == 1024 // 64


def test_results_that_are_one_vector_wide_still_get_a_tile_of_sums():
    kernel = kernels.load("dense:96x16x256,dtype=int8,weights=constant")
    program = best_guess(variants(kernel, ZEN5)["byte-quads"], ZEN5)
    assert len(set(re.findall(r"vpdpbusd.*(%zmm\d+)\n", assembly(program, ZEN5)))) >= 8
    assert_same(outputs(on_host(program), kernel), outputs(kernel))


@pytest.mark.parametrize("keys", [1024, 1000])
def test_an_attention_in_pairs_takes_a_band_of_rows_at_a_time(keys):
    q, k, v = (te.placeholder((2, length, 32)) for length in (960, keys, keys))
    weights = topi.nn.softmax(topi.nn.batch_matmul(q, k))
    attention = te.create_prim_func([q, k, v, topi.nn.batch_matmul(weights, v, transpose_b=False)])
    kernel = at_precision(task_of(attention, ZEN5, {}), "bfloat16").mod
    form = forms(kernel, ZEN5)[-1]
    schedule = Space(form.mod, ZEN5).first()[0].schedule
    first, second = loops_around_sums(schedule.mod)
    assert first[1].same_as(second[1])  # The heads come first.
    assert verdict_on(MeasureContext(kernel, ZEN5), schedule, form=form.mod).matches
