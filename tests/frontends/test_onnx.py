import json
import pickle

import numpy as np
import pytest

import tircost
import tuning_logs
from tircost import frontends
from tircost.commands import _network

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

ARM = '{"kind": "llvm", "mtriple": "aarch64-linux-gnu"}'
WEIGHT = np.random.default_rng(0).normal(size=(24, 32)).astype("float32")
AWKWARD = """
<ir_version: 8, opset_import: ["": 17]>
awkward (float[rows, 24] x, int64[3, 1] places, float[3, 32] updates, float scale)
    => (float[?, 32] joined, float[rows, 32] product) {
    product = Einsum<equation = "ik,kj->ij">(x, weight)
    scattered = ScatterND(product, places, updates)
    scaled = Mul(updates, scale)
    joined = Concat<axis = 0>(scattered, scaled)
}
"""
INPUTS = {
    "x": np.linspace(-1, 1, 8 * 24, dtype="float32").reshape(8, 24),
    "places": np.array([[6], [-1], [2]]),
    "updates": np.arange(96, dtype="float32").reshape(3, 32),
    "scale": np.array(0.5, "float32"),
}


def save(text, path):
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "weight"))
    onnx.save(model, path)
    return path


def one_node(node, path, output="float[8, 24] y"):
    return save(
        f'<ir_version: 8, opset_import: ["": 17]> g (float[8, 24] x) => ({output}) {{ {node} }}', path
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(AWKWARD, tmp_path_factory.mktemp("onnx") / "awkward.onnx")


@pytest.fixture(scope="module")
def tuned(model):
    return tircost.tune_model(model, work_dir=model.parent / "run", shapes={"x": (8, 24)}, trials=8, cores=1)


def expected():
    product = INPUTS["x"] @ WEIGHT
    scattered = product.copy()
    scattered[[6, -1, 2]] = INPUTS["updates"]
    return {"joined": np.concatenate([scattered, INPUTS["updates"] / 2]), "product": product}


def test_the_report_accounts_for_every_task(tuned):
    tasks = tuned.tasks
    assert all(tasks["task"].str.contains(name).any() for name in ("einsum", "scatter_nd", "concatenate"))
    assert tasks["trials"].sum() == len(tuning_logs.read(tuned.work_dir)) == 8
    assert list(tasks["applied"]) == list(tasks["calls"]), tasks
    assert min(tuned.seconds_before, tuned.seconds_after, tuned.onnxruntime_seconds) > 0
    assert tasks["checked"].all()
    assert (tuned.matches, tuned.notes, tuned.untuned) == (True, [], {})
    assert tuned.max_error < 1e-4


def test_the_library_gives_right_outputs_on_other_inputs(tuned):
    found = tircost.CompiledModel(tuned.library)(**INPUTS | {"scale": 0.5})
    assert found.keys() == expected().keys()
    for name, array in expected().items():
        np.testing.assert_allclose(found[name], array, rtol=1e-4, atol=1e-4)


def test_plain_tvm_loads_the_library(tuned):
    import tvm

    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(tuned.library)), tvm.cpu())
    joined, _ = machine["main"](*map(tvm.runtime.tensor, INPUTS.values()))
    np.testing.assert_allclose(joined.numpy(), expected()["joined"], rtol=1e-4, atol=1e-4)


def test_the_library_refuses_wrong_inputs_and_a_newer_format(tuned, tmp_path):
    with pytest.raises(tircost.TircostError, match=r"x must be float32 of shape \(8, 24\)"):
        tuned.load()(INPUTS | {"x": np.zeros((9, 24))})
    with pytest.raises(tircost.TircostError, match="the inputs are x, places"):
        tuned.load()(x=INPUTS["x"])
    with pytest.raises(tircost.TircostError, match="by their names, which are x, places"):
        tuned.load()(INPUTS["x"])
    (tmp_path / "new.so.json").write_text('{"format": 4}')
    with pytest.raises(tircost.TircostError, match="format 4"):
        tircost.CompiledModel(tmp_path / "new.so")


def test_a_format_1_description_is_read(tuned, tmp_path):
    inputs = [{"name": name, "shape": each.shape, "dtype": str(each.dtype)} for name, each in INPUTS.items()]
    description = {
        "format": 1,
        "target": {"kind": "llvm"},
        "inputs": inputs,
        "outputs": ["joined", "product"],
    }
    (tmp_path / "old.so").symlink_to(tuned.library)
    (tmp_path / "old.so.json").write_text(json.dumps(description))
    assert tircost.CompiledModel(tmp_path / "old.so")(INPUTS)["joined"].shape == (11, 32)


def test_the_command_goes_on_from_the_records(tuned, model, cli, tmp_path):
    np.savez(tmp_path / "inputs.npz", **INPUTS)
    done = cli(
        *("tune", model, "--work-dir", tuned.work_dir, "--trials", 8, "--cores", 1, "--json"),
        *("--sample-inputs", tmp_path / "inputs.npz", "-o", tmp_path / "a.so"),
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["library"], report["matches"]) == (str(tmp_path / "a.so"), True)
    assert [task["seconds"] for task in report["tasks"]] == pytest.approx(list(tuned.tasks["seconds"]))
    assert len(tuning_logs.read(tuned.work_dir)) == 8


@pytest.mark.parametrize("node", ["y = Erf(x)", "h = Cast<to = 10>(x) e = Erf(h) y = Cast<to = 1>(e)"])
def test_erf_stays_accurate(tmp_path, node):
    x = np.linspace(-6, 6, 8 * 24, dtype="float32").reshape(8, 24)
    result = tircost.tune_model(
        one_node(node, tmp_path / "m.onnx"), work_dir=tmp_path, inputs={"x": x}, trials=0
    )
    assert result.max_error < (1e-3 if "Cast" in node else 1e-6)


def test_a_models_kernels_export_as_a_bundle(model, cli, tmp_path):
    done = cli(
        *("bundle", "export", model, "--input", "x=8x24", "--target", "nvidia/nvidia-a100"),
        *("--candidates", 1, "-o", tmp_path, "--json"),
    )
    assert done.returncode == 0, done.stderr
    assert {row["waiting"] for row in json.loads(done.stdout)} == {1}, done.stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), "x has the open shape ['rows', 24]"),
        (("--input", "y=8x24"), "no input y"),
        (("--input", "x=8x25"), "does not fit"),
        (("--input", "x"), "input_ids=1x64"),
        (("--input", "x=[-1,24]"), "input_ids=1x64"),
        (("--input", "x=8x24,x=9x24"), "twice"),
        (("--input", "x=8x24", "--bind", "rows=9"), "[9, 24], which [8, 24] does not fit"),
        (("--bind", "rows=8", "--trials", 0, "--target", ARM), "--linker, such as aarch64-linux-gnu-g++"),
        (("--bind", "rows=8", "--trials", 0, "--target", "nvidia/jetson-orin-nano"), "--linker"),
        (("--bind", "rows=8", "--trials", 0, "--linker", "absent-g++"), "absent-g++ is not found"),
        (("--bind", "columns=8"), "The names are: rows"),
        (("--bind", "rows=8", "-o", "model.txt"), "must end in .so"),
        (("--sample-inputs", __file__), "not an .npz file"),
    ],
)
def test_a_mistake_gets_one_line(model, cli, tmp_path, args, message):
    done = cli("tune", model, "--work-dir", tmp_path, *args)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr


def test_a_file_that_cannot_be_imported_names_the_cause(cli, tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    assert "not an ONNX model" in cli("tune", tmp_path / "text.onnx", "--work-dir", tmp_path).stderr
    done = cli("tune", one_node("y = Unheard(x)", tmp_path / "m.onnx"), "--work-dir", tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Unheard" in done.stderr


@pytest.mark.parametrize(
    ("typed", "shapes"),
    [
        *(
            (text, {"x": (8, 32)})
            for text in ("x=[8,32]", "x = (8, 32)", "x=8X32", "x=8,32", "x:8*32", "x[8,32]")
        ),
        *((text, {"x": (8, 32), "0": (4,)}) for text in ("x:8x32,0:4", "x=8,32,0=4", "'x':[8, 32] 0:[4]")),
        *((text, {"input:0": (1, 3)}) for text in ("input:0=1x3", "input:0:1x3", "input:0[1,3]")),
        *((text, {"scale": ()}) for text in ("scale=", "scale=[]")),
    ],
)
def test_a_shape_as_it_is_typed(typed, shapes):
    assert _network._shapes(None, None, (typed,)) == shapes


def test_a_shape_in_python_may_be_text_or_an_array(model):
    for shape in ("8x24", "[8, 24]", np.array([8, 24])):
        assert frontends.load(model, {"x": shape}, {}).inputs["x"][0] == (8, 24)
    with pytest.raises(tircost.TircostError, match="whole, positive"):
        frontends.load(model, {"x": (8.5, 24)}, {})


def test_samples_that_do_not_fit_are_refused(model, tmp_path):
    for options, cause in [
        ({"inputs": INPUTS | {"places": INPUTS["places"] + 0.5}}, "places is int64"),
        ({"inputs": INPUTS, "shapes": {"x": (9, 24)}}, "its sample"),
    ]:
        with pytest.raises(tircost.TircostError, match=cause):
            tircost.tune_model(model, work_dir=tmp_path, **options)


@pytest.mark.parametrize("name", ["libz.so", "libz.so.json"])
def test_another_file_is_not_replaced_by_the_library(model, cli, tmp_path, name):
    (tmp_path / name).write_text('{"format": 1}')
    done = cli("tune", model, "--bind", "rows=8", "--work-dir", tmp_path, "-o", tmp_path / "libz.so")
    assert done.returncode == 2 and "is not a model's library" in done.stderr
    assert (tmp_path / name).read_text() == '{"format": 1}'


def test_weights_may_be_listed_as_inputs_and_kept_in_another_file(cli, tmp_path):
    text = "g (float[8, 24] x, float[24, 32] weight) => (float[8, 32] y) { y = MatMul(x, weight) }"
    old = onnx.load(save(f'<ir_version: 3, opset_import: ["": 9]> {text}', tmp_path / "m.onnx"))
    onnx.save(old, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    network = frontends.load(tmp_path / "m.onnx", {}, {})
    assert len(pickle.dumps(network)) < WEIGHT.nbytes  # Protobuf cannot write more than 2 GB.
    assert network.simplified().to_relax()
    result = tircost.tune_model(tmp_path / "m.onnx", work_dir=tmp_path, trials=0, cores=1)
    assert (list(result.tasks["applied"]), result.matches) == ([1], True)
    loaded, calls = result.load(), []
    loaded._machine.set_instrument(lambda _, name, *__: calls.append(name))
    np.testing.assert_allclose(loaded(x=INPUTS["x"])["y"], INPUTS["x"] @ WEIGHT, atol=1e-4)
    # The weight changed its layout when the library was built, and not in this call.
    assert {name.rpartition("_")[2] for name in calls if "matmul" in name or "reshape" in name} == {
        "prepacked"
    }
    (tmp_path / "weights").unlink()
    assert "weights, which is missing" in cli("tune", tmp_path / "m.onnx", "--work-dir", tmp_path).stderr


def test_a_model_opens_from_a_cache_of_links(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    model = onnx.load(one_node("y = MatMul(x, weight)", tmp_path / "m.onnx", "float[8, 32] y"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    for name, blob in (("m.onnx", "1"), ("weights", "2")):
        (tmp_path / name).rename(blobs / blob)
        (tmp_path / name).symlink_to(blobs / blob)
    network = frontends.load(tmp_path / "m.onnx", {}, {})
    assert network.to_relax()
    np.testing.assert_allclose(network.evaluate({"x": INPUTS["x"]})["y"], INPUTS["x"] @ WEIGHT, atol=1e-4)
