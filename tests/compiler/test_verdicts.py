"""What is said of a library, and what is left of it, when it is right, wrong or cannot be run here."""

import json
import shutil

import numpy as np
import pytest

import tircost

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tircost import frontends  # noqa: E402
from tircost.compiler import library_builder  # noqa: E402
from tircost.frontends.onnx import network as frontend  # noqa: E402

CHAIN = "(float[8, 8] x) => (float[8, 8] y) { a = MatMul(x, x) b = Relu(a) y = Softmax(b) }"


def parse(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    return model


@pytest.fixture
def tune(tmp_path):
    def run(model, target="native", **options):
        onnx.save(model, tmp_path / "m.onnx")
        return tircost.tune_model(tmp_path / "m.onnx", target, work_dir=tmp_path, trials=0, **options)

    return run


def test_a_table_is_read_at_any_index_and_keeps_a_schedule(tune, tmp_path):
    rows = np.repeat(np.arange(1000, dtype="float32")[:, None], 128, axis=1)
    result = tune(parse("(int64[1, 1] i) => (float[1, 1, 128] y) { y = Gather(w, i) }", w=rows), cores=1)
    assert result.matches and result.tasks["checked"].all() and set(result.tasks["reason"]) == {""}
    assert [result.load()(i=[[row]])["y"].mean() for row in (5, -2)] == [5, 998]
    network = frontends.load(tmp_path / "m.onnx", {}, {})
    assert 500 < max(network.sample_inputs({}, seed)["i"].max() for seed in range(20)) < 1000


def test_an_integer_with_another_use_is_not_taken_for_an_index(tmp_path):
    graph = "(int64[4] i) => (float[4] y, float[4] z) { y = Gather(w, i) j = Add(i, i) z = Gather(w, j) }"
    onnx.save(parse(graph, w=np.zeros(100, "float32")), tmp_path / "m.onnx")
    assert frontends.load(tmp_path / "m.onnx", {}, {}).index_limits == {}


@pytest.mark.parametrize("target", ["native", "nvidia/nvidia-a100"])
@pytest.mark.slow
def test_an_operator_that_tvm_imports_wrongly_is_named_and_no_library_is_left(
    cli, tmp_path, monkeypatch, target
):
    def with_tanh(model, *rest, convert=frontend.from_onnx):
        model.graph.node[1].op_type = "Tanh"
        return convert(model, *rest)

    monkeypatch.setattr(frontend, "from_onnx", with_tanh)
    onnx.save(parse(CHAIN), tmp_path / "m.onnx")
    done = cli("tune", tmp_path / "m.onnx", "--work-dir", tmp_path, "--trials", 0, "--target", target)
    assert done.returncode == 1 and "OUTPUTS DIFFER" in done.stdout
    assert "the Relu node, which makes b, in the kernel fused_matmul_tir_tanh" in done.stdout
    assert not list(tmp_path.glob("*.so"))
    with pytest.raises(tircost.TircostError):
        tircost.CompiledModel(tmp_path / "model.so.rejected")


def test_a_wrong_schedule_is_named_and_an_earlier_library_stays(tune, tmp_path, monkeypatch):
    def with_a_fault(*arguments, tune_tasks=library_builder.tune_tasks, **options):
        results = tune_tasks(*arguments, **options)
        (wrong,) = (each for each in results if "matmul" in each.name)
        text = wrong.schedule.mod.script().replace("T.max(", "T.min(")
        wrong.schedule = tvm.s_tir.Schedule(tvm.script.from_source(text))
        return results

    import tvm

    (tmp_path / "model.so").write_text("earlier")
    (tmp_path / "model.so.json").write_text(
        json.dumps({"format": 1, "target": {}, "inputs": [], "outputs": []})
    )
    monkeypatch.setattr(library_builder, "tune_tasks", with_a_fault)
    monkeypatch.setattr(
        "tircost.compiler.fused_network.WORTH_GIVING_BACK", -1
    )  # So the module is made again.
    result = tune(parse(CHAIN), cores=1)
    assert result.matches is False and result.first_difference.startswith("the kernel fused_matmul_relu")
    assert (tmp_path / "model.so").read_text() == "earlier" and "from an earlier run" in result.notes[-1]
    with pytest.raises(tircost.TircostError, match="fused_matmul_relu"):
        result.load()


@pytest.mark.slow
def test_where_outputs_are_noise_each_operator_is_compared(tune, monkeypatch):
    def with_cos(model, *rest, convert=frontend.from_onnx):
        model.graph.node[-1].op_type = "Cos"
        return convert(model, *rest)

    table, w = np.random.default_rng(0).normal(size=(2, 16, 16)).astype("float32")
    graph = (
        "(int64[8] i) => (float[8, 16] y) { x = Gather(table, i) t = Tanh(x) a = MatMul(t, w) y = Sin(a) }"
    )
    model = parse(graph, table=table, w=w * 1e8)
    right = tune(model, cores=1)
    assert right.matches and "each operator and each kernel" in right.notes[-1]
    monkeypatch.setattr(frontend, "from_onnx", with_cos)
    assert tune(model, cores=1, reuse=False).first_difference.startswith("the Sin node")


def test_operators_that_are_not_tuned_are_in_the_report(cli, tmp_path):
    graph = """(float[8, 32] x, int64[1, 32] i, float[1, 32] u) => (float[8, 32] y) <int64 axis = {1}>
        { s = CumSum(x, axis) y = ScatterElements(s, i, u) }"""
    onnx.save(parse(graph), tmp_path / "m.onnx")
    done = cli("tune", tmp_path / "m.onnx", "--work-dir", tmp_path, "--trials", 0, "--cores", 1)
    assert done.returncode == 0, done.stderr
    assert "not tuned    CumSum" in done.stdout and "2 of 3 kernel calls" in done.stdout


def test_a_gpu_gets_a_library_even_of_kernels_with_no_candidate(tune, monkeypatch):
    monkeypatch.setattr("tircost.space.space.Space.replay", lambda *_: None)
    result = tune(parse(CHAIN), "nvidia/nvidia-a100")
    assert (result.matches, list(result.tasks["applied"])) == (None, [0, 0])
    assert result.tasks["checked"].all() and (result.tasks["reason"] != "").all()
    assert b"__global__" in result.library.read_bytes()


def test_the_linker_links_the_library_for_another_cpu(tune, tmp_path):
    linker = shutil.which("aarch64-linux-gnu-g++")
    if linker is None:  # This one hands back the object file, which is for the same CPU.
        (linker := tmp_path / "link").write_text('#!/bin/sh\ncp "$5" "$4"\n')
        linker.chmod(0o755)
    model = parse("(float[8] x) => (float[8] y) { y = Relu(x) }")
    with pytest.warns(UserWarning, match="aarch64"):
        result = tune(
            model, {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}, linker=str(linker), reuse=False
        )
    assert result.library.read_bytes()[18] == 183  # ELF's number for AArch64.
    assert result.matches is None and "matches onnxruntime" in result.notes[-1]
