"""Contractions between DequantizeLinear and QuantizeLinear multiply bytes, and give the standard's steps."""

import numpy as np
import pytest
import tvm

import tircost
from tests.space.running import AVX2, assert_same, outputs
from tircost import frontends, targets
from tircost.compiler import pipeline
from tircost.ir.blocks import scratch_buffers
from tircost.ir.tir import signature
from tircost.measure.host_lowering import on_host
from tircost.space.space import Space
from tircost.space.variants import forms

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from onnx.reference import ReferenceEvaluator  # noqa: E402

from tests.conformance.fused_models import model_of, scale, steps  # noqa: E402
from tests.graph.test_passes import compiled  # noqa: E402

VNNI = targets.resolve("znver4", 1)


def layer(
    text, x, w, axis=0, data="uint8", weight="int8", zeros=(9, 0, 77), then="r = Identity(c)", bias=None
):
    """Every scale is a power of two, so float32 gives the exact result, and many values lie between two steps."""
    filters = w[axis]
    constants = {
        "w": steps(*w, dtype=weight),
        "ws": (2.0 ** -(np.arange(filters) % 3 + 6)).astype("float32"),
        "wz": np.full(filters, zeros[1], weight),
        "b": steps(*(bias or [filters]), dtype="int8").astype("float32") / 4,
        "xs": scale(1 / 16),
        "xz": np.array(zeros[0], data),
        "s": scale(1 / 4),
        "z": np.array(zeros[2], data),
    }
    nodes = f"""a = DequantizeLinear(x, xs, xz) v = DequantizeLinear<axis = {axis}>(w, ws, wz)
        {text} {then} y = QuantizeLinear(r, s, z)"""
    inputs = {"x": steps(*x, dtype=data)}
    return model_of(nodes, inputs, constants), inputs


PADDED = "c = Conv<pads = [1, 0, 2, 1], strides = [2, 1]>(a, v, b)"
REQUANTIZED = "q = QuantizeLinear(c, s, z) d = DequantizeLinear(q, s, z)"
AGAIN = f"{REQUANTIZED} e = Conv(d, v, b) f = QuantizeLinear(e, s, z) g = DequantizeLinear(f, s, z)"
POOL = "r = MaxPool<kernel_shape = [2, 2], pads = [1, 0, 0, 1]>(d)"
CASES = {
    "a padded convolution": layer(PADDED, (2, 5, 7, 6), (19, 5, 3, 3)),
    "signed data": layer(PADDED, (1, 3, 7, 6), (8, 3, 3, 2), data="int8", zeros=(-128, 0, -3)),
    "unsigned weights": layer(PADDED, (1, 4, 5, 6), (8, 4, 3, 3), weight="uint8", zeros=(200, 101, 0)),
    "one axis": layer(
        "c = Conv<pads = [2, 1], dilations = [2]>(a, v)", (1, 6, 11), (5, 6, 3), then="r = Relu(c)"
    ),
    "groups": layer("c = Conv<group = 2, pads = [1, 1, 1, 1]>(a, v, b)", (1, 8, 5, 5), (6, 4, 3, 3)),
    "depthwise": layer("c = Conv<group = 20, pads = [1, 1, 1, 1]>(a, v, b)", (1, 20, 6, 7), (20, 1, 3, 3)),
    "a residual": layer(
        "c = Conv(a, v, b)", (1, 32, 5, 5), (32, 32, 1, 1), data="int8", then=f"{AGAIN} r = Add(g, d)"
    ),
    "a pooling": layer(PADDED, (1, 2, 7, 6), (8, 2, 3, 3), data="int8", then=f"{REQUANTIZED} {POOL}"),
    "a matmul": layer("m = MatMul(a, v) c = Add(b, m)", (2, 7, 21), (21, 48), axis=1, data="int8"),
    "a bias that broadcasts the sums": layer(
        "m = MatMul(a, v) c = Add(m, b)", (1, 9), (9, 8), 1, bias=(3, 8)
    ),
    "a gemm": layer("c = Gemm<transB = 1>(a, v, b)", (3, 33), (32, 33), weight="uint8", zeros=(7, 130, 99)),
    "two activations": layer(
        "t = Transpose<perm = [0, 2, 1]>(a) c = MatMul(a, t)", (2, 16, 3), (1, 1), zeros=(130, 0, 99)
    ),
}


def network_of(model, folder):
    onnx.save(model, folder / "m.onnx")
    return frontends.load(folder / "m.onnx", {}, {})


def last_form_s_guess(kernel, target):
    return Space(forms(kernel, target, exact_math=True)[-1].mod, target).first()[0].schedule


def assert_standard(model, inputs, folder):
    target = targets.resolve("native", 1)
    tasks, library = compiled(
        network_of(model, folder), target, folder, lambda mod: last_form_s_guess(mod, target)
    )
    (wanted,) = ReferenceEvaluator(model).run(None, inputs)
    assert len(np.unique(wanted)) > 8
    np.testing.assert_array_equal(library(inputs)["y"], wanted, strict=True)
    return tasks


@pytest.mark.parametrize("name", CASES)
def test_only_bytes_pass_between_kernels_and_each_step_is_the_standard_s(name, tmp_path):
    tasks = assert_standard(*CASES[name], tmp_path)
    assert {signature(each.mod)[0][0] for each in tasks} <= {"int8", "uint8", "int32"}
    assert "float32" not in {signature(each.mod)[-1][0] for each in tasks}


@pytest.mark.parametrize("data", ["uint8", "int8"])
@pytest.mark.parametrize("bias", [0, 1000])
def test_a_sum_next_to_a_tie_goes_to_the_nearer_step(data, bias, tmp_path):
    weights, biases = np.arange(40, 104, dtype="int8"), np.full(64, bias, "int32")
    sums = 101 * weights.astype("int32") + biases
    factors = ((np.arange(64) + 20.5) / sums).astype("float32")
    text = """a = DequantizeLinear(x, s) v = DequantizeLinear<axis = 1>(w, ws) c = DequantizeLinear<axis = 0>(b, ws)
        r = Gemm(a, v, c) y = QuantizeLinear(r, s, z)"""
    constants = {"w": weights[None], "ws": factors, "b": biases, "s": scale(1), "z": np.array(3, data)}
    inputs = {"x": np.array([[101]], data)}
    model = model_of(text, inputs, constants)
    _, library = compiled(network_of(model, tmp_path), targets.resolve("native", 1), tmp_path)
    exact = np.rint(sums * factors.astype("float64"))
    assert (exact != np.rint(sums.astype("float32") * factors)).sum() > 8
    np.testing.assert_array_equal(library(inputs)["y"][0], exact + 3)


def test_scales_along_the_sum_stay_in_it(tmp_path):
    assert_standard(*layer("c = MatMul(a, v)", (5, 12), (12, 8), axis=0), tmp_path)


def test_a_sum_too_long_for_32_bits_does_not_wrap(tmp_path):
    text = "a = DequantizeLinear(x, s) v = DequantizeLinear(w, s) y = MatMul(a, v)"
    inputs = {"x": np.full((1, 70_000), 255, "uint8")}
    model = model_of(text, inputs, {"w": np.full((70_000, 2), 127, "int8"), "s": scale(1)})
    _, library = compiled(network_of(model, tmp_path), targets.resolve("native", 1), tmp_path)
    np.testing.assert_allclose(library(inputs)["y"], 70_000 * 255 * 127, rtol=1e-2)


def test_with_vnni_a_layer_is_one_nest_of_byte_products(tmp_path):
    block = "c{1} = Conv(d{0}, v, b) q{1} = QuantizeLinear(c{1}, s, z) d{1} = DequantizeLinear(q{1}, s, z)"
    blocks = " ".join(block.format(at, at + 1) for at in range(6))  # Enough to put the channels last.
    model, inputs = layer(f"d0 = Identity(a) {blocks}", (1, 32, 5, 5), (32, 32, 1, 1), then="r = Add(d6, d5)")
    tasks = pipeline.tasks_of(pipeline.fuse(network_of(model, tmp_path), VNNI), VNNI)
    kernels = [each.mod for each in tasks if "conv" in each.name]
    assert len(kernels) == 2
    for kernel in kernels:
        program = last_form_s_guess(kernel, VNNI).mod
        assert "vpdpbusd" in program.script() and '5, 5, 32), "int32")' not in program.script()
        assert_same(outputs(on_host(program), kernel), outputs(kernel))
    assert_standard(model, inputs, tmp_path)


def two_matmuls(first, second):
    """Dynamically quantized. The weights are each of two values, and the first row of data is all 255."""
    text = """q, s, z = DynamicQuantizeLinear(x) a = MatMulInteger(q, v, z) b = MatMulInteger(q, w, z)
        y = Concat<axis = 0>(a, b)"""
    rng = np.random.default_rng(0)
    v, w = (rng.choice(each, (35, 32)).astype("int8") for each in (first, second))
    x = rng.integers(-5, 251, (7, 35)).astype("float32")
    x[0], x[1, 0] = 250, -5
    return model_of(text, {"x": x}, {"v": v, "w": w}), {"x": x}


@pytest.mark.parametrize(
    ("values", "expected"),
    [([-64, 64], {"byte-quads"}), ([-64, 65], {"int16-pairs"})],
    ids=["both of seven bits", "the kernel also gets some that would saturate"],
)
def test_weights_of_seven_bits_are_multiplied_as_bytes_without_vnni(values, expected, tmp_path):
    model, inputs = two_matmuls([-64, 64], values)
    for target in (AVX2, targets.resolve("skylake-avx512", 1)):
        tasks = pipeline.tasks_of(pipeline.fuse(network_of(model, tmp_path), target), target)
        kernels = [each.mod for each in tasks if "matmul" in each.name]
        assert {forms(each, target)[-1].variant for each in kernels} == expected
        for kernel in kernels:
            program = last_form_s_guess(kernel, target).mod
            assert_same(outputs(on_host(program), kernel), outputs(kernel))
            is_bytes = forms(kernel, target)[-1].variant == "byte-quads"
            assert ("vpmaddubsw" in tvm.tirx.build(program, target).inspect_source("s")) == is_bytes
            assert not any(each.name.startswith("matmul") for each in scratch_buffers(program["main"].body))
    assert_standard(model, inputs, tmp_path)


def test_one_library_serves_a_range_of_batches_and_heights(tmp_path):
    model, _ = layer(PADDED, (3, 5, 9, 6), (16, 5, 3, 3))
    batch, _, height, _ = model.graph.input[0].type.tensor_type.shape.dim
    batch.dim_param, height.dim_param = "n", "h"
    onnx.save(model, tmp_path / "m.onnx")
    options = {"bindings": {"n": "1..3", "h": "4..9"}, "trials": 0, "cores": 1, "show": False}
    library = tircost.tune_model(tmp_path / "m.onnx", work_dir=tmp_path / "run", **options).load()
    for shape in [(1, 5, 4, 6), (2, 5, 7, 6)]:
        inputs = {"x": steps(*shape)}
        np.testing.assert_array_equal(library(inputs)["y"], ReferenceEvaluator(model).run(None, inputs)[0])


def test_layers_that_differ_only_in_their_scales_share_a_kernel(tmp_path):
    def network(layers):
        step = "m{1} = MatMul(h{0}, w{1}) h{1} = Mul(m{1}, s{1})"
        text = " ".join(step.format(at, at + 1) for at in range(layers))
        constants = {f"w{at + 1}": np.roll(np.eye(8, dtype="float32"), at, 0) for at in range(layers)}
        constants |= {f"s{at + 1}": scale(at + 2) for at in range(layers)}
        return model_of(f"h0 = Identity(x) {text} y = Identity(h{layers})", inputs, constants)

    inputs = {"x": np.arange(24, dtype="float32").reshape(3, 8)}
    assert len(assert_standard(network(4), inputs, tmp_path)) == 1


def test_values_far_beyond_the_range_saturate(tmp_path):
    x = np.array(
        [-np.inf, -1e30, -3e9, -9.5, -2.5, -0.5, 0.5, 1.5, 2.5, 7, 9, 200, 3e9, 1e30, np.inf], "float32"
    )
    model = model_of("y = QuantizeLinear(x, s, z)", {"x": x}, {"s": scale(1), "z": np.array(100, "uint8")})
    _, library = compiled(network_of(model, tmp_path), targets.resolve("native", 1), tmp_path)
    np.testing.assert_array_equal(library({"x": x})["y"], np.clip(np.rint(x) + 100, 0, 255))
