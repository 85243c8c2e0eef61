"""Transposed convolutions as plain ones, a phase of the stride at a time."""

import numpy as np
import pytest

from tircost.compiler.tune_model import model_tasks

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.conformance import onnx_models  # noqa: E402

RNG = np.random.default_rng(0)


def model_of(shape, nodes, **weights):
    sizes = ", ".join(map(str, shape))
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g (float[{sizes}] x) => (y) {{ {nodes} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    return model


def kernels_of(model, folder, **bindings):
    onnx.save(model, folder / "model.onnx")
    return " ".join(each.name for each in model_tasks(folder / "model.onnx", bindings=bindings))


def assert_alike(library, model, shape):
    given = {"x": RNG.standard_normal(shape, "float32")}
    (wanted,) = onnx_models.by_onnxruntime(model)(given)
    np.testing.assert_allclose(library(given)["y"], wanted, rtol=1e-4, atol=1e-3, strict=True)


@pytest.mark.parametrize(
    ("sizes", "kernel", "options", "has_phases"),
    [
        ([20], [16], "strides = [8], pads = [4, 4]", True),
        ([20], [6], "strides = [2], pads = [7, 0]", True),
        ([9, 11], [4, 3], "strides = [2, 1], pads = [1, 1, 2, 1], output_padding = [1, 0]", True),
        ([1, 1], [4, 4], "strides = [1, 1]", False),
        ([20], [3], "strides = [2]", False),
        ([20], [4], "strides = [2], output_padding = [1]", False),
    ],
)
def test_each_phase_is_a_plain_convolution_where_that_wastes_little(
    sizes, kernel, options, has_phases, tmp_path
):
    shape, weight = [2, 3, *sizes], RNG.standard_normal([3, 5, *kernel], "float32")
    model = model_of(shape, f"y = ConvTranspose<{options}>(x, w)", w=weight)
    assert ("overlap" not in kernels_of(model, tmp_path)) == has_phases
    assert_alike(onnx_models.compiled(model, scheduled=False), model, shape)


def test_an_infinite_weight_meets_no_padding():
    weight = np.array([[[1, 1, np.inf, 1]]], "float32")
    model = model_of([1, 1, 9], "y = ConvTranspose<strides = [2]>(x, w)", w=weight)
    assert_alike(onnx_models.compiled(model, scheduled=False), model, [1, 1, 9])


def test_a_vocoder_keeps_its_channels_last_over_a_range(tmp_path):
    nodes = """a = Conv<pads = [1, 1]>(x, v) b = ConvTranspose<strides = [4], pads = [2, 2]>(a, w)
    c = Conv<pads = [1, 1]>(b, v) y = Conv(c, last)"""
    shapes = {"v": (64, 64, 3), "w": (64, 64, 8), "last": (1, 64, 1)}
    weights = {name: RNG.standard_normal(each, "float32") / 12 for name, each in shapes.items()}
    model = model_of([1, 64, "n"], nodes, **weights)
    assert kernels_of(model, tmp_path, n="1..50").count("transpose") <= 2
    library = onnx_models.compiled(model, scheduled=False, n="1..50")
    for length in (50, 7, 1):
        assert_alike(library, model, [1, 64, length])
