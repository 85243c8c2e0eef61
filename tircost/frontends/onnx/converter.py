"""Converts an ONNX graph to Relax, node by node.

A node takes the first of these that fits: our own conversion in `operators/`, the body of the function that defines
its operator, or one of the few conversions of TVM's that the differential test vouches for.
"""

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

import onnx
import tvm
from onnx import AttributeProto, NodeProto
from tvm import relax

from _tircost_base.errors import TircostError
from tircost.frontends.onnx import random_numbers
from tircost.frontends.operators import graph
from tircost.frontends.operators.control_flow import Body, expressions
from tircost.frontends.operators.data_sizes import (
    alike_but_along,
    broadcastable,
    computed_range,
    least_with_elements,
    with_a_shape,
)
from tircost.frontends.operators.graph import Graph, NotStatic, Unsupported
from tircost.frontends.operators.shapes import as_whole_numbers
from tircost.frontends.operators.table import ONNX, Casts, Operator
from tircost.frontends.operators.tensor import DTYPES, Tensor, constant, emit
from tircost.frontends.ranges import USUAL_COMPUTED, Range, Ranges, Shape
from tircost.graph.dynamic_shapes.ranges import COMPUTED_SIZE, with_ranges
from tircost.ir.expressions import HALVES
from tircost.ir.walk import variables_in
from tircost.text import first_line

Values = MutableMapping[str, Any]  # A tensor, a sequence as a tuple, or None for an empty optional.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")
_OBSOLETE_ATTRIBUTES = ("consumed_inputs", "broadcast", "is_test")
_BROADCASTING = ("And", "Or", "Xor", "Where")  # Beside the pointwise operators.
_LEFT_TO_TVM = ("MaxRoiPool", "RoiAlign", "Unique")
# Ours need a constant for a shape or a count. TVM's take one that is computed as the network runs.
_DYNAMIC_IN_TVM = ("Range", "Reshape", "Slice", "Tile")
# Unless their sizes have ranges, these have no schedule, and take many times as long as onnxruntime's.
_CONTRACTIONS = re.compile("Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN")
_WINDOWS = re.compile("Conv|Pool")
COMPUTED_AT = "tircost.computed_at"  # On `main`: the outputs of the `Range` nodes whose lengths have a range.


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type


def _opsets(imports: Iterable[Any]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _dtype(code: int) -> str:
    return str(onnx.helper.tensor_dtype_to_np_dtype(code).name)


def _attribute(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.name in _TYPE_ATTRIBUTES and attribute.type == AttributeProto.INT:
        return _dtype(value) if value else None
    if attribute.type == AttributeProto.TENSOR:
        return constant(onnx.numpy_helper.to_array(value))
    return value.decode() if isinstance(value, bytes) else value


def _type_of(value: Any) -> onnx.TypeProto:
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    code = onnx.TensorProto.DataType.Value(
        {"float32": "float", "float64": "double"}.get(value.dtype, value.dtype).upper()
    )
    return onnx.helper.make_tensor_type_proto(
        code, [each if graph.is_static(each) else None for each in value.shape]
    )


def _branches(node: NodeProto) -> Iterator[onnx.GraphProto]:
    return (each.g for each in node.attribute if each.type == AttributeProto.GRAPH)


def _with_attributes(node: NodeProto, attributes: Mapping[str, AttributeProto]) -> NodeProto:
    """A function's node, with the caller's attributes in place of its references to them."""
    bound = NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for each in node.attribute:
        if each.ref_attr_name and each.ref_attr_name not in attributes:
            continue
        own = bound.attribute.add()
        own.CopyFrom(attributes[each.ref_attr_name] if each.ref_attr_name else each)
        own.name = each.name
    for branch in _branches(bound):
        inner = [_with_attributes(each, attributes) for each in branch.node]
        del branch.node[:]
        branch.node.extend(inner)
    return bound


def _apply_operator(
    operator: Operator, inputs: list[Any], attributes: dict[str, Any], offered: dict[str, Any]
) -> list[Any]:
    """The operator's outputs, with the casts that it asks for."""
    first, casts = inputs[0] if inputs else None, operator.casts
    if casts is not Casts.NONE:
        inputs = [each.widened() if isinstance(each, Tensor) else each for each in inputs]
    if casts is Casts.PROMOTE:
        inputs = [each.astype("uint8") if getattr(each, "dtype", "") == "bool" else each for each in inputs]
    results = operator(inputs, attributes, offered)
    results = results if isinstance(results, list) else [results]
    if casts is not Casts.NONE and isinstance(first, Tensor) and first.dtype in HALVES:
        # A layer norm's statistics keep the type in which they were worked out.
        kept = 1 if operator is ONNX["LayerNormalization"] else len(results)
        results[:kept] = [each.astype(first.dtype) if each.is_float else each for each in results[:kept]]
    return results


def _convert_with_tvm(node: NodeProto, inputs: Sequence[Any], opset: int) -> list[Tensor]:
    from tvm.relax.frontend.onnx import onnx_frontend  # It takes a while to import, and is seldom needed.

    importer = onnx_frontend.ONNXGraphImporter({}, "float32")
    importer.bb = graph.current().builder
    attributes = importer._parse_attr(node.attribute)
    attributes["tvm_custom"] = {"name": node.name, "num_outputs": len(node.output)}
    given = onnx_frontend.onnx_input(None if each is None else each.expr for each in inputs)
    result = importer.bb.emit(importer._convert_operator(node.op_type, given, attributes, opset))
    if not isinstance(result.ty, tvm.ir.TupleType):
        return [with_a_shape(result)]
    return [with_a_shape(relax.TupleGetItem(result, at)) for at in range(len(result.ty.fields))]


def _has_computed_ends(start: Tensor, end: Tensor, step: Tensor) -> bool:
    return (start.known is None or end.known is None) and step.known is not None and not step.has_sizes


class _Skipped(Exception):
    """A node reads what a refused one would have made."""


class _NeedsRange(Exception):
    """Its arguments are the outputs of `Range` nodes whose lengths the data decides."""


class _NeedsLonger(Exception):
    """Its arguments are the output of such a node, and the lengths that every window so far fits."""


def _value(values: Values, name: str) -> Any:
    if name not in values:
        raise _Skipped(name)
    return values[name]


def _constants(body: onnx.GraphProto) -> dict[str, Tensor]:
    return {each.name: constant(onnx.numpy_helper.to_array(each)) for each in body.initializer}


def _refusal(node: NodeProto, cause: str, others: int = 0) -> str:
    label = f"the {node.op_type} node {node.name}".strip()
    return f"{label}{f' and {others} more' if others else ''} cannot be compiled: {cause}"


class _Converter:
    def __init__(self, model: onnx.ModelProto, limits: Ranges) -> None:
        """`limits` has ranges for the lengths of some `Range` nodes, by their outputs."""
        self._functions = {(_domain(each.domain), each.name): each for each in model.functions}
        self._outermost = {each.SerializeToString() for each in model.graph.node if each.op_type == "Range"}
        self._limits = limits
        self._lengths: dict[
            Any, str
        ] = {}  # The output of each `Range` node so far, by its length's variable.

    @property
    def _unlimited(self) -> dict[Any, str]:
        return {length: name for length, name in self._lengths.items() if name not in self._limits}

    def _computed_range(self, node: NodeProto, start: Tensor, end: Tensor, step: Tensor) -> Tensor:
        if node.SerializeToString() not in self._outermost:
            return computed_range(start, end, step)
        result = computed_range(start, end, step, self._limits.get(node.output[0]))
        self._lengths[result.shape[0]] = node.output[0]
        return result

    def _require_ranges(self, inputs: list[Any]) -> None:
        sizes = [size for each in inputs if isinstance(each, Tensor) for size in each.shape]
        if unlimited := variables_in(list(map(graph.expression, sizes))) & self._unlimited.keys():
            raise _NeedsRange(*map(self._unlimited.get, unlimited))

    def _require_a_window(self, result: Tensor) -> None:
        for length, name in self._lengths.items():
            if (lengths := self._limits.get(name)) is None:
                continue
            if (least := least_with_elements(result, length, lengths)) > max(lengths.low, 1):
                raise _NeedsLonger(name, Range(least, lengths.high))

    def _schema(self, node: NodeProto, opsets: Mapping[str, int]) -> Any:
        """None unless the standard defines the node's operator as a function."""
        with suppress(onnx.defs.SchemaError):
            schema = onnx.defs.get_schema(
                node.op_type, opsets.get(_domain(node.domain), 1), _domain(node.domain)
            )
            if schema.has_function or schema.has_context_dependent_function:
                return schema
        return None

    def unknown(self, nodes: Iterable[NodeProto], opsets: Mapping[str, int]) -> Iterator[str]:
        for node in nodes:
            function = self._functions.get((_domain(node.domain), node.op_type))
            if function:
                yield from self.unknown(function.node, {**opsets, **_opsets(function.opset_import)})
            elif _name(node) not in (*ONNX, *_LEFT_TO_TVM) and self._schema(node, opsets) is None:
                yield _name(node)
            else:
                yield from self.unknown((each for branch in _branches(node) for each in branch.node), opsets)

    def refusals(self, nodes: Iterable[NodeProto], values: Values, opsets: Mapping[str, int]) -> list[str]:
        """Converts all that it can, so that one message names every cause. Unknown operators are left out."""
        refused: dict[tuple[str, str], list[NodeProto]] = {}
        for node in nodes:
            if any(self.unknown([node], opsets)):
                continue
            try:
                self._convert_into(values, node, opsets)
            except _Skipped:
                continue
            except Unsupported as error:
                refused.setdefault((node.op_type, str(error)), []).append(node)
        if refused and self._unlimited:  # More can be proved of a size that has a range.
            raise _NeedsRange(*self._unlimited.values())
        return [_refusal(each[0], cause, len(each) - 1) for (_, cause), each in refused.items()]

    def _convert_into(self, values: Values, node: NodeProto, opsets: Mapping[str, int]) -> None:
        try:
            results = self._convert(node, values, opsets)
            if _WINDOWS.search(node.op_type):
                self._require_a_window(results[0])
        except (MemoryError, _Skipped, _NeedsRange, _NeedsLonger):
            raise
        except Exception as error:  # TVM refuses an operator's arguments with errors of many types.
            raise Unsupported(first_line(error).rstrip(".")) from error
        if any(node.output[len(results) :]):
            raise Unsupported(f"only {len(results)} of its outputs are supported")
        values.update(zip(node.output, results, strict=False))

    def _convert_all(self, nodes: Iterable[NodeProto], values: Values, opsets: Mapping[str, int]) -> None:
        for node in nodes:
            try:
                self._convert_into(values, node, opsets)
            except Unsupported as error:
                raise Unsupported(_refusal(node, str(error))) from error

    def _subgraph(self, body: onnx.GraphProto, outer: Values, opsets: Mapping[str, int]) -> Body:
        constants = _constants(body)

        def outputs(*inputs: Any) -> list[Any]:
            given = {each.name: value for each, value in zip(body.input, inputs, strict=False)}
            values = ChainMap(given, constants, outer)
            self._convert_all(body.node, values, opsets)
            return [_value(values, each.name) for each in body.output]

        return outputs

    def _convert(self, node: NodeProto, values: Values, opsets: Mapping[str, int]) -> list[Any]:
        name, opset = _name(node), opsets.get(_domain(node.domain), 1)
        inputs: list[Any] = [_value(values, each) if each else None for each in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        function = self._functions.get((_domain(node.domain), node.op_type))
        if function:
            return self._inline_function(function, function.attribute_proto, node, inputs, opsets)
        if name == "RoiAlign" and any(each.s == b"max" for each in node.attribute):
            # TVM's takes the maximum of other values than the standard's.
            raise Unsupported("its mode is max")
        if self._unlimited and _CONTRACTIONS.search(name):
            self._require_ranges(inputs)
        if name == "Range" and _has_computed_ends(*as_whole_numbers(inputs)):
            return [self._computed_range(node, *inputs)]
        if name in _LEFT_TO_TVM:
            return _convert_with_tvm(node, inputs, opset)
        if name not in ONNX:
            return self._inline_standard_function(node, inputs, opsets)
        attributes = {
            each.name: _attribute(each) for each in node.attribute if each.name not in _OBSOLETE_ATTRIBUTES
        }
        for each in node.attribute:
            if each.type == AttributeProto.GRAPH:
                attributes[each.name] = self._subgraph(each.g, values, opsets)
        if ONNX[name].casts is Casts.PROMOTE or name in _BROADCASTING:
            inputs = broadcastable(inputs)
        if name == "Concat":
            inputs = alike_but_along(inputs, attributes.get("axis", 1))
        try:
            return _apply_operator(
                ONNX[name], inputs, attributes, {"opset": opset, "outputs": len(node.output)}
            )
        except NotStatic:
            if name not in _DYNAMIC_IN_TVM or any(each is not None and each.has_sizes for each in inputs):
                raise
            return _convert_with_tvm(node, inputs, opset)

    def _inline_standard_function(
        self, node: NodeProto, inputs: list[Any], opsets: Mapping[str, int]
    ) -> list[Any]:
        schema = self._schema(node, opsets)
        if schema is None:
            raise Unsupported("it is not supported")
        if schema.has_function:
            function = schema.function_body
        else:
            types = [_type_of(each).SerializeToString() for each in inputs]
            version = min(schema.context_dependent_function_opset_versions)
            text = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
            function = onnx.FunctionProto.FromString(text)
        if not function.node:
            raise Unsupported("the standard has no definition of it for these inputs")
        defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
        return self._inline_function(function, defaults, node, inputs, opsets)

    def _inline_function(
        self,
        function: onnx.FunctionProto,
        defaults: Iterable[AttributeProto],
        node: NodeProto,
        inputs: list[Any],
        opsets: Mapping[str, int],
    ) -> list[Any]:
        attributes = {each.name: each for each in (*defaults, *node.attribute)}
        values: Values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        body = [_with_attributes(each, attributes) for each in function.node]
        self._convert_all(body, values, {**opsets, **_opsets(function.opset_import)})
        return [values.get(each) for each in function.output]


def _unknown_operators(names: Iterable[str]) -> list[str]:
    names = sorted(set(names))
    found = [f"these operators of the model are not supported: {', '.join(names)}"] if names else []
    if any(each.startswith("com.microsoft.nchwc.") for each in names):
        found.append(
            "onnxruntime has laid the model out for one CPU, so have it optimized with ORT_ENABLE_EXTENDED"
        )
    if not set(names).isdisjoint(random_numbers.OPERATORS):
        found.append(
            f"random operators need opset {random_numbers.FIRST_OPSET}, and no loop, branch or function around them"
        )
    return found


def _converted(
    model: onnx.ModelProto,
    inputs: Mapping[str, tuple[Shape, Any]],
    ranges: Ranges,
    weights: Mapping[str, Any],
    limits: Ranges,
) -> tvm.IRModule:
    converter, opsets, relax_graph = _Converter(model, limits), _opsets(model.opset_import), Graph(ranges)
    causes = _unknown_operators(converter.unknown(model.graph.node, opsets))
    usable = {name: each for name, each in inputs.items() if str(each[1]) in DTYPES}
    for name in (name for name in inputs if name not in usable):
        causes.append(f"the input {name} has the type {inputs[name][1]}, which is not supported")
    try:
        with relax_graph.function(usable) as params:
            values = _constants(model.graph) | dict(zip(usable, map(emit, params), strict=True))
            values |= {name: constant(each) for name, each in weights.items()}
            causes += converter.refusals(model.graph.node, values, opsets)
            if causes:
                raise Unsupported("; ".join(causes))
            relax_graph.outputs = expressions([_value(values, each.name) for each in model.graph.output])
    except Unsupported as error:
        raise TircostError(f"{error}.") from error
    except _Skipped as error:
        raise TircostError(f"the output {error} needs a value that no earlier node makes.") from None
    return relax_graph.module()


def from_onnx(
    model: onnx.ModelProto,
    inputs: Mapping[str, tuple[Shape, Any]],
    ranges: Ranges,
    weights: Mapping[str, Any] = {},
    computed: Range = USUAL_COMPUTED,
) -> tvm.IRModule:
    """`inputs` has the shape and the type of each of the graph's inputs, and `weights` further initializers.

    A length that the data decides gets the range `computed` if a contraction runs along it, or if that may
    spare a refusal. Lengths that are shorter than a window are left out of it.
    """
    limits: dict[str, Range] = {}
    while True:
        try:
            mod = _converted(model, inputs, ranges, weights, limits)
            break
        except _NeedsRange as needed:
            limits |= dict.fromkeys(needed.args, computed)
        except _NeedsLonger as needed:
            limits.update([needed.args])
    if not limits:
        return mod
    mod["main"] = mod["main"].with_attr(COMPUTED_AT, list(limits))
    return with_ranges(mod, {COMPUTED_SIZE: computed})
