"""Which kernels a network gets, and what its library shares with the caller."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from itertools import product
from random import Random
from unittest import mock

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax, te, topi

import featurize
import tircost
from tests.space.running import AVX2, on_both_cpus
from tests.space.test_intrinsics import packed_matmul
from tircost import frontends, kernels, targets
from tircost.compiler import building, library, pipeline
from tircost.ir import tensors, weights
from tircost.ir.tir import signature
from tircost.ir.walk import nodes, substituted
from tircost.measure.building import compile_kernel
from tircost.space import prefetching
from tircost.space.space import Space
from tircost.space.variants import forms

RNG = np.random.default_rng(0)
WEIGHTS = {
    "w": RNG.standard_normal((8, 6), "float32"),
    "bytes": RNG.integers(-64, 64, (8, 6), "int8"),
    "zeros": RNG.integers(-9, 9, 6, "int8"),
    "scale": RNG.uniform(1, 2, 6).astype("float32"),
    "image": RNG.standard_normal((16, 3, 3, 3), "float32"),
    "mix": RNG.standard_normal((16, 16, 1, 1), "float32") / 4,
    "line_in": RNG.standard_normal((8, 2, 3), "float32"),
    "volume_in": RNG.standard_normal((8, 2, 1, 2, 2), "float32"),
    "line": RNG.standard_normal((8, 8, 3), "float32") / 4,
    "volume": RNG.standard_normal((8, 8, 2, 2, 1), "float32") / 4,
    "large": RNG.standard_normal((256, 128), "float32") / 16,
    "low": np.array(-1, "float32"),
    "two": np.array(2, "float32"),
}


def network_of(text, folder):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in WEIGHTS.items()
    )
    onnx.save(model, folder / "model.onnx")
    return frontends.load(folder / "model.onnx", {}, {})


def compiled(network, target, folder, schedule=None):
    mod, path = pipeline.fuse(network, target), folder / "model.so"
    tasks = pipeline.tasks_of(mod, target)
    built = building.build(mod, {each: schedule(each.mod) for each in tasks if schedule}, target, path)
    library.describe(path, target, network, built.own_outputs)
    return tasks, tircost.CompiledModel(path)


def assert_right(network, model, inputs):
    expected, found = network._runner(1)(inputs), model(inputs)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, atol=1e-5)


ATTENTION = """(float[2,5,3,4] q, float[1,7,3,4] k) => (y) {
    a = Transpose<perm=[0,2,1,3]>(q) b = Transpose<perm=[0,2,1,3]>(k) c = Transpose<perm=[0,1,3,2]>(b)
    s = MatMul(a, c) y = Transpose<perm=[2,0,1,3]>(s) }"""
LAYER_NORM = """(float[3,8] x) => (y) {
    m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) s = Pow(d, two) v = ReduceMean<axes=[-1]>(s) r = Sqrt(v)
    y = Div(d, r) }"""


@pytest.mark.parametrize(
    ("text", "kernels"),
    [
        (ATTENTION, 1),
        (LAYER_NORM, 1),
        ("(float[3,8] a, float[8] b) => (y, s) { s = Add(a, b) t = Softmax<axis=0>(s) y = Softmax(t) }", 3),
        ("(float[4,4] a, float[4,4] b) => (y) { s = MatMul(a, b) t = Softmax(s) y = MatMul(t, s) }", 2),
        ("(float[2,3,8] x) => (y, s) { s = MatMul(x, w) y = Transpose<perm=[1,0,2]>(s) }", 2),
        ("(float[2,6] x) => (y) { n = BatchNormalization(x, scale, scale, scale, scale) y = Relu(n) }", 1),
    ],
    ids=["transposes", "rows", "other rows", "matmuls", "a product with two users", "batch norm"],
)
def test_kernels_are_joined_where_that_saves_a_pass_over_memory(text, kernels, target, tmp_path):
    network = network_of(text, tmp_path)
    tasks, model = compiled(network, target, tmp_path)
    assert len(tasks) == kernels
    assert_right(network, model, network.sample_inputs({}, 0))


@pytest.mark.parametrize(
    ("between", "is_last"),
    [("b = Clip(a, low, two)", True), ("b = Clip(a, , two)", True), ("b = CumSum(a, axis)", False)],
)
def test_channels_go_last_unless_the_conversions_cost_more(between, is_last, target, tmp_path):
    network = network_of(
        f"""(float[1,3,9,7] x) => (y) {{ axis = Constant<value=int64 {{1}}>() a = Conv(x, image) {between}
        c = Conv(b, mix) y = GlobalAveragePool(c) }}""",
        tmp_path,
    )
    tasks, model = compiled(network, target, tmp_path)
    written = [signature(each.mod)[-1][1] for each in tasks if "conv" in each.name]
    assert written == [[1, 7, 5, 16] if is_last else [1, 16, 7, 5]] * 2
    assert_right(network, model, network.sample_inputs({}, 0))


@pytest.mark.parametrize(("sizes", "weights"), [("41", "line"), ("5,6,4", "volume")])
def test_channels_go_last_in_one_dimension_and_in_three(sizes, weights, target, tmp_path):
    first = f"a = Conv(x, {weights}_in) b = Relu(a)"
    graph = f"(float[1,2,{sizes}] x) => (y) {{ {first} c = Conv(b, {weights}) y = GlobalAveragePool(c) }}"
    network = network_of(graph, tmp_path)
    tasks, model = compiled(network, target, tmp_path)
    assert [signature(each.mod)[-1][1][-1] for each in tasks if "conv" in each.name] == [8, 8]
    assert_right(network, model, network.sample_inputs({}, 0))


def tiled(spec):
    return Space(kernels.load(spec), AVX2).first()[0].mod


def lines_prefetched(program, panel_number):
    (panel,), lines = prefetching.panels_of(weights.timed_part(program)["main"]), set()
    offsets = [nodes(each, tvm.ir.TensorLoad)[0].indices[-1] for each in prefetching.prefetches_of(panel)]
    (outer,) = set(nodes(panel.following, tvm.ir.Var))
    for turns in product(*(range(int(each.extent)) for each in panel.inner)):
        values = {outer: panel_number} | {
            loop.loop_var: turn for loop, turn in zip(panel.inner, turns, strict=True)
        }
        values = {name: tvm.tirx.const(value, "int32") for name, value in values.items()}
        lines |= {int(tvm.sym.Analyzer().simplify(substituted(each, values))) // 16 for each in offsets}
    return lines


def test_a_tile_prefetches_each_line_of_the_next_panel_and_no_other():
    program = tiled("matmul:24x128x256,weights=constant")
    assert prefetching.is_prefetched(program)
    assert not prefetching.is_prefetched(tiled("matmul:1x128x256,weights=constant"))
    assert lines_prefetched(program, 2) == set(range(3 * 256, 4 * 256))  # A panel has 256 rows of 16 floats.


@pytest.mark.parametrize(("weight", "lines"), [("jk", range(3 * 256, 4 * 256)), ("kj", range(3, 256 * 8, 8))])
def test_a_tile_prefetches_what_the_next_panel_is_packed_from(weight, lines):
    found = lines_prefetched(tiled(f"einsum:144x256x128,eq=ik.{weight}->ij"), 2)
    assert found >= set(lines) and len(found) < 1.2 * len(lines)  # The steps are rounded up.


def test_a_panel_with_more_runs_than_its_sum_has_turns_is_not_prefetched():
    kernel = weights.timed_part(tiled("einsum:144x256x128,eq=ik.kj->ij"))["main"]
    (panel,) = prefetching.panels_of(kernel)
    with mock.patch.object(prefetching, "panels_of", lambda _: [panel._replace(runs=10**6)]):
        tvm.ir.assert_structural_equal(prefetching.with_prefetches(kernel), kernel)


def prefetched_results(kernel):
    """The lines of each buffer."""
    (steps,) = prefetching.prefetches_of_results(kernel).values()
    loads, found = [nodes(each, tvm.ir.TensorLoad)[0] for each in steps], defaultdict(set)
    counters = set(nodes([each.indices[-1] for each in loads], tvm.ir.Var))
    loops = [each for each in nodes(kernel.body, tvm.tirx.For) if each.loop_var in counters]
    for turns in product(*(range(int(each.extent)) for each in loops)):
        values = {
            loop.loop_var: tvm.tirx.const(turn, "int32") for loop, turn in zip(loops, turns, strict=True)
        }
        for load in loads:
            found[load.source].add(
                int(tvm.sym.Analyzer().simplify(substituted(load.indices[-1], values))) // 16
            )
    return found


def test_a_tile_prefetches_the_lines_of_a_large_result_and_residual():
    assert not any(prefetching.prefetches_of_results(tiled("matmul:96x128x64,then=add")["main"]).values())
    kernel = tiled("matmul:1200x128x64,then=add")["main"]
    assert prefetched_results(kernel) == {each: set(range(1200 * 8)) for each in list(kernel.params)[2:]}


def test_tiles_whose_results_are_transposed_later_prefetch_them_too():
    image, filters = te.placeholder((1, 3, 74, 224)), te.placeholder((32, 3, 7, 7))
    func = te.create_prim_func([image, filters, topi.nn.conv2d_nchw(image, filters, 2, 3, 1)])
    stem = tvm.IRModule({"main": func.with_attr("layout_free_buffers", [1])})
    # A row has as many tiles as transposed squares, and then fewer.
    for guess in Space(stem, targets.resolve("znver5", 1)).first(2):
        kernel = guess.mod["main"]
        assert prefetched_results(kernel) == {kernel.params[-1]: set(range(32 * 37 * 112 // 16))}


def test_a_library_prefetches_its_weights(tmp_path):
    network = network_of("(float[24,256] x) => (y) { y = MatMul(x, large) }", tmp_path)
    _, model = compiled(
        network, AVX2, tmp_path, lambda mod: Space(forms(mod, AVX2)[-1].mod, AVX2).first()[0].schedule
    )
    assert_right(network, model, network.sample_inputs({}, 0))
    assert "prefetch" in subprocess.check_output(["objdump", "-d", tmp_path / "model.so"], text=True)


def attention(tokens, folder):
    text = f"""(float[2,{tokens},8] q, float[2,8,{tokens}] k, float[2,{tokens},8] v) => (y) {{
        s = MatMul(q, k) d = Div(s, two) p = Softmax(d) y = MatMul(p, v) }}"""
    return network_of(text, folder)


@on_both_cpus
def test_attention_s_scores_are_made_a_band_at_a_time_if_they_are_large(cpu, target, tmp_path):
    def guess(mod):
        return Space(forms(mod, cpu)[-1].mod, cpu).first()[0].schedule

    assert len(pipeline.tasks_of(pipeline.fuse(attention(32, tmp_path), cpu), cpu)) == 3
    network = attention(900, tmp_path)
    (task,) = pipeline.tasks_of(pipeline.fuse(network, cpu), cpu)
    schedule = guess(task.mod)
    assert featurize.accesses(schedule, cpu).allocated_bytes.max() <= 4 * 900 * 900 / 3
    _, model = compiled(network, target, tmp_path, lambda _: schedule)
    assert_right(network, model, network.sample_inputs({}, 0))


@pytest.mark.parametrize("zero_points", ["", ", p", ", p, zeros"])
def test_an_integer_matmul_reads_bytes(zero_points, target, tmp_path):
    text = f"(uint8[2,3,8] x, uint8 p) => (y) {{ y = MatMulInteger(x, bytes{zero_points}) }}"
    network = network_of(text, tmp_path)
    tasks, model = compiled(network, target, tmp_path)
    (product,) = (each for each in tasks if "matmul" in each.name)
    assert all(each in signature(product.mod) for each in [("uint8", [2, 3, 8]), ("int8", [8, 6])])
    for cpu in ("haswell", "skylake-avx512"):
        assert any("int16-pairs" in str(each.variant) for each in forms(product.mod, targets.resolve(cpu, 1)))
    assert_right(network, model, {"x": RNG.integers(0, 256, (2, 3, 8), "uint8"), "p": np.array(131, "uint8")})


def test_a_padded_pack_of_a_weight_is_made_as_the_network_is_compiled(target, tmp_path):
    def packed(mod):
        schedule = tvm.s_tir.Schedule(mod)
        schedule.pad_einsum(block := schedule.get_sblock("matmul"), [1, 4, 1])
        schedule.annotate(schedule.cache_read(block, 1, "global"), weights.MARK, weights.OTHER_WORK)
        return schedule

    network = network_of("(float[3,8] x) => (y) { y = MatMul(x, w) }", tmp_path)
    _, model = compiled(network, target, tmp_path, packed)
    shapes = []
    model._machine.set_instrument(
        lambda _, name, *rest: ("matmul" in name and shapes.append(rest[3].shape)) or None
    )
    assert_right(network, model, network.sample_inputs({}, 0))
    assert tuple(shapes[0]) == (8, 8)


def test_inputs_may_lie_anywhere_and_outputs_are_the_caller_s_own(target, tmp_path):
    def vectorized(mod):
        schedule = tvm.s_tir.Schedule(mod)
        schedule.vectorize(schedule.get_loops(nodes(mod["main"].body, tvm.s_tir.SBlock)[0].name_hint)[-1])
        return schedule

    text = """(float[1,16] x) => (y, same, flat, weight) {
        f = Flatten<axis=2>(x) g = Flatten<axis=0>(f) y = Relu(g) same = Identity(x) flat = Flatten<axis=2>(y)
        weight = Identity(w) }"""
    network = network_of(text, tmp_path)
    _, model = compiled(network, target, tmp_path, vectorized)
    values = RNG.standard_normal(40, "float32")
    kept, frozen = values.copy(), values[None, :16].view()
    frozen.flags.writeable = False
    for x in (*(values[None, at : at + 16] for at in range(4)), values[None, :32:2], frozen):
        assert_right(network, model, {"x": x})
        outputs = model(x=x)
        assert not np.shares_memory(outputs["y"], outputs["flat"])
        for each in outputs.values():
            each[...] = 7
    np.testing.assert_array_equal(values, kept)


def test_an_output_outlives_later_calls_and_its_model(target, tmp_path):
    _, model = compiled(network_of("(float[64] x) => (y) { y = Neg(x) }", tmp_path), target, tmp_path)
    outputs = [model(x=np.full(64, value, "float32"))["y"] for value in range(3)]
    del model
    assert [each.mean() for each in outputs] == [0, -1, -2]
    assert json.loads((tmp_path / "model.so.json").read_text())["own_outputs"] == [True]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_a_library_runs_on_the_threads_it_was_tuned_for(tmp_path):
    compiled(
        network_of("(float[4] x) => (y) { y = Neg(x) }", tmp_path), targets.resolve("native", 2), tmp_path
    )
    program = f"""
import tircost, tvm
tircost.CompiledModel({str(tmp_path / "model.so")!r})(x=[1, 2, 3, 4])
print(tvm.get_global_func("runtime.NumThreads")())"""
    unset = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    assert subprocess.check_output([sys.executable, "-c", program], env=unset) == b"2\n"


def test_a_library_with_stock_s_dot_products_compiles(tmp_path):
    def tensorized(mod):
        drawn = Space(mod, vnni).random(Random(0))
        return next(
            each.schedule for each in drawn if "Tensorize" in [i.kind.name for i in each.schedule.trace.insts]
        )

    vnni = targets.resolve("cascadelake", 1)
    builder, kernel = relax.BlockBuilder(), packed_matmul()["main"].without_attr("global_symbol")
    given = [
        relax.Var(name, relax.TensorType(each.shape, each.dtype))
        for name, each in zip("xw", kernel.params[:2], strict=True)
    ]
    with builder.function("main", given):
        call = relax.call_tir(builder.add_func(kernel, "matmul"), given, relax.TensorType((6, 48), "int32"))
        builder.emit_func_output(builder.emit(call))
    (task,) = pipeline.tasks_of(mod := builder.get(), vnni)
    assert (
        building.build(mod, {task: tensorized(task.mod)}, vnni, tmp_path / "model.so").applied[task.name] == 1
    )


def test_the_padding_of_a_packed_weight_holds_nothing_of_the_compiler_s_memory():
    for size in (100, 5000, 70_000):
        np.full(size * 4 + 64, 0xAB, "uint8")  # The next array of this size gets the same memory.
        assert not tensors.zero_tensor([size], "float32").numpy().any()


def test_a_tile_of_avx512_stays_in_registers_while_it_prefetches():
    target = targets.resolve("znver5", 1)
    program = Space(kernels.load("matmul:25x160x256,weights=constant"), target).first()[0].mod
    kernel = prefetching.with_prefetches(weights.timed_part(program)["main"])
    assembly = compile_kernel(tvm.IRModule({"main": kernel}), target, checked=False).inspect_source("asm")
    loop = next(each for each in re.split(r"\n\.LBB\w+:|\tj\w+\t", assembly) if "prefetcht" in each)
    assert len(set(re.findall(r"vfmadd.*(%zmm\d+)\n", loop))) > 16  # More than TVM keeps on the stack.
    assert not re.search(r"vmov\w+\s+%zmm\d+, .*\(", loop)


@pytest.mark.parametrize("columns", [384, 3072])
def test_so_does_a_thread_s_tile_whose_panel_is_written_out_transposed(columns):
    target = targets.resolve("znver3", 2)
    program = Space(kernels.load(f"matmul:64x{columns}x768,layout=nt"), target).first()[0].mod
    kernel = prefetching.with_prefetches(program["main"])
    assembly = compile_kernel(tvm.IRModule({"main": kernel}), target, checked=False).inspect_source("asm")
    loop = max(re.split(r"\n\.LBB\w+:|\tj\w+\t", assembly), key=lambda each: each.count("vfmadd"))
    assert ("prefetcht" in loop) == (columns == 384) and not re.search(r"vmov\w+\s+%ymm\d+, .*\(", loop)


def test_equal_operators_share_a_kernel_only_if_their_numbers_and_operands_are_alike(target, tmp_path):
    text = """(float[3,6] x, float[3,6] z) => (a, b, c, d, e, f) {
        a = Mul(x, x) b = Mul(x, z) c = Mul(z, x) d = Mul(x, two) e = Mul(x, low) f = Mul(z, scale) }"""
    network = network_of(text, tmp_path)
    assert_right(network, compiled(network, target, tmp_path)[1], network.sample_inputs({}, 0))


def test_two_slices_whose_ends_are_inputs_each_have_their_own_shape(target, tmp_path):
    text = """(float[5,6] x, int64[2] a, int64[2] b, int64[2] c) => (float[?,?] y, float[?,?] z) {
        y = Slice(x, a, b) z = Slice(x, a, c) }"""
    network = network_of(text, tmp_path)
    ends = {name: np.array(each) for name, each in zip("abc", [(0, 1), (2, 3), (4, 6)], strict=True)}
    assert_right(network, compiled(network, target, tmp_path)[1], network.sample_inputs(ends, 0))
