"""For a long run: TIRCOST_RANDOM_SECONDS=3600 pytest -s tests/space/test_cpu_rule.py -k long"""

import itertools
import os
import re
import time
from random import Random

import pytest
import tvm
from tvm import te, tirx, topi
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import Trace

import featurize
from tests.space.emulated import attention
from tests.space.running import AVX2, AVX512, assert_same, on_both_cpus, outputs
from tircost import kernels, targets
from tircost.ir.libm import with_libm_calls
from tircost.ir.tir import program_key
from tircost.ir.walk import contains, nodes
from tircost.ir.weights import timed_part
from tircost.measure.building import compile_kernel
from tircost.space.space import Space
from tircost.space.variants import forms
from tuning_logs.store.writer import as_module

SECONDS = float(os.environ.get("TIRCOST_RANDOM_SECONDS", 0))
NEON = targets.resolve("llvm -mtriple=aarch64-linux-gnu -mattr=+neon", 1)
AWKWARD = (
    "matmul:13x37x11,then=bias+relu,weights=constant",
    "matmul:31x19x23,layout=tt",
    "matmul:3x20x77,layout=nt",
    "attention_scores:3x11x19x8",
    "conv2d:1x9x11x5x19,layout=nchw,stride=2,then=bias",
    "conv2d:1x7x7x24x24,layout=nchw,groups=2,weights=constant",
    "conv2d:2x5x7x9x6,layout=nchw,kernel=1",
    "depthwise:1x9x21x11,layout=nchw",
    "pool2d:1x12x37x3,layout=nchw",
    "softmax:3x5x77",
    "layer_norm:7x45",
    "reduce:5x7x19,axes=02,op=max",
    "transpose:21x70",
)


def guess(spec, target=AVX2):
    (candidate,) = Space(kernels.load(spec), target).first()
    assert candidate.rule == "cpu"
    return candidate


def assembly(program, target):
    return tvm.tirx.build(timed_part(program), target).inspect_source("s")


@pytest.mark.parametrize("spec", AWKWARD)
def test_awkward_sizes_give_the_plain_kernel_s_results(spec):
    kernel, rng = kernels.load(spec), Random(spec)
    wanted = outputs(kernel)
    other = targets.resolve(rng.choice((AVX512, NEON)), 2)
    for candidate in (guess(spec), next(Space(kernel, other).random(rng))):
        assert_same(outputs(candidate.mod, kernel), wanted)


@pytest.mark.parametrize("spec", [AWKWARD[0], AWKWARD[4], AWKWARD[9]])
def test_stock_replays_the_trace_and_the_space_finds_its_point(spec):
    space = Space(kernels.load(spec), targets.resolve(AVX2, 2))
    candidate, replayed = next(space.random(Random(1))), Schedule(space.mod)
    Trace.apply_json_to_schedule(candidate.schedule.trace.as_json(), replayed)
    assert program_key(replayed.mod) == candidate.key
    assert Space(space.mod, space.target).locate(replayed.trace) == candidate.point


@pytest.mark.parametrize(
    ("target", "instruction", "least"),
    [(AVX2, r"vfmadd\w+.*ymm", 10), (AVX512, r"vfmadd\w+.*zmm", 20), (NEON, "fmla", 20)],
)
def test_a_prime_matmul_keeps_its_sums_in_registers(target, instruction, least):
    code = assembly(guess("matmul:131x499x257", target).mod, target)
    loop = max(re.split(r"^\.LBB\w+:", code, flags=re.M), key=lambda part: len(re.findall(instruction, part)))
    loop = re.split(r"^\s+(?:j\w+|b\.\w+)\s", loop, flags=re.M)[0]
    assert len(re.findall(instruction, loop)) >= least
    assert not re.search(r"mm\d+, [-\d]*\(%r|\bst[rp]\s+q", loop), "it stores a vector"


@pytest.mark.parametrize(("cpu", "lanes"), [(AVX2, 8), (AVX512, 16)], ids=["avx2", "avx512"])
def test_features_know_that_a_peeled_tile_stays_a_vector(cpu, lanes):
    program = guess("matmul:13x37x64", cpu).mod
    unmarked = tvm.script.from_source(program.script().replace("pragma_loop_partition_hint", "other"))
    peeled, tested = (
        featurize.extract(each, cpu).sort_values("float_mad").iloc[-1] for each in (program, unmarked)
    )
    assert (peeled.vector_length, tested.vector_length) == (lanes, 1)
    assert peeled.executions == tested.executions == 13 * 37 * 64


@on_both_cpus
def test_a_softmax_finishes_each_row_before_the_next(cpu):
    root = guess("softmax:40x997", cpu).mod["main"].body.block
    assert isinstance(root.body, tirx.For) and int(root.body.extent) == 40
    vectors = [loop for loop in nodes(root, tirx.For) if loop.kind == tirx.ForKind.VECTORIZED]
    assert sum(contains(loop, tirx.Max) for loop in vectors) >= 1 and len(vectors) >= 4


@on_both_cpus
@pytest.mark.parametrize(("shape", "turns"), [("40x50", 5), ("2x8x40x50", 2)])
def test_short_rows_are_taken_in_groups_where_tvm_can_place_them(shape, turns, cpu):
    space = Space(kernels.load(f"softmax:{shape}"), cpu)
    assert space.is_guided and int(space.first()[0].mod["main"].body.block.body.extent) == turns


@pytest.mark.parametrize(
    ("spec", "threaded"),
    [
        ("matmul:131x499x257", True),
        ("matmul:1x2304x768", True),
        ("conv2d:1x28x28x32x16,layout=nchw", True),
        ("softmax:12x77x77", True),
        ("conv2d:2x13x13x32x24,kernel=5,layout=nchw", True),
        ("matmul:16x16x16", False),
        ("softmax:4x77", False),
    ],
)
@on_both_cpus
def test_threads_share_all_but_small_kernels(spec, threaded, cpu):
    target = targets.resolve(cpu, 4)
    busiest = featurize.extract(guess(spec, target).mod, target).sort_values("executions").iloc[-1]
    assert busiest.parallel_speedup > 3 if threaded else busiest.parallel_speedup == 1


@pytest.mark.parametrize(("cpu", "panels"), [(AVX2, [4, 64, 16]), (AVX512, [64, 64])], ids=["avx2", "avx512"])
def test_only_a_constant_weight_is_packed_beforehand(cpu, panels):
    constant, variable = (
        guess(f"matmul:64x64x64,weights={each}", cpu).mod for each in ("constant", "variable")
    )
    assert [int(size) for size in timed_part(constant)["main"].params[1].shape] == panels
    assert timed_part(variable) is variable


@on_both_cpus
def test_it_matches_by_structure_and_leaves_the_rest_to_stock(cpu):
    def kernel(start):
        return as_module(
            tvm.script.from_source(f"""
@T.prim_func(s_tir=True)
def anything(P: T.Buffer((9, 21)), Q: T.Buffer((9, 13)), R: T.Buffer((13, 21))):
    for z, y, x in T.grid(9, 21, 13):
        with T.sblock("whatever"):
            c, b, a = T.axis.remap("RSS", [z, y, x])
            with T.init():
                R[a, b] = {start}
            R[a, b] = R[a, b] + Q[c, a] * P[c, b]
""")
        )

    (candidate,) = Space(kernel("1.5"), cpu).first()
    assert candidate.rule == "cpu"
    assert_same(outputs(candidate.mod), outputs(kernel("1.5")))
    assert {sketch.rule for sketch in Space(kernel("R[a, b] * 2"), cpu).sketches} == {"stock"}


def chain(steps, dtype="float32"):
    x, w = te.placeholder((9, 40), dtype), te.placeholder((40, 40), dtype)
    return as_module(te.create_prim_func([x, w, steps(x, w)]))


def picked_columns():
    x, at = te.placeholder((8, 4)), te.placeholder((5,), "int64")
    return as_module(te.create_prim_func([x, at, topi.take(topi.reshape(x, (4, 8)), at, 1, mode="fast")]))


def lowest(x, _):
    k, least = (
        te.reduce_axis((0, 40)),
        te.comm_reducer(lambda a, b: tirx.min(a, b), lambda kind: tirx.const(7, kind)),
    )
    return te.compute((9,), lambda i: least(x[i, k], k))


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: chain(lambda x, w: topi.flip(topi.matmul(x, w), 1)),
        lambda: chain(lambda x, w: topi.matmul(w, topi.nn.relu(topi.matmul(x, w)), transp_b=True)),
        lambda: chain(lowest),
        picked_columns,
        lambda: forms(kernels.load("softmax:9x40,dtype=float16"), AVX2)[-1].mod,
    ],
    ids=[
        "flipped epilogue",
        "epilogue and operand",
        "unusual first value",
        "64-bit gather",
        "widened maximum",
    ],
)
def test_it_takes_chains_on_which_a_usual_step_fails(kernel):
    space = Space(kernel(), AVX2)
    assert space.is_guided and Space(space.mod, AVX512).is_guided
    assert_same(outputs(space.first()[0].mod, space.mod), outputs(space.mod), 2e-3)


@on_both_cpus
def test_a_neighbour_changes_only_what_the_schedule_depends_on(cpu):
    space, rng = Space(kernels.load("elementwise:64x999,then=relu"), cpu), Random(0)
    (first,) = space.first()
    assert all(space.replay(space.mutate(first.point, rng)).key != first.key for _ in range(5))


@pytest.mark.skipif(not SECONDS, reason="TIRCOST_RANDOM_SECONDS is not set")
def test_generated_kernels_and_their_variants_for_a_long_time():
    deadline, failed = time.monotonic() + SECONDS, []
    seed = int(os.environ.get("TIRCOST_RANDOM_FIRST", 0))
    for spec in itertools.takewhile(
        lambda _: time.monotonic() < deadline, kernels.generate(seed, seconds=(1e-7, 3e-4))
    ):
        kernel, rng = kernels.load(spec), Random(spec)
        wanted, target = (
            outputs(kernel),
            targets.resolve(rng.choice((AVX2, AVX512, NEON)), rng.choice((1, 2, 8))),
        )
        name = target.attrs.get("mcpu", "neon"), targets.cores_of(target)
        for form in forms(kernel, targets.resolve(target, None) if "int8" not in spec else targets.resolve()):
            space = Space(form.mod, target)
            for candidate in (
                [*space.first(), *itertools.islice(space.random(rng), 2)] if space.is_guided else ()
            ):
                try:
                    assert_same(outputs(candidate.mod, kernel), wanted, 1e-3)
                except Exception as error:
                    failed.append(spec)
                    print(spec, name, form.variant, candidate.point, str(error).strip()[:150], flush=True)
            if space.rejections or not (space.is_guided or "int8" in spec or "group_norm" in spec):
                print(
                    spec, name, form.variant, "guided" * space.is_guided, dict(space.rejections), flush=True
                )
    assert not failed


def test_points_that_differ_only_in_unused_knobs_are_replayed_once(monkeypatch):
    space, replays = Space(kernels.load("reduce:4x16,op=sum,axes=1"), AVX2), []
    replay = space.replay
    monkeypatch.setattr(space, "replay", lambda *given: replays.append(replay(*given)) or replays[-1])
    assert len(list(space.random(Random(0)))) > 2
    assert len(replays) == len({each.point for each in replays})


@pytest.mark.parametrize("shape", [(64, 56, 56), (64, 28, 28), (56, 56, 24), (4, 6, 10, 12)])
@on_both_cpus
def test_a_map_that_rounds_moves_whole_vectors(shape, cpu):
    x = te.placeholder(shape)
    kernel = as_module(te.create_prim_func([x, topi.round(topi.rsqrt(x))]))
    (candidate,) = Space(kernel, cpu).first()
    with tvm.target.Target({**cpu.export(), "opt-level": 0}) as unoptimized:
        code = tvm.tirx.build(with_libm_calls(candidate.mod["main"]), unoptimized).inspect_source("ll")
    assert re.search(r"llvm.l?rint.v", code) and not re.search(r"llvm.l?rint.(i32.)?f32", code)
    assert not re.search(r"extractelement <\d+ x i32>", code), "it has a vector of addresses"


def test_a_tile_under_a_long_window_leaves_registers_for_what_slides():
    program = guess("conv2d:1x128x128x3x32,kernel=7,stride=2,layout=nchw,weights=constant", AVX512).mod
    loops = [each for each in assembly(program, AVX512).split("\n.LBB") if each.count("vfmadd") > 50]
    spills = re.findall(r"vmov.ps\t%zmm\d+, -?\d*\(%r[sb]p\)", loops[0].partition("\tj")[0])
    assert len(spills) < 4


@on_both_cpus
@pytest.mark.parametrize(
    "spec", ["depthwise:1x60x60x72,stride=2", "depthwise:1x57x57x50,kernel=5", "pool2d:1x48x48x67,op=avg"]
)
def test_a_large_image_s_windows_are_read_in_place(cpu, spec):
    program = guess(spec, cpu).mod
    sizes = [each.shape for each in program["main"].body.block.alloc_buffers]
    assert all(list(size)[-3] <= program["main"].params[-1].shape[1] for size in sizes)
    assert_same(outputs(program), outputs(kernels.load(spec)))


@pytest.mark.parametrize("spec", ["depthwise:2x13x23x21,then=bias+relu", "pool2d:1x19x15x37,op=max"])
def test_windows_give_the_same_results_by_pixels_and_by_panels(spec):
    kernel, rng = kernels.load(spec), Random(spec)
    for candidate in itertools.islice(Space(kernel, targets.resolve(AVX2, 2)).random(rng), 6):
        assert_same(outputs(candidate.mod, kernel), outputs(kernel))


def test_a_pool_whose_lanes_cross_pixels_keeps_its_padded_copy():
    kernel = kernels.load("pool2d:1x64x64x256,op=max,stride=1")
    for candidate in Space(kernel, AVX512).first(6):
        assert "pad" in " ".join(each.name for each in candidate.mod["main"].body.block.alloc_buffers)


@pytest.mark.parametrize(("keys", "rows"), [(4096, 24), (512, 128)])
def test_a_band_of_attention_is_the_lower_the_more_keys_there_are(keys, rows):
    kernel = attention(1, 384, keys, 32, "float32")
    program = Space(forms(kernel, AVX512)[-1].mod, AVX512).first()[0].mod
    code = compile_kernel(program, AVX512, checked=False).inspect_source("ll")
    scores = int(re.search(r"%products = .*%dev_id, i64 (\d+)", code)[1])
    assert scores // (4 * keys) in range(rows * 3 // 4, rows * 3 // 2)
    assert_same(outputs(program, kernel), outputs(kernel))
