"""What `explain` says of variants, and of a measured gap."""

import json
import math

import pytest
from tvm.s_tir import Schedule

import costmodel
import tuning_logs
from costmodel.explanation.gap import Gap
from tircost import kernels, targets
from tircost.space.variants import forms


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A log whose first record is of the kernel as written, and whose faster second one is of a variant."""
    folder, target = tmp_path_factory.mktemp("run"), targets.resolve({"kind": "llvm", "mcpu": "znver3"}, 1)
    mod, writer = kernels.load("softmax:8x64"), tuning_logs.Writer(folder)
    variant = next(each for each in forms(mod, target, False) if each.variant == "vector-math")
    writer.add(mod, Schedule(mod).trace, target, [6e-6])
    notes = {"variant": variant.variant, "original": writer.add_workload(mod)}
    writer.add(variant.mod, Schedule(variant.mod).trace, target, [2e-6], **notes)
    return folder


def test_the_winner_may_be_a_variant(run, ranker):
    log = tuning_logs.read(run)
    explanation = costmodel.explain(log, against="worst", ranker=ranker, advice=False)
    best, worst = explanation.candidates
    assert (best.seconds, best.variant, worst.seconds, worst.variant) == (2e-6, "vector-math", 6e-6, "")
    assert "2 us, as the variant vector-math" in str(explanation)
    assert explanation.title.startswith(log.records["name"][0])
    assert explanation.gap.measured == pytest.approx(math.log(3))
    assert explanation.gap.expected == pytest.approx(math.log(worst.estimate.seconds / best.estimate.seconds))


@pytest.mark.slow
def test_naming_a_workload_takes_in_its_variants(run, cli, model):
    workload = tuning_logs.read(run).records["workload"][0]
    done = cli("explain", run, "--workload", workload, "--model", model, "--json")
    assert json.loads(done.stdout)["candidates"][0]["variant"] == "vector-math"
    assert "slowest of" not in done.stderr


def test_the_gap_is_split_into_what_the_model_expects_and_the_rest(matmul, ranker):
    explanation = costmodel.explain(matmul, "worst", "best", ranker=ranker, advice=False)
    worst, best = explanation.candidates
    expected = math.log(best.seconds / worst.seconds) - (worst.score - best.score)
    assert explanation.to_dict()["gap"]["unexplained"] == pytest.approx(expected, abs=1e-4)
    assert str(explanation.gap) in " ".join(str(explanation).split())


@pytest.mark.parametrize(
    ("measured", "expected", "words"),
    [
        (
            1 / 5,
            1 / 1.25,
            "5.00x slower than it. The model accounts for 1.25x, which leaves 4.00x unexplained",
        ),
        (2, 1.95, "2.00x faster than it. The model accounts for that"),
        (2, 1 / 1.5, "disagrees: it expects 1.50x slower"),
        (2, 6, "overstates the gap by 3.00x"),
    ],
)
def test_the_gap_in_words(measured, expected, words):
    assert words in str(Gap("it", math.log(measured), math.log(expected)))
