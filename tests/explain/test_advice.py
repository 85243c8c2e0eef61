import pytest
import tvm_ffi
from tvm.s_tir import Schedule

import costmodel
import featurize
import tuning_logs
from costmodel.explanation.advice import advising
from costmodel.explanation.advice.advising import edits_of
from tircost import kernels, targets
from tircost.measure.checking import check
from tircost.space.space import Space

TARGET = {"kind": "llvm", "mcpu": "znver3", "num-cores": 1}


def test_a_plain_matmul_is_told_to_use_vectors_and_the_steps_do_that():
    kernel = kernels.load("matmul:96x256x128")
    explanation = costmodel.explain_program(kernel, TARGET)
    estimate, first = explanation.candidates[0].estimate, explanation.advice[0]
    assert sum(estimate.causes.values()) == pytest.approx(estimate.seconds)
    assert "in registers" in first.words and first.gain > 4
    sch = Schedule(kernel)
    exec(first.steps, {"sch": sch})
    assert tvm_ffi.structural_equal(sch.mod, first.program)
    assert check(kernel, sch, targets.resolve("native", 1)).matches


def test_idle_threads_and_libm():
    kernel = kernels.load("elementwise:512x512,then=tanh")
    advice = costmodel.explain_program(kernel, TARGET | {"num-cores": 4}).advice
    idle, libm = (next(each for each in advice if each.cause == cause) for cause in ("idle", "libm"))
    assert "in parallel" in idle.words and 2 < idle.gain < 5
    assert "polynomials" in libm.words


def test_an_edit_that_tvm_cannot_lower_is_not_suggested(monkeypatch):
    monkeypatch.setattr(advising, "_WORTHWHILE", 1e-3)
    log = tuning_logs.corpus("cpu-tiles-test")
    pools = log.records[log.records["name"].str.startswith("pool_max 2x35x35x384")]
    program, edits = edits_of(list(log.schedules(pools.seconds.idxmax())), TARGET)
    # The padding's conditions would give the partitioned, unrolled loop an extent that varies.
    (inlining,) = (each for each in edits if each.words.startswith("Inline pad_temp"))
    with pytest.raises(featurize.FeatureError, match="Cannot unroll"):
        featurize.stages(inlining.program, TARGET)
    other = next(each for each in edits if each.topic != inlining.topic)
    advice = advising.advise(costmodel.Ranker.pretrained(TARGET), program, [inlining, other], TARGET)
    assert [each.words for each in advice if each.program is not None] == [other.words]


@pytest.mark.slow
def test_a_record_is_told_of_a_better_tiling(matmul):
    explanation = costmodel.explain(matmul, "worst", against="best")
    assert explanation.findings[0].startswith("It spends")
    tiling = next(each for each in explanation.advice if each.words.startswith("Tile the loop"))
    ranker, (worst,) = (
        costmodel.Ranker.pretrained(TARGET),
        matmul.schedules(matmul.records.nlargest(1, "seconds")),
    )
    before, after = ranker.estimate([worst, tiling.program], TARGET)["seconds"]
    assert before / after >= 0.99 * tiling.gain > 1.1
    assert explanation.to_dict()["advice"][0]["words"] in " ".join(str(explanation).split())


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("matmul:4x8x16,then=bias+relu", "matmul+bias+relu 4x16,16x8->4x8"),
        ("conv2d:1x8x8x4x6,layout=nhwc", "conv2d_nhwc 1x8x8x4,3x3x4x6->1x8x8x6"),
        ("softmax:4x8", "softmax 4x8->4x8"),
        ("layer_norm:4x8", "layer_norm 4x8,8->4x8"),
        ("reduce:4x8,op=max,axes=1", "max 4x8->4"),
    ],
)
def test_a_workload_is_named_by_its_operators_and_shapes(spec, name, tmp_path):
    kernel = kernels.load(spec)
    with tuning_logs.Writer(tmp_path) as writer:
        writer.add(kernel, Schedule(kernel).trace, TARGET, [1.0])
    log = tuning_logs.read(tmp_path)
    assert log.records["name"][0] == name
    block = max(log.workloads[log.records["workload"][0]].blocks - {"root"})
    assert len(tuning_logs.select(log, block)) == 1


def test_no_edit_moves_a_loop_into_a_vector():
    (candidate,) = Space(kernels.load("matmul:96x256x128"), targets.resolve(TARGET)).first()
    words = [each.words for each in edits_of([candidate.mod], TARGET)[1]]
    assert words and not any(each.startswith("Make") and "update" in each for each in words)
