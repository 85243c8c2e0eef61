"""Changed copies of an ONNX model, which show whether a difference from the reference is a fault."""

import copy
from collections.abc import Callable, Collection, Iterable

import numpy as np
import onnx
from onnx import helper

from tircost.frontends.network import Arrays, nudge_for
from tircost.frontends.onnx.editing import Nodes, replace_nodes, types_of
from tircost.frontends.ranges import Range, outside_computed

_FLOAT, _DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
# Every right implementation rounds these alike, in 32 bits or more. One may keep 16-bit values wider.
_IEEE = {"Add", "Sub", "Mul", "Div", "Sqrt", "Cast", "CastLike", "DequantizeLinear"}
# These move, pick or compare values, and round none.
_EXACT = {
    *("Abs", "Ceil", "Clip", "Floor", "Hardmax", "Max", "MaxPool", "GlobalMaxPool", "Min", "Mod", "Neg"),
    *("Relu", "ReduceMax", "ReduceMin", "Round", "Sign", "ThresholdedRelu", "TopK", "Where", "Compress"),
    *("Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Dropout", "Expand", "EyeLike"),
    *("Flatten", "Gather", "GatherElements", "GatherND", "Identity", "OneHot", "Pad", "Range"),
    *("Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"),
    *("BitCast", "ReverseSequence", "TensorScatter"),
}
# What onnxruntime makes of a NaN in these depends on its place in a vector, or is not what numpy makes of it.
_ORDERING = {
    *("ArgMax", "ArgMin", "GlobalMaxPool", "Hardmax", "Max", "MaxPool", "Min", "ReduceMax", "ReduceMin"),
    *("TopK", "Sign", "ThresholdedRelu", "Shrink", "Unique", "NonMaxSuppression", "ReduceLogSumExp"),
}
_FINITE_ONLY = {"QuantizeLinear", "DynamicQuantizeLinear", "GridSample", "Resize", "Mod", "RoiAlign"}
_SCATTERS = {"ScatterElements", "ScatterND"}
_WATCHED = _ORDERING | _FINITE_ONLY | _SCATTERS | {"Cast", "CastLike", "Pow", "BitShift"}


def _nudge(source: str, result: str, kind: int, seed: int, is_rounded: bool) -> list[onnx.NodeProto]:
    """Nodes that multiply each element by a random number next to 1."""
    share, wide = (
        nudge_for(helper.tensor_dtype_to_np_dtype(kind), is_rounded),
        _DOUBLE if kind == _DOUBLE else _FLOAT,
    )
    noise, one, factor, cast = (f"{result}/{each}" for each in ("noise", "one", "factor", "cast"))
    return [
        helper.make_node(
            "RandomUniformLike", [source], [noise], dtype=wide, low=-share, high=share, seed=float(seed)
        ),
        helper.make_node("Constant", [], [one], value=helper.make_tensor(one, wide, [], [1])),
        helper.make_node("Add", [one, noise], [factor]),
        helper.make_node("Cast", [factor], [cast], to=kind),
        helper.make_node("Mul", [source, cast], [result]),
    ]


def nudged(model: onnx.ModelProto, seed: int, is_rounded: bool = False) -> onnx.ModelProto:
    """The model with noise in the last digits before and after each operator that may round otherwise.

    Noise before a sum shows what cancels in it. An exact operator gets none, so `ceil(x / 7)` and the
    ArgMax of an input stay as they are, and no difference in them is excused.
    """
    model, types = copy.deepcopy(model), types_of(model)
    floats = {name for name, kind in types.items() if kind in (_FLOAT, _DOUBLE, *_HALVES)}
    floats -= {each.name for each in model.graph.initializer}
    terms = {name for node in model.graph.node if node.op_type in ("Add", "Sub") for name in node.input}
    nodes: list[onnx.NodeProto] = []
    for at, node in enumerate(model.graph.node):
        result = node.output[0]
        may_be_fused = node.op_type == "Mul" and result in terms
        is_exact = node.op_type in _IEEE and not may_be_fused and types.get(result) not in _HALVES
        if is_exact or node.op_type in _EXACT or (types.get(result) and result not in floats):
            nodes.append(node)
            continue
        first_seed = 2 * (seed * len(model.graph.node) + at)
        for place in [place for place, name in enumerate(node.input[:2]) if name in floats][:1]:
            source, node.input[place] = node.input[place], f"{result}/operand"
            nodes += _nudge(source, node.input[place], types[source], first_seed, is_rounded)
        nodes.append(node)
        if result in floats:
            node.output[0] = f"{result}/exact"
            nodes += _nudge(node.output[0], result, types[result], first_seed + 1, is_rounded)
    nodes = copy.deepcopy(nodes)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def _checked_range(node: onnx.NodeProto, sizes: Range, kind: int) -> list[onnx.NodeProto]:
    """The `Range` waits for a look into a table that has a zero for each length which it may have."""
    nodes = Nodes(f"{node.output[0]}/limits")
    refusal = f"{node.output[0]}: {outside_computed(sizes)}"  # An error quotes its node's name.
    start, end, step = (nodes.add("Cast", each, to=_DOUBLE) for each in node.input)
    length = nodes.add("Ceil", nodes.add("Div", nodes.add("Sub", end, start), step))
    beyond = nodes.constant(sizes.high + 1, "float64")
    length = nodes.add("Max", length, nodes.constant(0, "float64"))
    place = nodes.add("Where", nodes.with_number("Less", length, sizes.low, "float64"), beyond, length)
    table = nodes.constant(np.zeros(sizes.high + 1), "int32")
    zero = nodes.add("Gather", table, nodes.add("Cast", place, to=onnx.TensorProto.INT64), name=refusal)
    first = nodes.add("Add", node.input[0], nodes.add("Cast", zero, to=kind))
    return [*nodes.written, helper.make_node("Range", [first, *node.input[1:]], node.output, node.name)]


def limited(model: onnx.ModelProto, places: Collection[str], sizes: Range) -> onnx.ModelProto:
    """The model fails where a `Range` that makes one of these values would have a length outside `sizes`.

    On made-up inputs it might otherwise fill the memory, or give an output that the library is not meant to.
    """
    model, types = copy.deepcopy(model), types_of(model)

    def checked(node: onnx.NodeProto, _: int) -> list[onnx.NodeProto]:
        is_limited = node.output[0] in places
        return (
            _checked_range(node, sizes, next(filter(None, map(types.get, node.input))))
            if is_limited
            else [node]
        )

    replace_nodes(model, checked)
    return model


def _with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    model = copy.deepcopy(model)
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    return model


def _fits(values: np.ndarray, dtype: np.dtype) -> bool:
    limits, wide = np.iinfo(dtype), np.trunc(values.astype("float64"))
    return bool(((wide >= limits.min) & (wide < limits.max + 1.0)).all())


def _has_no_result(node: onnx.NodeProto, operands: list[np.ndarray], result: np.ndarray) -> bool:
    floats = [each.astype("float64") for each in operands if "float" in str(each.dtype)]
    if node.op_type in _ORDERING or (node.op_type in _SCATTERS and _reduces_by_order(node)):
        return any(np.isnan(each).any() for each in floats)
    if node.op_type in _FINITE_ONLY:
        return not all(np.isfinite(each).all() for each in floats)
    if result.dtype.kind not in "iu" or node.op_type in _SCATTERS:
        return False
    if node.op_type == "Pow":
        base, exponent = (each.astype("float64") for each in operands)
        with np.errstate(all="ignore"):
            power = base**exponent
        return bool((exponent < 0).any() or (abs(power) > 2**53).any()) or not _fits(power, result.dtype)
    if node.op_type == "BitShift":
        return bool((operands[1] >= 8 * result.itemsize).any())
    return "float" in str(operands[0].dtype) and not _fits(operands[0], result.dtype)


def _reduces_by_order(node: onnx.NodeProto) -> bool:
    return any(each.name == "reduction" and each.s in (b"max", b"min") for each in node.attribute)


def is_undefined(model: onnx.ModelProto, run: Callable[[onnx.ModelProto], Arrays]) -> bool:
    """Whether an operator gets values of which the standard says nothing, such as a NaN to cast to an integer.

    `run` gives a model's outputs on the inputs in question.
    """
    watched = [node for node in model.graph.node if node.op_type in _WATCHED]
    if not watched:
        return False
    values = run(
        _with_outputs(model, (name for node in watched for name in (*node.input, node.output[0]) if name))
    )
    return any(
        _has_no_result(node, [values[name] for name in node.input if name], values[node.output[0]])
        for node in watched
    )


def cut(model: onnx.ModelProto, values: Arrays) -> tuple[onnx.ModelProto, Arrays]:
    """A model that gives these inner values, but takes each operand from `values`, and its further inputs."""
    model = _with_outputs(model, values)
    operands: Arrays = {}
    for node in model.graph.node:
        for place, name in enumerate(node.input):
            if name in values:
                node.input[place] = f"{name}/given"
                operands[node.input[place]] = values[name]
    model.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for name, each in operands.items()
    )
    return model, operands
