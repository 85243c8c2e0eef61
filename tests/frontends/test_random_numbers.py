"""ONNX's random operators, which draw from one more input."""

import numpy as np
import pytest

import tircost

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

TEXT = """<ir_version: 8, opset_import: ["": 15]>
g (float[n] x) => (float[n] normal, float[n] again, double[200, 100] uniform, float[n] drawn) {
    normal = RandomNormalLike<mean = 3.0, scale = 0.5>(x)
    again = RandomNormalLike<mean = 3.0, scale = 0.5>(x)
    uniform = RandomUniform<shape = [200, 100], low = -2.0, high = 6.0, dtype = 11>()
    drawn = Bernoulli(x)
}"""
CHANCES = np.full(20_000, 0.2, "float32")


def tuned(text, folder, **options):
    onnx.save(onnx.parser.parse_model(text), path := folder / "model.onnx")
    return tircost.tune_model(path, work_dir=folder, trials=0, cores=1, show=False, **options)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    result = tuned(TEXT, tmp_path_factory.mktemp("random"), bindings={"n": "1..20000"})
    assert result.matches
    return result.load()


def test_the_numbers_have_the_distributions_that_the_standard_names(library):
    from scipy import stats

    found = library(x=CHANCES, random_seed=1)
    assert stats.kstest(found["normal"], "norm", (3, 0.5)).pvalue > 0.01
    assert stats.kstest(found["uniform"].ravel(), "uniform", (-2, 8)).pvalue > 0.01
    assert stats.binomtest(int(found["drawn"].sum()), len(CHANCES), 0.2).pvalue > 0.01
    assert found["uniform"].dtype == "float64" and set(found["drawn"]) == {0, 1}


def test_nodes_seeds_and_neighbours_are_independent(library):
    first, second = (library(x=CHANCES, random_seed=seed) for seed in (1, 2))
    draws = [first["normal"], np.roll(first["normal"], 1), first["again"], second["normal"], first["drawn"]]
    assert np.abs(np.corrcoef([*draws, first["uniform"].ravel()]) - np.eye(6)).max() < 0.03


def test_a_seed_repeats_a_call_and_without_one_each_call_differs(library):
    def normal(**seed):
        return library(x=CHANCES, **seed)["normal"]

    np.testing.assert_array_equal(normal(random_seed=7), normal(random_seed=7))
    assert (normal() != normal()).mean() > 0.99


def test_a_loop_s_body_is_refused_since_each_step_would_draw_the_same(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 15]>
    g (float[3, 2] x) => (float[3, 2] y) {
        y = Scan<num_scan_inputs = 1, body = b (float[2] row) => (float[2] z) { z = RandomNormalLike(row) }>(x)
    }"""
    with pytest.raises(
        tircost.TircostError, match=r"RandomNormalLike; random operators need opset 11, and no loop"
    ):
        tuned(text, tmp_path)
