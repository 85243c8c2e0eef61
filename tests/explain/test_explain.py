import json
import math
from pathlib import Path

import pytest
from tvm.s_tir import Schedule

import costmodel
import tuning_logs
from costmodel.explanation.formatting import format_amount
from tircost import kernels

TARGET = {"kind": "llvm", "mcpu": "znver3", "num-cores": 1}
OLD = Path(__file__).parent.parent / "tuning_logs" / "fixtures" / "tvm-0.17"


def test_the_best_by_default_with_contributions_that_add_up(matmul, ranker):
    explanation = costmodel.explain(matmul, ranker=ranker, advice=False)
    best = matmul.records["seconds"].idxmin()
    (candidate,) = explanation.candidates
    scores = dict(zip(matmul.records.index, ranker.predict_log(matmul), strict=True))
    assert candidate.seconds == matmul.records["seconds"][best]
    assert explanation.contributions["contribution"].sum() == pytest.approx(scores[best], abs=1e-4)
    others = [score for row, score in scores.items() if row != best]
    assert explanation.baseline_score == pytest.approx(sum(others) / len(others), abs=1e-4)
    assert explanation.drivers()["effect"].sum() == pytest.approx(
        scores[best] - explanation.baseline_score, abs=1e-4
    )
    assert candidate.roofline.gflops == pytest.approx(2 * 256**3 / candidate.seconds / 1e9)
    assert (candidate.roofline.peak_gflops, candidate.roofline.bound) == (102.4, "compute")


def test_the_difference_between_two_in_words(ranker):
    module = kernels.load("matmul:512x512x512")
    reordered = Schedule(module)
    i, j, k = reordered.get_loops(reordered.get_child_blocks(reordered.get_sblock("root"))[0])
    reordered.reorder(i, k, j)
    explanation = costmodel.explain_program(module, TARGET, reordered, ranker=ranker)
    assert any(
        sentence.startswith("B is read with stride 512 in the innermost loop: 16 times the cache lines")
        for sentence in explanation.findings
    )
    first, second = ranker.predict([module, reordered], TARGET)
    assert explanation.contributions["effect"].sum() == pytest.approx(first - second, abs=1e-4)
    assert math.isnan(explanation.candidates[0].roofline.gflops)
    assert "B[stride 512]" in str(explanation) and "B[stride 1]" in explanation._repr_html_()


def test_neighbouring_nests_with_like_names_stay_apart(ranker):
    (candidate,) = costmodel.explain_program(kernels.load("softmax:32x64"), TARGET, ranker=ranker).candidates
    lines = candidate.nest.splitlines()
    assert sum(line.startswith("for ") for line in lines) == 4
    shares = [int(line.split("# ~")[1].split("%")[0]) for line in lines if "of the time" in line]
    assert len(shares) == 6 and 97 <= sum(shares) <= 103


@pytest.mark.slow
def test_a_tensorized_gpu_record_of_an_old_log(ranker):
    log = tuning_logs.read(OLD)
    row = json.loads((OLD / "cases.json").read_text()).index("sampled_tensor_cores")
    (candidate,) = costmodel.explain(log, row, ranker=ranker).candidates
    assert "blockIdx" in candidate.nest
    assert candidate.roofline.peak_gflops == pytest.approx(312_000, rel=0.1)
    with pytest.raises(costmodel.ModelError, match="do not compare"):
        costmodel.explain(log, row, 0, ranker=ranker)


def test_the_command(cli, model):
    log = tuning_logs.samples_dir() / "softmax_256x512"
    result = cli(
        "explain",
        log,
        "--record",
        3,
        "--against",
        f"{log}:5",
        "--model",
        model,
        "--peak-gflops",
        50,
        "--json",
    )
    found = json.loads(result.stdout)
    assert [each["place"][-2:] for each in found["candidates"]] == [":3", ":5"]
    assert sum(each["contribution"] for each in found["contributions"]) == pytest.approx(
        found["score"], abs=1e-4
    )
    assert found["candidates"][0]["roofline"]["peak_gflops"] == 50


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--record", "9999"], "no record at line"),
        (["--against", "x"], "names no record"),
        (["--record", "1"], "several files"),
    ],
)
def test_mistakes(cli, args, message):
    result = cli("explain", tuning_logs.samples_dir(), *args)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (49152, "bytes", "48 KiB"),
        (0.25, "share", "25%"),
        (1, "flag", "yes"),
        (1, "elements", "1 element"),
        (4096, "count", "4,096"),
        (2**24, "iterations", "16.8M iterations"),
        (0.001, "seconds", "1 ms"),
        (math.nan, "bytes", "none"),
    ],
)
def test_natural_units(value, unit, text):
    assert format_amount(value, unit) == text
