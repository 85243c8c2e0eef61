"""Convolutions, pools and resizing along sizes that vary: tuned, and right at each size."""

import json
from itertools import islice, product
from random import Random

import numpy as np
import pytest
import tvm
from tvm import tirx

import tircost
from tircost import frontends
from tircost.compiler import building, pipeline
from tircost.frontends import ranges
from tircost.frontends.ranges import Range
from tircost.graph.dynamic_shapes import marking, scheduling
from tircost.ir.expressions import all_constant
from tircost.ir.walk import nodes
from tircost.measure.building import compile_kernel, lowering
from tircost.space.space import Space
from tircost.space.variants import forms

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

RNG = np.random.default_rng(0)
WEIGHTS = {"w": (16, 16, 3, 3), "each": (16, 1, 3, 3), "scale": (16,), "line": (16, 16, 7)}
UP_AND_DOWN = """(float[1, 16, height, width] x) => (float[1, 16, ?, ?] y) <float[4] twice = {1, 1, 2, 2}> {
    a = Conv<pads = [1, 1, 1, 1]>(x, w)
    b = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(a)
    c = Conv<pads = [1, 1, 1, 1], group = 16>(b, each)
    d = Resize<mode = "linear">(c, , twice)
    y = Add(a, d)
}"""


def saved(graph, folder):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
    used = {name for node in model.graph.node for name in node.input}
    for name in sorted(used & WEIGHTS.keys()):
        values = RNG.standard_normal(WEIGHTS[name], "float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def assert_right(model, path, shapes, values=lambda shape: RNG.standard_normal(shape, "float32")):
    """Give the largest shape first, so that memory beyond a size holds the values of an earlier call."""
    session = onnxruntime.InferenceSession(path)
    for inputs in ({"x": values(shape)} for shape in shapes):
        for found, right in zip(model(inputs).values(), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(found, right, rtol=1e-3, atol=2e-3, strict=True)


def built(path, **bindings):
    return tircost.tune_model(path, work_dir=path.parent, bindings=bindings, trials=0, cores=1)


@pytest.fixture(scope="module")
def stepped(tmp_path_factory):
    path = saved(UP_AND_DOWN, tmp_path_factory.mktemp("windows"))
    return path, built(path, height="2..14:2", width=range(2, 19, 2))


def test_windows_are_tuned_and_right_at_every_size(stepped):
    path, result = stepped
    assert result.matches and list(result.tasks["applied"]) == list(result.tasks["calls"])
    assert result.tasks["task"].str.contains("conv|pool|take").sum() == 4
    assert_right(result.load(), path, product([1], [16], range(14, 0, -2), range(18, 0, -2)))


def test_a_size_between_two_steps_is_refused_whoever_calls(stepped):
    _, result = stepped
    x = np.zeros((1, 16, 4, 5), "float32")
    with pytest.raises(tircost.TircostError, match=r"for width=2\.\.18:2"):
        result.load()(x=x)
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(result.library)), tvm.cpu())["main"]
    with pytest.raises(ValueError, match=r"width=2\.\.18:2"):
        main(tvm.runtime.tensor(x))
    assert json.loads(result.library.with_suffix(".so.json").read_text())["format"] == 3


def test_a_model_that_needs_a_step_says_so(stepped, cli, tmp_path):
    done = cli("tune", stepped[0], "--input", "x=1x16x2..14x2..18", "--work-dir", tmp_path, "--trials", 0)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "32..640:32" in done.stderr


@pytest.mark.parametrize(
    ("given", "right"),
    [
        ("32..640:32", Range(32, 640, 32)),
        (" 32 .. 650 : 32", Range(32, 640, 32)),
        (range(33, 98, 32), Range(33, 97, 32)),
        ("8..9:4", 8),
        (range(9, 1, -1), None),
    ],
)
def test_a_range_takes_a_step(given, right):
    assert ranges.parsed(given) == right


def test_the_sizes_that_are_checked_lie_on_the_steps():
    both = {"a": Range(33, 97, 32), "b": Range(5, 4000, 5)}
    samples = ranges.samples({}, both, {})
    assert len(samples) > 2 and all(size in both[name] for each in samples for name, size in each.items())


def kernel_of(nodes, shape, sizes, target, folder):
    dimensions = ", ".join(map(str, shape))
    path = saved(f"(float[{dimensions}] x) => (float[{', '.join('?' * len(shape))}] y) {{ {nodes} }}", folder)
    mod = pipeline.fuse(frontends.load(path, {}, sizes), target)
    ((name, task),) = building.by_kernel(mod, pipeline.tasks_of(mod, target)).items()
    return path, mod[name], task


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Conv<pads = [1, 1, 1, 1]>(x, w)",
        "y = Conv<pads = [2, 0, 1, 3], strides = [2, 3], dilations = [1, 2]>(x, w)",
        "y = MaxPool<kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 1]>(x)",
    ],
)
def test_no_schedule_or_variant_sees_beyond_an_image(nodes, target, tmp_path):
    path, kernel, task = kernel_of(nodes, [1, 16, "h", "v"], {"h": "2..10", "v": "2..13"}, target, tmp_path)
    session, weights = onnxruntime.InferenceSession(path), onnx.load(path).graph.initializer
    weights = [tvm.runtime.tensor(onnx.numpy_helper.to_array(each).copy()) for each in weights]
    spaces = [Space(each.mod, target) for each in forms(task.mod, target, varies=True)[1:]]
    candidates = [*(each.first()[0] for each in spaces), *islice(spaces[0].random(Random(0)), 1)]
    for candidate in candidates:
        assert scheduling.fits(kernel, candidate)
        run = compile_kernel(scheduling.program_of(kernel, candidate), target)["main"]
        for height, width in product((10, 9, 6, 3, 2), range(13, 1, -1)):
            memory = tvm.runtime.tensor(np.full(16 * 11 * 14, np.nan, "float32"))
            values = RNG.uniform(-2, -1, (1, 16, height, width)).astype("float32")
            (right,) = session.run(None, {"x": values})
            y = tvm.runtime.empty(right.shape)
            run(memory._create_view(values.shape).copyfrom(values), *weights, y)
            np.testing.assert_allclose(y.numpy(), right, rtol=1e-3, atol=2e-3)


def test_no_stage_works_on_more_than_the_image_needs(target, tmp_path):
    sizes = {"h": "2..40", "v": "2..40"}
    _, kernel, task = kernel_of(
        "y = Conv<pads = [1, 1, 1, 1]>(x, w)", [1, 16, "h", "v"], sizes, target, tmp_path
    )
    every = forms(task.mod, target, varies=True)
    assert any("winograd" in (each.variant or "") for each in every)
    for form in every:
        marked = scheduling.scheduled(kernel, tvm.s_tir.Schedule(form.mod))
        tests = {
            each.then_case: marking.marked_predicates(each) for each in nodes(marked.body, tirx.IfThenElse)
        }
        for store in nodes(marked.body, tirx.BufferStore):
            is_of_weights = store.buffer.name.endswith(("taps", "weights"))
            assert len({each.size for each in tests.get(store, ())}) == (0 if is_of_weights else 2)


def test_winograd_along_a_line_serves_every_length(target, tmp_path):
    conv = "y = Conv<pads = [9, 9], dilations = [3]>(x, line)"
    path, kernel, task = kernel_of(conv, [1, 16, "n"], {"n": "1..1300"}, target, tmp_path)
    (form,) = (each for each in forms(task.mod, target, varies=True) if each.variant == "winograd-line")
    run = compile_kernel(scheduling.program_of(kernel, Space(form.mod, target).first()[0]), target)["main"]
    weights = tvm.runtime.tensor(onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0]).copy())

    def convolve(given):
        shape = given["x"].shape
        x, y = (tvm.runtime.tensor(np.full(16 * 1400, np.nan, "float32")) for _ in "xy")
        run(x._create_view(shape).copyfrom(given["x"]), weights, y._create_view(shape))
        assert np.isnan(y.numpy()[given["x"].size :]).all()
        return {"y": y._create_view(shape).numpy()}

    assert_right(convolve, path, [(1, 16, n) for n in (1300, 1299, *range(600, 380, -7), *range(30, 0, -1))])


def test_a_pool_pads_with_minus_infinity(tmp_path):
    pool = "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)"
    model = built(
        saved(f"(float[1, 4, h, v] x) => (float[1, 4, ?, ?] y) {{ {pool} }}", tmp_path), h="2..9", v="2..9"
    )
    assert (model.load()(x=np.full((1, 4, 5, 3), -np.inf, "float32"))["y"] == -np.inf).all()


def resize(mode, coordinates, operands, rounding="round_prefer_floor"):
    attributes = (
        f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"'
    )
    return f"Resize<{attributes}>(x, , {operands})"


@pytest.mark.parametrize(
    "calls",
    [
        [
            resize("nearest", "asymmetric", "thrice", "floor"),
            resize("nearest", "half_pixel", "thrice"),
            resize("nearest", "asymmetric", "thrice", "ceil"),
            resize("nearest", "half_pixel", "half", "round_prefer_ceil"),
            resize("nearest", "asymmetric", ", fixed", "floor"),
            resize("linear", "align_corners", "thrice"),
            resize("linear", "pytorch_half_pixel", "half"),
            resize("linear", "half_pixel", ", fixed"),
            resize("cubic", "half_pixel", "thrice"),
        ],
        [
            "MaxPool<kernel_shape = [1, 3], strides = [1, 2], ceil_mode = 1>(x)",
            "AveragePool<kernel_shape = [1, 2], strides = [1, 2], ceil_mode = 1>(x)",
            "AveragePool<kernel_shape = [1, 3], pads = [0, 1, 0, 1], count_include_pad = 1>(x)",
            "GlobalAveragePool(x)",
            "InstanceNormalization(x, scale, scale)",
            "ConvTranspose<strides = [1, 2], pads = [1, 1, 1, 1]>(x, w)",
        ],
    ],
    ids=["resizing", "pools and norms"],
)
def test_operators_follow_a_width(calls, tmp_path):
    outputs = ", ".join(f"float[?, ?, ?, ?] y{at}" for at in range(len(calls)))
    constants = (
        "float[4] thrice = {1, 1, 1, 3}, float[4] half = {1, 1, 1, 0.5}, int64[4] fixed = {1, 16, 2, 7}"
    )
    body = " ".join(f"y{at} = {each}" for at, each in enumerate(calls))
    path = saved(f"(float[1, 16, 2, n] x) => ({outputs}) <{constants}> {{ {body} }}", tmp_path)
    result = built(path, n="3..21")
    assert not [each for each in result.untuned if "conv" in each or "normalize" in each]
    assert sum("avg_pool" in each for each in result.untuned) <= 1  # That whose last window is cut short.
    assert_right(result.load(), path, product([1], [16], [2], range(21, 2, -1)))


def test_a_repeated_image_is_fused_with_the_rows_after_it(tmp_path):
    graph = """(float[1, 2, h, v] x) => (float[?, ?, ?, ?] y) <float[4] twice = {1, 1, 2, 2}> {
        large = Resize(x, , twice)    y = LogSoftmax(large) }"""
    path = saved(graph, tmp_path)
    assert_right(built(path, h="1..3", v="1..9").load(), path, product([1], [2], (3, 1), range(9, 0, -1)))


def test_a_norm_takes_a_range_from_zero(tmp_path):
    path = saved(
        "(float[1, 16, n] x) => (float[1, 16, n] y) { y = InstanceNormalization(x, scale, scale) }", tmp_path
    )
    assert_right(built(path, n="0..6").load(), path, product([1], [16], range(6, 1, -1)))


def test_an_image_that_the_model_pads_to_a_multiple_is_tuned(tmp_path):
    graph = """(float[1, 16, 3, n] x) => (float[?, ?, ?, ?] y) <int64[1] four = {4}, int64[7] none = {0,0,0,0,0,0,0}> {
        width = Shape<start = 3>(x)    over = Mod(width, four)    short = Sub(four, over)    more = Mod(short, four)
        pads = Concat<axis = 0>(none, more)    padded = Pad(x, pads)    y = Conv(padded, w) }"""
    path = saved(graph, tmp_path)
    result = built(path, n="1..12")
    assert result.tasks["task"].str.contains("conv").any()
    assert_right(result.load(), path, product([1], [16], [3], range(12, 0, -1)))


def test_a_convolution_that_is_quantized_in_each_call_is_tuned(tmp_path):
    graph = """(float[1, 16, 3, n] x) => (int32[?, ?, ?, ?] y) {
        bytes = Cast<to = 3>(w)    steps, size, zero = DynamicQuantizeLinear(x)
        y = ConvInteger<pads = [1, 1, 0, 2]>(steps, bytes, zero) }"""
    path = saved(graph, tmp_path)
    result = built(path, n="1..9")
    assert result.tasks["task"].str.contains("conv").any()
    shapes = product([1], [16], [3], range(9, 0, -1))
    assert_right(
        result.load(), path, shapes, lambda shape: np.resize(np.arange(-100, 156, 15, "float32"), shape)
    )


@pytest.mark.slow
def test_an_exported_program_interpolates_any_size(tmp_path):
    torch = pytest.importorskip("torch")

    class Scales(torch.nn.Module):
        def forward(self, x):
            resized = torch.nn.functional.interpolate
            return (
                *(resized(x, scale_factor=each) for each in (2, 3, 0.5)),
                resized(x, scale_factor=2, mode="bilinear"),
                resized(x, (3, 7), mode="bilinear"),
                resized(x, (5, 9), mode="bilinear", align_corners=True),
                torch.nn.functional.adaptive_max_pool2d(x, 1),
            )

    sizes = {"x": {3: torch.export.Dim.AUTO}}
    program = torch.export.export(Scales(), (torch.randn(1, 2, 4, 10),), dynamic_shapes=sizes)
    model = tircost.tune_model(
        program, work_dir=tmp_path, shapes={"x": "1x2x4x4..14"}, trials=0, cores=1
    ).load()
    for x in (torch.randn(1, 2, 4, width) for width in range(14, 3, -1)):
        for found, right in zip(model(x=x.numpy()).values(), Scales()(x), strict=True):
            np.testing.assert_allclose(found, right.numpy(), atol=1e-5, strict=True)


def test_scratch_memory_keeps_its_size_under_loops_that_end_early(target, tmp_path):
    """A size that followed the loops would be negative in a tile that lies beyond the image."""
    sizes = {"h": "2..10", "v": "2..43"}
    _, kernel, task = kernel_of(
        "y = Conv<pads = [1, 1, 1, 1]>(x, w)", [1, 16, "h", "v"], sizes, target, tmp_path
    )
    program = scheduling.program_of(kernel, Space(forms(task.mod, target)[-1].mod, target).first()[0])
    with target, lowering(program, target) as name:
        lowered = tirx.get_tir_pipeline(name)[0](tirx.transform.BindTarget(target.with_host(target))(program))
    shapes = [each.buffer.shape for each in nodes(lowered["main"].body, tirx.AllocBuffer)]
    assert shapes and all(map(all_constant, shapes))
