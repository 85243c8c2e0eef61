"""Lengths that a model computes from its data, as a speech synthesizer does from each sound's duration."""

import numpy as np
import pytest

import tircost
from tircost.compiler.tune_model import model_tasks

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.conformance import onnx_models  # noqa: E402

HEAD = '<ir_version: 8, opset_import: ["": 17]>'
# Each frame gets the features of the sounds that have begun.
SPEECH = f"""{HEAD} g (float[4] durations, float[4, 16] features) => (float[frames, 16] y)
<int64 zero = {{0}}, float first = {{0}}, float step = {{1}}, int64[1] across = {{1}}> {{
    whole = Ceil(durations)
    starts = CumSum<exclusive = 1>(whole, zero)
    total = ReduceSum<keepdims = 0>(whole)
    frames = Range(first, total, step)
    column = Unsqueeze(frames, across)
    has_begun = GreaterOrEqual(column, starts)
    path = Cast<to = 1>(has_begun)
    y = MatMul(path, features)
}}"""
FEATURES = np.random.default_rng(0).standard_normal((4, 16), "float32")


def assert_alike(library, model, **given):
    for found, wanted in zip(library(given).values(), onnx_models.by_onnxruntime(model)(given), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def speech(folder, durations, **options):
    onnx.save(onnx.parser.parse_model(SPEECH), path := folder / "speech.onnx")
    given = {"durations": np.array(durations, "float32")}
    return tircost.tune_model(path, work_dir=folder, trials=0, cores=1, show=False, inputs=given, **options)


def test_a_contraction_along_such_a_length_is_tuned_for_a_range(tmp_path):
    result = speech(tmp_path, [1, 2, 3, 4], bindings={"computed": "1..50"})
    assert result.matches and not any("matmul" in name for name in result.untuned)
    library, model = result.load(), onnx.parser.parse_model(SPEECH)
    for durations in ([1, 0, 0, 0], [3.2, 1, 7, 2], [20, 10, 10, 10]):
        assert_alike(library, model, durations=np.array(durations, "float32"), features=FEATURES)
    for durations in ([0, 0, 0, 0], [20, 10, 10, 11]):
        with pytest.raises(tircost.TircostError, match=r"outside 1\.\.50.*--bind computed=1\.\.100"):
            library(durations=np.array(durations, "float32"), features=FEATURES)


def test_sample_inputs_beyond_the_range_are_named_and_do_not_fail_the_library(tmp_path):
    result = speech(tmp_path, [1, 2, 3, 4000])
    assert result.matches and "--bind computed=1..4096" in " ".join(result.notes)


def test_the_range_must_be_one(tmp_path):
    with pytest.raises(tircost.TircostError, match="computed must be a range"):
        speech(tmp_path, [1, 2, 3, 4], bindings={"computed": 50})


def test_a_length_that_is_shorter_than_a_window_is_an_error():
    model = onnx.parser.parse_model(f"""{HEAD} g (float end, float[1, 1, 5] w) => (y)
    <float first = {{0}}, float step = {{1}}, int64[2] front = {{0, 1}}> {{
        frames = Range(first, end, step)
        line = Unsqueeze(frames, front)
        filtered = Conv(line, w)
        y = MaxPool<kernel_shape = [2]>(filtered)
    }}""")
    library, w = onnx_models.compiled(model, scheduled=False), FEATURES[:1, None, :5]
    assert_alike(library, model, end=np.array(6, "float32"), w=w)
    for end in (1, 4, 5):
        with pytest.raises(tircost.TircostError, match=r"outside 6\.\.2048"):
            library(end=np.array(end, "float32"), w=w)


def test_a_length_that_no_contraction_uses_has_no_limit():
    model = onnx.parser.parse_model(
        f"{HEAD} g (int64 a, int64 b) => (y) <int64 step = {{-3}}> {{ y = Range(a, b, step) }}"
    )
    library = onnx_models.compiled(model, scheduled=False)
    for a, b in ((30_000, -5), (4, 4), (1, 9), (7, 1)):
        assert_alike(library, model, a=np.array(a), b=np.array(b))


def test_a_mask_from_the_longest_length_leaves_its_tensor_s_range(tmp_path):
    model = onnx.parser.parse_model(f"""{HEAD} g (float[n, 8] x, int64[1] lengths, float[8, 8] w) => (y)
    <int64 zero = {{0}}, int64 one = {{1}}, int64[1] across = {{1}}, float none = {{0}}> {{
        longest = ReduceMax<keepdims = 0>(lengths)
        places = Range(zero, longest, one)
        is_inside = Less(places, lengths)
        mask = Unsqueeze(is_inside, across)
        masked = Where(mask, x, none)
        y = MatMul(masked, w)
    }}""")
    onnx.save(model, tmp_path / "model.onnx")
    assert any("matmul" in each.name for each in model_tasks(tmp_path / "model.onnx", bindings={"n": "2..9"}))
    library = onnx_models.compiled(model, scheduled=False, n="2..9")
    given = {"x": FEATURES.reshape(8, 8)[:5], "w": FEATURES.reshape(8, 8)}
    for length in (5, 1):
        assert_alike(library, model, **given, lengths=np.array([length]))
    for length in (4, 6, 0):
        with pytest.raises(tircost.TircostError, match="out of range"):
            library(**given, lengths=np.array([length]))


def test_an_assignment_through_a_mask_as_torch_exports_it():
    model = onnx.parser.parse_model(f"""{HEAD} g (float[6] x, float[6] z) => (y)
    <float none = {{0}}, int64[1] first = {{0}}> {{
        wanted = Greater(x, none)
        offered = Greater(z, none)
        values = Compress(z, offered)
        places = NonZero(wanted)
        points = Transpose(places)
        count = Shape<end = 1>(points)
        updates = Slice(values, first, count)
        y = ScatterND(x, points, updates)
    }}""")
    library, x = onnx_models.compiled(model, scheduled=False), np.array([1, -1, 2, -2, 3, -3], "float32")
    assert_alike(library, model, x=x, z=np.arange(6, dtype="float32"))
    assert_alike(library, model, x=-abs(x), z=x)
    with pytest.raises(tircost.TircostError, match="out of range"):
        library(x=abs(x), z=x)


def test_sizes_that_only_their_values_show_to_be_equal():
    """The relative positions of VITS, a range of floats up to a size, and a resizing by 300 and back."""
    model = onnx.parser.parse_model(f"""{HEAD} g (float[n] x, float[9] table) => (y, z, w)
    <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] five = {{5}},
    float first = {{0}}, float step = {{1}}, float[2] up = {{1, 300}}, float[2] down = {{1, 0.0033333334}}> {{
        n = Shape(x)
        over = Sub(n, five)
        padding = Max(over, zero)
        pads = Concat<axis = 0>(padding, padding)
        padded = Pad(table, pads)
        under = Sub(five, n)
        start = Max(under, zero)
        twice = Mul(n, two)
        count = Sub(twice, one)
        end = Add(start, count)
        used = Slice(padded, start, end)
        y = Reshape(used, count)
        size = Squeeze(n)
        limit = Cast<to = 1>(size)
        places = Range(first, limit, step)
        z = Add(places, x)
        row = Unsqueeze(x, zero)
        long = Resize<mode = "linear">(row, , up)
        short = Resize<mode = "linear">(long, , down)
        w = Add(short, x)
    }}""")
    library = onnx_models.compiled(model, scheduled=False, n="1..40")
    for length in (1, 4, 5, 40):
        assert_alike(library, model, x=FEATURES.ravel()[:length], table=FEATURES[0, :9])
