"""Weights of 4 bits stay that small, and activations stay floats unless the model says otherwise."""

import numpy as np
import pytest
import tvm

import tircost
from tests.space.running import AVX2, assert_same, outputs
from tircost import targets
from tircost.compiler import pipeline
from tircost.ir.dataflow import is_constant_tensor
from tircost.ir.walk import nodes
from tircost.measure.host_lowering import on_host

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.conformance.fused_models import floats, model_of, steps  # noqa: E402
from tests.frontends.test_quantized import VNNI, last_form_s_guess, network_of  # noqa: E402
from tests.graph.test_passes import compiled  # noqa: E402

DEPTH, WIDTH = 128, 48
STEPS, SCALES = steps(WIDTH, DEPTH, dtype="int4"), floats(WIDTH, DEPTH // 32)
BYTES = (STEPS.astype("int8") + 8).astype("uint8").reshape(WIDTH, -1, 16, 2) @ np.array([1, 16], "uint8")
X = floats(2, DEPTH)
FORMS = {
    "MatMulNBits": (
        f"y = ms.MatMulNBits<K = {DEPTH}, N = {WIDTH}, block_size = 32, accuracy_level = 4>(x, w, s)",
        {"w": BYTES, "s": SCALES},
    ),
    "DequantizeLinear": (
        "v = DequantizeLinear<axis = 0, block_size = 32>(w, s) y = MatMul(x, v)",
        {"w": STEPS.T, "s": SCALES.T},
    ),
}


@pytest.fixture(params=FORMS)
def network(request, tmp_path):
    text, weights = FORMS[request.param]
    return network_of(model_of(text, {"x": X}, weights), tmp_path)


def test_folding_does_not_expand_the_weights(network):
    mod = pipeline.fuse(network, targets.resolve("native", 1))
    constants = filter(is_constant_tensor, nodes(mod["main"].body, tvm.ir.Expr))
    assert sum(each.value.numpy().nbytes for each in constants) == BYTES.nbytes + SCALES.nbytes


def test_the_reference_does_not_quantize_activations(network):
    weights = STEPS.astype("float32") * SCALES.repeat(32, 1)
    np.testing.assert_allclose(network.evaluate({"x": X})["y"], X @ weights.T, atol=1e-4)


def low_bit_matmul(x, block, level, has_zeros=False, depth=80, width=64):
    """The model, and its weights as floats."""
    blocks = -(-depth // block)
    given, scales = steps(width, blocks, block, dtype="uint4").astype("uint8"), floats(width, blocks)
    zeros = steps(width, blocks, dtype="uint4").astype("float32") if has_zeros else np.float32(8)
    constants = {"w": given[..., ::2] + 16 * given[..., 1::2], "s": scales} | (
        {"z": zeros} if has_zeros else {}
    )
    options = f"K = {depth}, N = {width}, block_size = {block}, accuracy_level = {level}"
    model = model_of(
        f"m = ms.MatMulNBits<{options}>(x, {', '.join(constants)}) y = Relu(m)", {"x": x}, constants
    )
    return model, ((given - zeros[..., None]) * scales[..., None]).reshape(width, -1)[:, :depth].T


def results(model, x, folder):
    target = targets.resolve("native", 1)
    tasks, library = compiled(
        network_of(model, folder), target, folder, lambda mod: last_form_s_guess(mod, target)
    )
    return library(x=x)["y"], [each.name for each in tasks]


@pytest.mark.parametrize(("rows", "has_zeros"), [(1, False), (3, True), (9, False)])
def test_below_level_4_activations_stay_floats(rows, has_zeros, tmp_path):
    x = floats(rows, 80)
    model, weights = low_bit_matmul(x, 32, 3, has_zeros)
    np.testing.assert_allclose(results(model, x, tmp_path)[0], np.maximum(x @ weights, 0), atol=5e-5)


@pytest.mark.skipif(not tvm.target.codegen.target_has_features("avx2", targets.resolve()), reason="no AVX2")
@pytest.mark.parametrize(("block", "has_zeros"), [(32, False), (64, True)])
def test_at_level_4_whole_steps_are_multiplied_exactly(block, has_zeros, tmp_path):
    """Each chunk holds 127 times a power of two, so that quantizing it loses nothing."""
    x = steps(7, 80, dtype="int8").clip(-127).astype("float32")
    x[:, ::32], x[1], x[2], x[3, 32:64] = 127, -127, 0, 0
    x[:, 64:] /= 8
    x[4, 5] = np.nan
    model, weights = low_bit_matmul(x, block, 4, has_zeros)
    found, kernels = results(model, x, tmp_path)
    np.testing.assert_allclose(found, np.maximum(x @ weights, 0), atol=5e-3)
    assert any("nibble_matmul" in each for each in kernels)


@pytest.mark.parametrize(
    ("cpu", "instruction"), [(AVX2, "pmadd.ub.sw"), (VNNI, "vpdpbusd")], ids=["avx2", "vnni"]
)
def test_any_cpu_can_check_the_products_of_nibbles(cpu, instruction, tmp_path):
    network = network_of(low_bit_matmul(floats(2, 80), 32, 4)[0], tmp_path)
    (kernel,) = (
        each.mod for each in pipeline.tasks_of(pipeline.fuse(network, cpu), cpu) if "nibble" in each.name
    )
    program = last_form_s_guess(kernel, cpu).mod
    assert instruction in program.script() and "llvm.x86" not in on_host(program).script()
    assert_same(outputs(on_host(program), kernel), outputs(kernel))


@pytest.mark.slow
def test_a_range_of_rows_at_level_4_passes_the_comparison(tmp_path):
    model, weights = low_bit_matmul(floats(2, 80), 32, 4)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    onnx.save(model, tmp_path / "m.onnx")
    options = {"bindings": {"rows": "1..13"}, "trials": 0, "cores": 1, "show": False}
    result = tircost.tune_model(tmp_path / "m.onnx", work_dir=tmp_path / "run", **options)
    assert result.matches
    for x in (floats(1, 80), floats(8, 80)):
        np.testing.assert_allclose(result.load()(x=x)["y"], np.maximum(x @ weights, 0), atol=0.4)
