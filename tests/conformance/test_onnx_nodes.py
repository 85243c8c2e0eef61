"""ONNX's own node tests, on their own inputs and on hostile ones. A refusal is allowed, and a difference never.

CI takes a few operators. `make conformance` takes them all.
"""

import warnings
from importlib import import_module

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from onnx.backend.test.case import node as node_tests  # noqa: E402

from tests.conformance import onnx_models  # noqa: E402
from tircost.frontends.onnx import random_numbers  # noqa: E402
from tircost.frontends.operators.tensor import DTYPES  # noqa: E402

QUICK = ("clip", "gatherelements", "isinf", "mod", "onehot", "scatterelements", "slice", "softplus", "trilu")
# These take a shape, a scale or a count as floats. Such an input is made a constant too, and gets no hostile values.
SETTINGS = (
    *("scales", "roi", "depth", "ratio", "start", "limit", "delta", "threshold", "scale", "var", "axes"),
    *("training_mode", "num_mel_bins", "dft_length", "sample_rate", "hertz"),
)
# The standard does not say what these do with a value that is not finite, or is beyond the result's range.
UNDEFINED_FOR_HOSTILE_VALUES = {
    "Attention",  # Whether a masked NaN is read.
    *("DFT", "STFT", "Det", "DeformConv"),  # The method decides which sums overflow or cancel.
    *(
        "DynamicQuantizeLinear",
        "QuantizeLinear",
        "TopK",
        "NonMaxSuppression",
        "RoiAlign",
        "OneHot",
        "GridSample",
    ),
}
# In each reference, a NaN's place in a window decides its fate. Their log-softmax of infinity is not the standard's.
LEFT_OPEN = {"MaxPool": np.isnan, "LogSoftmax": np.isposinf, "SoftmaxCrossEntropyLoss": np.isposinf}


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _is_setting(name, array):
    return array.dtype == np.int64 or name == "axis" or any(word in name.lower() for word in SETTINGS)


def _with_constants(model, inputs):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for name, array in inputs.items():
        model.graph.input.remove(next(each for each in model.graph.input if each.name == name))
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def _takes_hostile_values(model, outputs):
    operators = {each.op_type for each in model.graph.node}
    narrows = bool(operators & {"Cast", "CastLike", "Pow"}) and any(
        each.dtype.kind in "iu" for each in outputs
    )
    return not narrows and not operators & UNDEFINED_FOR_HOSTILE_VALUES


def _cases(test, rng):
    """By name, each case or why it is refused. Shapes and axes are inputs in one case, and constants in another."""
    given, wanted = ([_array(each) for each in part] for part in test.data_sets[0])
    if not all(isinstance(each, np.ndarray | np.generic) for each in (*given, *wanted)):
        return {test.name: onnx_models.refusal(test.model) or "a sequence or an optional"}
    inputs = {each.name: np.asarray(array) for each, array in zip(test.model.graph.input, given, strict=True)}
    settings = {name: array for name, array in inputs.items() if _is_setting(name, array)}
    later = {name: array for name, array in settings.items() if name != next(iter(inputs))}
    as_given = _case(test.name, test, inputs, wanted, {}, rng)
    if not settings:
        return {test.name: as_given}
    fixed = _case(f"{test.name} with constants", test, inputs, wanted, later or settings, rng)
    if isinstance(fixed, str):
        fixed = _case(f"{test.name} with constants", test, inputs, wanted, settings, rng)
    return {f"{test.name} with constants": fixed} | (
        {} if isinstance(as_given, str) else {test.name: as_given}
    )


def _case(name, test, inputs, wanted, constants, rng):
    model = _with_constants(test.model, constants)
    if why := onnx_models.refusal(model):
        return why
    inputs = {key: array for key, array in inputs.items() if key not in constants}
    references = onnx_models.by_the_standard(model), onnx_models.by_onnxruntime(model)
    outputs = [each for each in (list(map(np.asarray, wanted)), references[1](inputs)) if each is not None]
    case = onnx_models.Case(name, model, [(inputs, outputs)], test.rtol, 1e-5)
    floats = [
        name for name, array in inputs.items() if array.dtype.kind == "f" and not _is_setting(name, array)
    ]
    if floats and _takes_hostile_values(model, wanted):
        for name in floats[:2]:
            hostile = inputs | {name: onnx_models.with_hostile_values(inputs[name], rng)}
            if is_open := LEFT_OPEN.get(model.graph.node[0].op_type):
                hostile[name][is_open(hostile[name])] = 0
            if "cubic_antialias" in test.name:  # The references disagree on what an infinity gives.
                hostile[name][np.isinf(hostile[name])] = 0
            if outputs := [each for run in references if (each := run(hostile)) is not None]:
                case.runs.append((hostile, outputs))
    return case


def _counts(test):
    """Whether it has only tensors of ordinary types, and onnxruntime passes it."""
    given, wanted = ([_array(each) for each in part] for part in test.data_sets[0])
    if not all(
        isinstance(each, np.ndarray | np.generic) and each.dtype.name in DTYPES for each in (*given, *wanted)
    ):
        return False
    inputs = {each.name: np.asarray(array) for each, array in zip(test.model.graph.input, given, strict=True)}
    found = onnx_models.by_onnxruntime(test.model)(inputs)
    case = onnx_models.Case(test.name, test.model, rtol=test.rtol, atol=1e-5)
    return found is not None and not onnx_models.difference(found, [list(map(np.asarray, wanted))], case)


def missed_by_us(tests, found):
    """Of the tests that count, those that are not right with shapes and axes as constants. And how many count."""
    names = [each.name for each in tests if _counts(each)]
    kinds = {name: (found.get(f"{name} with constants") or found[name])[0] for name in names}
    return [name for name, kind in kinds.items() if kind != "right"], len(names)


def node_test_outcomes(tests):
    rng = np.random.default_rng(0)
    cases = {name: case for test in tests for name, case in _cases(test, rng).items()}
    refused = {name: ("refused", why) for name, why in cases.items() if isinstance(why, str)}
    return refused | onnx_models.outcomes([case for name, case in cases.items() if name not in refused])


def test_no_node_test_gives_a_silent_difference():
    with warnings.catch_warnings(action="ignore"):
        if onnx_models.EVERYTHING:
            node_tests.collect_testcases()
        for name in QUICK:
            import_module(f"{node_tests.__name__}.{name}")
    # An expanded test is its operator's function body, which is what an operator with no conversion becomes anyway.
    tests = [each for each in node_tests._NodeTestCases if "_expanded" not in each.name]
    tests = [each for each in tests if each.model.graph.node[0].op_type not in random_numbers.OPERATORS]
    found = node_test_outcomes(tests)
    missed, count = missed_by_us(tests, found)
    share = 1 - len(missed) / count
    print(onnx_models.summary(found))
    print(
        f"{count - len(missed)} of the {count} that onnxruntime passes ({share:.1%}). Not: {', '.join(missed)}"
    )
    assert not onnx_models.faults(found)
    assert share >= 0.95
