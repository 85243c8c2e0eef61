"""Whole libraries for other machines: one for Arm runs under qemu-user, and one for CUDA goes through nvcc."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tircost

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

ROOT = Path(__file__).parents[2]
RUNTIME, TRIPLE, QEMU = ROOT / "build" / "arm", "aarch64-linux-gnu", "qemu-aarch64"
NEON = {"kind": "llvm", "mtriple": TRIPLE, "mcpu": "cortex-a72", "mattr": ["+neon"], "num-cores": 2}
RNG = np.random.default_rng(0)


@pytest.fixture
def model(tmp_path):
    graph = "(float[n, 24] x) => (float[n, 20] y) { a = MatMul(x, w) b = Relu(a) y = Softmax(b) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(RNG.standard_normal((24, 20), "float32"), "w")
    )
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.skipif(
    not (shutil.which(f"{TRIPLE}-g++") and shutil.which(QEMU) and RUNTIME.is_dir()),
    reason="it needs Debian's qemu-user and g++-aarch64-linux-gnu, and `make arm-runtime`",
)
@pytest.mark.filterwarnings("ignore:.*aarch64")
def test_a_library_for_arm_is_right_under_qemu(model, tmp_path):
    options = {"bindings": {"n": "1..30"}, "trials": 0, "linker": f"{TRIPLE}-g++"}
    result = tircost.tune_model(model, NEON, work_dir=tmp_path, **options)
    assert list(result.tasks["applied"]) == [1, 1]
    ffi, runtime, program = RUNTIME / "tvm_ffi", RUNTIME / "tvm", tmp_path / "run_library"
    subprocess.run(
        [
            *(f"{TRIPLE}-gcc", ROOT / "examples" / "run_library.c", "-o", program, f"-I{ffi}/include"),
            f"-Wl,--no-as-needed,-rpath,{ffi}/lib:{runtime}/lib",
            *(ffi / "lib" / "libtvm_ffi.so", runtime / "lib" / "libtvm_runtime.so"),
        ],
        check=True,
    )

    def on_arm(x):
        command = [QEMU, "-cpu", "cortex-a72", "-L", f"/usr/{TRIPLE}", program, result.library]
        return subprocess.run([*command, *map(str, x.shape)], input=x.tobytes(), capture_output=True)

    for rows in (1, 13, 30):
        x = RNG.standard_normal((rows, 24), "float32")
        (right,) = onnxruntime.InferenceSession(model).run(None, {"x": x})
        np.testing.assert_allclose(np.frombuffer(on_arm(x).stdout, "float32"), right.ravel(), atol=1e-5)
    assert b"n=1..30" in on_arm(np.ones((31, 24), "float32")).stderr


@pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs nvcc")
@pytest.mark.slow
def test_the_source_in_a_library_for_cuda_compiles(model, tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")  # It stops at the source, with a GPU too.
    result = tircost.tune_model(model, "nvidia/nvidia-a100", work_dir=tmp_path, bindings={"n": 8}, trials=0)
    assert list(result.tasks["applied"]) == [1, 1] and result.tasks["checked"].all()
    texts = re.findall(rb"[\t\n -~]{200,}", result.library.read_bytes())
    (source,) = (each[each.index(b"#") : each.rindex(b"}") + 1] for each in texts if b"__global__" in each)
    (tmp_path / "kernels.cu").write_bytes(source)
    subprocess.run(["nvcc", "-arch=sm_80", "--cubin", "kernels.cu"], check=True, cwd=tmp_path)
    assert all(each in (tmp_path / "kernels.cubin").read_bytes() for each in (b"matmul", b"softmax"))
