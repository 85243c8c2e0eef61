"""Our rules for CUDA. A schedule is right if its CUDA source is, when it runs on the CPU."""

import re
import shutil
import subprocess

import pytest
import tvm
from tvm import relax, te

import costmodel
import featurize
from tests.space.emulated import assert_right, attention, widened
from tircost import frontends, kernels, targets
from tircost.compiler.pipeline import fuse, tasks_of
from tircost.graph.async_copies import keep_other_pipelines_synchronous
from tircost.ir.attributes import ASYNC_STAGES
from tircost.ir.tir import as_script
from tircost.space.rules.gpu import tiling
from tircost.space.rules.gpu.launches import MultiplyAdds, Reductions, TensorCores
from tircost.space.rules.gpu.tiles import Tile
from tircost.space.space import Space
from tircost.space.variants import forms
from tircost.tuning.tuner import favourites
from tircost.verify.cuda import launch_plan
from tircost.verify.cuda.runtime import Fault
from tuning_logs.store.writer import as_module

A100, H100, T4 = map(targets.resolve, ("a100", "h100", "t4"))
emulated = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")


def ours(kernel, target=A100):
    return Space(kernel, target, [TensorCores(), MultiplyAdds(), Reductions()])


def guess(spec, target=A100):
    return ours(kernels.load(spec, target=target), target).first()[0]


@emulated
@pytest.mark.parametrize(
    ("spec", "tile", "packs", "launches"),
    [
        ("matmul:136x72x104,dtype=float16,then=bias+gelu+half", (128, 64, 2, 2, 32, 3, 1), False, 1),
        ("batch_matmul:2x20x36x200,dtype=bfloat16,layout=nt,then=bias", (32, 32, 2, 2, 32, 2, 3), False, 2),
        ("matmul:27x41x43,dtype=float16,layout=tn", (64, 64, 2, 2, 16, 2, 1), True, 3),
        ("conv2d:1x9x9x16x24,dtype=float16,layout=nchw,then=relu", (64, 32, 2, 2, 32, 2, 1), True, 3),
    ],
)
def test_a_contraction_of_any_size_is_pipelined_and_right(spec, tile, packs, launches, monkeypatch):
    monkeypatch.setattr(tiling, "tile_menu", lambda *_: {Tile(*tile, "wmma"): 1.0})
    monkeypatch.setattr(tiling, "_packing_menu", lambda *_: {packs: 1.0})
    source, made = assert_right(kernels.load(spec), guess(spec).mod, A100)
    assert len(made) == launches
    assert "wmma::mma_sync" in source and "cp.async.cg" in source


@emulated
@pytest.mark.parametrize(
    ("spec", "tile"),
    [
        ("matmul:130x200x328,dtype=float16,then=bias+relu", (128, 128, 8, 1, 64, 3, 1, "wgmma")),
        ("matmul:70x200x328,dtype=bfloat16,layout=nt", (64, 192, 4, 1, 64, 3, 2, "wgmma")),
        ("conv2d:1x9x9x8x64,dtype=float16,then=half", (64, 64, 4, 1, 64, 2, 1, "wgmma")),
        ("matmul:70x72x52,then=bias+relu", (64, 64, 2, 2, 16, 3, 1, "fma")),
        ("conv2d:2x9x9x8x24,layout=nchw,stride=2", (32, 32, 2, 1, 16, 2, 2, "fma")),
    ],
)
def test_warpgroups_and_plain_multiply_adds_are_pipelined_and_right(spec, tile, monkeypatch):
    monkeypatch.setattr(tiling, "tile_menu", lambda *_: {Tile(*tile): 1.0})
    source, _ = assert_right(kernels.load(spec), guess(spec, H100).mod, H100)
    assert "cp.async" in source and ("wgmma.mma_async" in source) == (tile[-1] == "wgmma")
    assert not re.search(r"W_ptr\[\w+\.x\]", source)


@emulated
@pytest.mark.parametrize(
    ("spec", "tile"),
    [
        ("matmul:136x72x104,dtype=float16,then=bias+gelu+half", (128, 64, 2, 2, 32, 3, 1)),
        ("batch_matmul:2x20x72x200,dtype=bfloat16,layout=nt", (16, 128, 1, 4, 64, 2, 2)),
        ("conv2d:1x9x9x16x24,dtype=float16,then=relu", (64, 32, 4, 1, 64, 2, 1)),
    ],
)
def test_swizzled_rows_are_read_rightly_and_take_no_more_room_than_was_counted(spec, tile, monkeypatch):
    asked, tile = [], Tile(*tile, "mma")
    monkeypatch.setattr(tiling, "tile_menu", lambda contraction, _: asked.append(contraction) or {tile: 1.0})
    source, launches = assert_right(kernels.load(spec), guess(spec).mod, A100)
    assert "ldmatrix" in source and "cp.async.cg" in source
    assert max(each["shared_bytes"] for each in launches) == tile.shared_bytes(asked[0])


@pytest.mark.parametrize(("layout", "tile"), [("nt", (32, 32, 2, 1, 32)), ("nn", (64, 128, 2, 2, 64))])
def test_no_two_swizzled_rows_of_an_ldmatrix_use_one_bank(layout, tile, monkeypatch):
    monkeypatch.setattr(tiling, "tile_menu", lambda *_: {Tile(*tile, 2, 1, "mma"): 1.0})
    source, _ = launch_plan.lower(guess(f"matmul:128x128x128,dtype=float16,layout={layout}").mod, A100, {})
    pitches = re.search(r"mma_swizzled\w+\(.*, (\d+), (\d+), \d+\);", source).groups()
    keys = re.findall(r"address \^ threadIdx.x % 8 / \(\w+ % (\d+) \? 2 : 1\) \* 16", source)
    for pitch, key in zip(map(int, pitches), map(int, keys), strict=True):
        addresses = (2 * row * pitch ^ row // (2 if pitch % key else 1) * 16 for row in range(8))
        assert len({each % 128 for each in addresses}) == 8


def test_a_convolution_with_a_split_sum_fetches_whole_vectors(monkeypatch):
    monkeypatch.setattr(tiling, "tile_menu", lambda *_: {Tile(64, 64, 2, 2, 64, 3, 16, "wmma"): 1.0})
    source, _ = launch_plan.lower(guess("conv2d:1x7x7x288x64,dtype=float16").mod, A100, {})
    assert "X_ptr, " in source and "X_ptr[" not in source


@emulated
def test_packed_weights_of_float32_are_fetched_in_vectors(monkeypatch):
    monkeypatch.setattr(tiling, "_packing_menu", lambda operand, *_: {not operand.is_windowed: 1.0})
    spec = "conv2d:1x6x6x16x24,layout=nchw"
    source, launches = assert_right(kernels.load(spec), guess(spec).mod, A100)
    assert len(launches) >= 2 and "cp.async.cg" in source


@emulated
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("wait_group.sync.aligned 1", "wait_group.sync.aligned 2"),
        ("wait_group.sync.aligned 0", "wait_group.sync.aligned 1"),
        ("async_wait_group_1();", "async_wait_group_1; "),
        ("64ull << 32", "32ull << 32"),
    ],
    ids=["operands replaced too soon", "sums read too soon", "operands not there yet", "wrong descriptor"],
)
def test_a_fault_of_wgmma_is_caught(right, wrong, monkeypatch):
    monkeypatch.setattr(tiling, "tile_menu", lambda *_: {Tile(128, 64, 8, 1, 64, 3, 1, "wgmma"): 1.0})
    spec = "matmul:128x64x384,dtype=float16"
    source, plan = launch_plan.lower(guess(spec, H100).mod, H100, {})
    assert right in source
    monkeypatch.setattr(launch_plan, "lower", lambda *_: (source.replace(right, wrong), plan))
    with pytest.raises((Fault, AssertionError)):
        assert_right(kernels.load(spec), None, H100)


@pytest.mark.parametrize(
    ("card", "rows", "instruction"),
    [
        *(("t4", 1024, "wmma"), ("a100", 1024, "mma"), ("l4", 1024, "mma"), ("b200", 1024, "mma")),
        *(("h100", 1024, "wgmma"), ("h100", 16, "mma")),
    ],
)
def test_a_card_gets_its_best_instruction_whose_work_is_counted_lowered_too(card, rows, instruction):
    target = targets.resolve(card)
    space = ours(kernels.load(f"matmul:{rows}x4096x4096,dtype=float16"), target)
    first = space.first()[0]
    assert space.sketches[0].chosen(first.point.decisions)["tile 0"].instruction == instruction
    both = [
        featurize.extract(each, target)
        for each in (first.mod, [*featurize.stages(first.mod, target).values()][-1])
    ]
    for stores in both:
        products = stores[(stores.float_mad > 0) & stores.tensorized]
        assert (products.executions * products.float_mad).sum() == rows * 4096**2
        assert products.worst_bank_conflicts.max() == (instruction != "wmma") and not stores.opaque.any()


def test_wgmma_needs_the_architecture_that_runs_on_hopper_alone():
    plain = tvm.target.Target(dict(H100.export()) | {"arch": "sm_90"})
    assert "wgmma" not in guess("matmul:1024x1024x1024,dtype=float16", plain).mod.script()


@emulated
@pytest.mark.parametrize(
    "spec",
    [
        "softmax:6x100",
        "layer_norm:2x1032,dtype=float16",
        "matmul:1x200x300,dtype=float16,then=bias",
        "matmul:1x50x72,dtype=bfloat16,layout=nt,then=bias+relu",
    ],
)
def test_rows_and_columns_take_one_launch_and_are_right(spec):
    source, launches = assert_right(kernels.load(spec), guess(spec).mod, A100)
    assert len(launches) == 1 and re.search(r"\*\((uint4|float4)\*\)", source)


@emulated
@pytest.mark.parametrize(("target", "depth"), [(A100, 24), (H100, 88)], ids=["a100", "h100"])
def test_attention_is_right_both_fused_and_in_three_launches(target, depth):
    kernel = attention(2, 70, 150, depth, "bfloat16", causal=True)
    found = {}
    for form in forms(kernel, target):
        source, launches = assert_right(kernel, Space(form.mod, target).first()[0].mod, target)
        found[form.variant] = len(launches)
    assert found == {None: 3, "fused-attention": 1} and ("wgmma" in source) == (target is H100)
    # ptxas 13.0 overwrote queries that stayed in registers from one step to the next.
    assert not re.search(r"wgmma_held\w+\(\w+, 0, queries", source)


@pytest.mark.parametrize(
    ("kernel", "target"),
    [
        (lambda: attention(1, 32, 32, 16, shift=1.0), A100),
        (lambda: attention(1, 32, 32, 20), A100),
        (lambda: attention(1, 32, 32, 256), A100),
        (lambda: attention(8, 16, 4096, 16), A100),
        (lambda: attention(1, 32, 32, 16), T4),
    ],
    ids=["no softmax", "misaligned", "too deep", "too few blocks", "no such instruction"],
)
def test_what_cannot_be_fused_is_not(kernel, target):
    assert [form.variant for form in forms(kernel(), target)] == [None]


@pytest.mark.parametrize(("card", "kib"), [("t4", 64), ("l4", 99), ("h200", 227)])
def test_a_card_gets_only_what_it_has(card, kib):
    target = targets.resolve(card)
    source, plan = launch_plan.lower(guess("matmul:4096x4096x4096,dtype=float16", target).mod, target, {})
    assert 16 * 1024 < plan["launches"][0]["shared_bytes"] <= kib * 1024
    assert ("cp.async" in source) == (card != "t4")
    assert bool(ours(kernels.load("matmul:64x64x64,dtype=bfloat16"), target).sketches) == (card != "t4")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs nvcc")
def test_bfloat16_fragments_are_loaded_as_shared_memory(tmp_path):
    as_in_best_py = tvm.script.from_source(as_script(guess("matmul:16x16x16,dtype=bfloat16").mod))
    source, _ = launch_plan.lower(as_in_best_py, A100, {})
    (tmp_path / "k.cu").write_text(source)
    subprocess.run(["nvcc", "-ptx", "-arch=sm_80", "k.cu"], cwd=tmp_path, check=True)
    loads = re.findall(r"wmma\.load\S+", (tmp_path / "k.ptx").read_text())
    assert len(loads) == 2 and all(".shared." in each for each in loads)


@pytest.mark.parametrize("depth", [16, 32, 64])
def test_no_two_of_eight_threads_use_one_bank(depth, monkeypatch):
    """Eight threads' 16 bytes are served at once, in a fetch and in an `ldmatrix`."""
    monkeypatch.setattr(tiling, "tile_menu", lambda *_: {Tile(32, 32, 1, 1, depth, 2, 1, "wmma"): 1.0})
    source, _ = launch_plan.lower(guess("matmul:32x32x128,dtype=float16,layout=nt").mod, A100, {})
    offset = re.search(r"cp_async\w+\(buf_dyn_shmem_ptr, (.*?), A_ptr", source)[1]
    offset = re.sub(r"\b[a-z]\w*", "0", offset.replace("((int)threadIdx.x)", "LANE"))
    pitch = int(re.search(r"load_matrix_sync.*, (\d+)\);", source)[1])
    for first in range(0, 32, 8):
        assert len({eval(offset, {"LANE": first + lane}) // 8 % 8 for lane in range(8)}) == 8
    assert len({row * pitch // 8 % 8 for row in range(8)}) == 8


def test_a_target_s_own_limit_of_shared_memory_holds():
    target = tvm.target.Target(dict(A100.export()) | {"max_shared_memory_per_block": 20_000, "tag": ""})
    _, plan = launch_plan.lower(guess("matmul:2048x2048x2048,dtype=float16", target).mod, target, {})
    assert plan["launches"][0]["shared_bytes"] <= 20_000


def test_with_no_trial_the_model_is_offered_only_large_tiles_for_a_large_product():
    (plan,) = ours(kernels.load("matmul:4096x4096x4096,dtype=float16")).sketches

    def smallest(points):
        return min(tile.rows * tile.columns for tile in (plan.chosen(each)["tile 0"] for each in points))

    every = [(at, 0, 0) for at in plan.knobs[0].options]
    assert smallest(plan.guesses()) >= 128 * 64 and set(every) - set(plan.guesses())


def test_only_a_thin_product_splits_its_sum():
    steps = [
        str(guess(f"matmul:{sizes},dtype=float16").schedule.trace)
        for sizes in ("16x512x16384", "2048x2048x2048")
    ]
    assert ["rfactor" in each for each in steps] == [True, False]


def test_a_float16_trace_with_wmma_replays_with_stock_s_intrinsics_alone():
    spec = "conv2d:2x14x14x32x48,dtype=float16,groups=2,then=bias+relu"
    best, replayed = guess(spec, T4), tvm.s_tir.Schedule(kernels.load(spec))
    steps = best.schedule.trace.as_json()
    tvm.s_tir.schedule.Trace.apply_json_to_schedule(steps, replayed)
    tvm.ir.assert_structural_equal(replayed.mod, best.mod)
    names = [str(step[2][0]) for step in steps[0] if step[0] == "Tensorize"]
    with open(f"{tvm.s_tir.__path__[0]}/tensor_intrin/cuda.py") as stock:
        text = stock.read()
    assert len(names) == 5 and all(f'"{name}"' in text for name in names)


@emulated
def test_a_product_with_itself_summed_in_float16_gets_tensor_cores_from_variants():
    x, k = te.placeholder((24, 40), "float16", "x"), te.reduce_axis((0, 40))
    kernel = as_module(
        te.create_prim_func([x, te.compute((24, 24), lambda i, j: te.sum(x[i, k] * x[j, k], k))])
    )
    assert not ours(kernel).sketches and len(forms(kernel, A100, exact_math=True)) == 1
    form = forms(kernel, A100)[-1]
    assert form.variant == "float32-sums+distinct-operands"
    source, launches = assert_right(kernel, ours(form.mod).first()[0].mod, A100)
    assert re.search(r"mma[._]sync", source) and len(launches) == 1


def attention_network(dtype, result):
    """As the front ends import it, with every operand widened."""
    builder = relax.BlockBuilder()
    inputs = [relax.Var(name, relax.TensorType((2, 64, 16), dtype)) for name in "qkv"]
    with builder.function("main", inputs):
        with builder.dataflow():
            q, k, v = (builder.emit(widened(each)) for each in inputs)
            weights = relax.op.nn.softmax(relax.op.matmul(q, relax.op.permute_dims(k, [0, 2, 1])))
            output = builder.emit_output(relax.op.matmul(weights, v).astype(result))
        builder.emit_func_output(output)
    return frontends.load(builder.get(), {}, {})


def test_a_network_s_attention_becomes_one_fused_kernel():
    (task,) = tasks_of(fuse(attention_network("bfloat16", "bfloat16"), A100), A100)
    ((_, variant),) = favourites([task], A100, costmodel.Ranker.pretrained(A100))
    assert variant == "fused-attention"


def test_weights_are_not_rounded_for_a_float32_result():
    tasks = tasks_of(fuse(attention_network("float16", "float32"), A100), A100)
    on_tensor_cores = [each for each in tasks if Space(each.mod, A100, [TensorCores()]).sketches]
    (scores,) = on_tensor_cores
    assert list(scores.mod["main"].params[-1].shape) == [2, 64, 64]


def test_stock_s_pipelines_keep_plain_copies_beside_ours():
    own = guess("matmul:256x256x256,dtype=float16").mod["main"]
    stock = tvm.s_tir.Schedule(kernels.load("matmul:8x8x8"))
    stock.annotate(stock.get_loops("C")[-1], ASYNC_STAGES, [0])
    alone, beside = (
        keep_other_pipelines_synchronous(tvm.IRModule({"stock": stock.mod["main"], **more}), A100)
        for more in ({}, {"own": own})
    )
    assert [ASYNC_STAGES in each.script() for each in (alone["stock"], beside["stock"], beside["own"])] == [
        True,
        False,
        True,
    ]
