import json

import numpy as np
import pytest
from tvm.s_tir import Schedule

from costmodel.seconds import rates
from tircost import kernels, targets

ZEN = ("--target", '{"kind": "llvm", "mcpu": "znver3", "mtriple": "x86_64-linux-gnu"}', "--cores", 1)


@pytest.mark.slow
def test_calibrate(cli):
    found = json.loads(cli("calibrate", "--seconds", 0, "--cores", 1, "--json").stdout)
    assert 0.3 < found["ghz"] < 7 and found["peak_gflops"] > found["ghz"]
    assert found["bandwidth_gbs"]["l1"] > found["bandwidth_gbs"]["memory"] > 0
    assert rates.of(targets.resolve("native")).cpu.ghz == found["ghz"]
    assert "may use" in cli("calibrate", "--cores", 10_000).stderr


def test_a_plain_kernel_gets_the_models_schedule_and_nothing_is_built(cli, monkeypatch):
    monkeypatch.setattr("tvm.tirx.build", None)
    found = json.loads(cli("predict", "matmul:nx96x64", "--bind", "n=48", *ZEN, "--json").stdout)
    assert found["low"] < found["seconds"] < found["high"]
    assert found["seconds"] < found["as_written"]["seconds"] and found["schedule"] == "the model's"
    assert sum(found["causes"].values()) == pytest.approx(found["seconds"])


def test_a_scheduled_kernel_is_priced_as_it_is(cli, shipped, tmp_path):
    sch = Schedule(kernels.load("matmul:64x256x64"))
    sch.parallel(sch.get_loops("C")[0])
    (tmp_path / "k.py").write_text(sch.mod.script())
    found = json.loads(cli("predict", tmp_path / "k.py", *ZEN, "--json").stdout)
    assert found["seconds"] == pytest.approx(shipped.estimate(sch, ZEN[1])["seconds"][0])
    text = cli("predict", tmp_path / "k.py", *ZEN).stdout
    assert "90% interval" in text and found["advice"][0]["words"] in " ".join(text.split())


def test_a_network(cli, tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[n, 64] x) => (float[n, 64] y) '
        "{ a = MatMul(x, u) b = MatMul(a, w) y = MatMul(b, u) }"
    )
    for seed, name in enumerate("uw"):
        weight = np.random.default_rng(seed).random((64, 64), "float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, tmp_path / "m.onnx")
    found = json.loads(cli("predict", tmp_path / "m.onnx", "--input", "x=96x64", *ZEN, "--json").stdout)
    assert sum(each["calls"] for each in found["kernels"]) == 3
    total = sum(each["calls"] * each["seconds"] for each in found["kernels"])
    assert found["seconds"] == pytest.approx(total, rel=0.05)
    assert 1 < found["seconds"] / (3 * 2 * 96 * 64 * 64 / 110e9) < 3


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["matmul:nx8x8"], "size n has no value"),
        (["matmul:8x8x8", "--input", "x=1"], "--input is for"),
        (["m.onnx", "--cold"], "--cold is for"),
        (["missing.py"], "missing.py"),
    ],
)
def test_mistakes(cli, args, message):
    result = cli("predict", *args, *ZEN)
    assert result.returncode == 2 and message in result.stderr
