"""LSTM, GRU and RNN beside onnxruntime, with the options that ONNX's node tests leave out."""

import numpy as np
import pytest

import tircost
from tircost import frontends

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.conformance import onnx_models  # noqa: E402

STEPS, BATCH, WIDTH, HIDDEN = 9, 3, 4, 5
LAYERS = {
    "LSTM": (4, "clip = 1.5", "x, w, r, b, n, h, h, p", "y, last, memory"),
    "GRU": (3, "linear_before_reset = 1", "x, w, r, b, n, h", "y, last"),
    "RNN": (1, 'activations = ["Relu", "Tanh"]', "x, w, r, , n", "y, last"),
}


def model_of(operator, rng, steps=STEPS, batch=BATCH, hidden=HIDDEN, options=None):
    gates, usual, inputs, outputs = LAYERS[operator]
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[{steps}, {batch}, {WIDTH}] x, int32[{batch}] n) => ({outputs})
        {{ {outputs} = {operator}<hidden_size = {hidden}, direction = "bidirectional", {options or usual}>
        ({inputs}) }}""")
    rows = gates * hidden
    shapes = {"w": (rows, WIDTH), "r": (rows, hidden), "b": (2 * rows,), "p": (3 * hidden,)}
    for name, shape in shapes.items():
        weights = rng.normal(0, hidden**-0.5, (2, *shape)).astype("f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    model.graph.input.append(onnx.helper.make_tensor_value_info("h", 1, [2, batch, hidden]))
    return model


def inputs_of(rng, steps, lengths, hidden=HIDDEN):
    x, h = (
        rng.standard_normal(shape, "float32")
        for shape in ((steps, len(lengths), WIDTH), (2, len(lengths), hidden))
    )
    return {"x": x, "n": np.array(lengths, "int32"), "h": h}


def case_of(operator, rng):
    model, given = model_of(operator, rng), inputs_of(rng, STEPS, [9, 4, 0])
    return onnx_models.Case(operator, model, [(given, [onnx_models.by_onnxruntime(model)(given)])], atol=1e-5)


def assert_alike(library, model, given):
    for found, wanted in zip(library(given).values(), onnx_models.by_onnxruntime(model)(given), strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5, strict=True)


@pytest.mark.slow
def test_both_directions_stop_at_each_sequence_s_length():
    cases = [case_of(operator, np.random.default_rng(0)) for operator in LAYERS]
    assert onnx_models.outcomes(cases) == dict.fromkeys(LAYERS, ("right", ""))


@pytest.mark.parametrize(
    ("operator", "options"),
    [
        ("LSTM", None),
        ("GRU", "linear_before_reset = 0"),
        pytest.param("GRU", None, marks=pytest.mark.slow),
        pytest.param("RNN", None, marks=pytest.mark.slow),
        pytest.param("LSTM", "input_forget = 1", marks=pytest.mark.slow),
    ],
)
def test_a_loop_takes_any_length_and_batch(operator, options):
    """The hidden size fills one panel and a part, and four rows are a tile and one more."""
    rng = np.random.default_rng(0)
    model = model_of(operator, rng, "steps", "batch", 37, options)
    library = onnx_models.compiled(model, scheduled=False, steps="1..5000", batch="1..4")
    for steps, lengths in ((1, [1]), (7, [7, 3, 0, 6]), (1500, [1500, 2])):
        assert_alike(library, model, inputs_of(rng, steps, lengths, 37))


def test_an_activation_that_the_loop_lacks_is_unrolled_over_a_range():
    rng = np.random.default_rng(0)
    model = model_of("RNN", rng, "steps", 1, options='activations = ["Softsign", "Tanh"]')
    library = onnx_models.compiled(model, scheduled=False, steps="1..3")
    for steps in (1, 2, 3):
        assert_alike(library, model, inputs_of(rng, steps, [steps]))


def test_a_layer_whose_batch_comes_first_has_onnxruntime_as_its_reference(tmp_path):
    rng = np.random.default_rng(0)
    model, given = model_of("LSTM", rng, 2), inputs_of(rng, 2, [2, 1, 2])
    y, *states = onnx_models.by_onnxruntime(model)(given)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("layout", 1))
    for each in model.graph.input[::2]:
        given[each.name] = given[each.name].swapaxes(0, 1).copy()
        each.CopyFrom(onnx.helper.make_tensor_value_info(each.name, 1, given[each.name].shape))
    onnx.save(model, tmp_path / "model.onnx")
    wanted = [y.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in states)]
    reference = frontends.load(tmp_path / "model.onnx", {}, {}).evaluate(given)
    for found in (reference, onnx_models.compiled(model, scheduled=False)(given)):
        for pair in zip(found.values(), wanted, strict=True):
            np.testing.assert_allclose(*pair, atol=2e-5, strict=True)


@pytest.mark.parametrize("exact_math", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_long_sequence_of_a_fixed_length(tmp_path, exact_math):
    onnx.save(model_of("LSTM", np.random.default_rng(0), 1100, 1), path := tmp_path / "model.onnx")
    options = {"inputs": {"n": np.array([1100])}, "exact_math": exact_math}
    result = tircost.tune_model(path, work_dir=tmp_path, trials=0, cores=1, show=False, **options)
    assert result.matches and (b"tanhf" in result.library.read_bytes()) == exact_math
