"""One library for a range of sizes: right at each of them, and refusing any other."""

import subprocess
from itertools import islice, product
from random import Random

import numpy as np
import pytest
import tvm

import tircost
from tircost import frontends, targets
from tircost.compiler import building, pipeline
from tircost.compiler.fallbacks import usable_schedules
from tircost.compiler.tune_model import model_tasks
from tircost.frontends.ranges import Range
from tircost.graph.dynamic_shapes import scheduling
from tircost.ir.walk import nodes
from tircost.measure.building import compile_kernel
from tircost.space.space import Space
from tircost.space.variants import forms
from tircost.tuning.result import TuneResult

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

RNG = np.random.default_rng(0)
# Attention over a cache, with shapes and a mask that the graph computes, as an exported one does.
STEP = """(float[tokens, 8] x, float[past, 8] cache) => (float[tokens, 8] y, float[?, 8] keys, float[8] mean)
    <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}, float hidden = {-1e9}> {
    new = MatMul(x, w)
    keys = Concat<axis = 0>(cache, new)
    old_shape = Shape(cache)    before = Gather(old_shape, zero)
    new_shape = Shape(keys)     total = Gather(new_shape, zero)
    places = Range(zero, total, one)
    own = Range(before, total, one)
    column = Unsqueeze(own, last)
    later = Greater(places, column)
    turned = Transpose(keys)
    scores = MatMul(x, turned)
    masked = Where(later, hidden, scores)
    shares = Softmax(masked)
    y = MatMul(shares, keys)
    mean = ReduceMean<axes = [0], keepdims = 0>(keys)
}"""


def saved(graph, folder):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(RNG.standard_normal((8, 8), "float32"), "w"))
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def step_inputs(tokens, past):
    return {
        "x": RNG.standard_normal((tokens, 8), "float32"),
        "cache": RNG.standard_normal((past, 8), "float32"),
    }


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    return saved(STEP, tmp_path_factory.mktemp("ranges"))


@pytest.fixture(scope="module")
def tuned(step):
    sizes = {"shapes": {"x": "1..19x8"}, "bindings": {"past": range(21)}}
    return tircost.tune_model(step, work_dir=step.parent, trials=0, cores=1, **sizes)


def test_a_library_is_right_at_every_size(step, tuned):
    assert tuned.matches and list(tuned.tasks["applied"]) == list(tuned.tasks["calls"])
    assert tuned.tasks["task"].str.contains("matmul").sum() == 3
    model, session = tuned.load(), onnxruntime.InferenceSession(step)
    assert model.ranges == {"tokens": Range(1, 19), "past": Range(0, 20)}
    # Downwards, so that memory beyond a size holds the values of an earlier call.
    for sizes in product(range(19, 0, -1), range(20, -1, -1)):
        inputs = step_inputs(*sizes)
        for found, right in zip(model(inputs).values(), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(found, right, atol=1e-4, strict=True)


def test_a_size_outside_the_range_is_refused_whoever_calls(tuned):
    with pytest.raises(tircost.TircostError, match=r"x has the shape \(20, 8\), .* for tokens=1\.\.19"):
        tuned.load()(step_inputs(20, 0))
    with pytest.raises(tircost.TircostError, match=r"cache must have the shape \('past', 8\)"):
        tuned.load()(step_inputs(2, 2) | {"cache": np.zeros((2, 9), "float32")})
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(tuned.library)), tvm.cpu())["main"]
    for sizes, cause in [((0, 3), r"tokens=1\.\.19"), ((3, 21), r"past=0\.\.20")]:
        with pytest.raises(ValueError, match=cause):
            main(*map(tvm.runtime.tensor, step_inputs(*sizes).values()))


def test_a_library_for_a_range_has_a_profile(tuned, cli):
    shown = cli("profile", tuned.library).stdout
    assert "matmul" in shown and "for the largest sizes" in shown


@pytest.mark.parametrize(
    ("nodes", "shape", "right"),
    [
        ("t = Transpose(x) y = MatMul(t, x)", lambda n: (n, 8), lambda x: x.T @ x),
        ("y = ReduceMax<axes = [1]>(x)", lambda n: (3, n), lambda x: x.max(1, keepdims=True)),
        ("y = ReduceMax(x)", lambda n: (n, 24), lambda x: x.max(keepdims=True)),
    ],
)
def test_no_schedule_takes_in_what_lies_beyond_a_size(nodes, shape, right, target, tmp_path):
    sizes = ", ".join(map(str, shape("n")))
    path = saved(f"(float[{sizes}] x) => (float[?, ?] y) {{ {nodes} }}", tmp_path)
    mod = pipeline.fuse(frontends.load(path, {}, {"n": "1..41"}), target)
    ((name, task),) = building.by_kernel(mod, pipeline.tasks_of(mod, target)).items()
    space = Space(forms(task.mod, target)[-1].mod, target)
    for candidate in (space.first()[0], *islice(space.random(Random(0)), 2)):
        kernel = compile_kernel(scheduling.program_of(mod[name], candidate), target)["main"]
        for size in range(41, 0, -1):
            memory = tvm.runtime.tensor(np.full(41 * 24, 1e6, "float32"))
            x = memory._create_view(shape(size)).copyfrom(RNG.uniform(-2, -1, shape(size)).astype("float32"))
            y = tvm.runtime.empty(right(x.numpy()).shape)
            kernel(*[x] * (len(mod[name].params) - 1), y)
            np.testing.assert_allclose(y.numpy(), right(x.numpy()), rtol=1e-5)


def test_a_partial_tile_is_right_with_any_count_of_rows(target, tmp_path):
    path = saved("(float[n, 96] x, float[96, 32] z) => (float[n, 32] y) { y = MatMul(x, z) }", tmp_path)
    mod = pipeline.fuse(frontends.load(path, {}, {"n": "1..24"}), target)
    ((name, task),) = building.by_kernel(mod, pipeline.tasks_of(mod, target)).items()
    kernel = compile_kernel(scheduling.program_of(mod[name], Space(task.mod, target).first()[0]), target)[
        "main"
    ]
    for rows in range(1, 25):
        x, z = RNG.standard_normal((rows, 96), "float32"), RNG.standard_normal((96, 32), "float32")
        y = tvm.runtime.empty((rows, 32))
        kernel(tvm.runtime.tensor(x), tvm.runtime.tensor(z), y)
        np.testing.assert_allclose(y.numpy(), x @ z, atol=1e-4)


def test_a_winner_that_holds_only_at_the_largest_size_is_replaced(target, tmp_path):
    path = saved("(float[n, 8] x) => (float[n, 8] y) { y = Relu(x) }", tmp_path)
    mod = pipeline.fuse(frontends.load(path, {}, {"n": "1..41"}), target)
    ((name, task),) = building.by_kernel(mod, pipeline.tasks_of(mod, target)).items()
    result = TuneResult.empty(task, target, tmp_path, "trials", "")
    result.schedule = flat = tvm.s_tir.Schedule(task.mod)
    (block,) = flat.get_child_blocks(flat.get_sblock("root"))
    flat.transform_layout(flat.cache_read(block, 0, "global"), ("write", 0), lambda i, j: [i * 8 + j])
    assert not scheduling.fits(mod[name], flat)
    assert (
        scheduling.fits(mod[name], usable_schedules(mod, [task], [result], target)[task]) and result.checked
    )


def test_a_winner_whose_vectors_lie_along_a_small_size_is_replaced(target, tmp_path):
    path = saved("(float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", tmp_path)
    mod = pipeline.fuse(frontends.load(path, {}, {"n": "1..8"}), target)
    ((name, task),) = building.by_kernel(mod, pipeline.tasks_of(mod, target)).items()
    result = TuneResult.empty(task, target, tmp_path, "trials", "")
    result.schedule = along = tvm.s_tir.Schedule(task.mod)
    rows, columns, terms = along.get_loops(along.get_sblock("matmul"))
    along.reorder(columns, terms, rows)
    along.vectorize(rows)
    assert scheduling.fits(mod[name], along) and not scheduling.suits_small_sizes(mod[name], along)
    assert scheduling.suits_small_sizes(mod[name], usable_schedules(mod, [task], [result], target)[task])


def test_a_relax_module_takes_a_range(target, tmp_path):
    builder, rows = tvm.relax.BlockBuilder(), tvm.tirx.Var("rows", "int64")
    x = tvm.relax.Var("x", tvm.relax.TensorType([rows, 4], "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(tvm.relax.op.sum(x, 0))
    result = tircost.tune_model(builder.get(), target, work_dir=tmp_path, bindings={"rows": "2..9"}, trials=0)
    assert result.matches and result.load()(x=np.ones((7, 4), "float32"))["output"].tolist() == [7] * 4


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("tune", "--input", "x=9..2x8"), "Write its ends in order"),
        (("tune", "--input", "x=1..9x1..8"), "does not fit"),
        (("tune", "--input", "x=1..9x8"), "cache has the open shape"),
        (("tune", "--bind", "tokens=1..9,past=tokens+more"), "no input has a size more"),
        (("tune", "--bind", "tokens=1..9,past=2", "--target", "nvidia/nvidia-a100"), "is for a CPU"),
        (("predict", "--bind", "tokens=1..9,past=2"), "for one size"),
    ],
)
def test_a_mistake_gets_one_line(step, cli, tmp_path, args, message):
    done = cli(args[0], step, *args[1:], *(("--trials", 0, "--work-dir", tmp_path) * (args[0] == "tune")))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_a_range_that_the_model_does_not_allow_is_refused(cli, tmp_path):
    graph = "(float[n] x) => (float[?, 2] y) <int64[2] pairs = {-1, 2}> { y = Reshape(x, pairs) }"
    done = cli("tune", saved(graph, tmp_path), "--input", "x=2..8", "--work-dir", tmp_path, "--trials", 0)
    assert done.returncode == 2 and "does not fit every size in the range" in done.stderr
    assert "A range is for `tircost tune`" in cli("predict", "matmul:8x8x8", "--bind", "n=1..8").stderr


def test_a_kernel_of_fixed_sizes_does_not_vary_with_its_neighbours(target, tmp_path):
    graph = "(float[n, 8] x, float[2, 8] z) => (float[n, 8] y, float[2, 8] fixed) { y = MatMul(x, w) fixed = Relu(z) }"
    tasks = model_tasks(saved(graph, tmp_path), target, bindings={"n": "1..9"})
    assert {each.name.rstrip("0123456789"): each.varies for each in tasks} == {"matmul": True, "relu": False}


@pytest.mark.parametrize(("batch", "lengths"), [("b", "1..9"), ("3", "1..9:4")])
def test_a_layer_takes_a_batch_of_sequences_as_one_run_of_rows(batch, lengths, tmp_path):
    """The second product adds something for each position, so it has to tell the sequences apart."""
    graph = f"""(float[{batch}, t, 8] x, float[t, 8] at) => (float[{batch}, t, 8] y, float[{batch}, t, 8] z) {{
        s = MatMul(x, w) r = Add(s, x) y = Relu(r) p = MatMul(y, w) z = Add(p, at) }}"""
    path, bindings = saved(graph, tmp_path), {"t": lengths} | ({"b": "1..4"} if batch == "b" else {})
    result = tircost.tune_model(path, work_dir=tmp_path / "run", bindings=bindings, trials=0, show=False)
    assert sorted("rows" in each for each in result.tasks["task"]) == [False, True]
    assert set(result.tasks["rule"]) == {"cpu"}
    library, session = result.load(), onnxruntime.InferenceSession(path)
    for count, tokens in product(range(1, 5) if batch == "b" else [3], (1, 5, 9)):
        inputs = {
            "x": RNG.standard_normal((count, tokens, 8), "float32"),
            "at": np.eye(tokens, 8, dtype="float32"),
        }
        for found, wanted in zip(library(inputs).values(), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_threads_share_the_heads_of_a_batch_that_varies(tmp_path):
    graph = "(float[b,4,t,16] q, float[b,4,16,t] k) => (float[b,4,t,t] y) { s = MatMul(q, k) y = Softmax(s) }"
    path, bindings = saved(graph, tmp_path), {"b": "1..6", "t": "1..80"}
    target = targets.resolve("znver3", 2)
    mod = pipeline.fuse(frontends.load(path, {}, bindings), target)
    for name, task in building.by_kernel(mod, pipeline.tasks_of(mod, target)).items():
        form = forms(task.mod, target, varies=True)[-1]
        func = scheduling.scheduled(mod[name], Space(form.mod, target).first()[0].schedule)
        shared = [each for each in nodes(func.body, tvm.tirx.For) if each.kind == tvm.tirx.ForKind.PARALLEL]
        assert [int(each.extent) for each in shared] == [24]
    options = {"work_dir": tmp_path / "run", "bindings": bindings, "trials": 0, "show": False}
    library, session = tircost.tune_model(path, target, **options).load(), onnxruntime.InferenceSession(path)
    for count, tokens in product((1, 5), (3, 37)):
        q = RNG.standard_normal((count, 4, tokens, 16), "float32")
        inputs = {"q": q, "k": q.reshape(count, 4, 16, tokens)}
        np.testing.assert_allclose(library(inputs)["y"], session.run(None, inputs)[0], atol=1e-5)


def test_a_library_for_a_range_prefetches_its_weights(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[n, 256] x) => (float[n, 128] y) { y = MatMul(x, w) }'
    )
    w = RNG.standard_normal((256, 128), "float32")
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(model, tmp_path / "m.onnx")
    options = {
        "work_dir": tmp_path / "run",
        "bindings": {"n": "1..60"},
        "trials": 0,
        "cores": 1,
        "show": False,
    }
    result = tircost.tune_model(tmp_path / "m.onnx", "znver3", **options)
    assert "prefetch" in subprocess.check_output(["objdump", "-d", result.library], text=True)
    for x in (RNG.standard_normal((rows, 256), "float32") for rows in (1, 7, 60)):
        np.testing.assert_allclose(result.load()(x=x)["y"], x @ w, atol=1e-3)
