"""What a build takes from the cache, and what it must not."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tircost
from _tircost_base import cache_folder, progress
from tircost import frontends
from tircost.compiler import library_cache, objects
from tircost.compiler.checks.kernels import KernelChecker
from tircost.compiler.library_cache import FROM_THE_CACHE, LibraryCache
from tircost.measure import host_runs
from tircost.tuning import winner, winner_cache

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tircost.frontends.onnx import external_weights  # noqa: E402

X = np.random.default_rng(0).standard_normal((4, 64), "float32")
LAYER = "(float[4, 64] x) => (float[4, 64] y) { a = MatMul(x, w) y = Relu(a) }"


def save(path, scale, graph=LAYER, **options):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype="float32") * scale, "w"))
    onnx.save(model, path, **options)
    return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TIRCOST_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def test_a_second_build_is_a_copy_and_other_weights_take_the_kernels(cache, tmp_path, monkeypatch, capfd):
    def build(name, path=tmp_path / "m.onnx", **options):
        return tircost.tune_model(path, work_dir=tmp_path / name, trials=0, cores=1, **options)

    save(tmp_path / "m.onnx", 2)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(winner, "verdict_on", None)  # The library's own code is what gets checked.
    first = build("first")
    assert "compiling: 0 of 1\nchecking: 0 of 1\nbuilding the library\ncomparing" in capfd.readouterr().err

    again = build("again", save(tmp_path / "elsewhere.onnx", 2))
    assert (again.notes, again.matches, again.max_error) == ([FROM_THE_CACHE], True, first.max_error)
    assert files(again.work_dir).keys() == {again.work_dir / each.name for each in files(first.work_dir)}
    assert again.library.read_bytes() == first.library.read_bytes() and not capfd.readouterr().err
    pd.testing.assert_frame_equal(
        again.tasks, first.tasks.assign(check=first.tasks.check + winner_cache.EARLIER)
    )
    np.testing.assert_equal(again.load()(x=X)["y"], np.maximum(2 * X, 0))

    times = (tmp_path / "m.onnx").stat()
    os.utime(save(tmp_path / "m.onnx", 3), ns=(times.st_atime_ns, times.st_mtime_ns))
    with monkeypatch.context() as patch:
        patch.setattr(KernelChecker, "__call__", None)
        patch.setattr(objects, "_compile", None)
        other = build("other")
    assert not other.notes
    np.testing.assert_equal(other.load()(x=X)["y"], np.maximum(3 * X, 0))

    (entry,) = cache_folder.entries("winners")
    entry.path.write_text(
        json.dumps(json.loads(entry.path.read_text()) | {"seconds": 1e-6})
    )  # As tuning does.
    for each in cache_folder.entries("kernels"):
        each.path.write_bytes(each.path.read_bytes()[:-100])
    rebuilt = build("rebuilt")
    assert not rebuilt.notes and rebuilt.library.read_bytes() == other.library.read_bytes()

    before = files(cache)
    assert "earlier" not in build("alone", reuse=False).tasks.check[0] and files(cache) == before


def test_the_key_holds_all_that_decides_a_library(cache, tmp_path, target, monkeypatch):
    def key(path=tmp_path / "m.onnx", target=target, sizes=({}, {}), inputs={}, **options):  # noqa: B006
        usual = {"reuse": True, "trials": 0, "work_dir": tmp_path / "run"}
        return LibraryCache(path, target, sizes, inputs, usual | options)._key

    save(tmp_path / "m.onnx", 1)
    keys = [key(), key(seed=1), key(exact_math=True), key(linker="g++"), key(sizes=({}, {"n": 1}))]
    keys += [key(inputs={"x": X}), key(inputs={"x": -X}), key(target=tircost.targets.resolve("native", 2))]
    assert key(show=False, work_dir=tmp_path, model=None) == keys[0]
    (cache / "calibration").mkdir(parents=True)
    (cache / "calibration" / "cpu.json").write_text("{}")
    keys.append(key())
    monkeypatch.setattr(winner_cache.local_model, "find", lambda _: tmp_path / "m.onnx")
    keys.append(key())
    assert all(keys) and len(set(map(repr, keys))) == len(keys)

    assert not any([key(reuse=False), key(trials=1), key(model="own.model"), key(misspelled=None)])
    (tmp_path / "database_tuning_record.json").write_text("a record")
    assert not key(work_dir=tmp_path)


def test_external_weights_are_a_part_of_a_models_content(tmp_path):
    path = save(tmp_path / "m.onnx", 1, save_as_external_data=True, location="weights")
    first = frontends.digest_of(path)
    (tmp_path / "weights").write_bytes((tmp_path / "weights").read_bytes()[::-1])
    assert first and frontends.digest_of(path) not in (first, None)
    (tmp_path / "weights").unlink()
    assert frontends.digest_of(path) is None


def test_external_weights_are_mapped_only_from_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = save(folder / "m.onnx", 5, save_as_external_data=True, location="weights")
    model = onnx.load(path, load_external_data=False)
    light, arrays = external_weights.mapped(model, folder)
    assert not light.graph.initializer and model.graph.initializer
    np.testing.assert_equal(arrays, {"w": 5 * np.eye(64)})
    (folder / "weights").rename(tmp_path / "weights")
    model.graph.initializer[0].external_data[0].value = "../weights"
    with pytest.raises(onnx.checker.ValidationError):
        external_weights.mapped(model, folder)


def test_a_model_that_is_replaced_during_its_build_is_not_kept(cache, tmp_path, monkeypatch):
    digests = iter(["before", "after"])
    monkeypatch.setattr(library_cache.frontends, "digest_of", lambda _: next(digests))
    path = save(tmp_path / "m.onnx", 1, "(float[4] x) => (float[4] y) { y = Identity(x) }")
    assert tircost.tune_model(path, work_dir=tmp_path, trials=0, cores=1).matches
    assert not list(cache_folder.entries("libraries"))


def test_the_packing_of_weights_is_compiled_once_and_kept(cache, tmp_path, monkeypatch):
    def build(scale):
        graph = LAYER.replace("4, 64", "40, 64")
        path = save(tmp_path / "m.onnx", scale, graph)
        return tircost.tune_model(path, work_dir=tmp_path / str(scale), trials=0, cores=1, show=False)

    # Workers compile it for the check, and this process only loads that.
    monkeypatch.setattr(objects, "_compile", None)
    monkeypatch.setattr(host_runs, "built_for_host", None)
    build(2)
    assert len(list(cache_folder.entries("kernels"))) == 2
    monkeypatch.setattr(objects.ObjectCompiler, "_compile_in_workers", None)
    x = np.tile(X, (10, 1))
    np.testing.assert_allclose(build(3).load()(x=x)["y"], np.maximum(3 * x, 0), atol=1e-5)
    assert "packings.so" not in Path("/proc/self/maps").read_text()  # Its folder may not allow running it.
