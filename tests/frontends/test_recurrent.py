"""LSTM, GRU and RNN beside onnxruntime, with the options that ONNX's node tests leave out."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.conformance import onnx_models  # noqa: E402

STEPS, BATCH, WIDTH, HIDDEN = 9, 3, 4, 5
LAYERS = {
    "LSTM": (4, "clip = 1.5", "x, w, r, b, n, h, h, p", "y, last, memory"),
    "GRU": (3, "linear_before_reset = 1", "x, w, r, b, n, h", "y, last"),
    "RNN": (1, 'activations = ["Relu", "Tanh"]', "x, w, r, , n", "y, last"),
}


def case_of(operator, rng):
    gates, options, inputs, outputs = LAYERS[operator]
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[{STEPS}, {BATCH}, {WIDTH}] x, int32[{BATCH}] n) => ({outputs})
        {{ {outputs} = {operator}<hidden_size = {HIDDEN}, direction = "bidirectional", {options}>({inputs}) }}""")
    rows = gates * HIDDEN
    shapes = {
        "w": (rows, WIDTH),
        "r": (rows, HIDDEN),
        "b": (2 * rows,),
        "h": (BATCH, HIDDEN),
        "p": (3 * HIDDEN,),
    }
    for name, shape in shapes.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(rng.normal(0, 0.5, (2, *shape)).astype("f4"), name)
        )
    given = {"x": rng.standard_normal((STEPS, BATCH, WIDTH), "float32"), "n": np.array([9, 4, 0], "int32")}
    return onnx_models.Case(operator, model, [(given, [onnx_models.by_onnxruntime(model)(given)])], atol=1e-5)


@pytest.mark.slow
def test_both_directions_stop_at_each_sequence_s_length():
    cases = [case_of(operator, np.random.default_rng(0)) for operator in LAYERS]
    assert onnx_models.outcomes(cases) == dict.fromkeys(LAYERS, ("right", ""))


def test_one_library_takes_a_range_of_lengths():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[n, 1, 2] x) => (y, last) <float[2, 1, 2] w = {1, -2, 0.5, 1}, float[2, 1, 1] r = {0.7, -0.9},
        float[2, 2] b = {0.1, 0.2, 0.3, 0.4}>
        { y, last = RNN<hidden_size = 1, direction = "bidirectional">(x, w, r, b) }""")
    compiled = onnx_models.compiled(model, scheduled=False, n="1..3")
    for length in (1, 2, 3):
        given = {"x": np.linspace(-1, 1, 2 * length, dtype="float32").reshape(length, 1, 2)}
        for found, wanted in zip(
            compiled(given).values(), onnx_models.by_onnxruntime(model)(given), strict=True
        ):
            np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)
