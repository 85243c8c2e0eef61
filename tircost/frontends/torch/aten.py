"""Converts a functional graph of ATen operators to Relax, by the table in `operators/`.

torch has worked out each result's shape and type. A conversion's result is cast to that type, and is refused if its
shape is another.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
import tvm
from torch.fx.node import map_aggregate, map_arg
from tvm import relax, tirx

from _tircost_base.errors import TircostError
from tircost.frontends.operators import graph
from tircost.frontends.operators.graph import Graph, NotStatic, Unsupported
from tircost.frontends.operators.table import ATEN, Casts, Operator
from tircost.frontends.operators.tensor import FLOATS, Tensor, constant, emit, scalar
from tircost.frontends.ranges import FIXED
from tircost.frontends.torch import fast_paths
from tircost.frontends.torch.arrays import as_array
from tircost.frontends.torch.sizes import computed, expression_of, is_computable, names_in
from tircost.ir.expressions import HALVES
from tircost.runtime.sizes import Ranges, Shape
from tircost.text import first_line

aten = torch.ops.aten
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS)
# What these say is in the result's description already.
_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_NO_EFFECT = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
# torch's decompositions of these do not give what its kernels give, or lack their errors.
_UNLIKE_THEIR_DECOMPOSITIONS = {
    "_softmax_backward_data",
    "_unsafe_masked_index",
    "_unsafe_masked_index_put_accumulate",
    "binary_cross_entropy",
    "linspace.Scalar_Tensor",
    "linspace.Tensor_Scalar",
    "linspace.Tensor_Tensor",
    "logspace.Scalar_Tensor",
    "logspace.Tensor_Scalar",
    "logspace.Tensor_Tensor",
    "max_unpool2d",
    "max_unpool3d",
    "multi_margin_loss",
}


def _assert_scalar(condition: Any, message: str) -> None:
    """One that depends on a range is tried by the comparison with torch, which runs at both of its ends."""
    if graph.is_static(condition) and not condition:
        raise Unsupported(message)


_ON_SIZES: dict[Any, Callable[..., Any]] = {
    **{each: each for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    **{each: each for each in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)},
    operator.neg: operator.neg,
    torch.sym_min: graph.smaller,
    torch.sym_max: graph.larger,
    aten.sym_size.int: lambda x, axis: x.shape[axis],
    aten.sym_numel.default: lambda x: graph.product(x.shape),
    aten._assert_scalar.default: _assert_scalar,
}


def _on_expressions(function: Any, a: graph.Size, b: graph.Size) -> Any:
    build = {torch.sym_min: tirx.min, torch.sym_max: tirx.max}.get(function, function)
    return build(graph.expression(a), graph.expression(b))


def _size(expression: Any) -> graph.Size:
    """From torch's, whose symbols have the names of the graph's sizes."""
    if not is_computable(expression):
        raise NotStatic(f"the size {expression} is not made of integers")
    return graph.simplified(computed(expression, graph.current().sizes.__getitem__, _on_expressions))


def _operand(argument: Any, values: Mapping[torch.fx.Node, Any]) -> Any:
    if isinstance(argument, torch.SymFloat | torch.SymBool):
        raise NotStatic(f"its argument {argument} varies")
    if isinstance(argument, torch.SymInt):
        return _size(expression_of(argument))
    return values[argument] if isinstance(argument, torch.fx.Node) else argument


def _operator_for(target: Any) -> Operator | None:
    if (
        not isinstance(target, torch._ops.OpOverload)
        or target.namespace != "aten"
        or target._schema.is_mutable
    ):
        return None
    return ATEN.get(target.__name__) or ATEN.get(target._opname)


def has_conversion(target: Any) -> bool:
    """Whether the table has this operator, for some arguments at least."""
    return _operator_for(target) is not None


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's own way to core ATen, less the operators that are converted whole."""
    table = torch.export.default_decompositions().materialize() | fast_paths.DECOMPOSITIONS
    return {
        target: function
        for target, function in table.items()
        if _UNLIKE_THEIR_DECOMPOSITIONS.isdisjoint((target.__name__, target._opname))
        and (_operator_for(target) is None or any(each.alias_info for each in target._schema.arguments))
    }


def dtype_of(tensor: Any) -> str:
    """By numpy's name for it. It refuses a tensor that a library cannot hold."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise Unsupported(f"the type {name} is not supported")
    if tensor.layout != torch.strided or tensor.device.type != "cpu":
        raise Unsupported("only dense tensors on the CPU are supported")
    return name


def as_constant(tensor: Any) -> Tensor:
    return constant(as_array(tensor), dtype_of(tensor))


def _arguments(node: torch.fx.Node) -> tuple[list[Any], dict[str, Any]]:
    """Those of the operator's schema, with their defaults."""
    args, named = list(node.args), {}
    for each in node.target._schema.arguments[len(args) :]:
        value = node.kwargs.get(each.name, each.default_value)
        if not each.kwarg_only:
            args.append(value)
        elif each.name not in _PLACEMENT:
            named[each.name] = value
    if node.target in (aten.add.Scalar, aten.sub.Scalar):  # Their other overloads take it by name.
        named["alpha"] = args.pop()
    return args, named


def _operands_dtype(node: torch.fx.Node, result: str) -> str:
    """The type to which torch promotes a pointwise operator's operands. A comparison's result does not show it."""
    if result != "bool":
        return result
    operands = map_arg(node.args[:2], lambda each: each.meta["val"])
    examples = [
        torch.empty([1] * each.ndim, dtype=each.dtype, device="meta") if torch.is_tensor(each) else each
        for each in (operands[0], operands[-1])
    ]
    examples = [1 if isinstance(each, torch.SymInt) else each for each in examples]
    return str(torch.result_type(*examples)).removeprefix("torch.")


def _promoted(value: Any, dtype: str, rounds_numbers: bool) -> Any:
    is_number = isinstance(value, bool | int | float) or tvm.ir.is_prim_expr(value)
    if is_number:  # Most arithmetic takes a number with all the digits of the type that it works in.
        value = scalar(value, "float32" if dtype in HALVES and not rounds_numbers else dtype)
    elif isinstance(value, Tensor):
        value = value.astype(dtype)
    else:
        return value
    return value.astype("uint8") if dtype == "bool" else value.widened()


def _checked(result: Tensor | None, wanted: Any) -> Tensor | None:
    """None for a result that is not converted."""
    if result is None or wanted is None:
        return None
    fixed = [(a, b) for a, b in zip(result.shape, wanted.shape, strict=False) if isinstance(b, int)]
    if result.ndim != wanted.ndim or not all(graph.same(*pair) for pair in fixed):
        raise Unsupported(f"its conversion gives the shape {result.shape}, and torch {list(wanted.shape)}")
    return result.astype(dtype_of(wanted))


def _called(node: torch.fx.Node, values: Mapping[torch.fx.Node, Any]) -> Any:
    if node.target in _NO_EFFECT:
        return None
    if node.target is operator.getitem:
        item = values[node.args[0]][node.args[1]]
        if item is None and node.users:
            raise Unsupported("one of its results is not supported")
        return item
    if node.target in _ON_SIZES:
        result = _ON_SIZES[node.target](*map_arg(node.args, values.__getitem__))
        return None if result is None else graph.simplified(result)
    conversion, wanted = _operator_for(node.target), node.meta["val"]
    assert conversion is not None
    dtype = dtype_of(wanted if torch.is_tensor(wanted) else wanted[0])
    args, named = map_aggregate(_arguments(node), lambda each: _operand(each, values))
    if conversion.casts is Casts.PROMOTE:
        common = _operands_dtype(node, dtype)
        rounds_numbers = dtype == "bool" or node.target._opname in ("fmod", "remainder")
        args = [_promoted(each, common, rounds_numbers) for each in args]
    elif conversion.casts is Casts.WIDEN:
        args = [each.widened() if isinstance(each, Tensor) else each for each in args]
    result = conversion(args, named, {"dtype": dtype})
    if torch.is_tensor(wanted):
        return _checked(result, wanted)
    return [_checked(*pair) for pair in zip(result, wanted, strict=True)]


def _is_known(target: Any) -> bool:
    return target in (*_NO_EFFECT, *_ON_SIZES, operator.getitem) or _operator_for(target) is not None


def _converted(node: torch.fx.Node, values: Mapping[torch.fx.Node, Any]) -> Any:
    try:
        return _called(node, values)
    except MemoryError:
        raise
    except Exception as error:  # TVM refuses an operator's arguments with errors of many types.
        raise Unsupported(f"{node.target} cannot be compiled: {first_line(error).rstrip('.')}") from error


def _description(value: Any) -> Any:
    """Of a node's value."""
    if not torch.is_tensor(value):
        raise NotStatic("an argument is not a tensor")
    return tuple(map(expression_of, value.shape)), dtype_of(value)


def _used_results(node: torch.fx.Node) -> list[int]:
    return sorted(each.args[1] for each in node.users if each.target is operator.getitem and each.users)


_supported: dict[str, bool] = {}


def _has_torch_s_shape(result: Any, wanted: Any) -> bool:
    """All over the ranges."""
    return result is not None and graph.same_shape(
        result.shape, [_size(expression_of(each)) for each in wanted.shape]
    )


def _converts(node: torch.fx.Node, inputs: Mapping[torch.fx.Node, Any], ranges: Ranges) -> bool:
    trial, wanted = Graph(ranges), node.meta["val"]
    try:
        with trial.function({}):
            values = {}
            for each, (shape, dtype) in inputs.items():
                values[each] = emit(relax.Var(each.name, relax.TensorType(list(map(_size, shape)), dtype)))
            result = _converted(node, values)
            used = (
                [(result, wanted)]
                if torch.is_tensor(wanted)
                else [(result[at], wanted[at]) for at in _used_results(node)]
            )
            return all(_has_torch_s_shape(*each) for each in used)
    except Unsupported:
        return False


def is_supported(node: torch.fx.Node, ranges: Ranges = FIXED) -> bool:
    """Whether a call can be converted, with the sizes and the types that its arguments have. It is tried."""
    if node.op == "call_function" and node.target is operator.getitem:
        return is_supported(node.args[0], ranges)
    if node.op != "call_function" or _operator_for(node.target) is None:
        return False
    try:
        inputs = {each: _description(each.meta.get("val")) for each in node.all_input_nodes}
        results = map_aggregate(
            node.meta.get("val"), lambda each: None if each is None else _description(each)
        )
    except Unsupported:
        return False
    if not names_in([*inputs.values(), results, node.args, *node.kwargs.values()]) <= ranges.keys():
        return False  # A size depends on the data.
    arguments = map_arg((node.args, node.kwargs), inputs.__getitem__)
    key = repr((node.target, arguments, results, _used_results(node), ranges))
    if key not in _supported:
        _supported[key] = _converts(node, inputs, ranges)
    return _supported[key]


def from_aten(
    module: torch.fx.GraphModule,
    inputs: Mapping[str, tuple[Shape, Any]],
    weights: Mapping[str, Any],
    ranges: Ranges = FIXED,
    derived: Mapping[str, Any] = {},
) -> tvm.IRModule:
    """Each of the graph's placeholders is, by its name, one of `inputs` with its shape and type, or of `weights`.

    `derived` has the sizes in those shapes that are expressions of the others.
    """
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    if unknown := {
        getattr(each.target, "_opname", str(each.target)) for each in calls if not _is_known(each.target)
    }:
        raise TircostError(f"these operators of the model are not supported: {', '.join(sorted(unknown))}.")
    relax_graph, values = Graph(ranges), dict[torch.fx.Node, Any]()
    for name, expression in derived.items():
        size = computed(expression, relax_graph.sizes.__getitem__, _on_expressions)
        relax_graph.sizes[name] = relax_graph.analyzer.simplify(size)
    try:
        with relax_graph.function(inputs) as params:
            given = dict(zip(inputs, map(emit, params), strict=True))
            for node in module.graph.nodes:
                if node.op == "placeholder" and node.users:
                    values[node] = given[node.name] if node.name in given else as_constant(weights[node.name])
                elif node.op == "get_attr":
                    values[node] = as_constant(operator.attrgetter(node.target)(module))
                elif node.op == "call_function":
                    values[node] = _converted(node, values)
            outputs: Sequence[Any] = module.graph.output_node().args[0]
            relax_graph.outputs = [values[each].expr for each in outputs]
    except Unsupported as error:
        raise TircostError(f"{error}.") from error
    return relax_graph.module()
