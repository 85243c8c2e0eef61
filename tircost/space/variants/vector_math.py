"""Functions that LLVM would call libm for, lane by lane, as arithmetic that it can keep in vectors."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import tvm
from tvm import tirx

from tircost.ir.expressions import dtype_of, is_if_then_else, operator_name
from tircost.ir.walk import contains, mapped, substituted
from tircost.space.expression_size import size_of
from tircost.space.rules.analysis.stages import Stage
from tircost.space.variants import elementary
from tircost.space.variants.elementary import Expr, real, with_lets
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.softmax import softmaxes
from tircost.space.variants.variant import Variant


def _fourth_power(x: Expr, bind: Any) -> Expr:
    square = bind(x * x)
    return square * square


_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    name: getattr(elementary, name)
    for name in ("exp", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos")
}
_POWERS: dict[float, Callable[[Expr, Any], Expr]] = {
    -1: lambda x, _: real(1) / x,
    0.5: lambda x, _: tirx.Select(x <= real(-math.inf), real(math.inf), tirx.abs(tirx.sqrt(x))),
    1: lambda x, _: x,
    2: lambda x, _: x * x,
    3: lambda x, _: x * x * x,
    4: _fourth_power,
}
_REORDERING = ("fast-math", "fast-math-reassoc")  # LLVM would fold away the steps that round.


def _reorders(target: tvm.target.Target) -> bool:
    return any(target.attrs.get(each) for each in _REORDERING)


def _vector_form(call: Any) -> Callable[[Expr], Expr] | None:
    """The function of the call's first argument that can take its place."""
    name = operator_name(call).removeprefix("tirx.")
    if dtype_of(call) != "float32":
        return None
    if name == "pow" and isinstance(call.args[1], tirx.FloatImm) and call.args[1].value in _POWERS:

        def power(x: Expr, bind: Any) -> Expr:
            return _POWERS[call.args[1].value](x, bind)

        return with_lets(power)
    return _FUNCTIONS.get(name)


def _with_softmaxes(func: tirx.PrimFunc) -> Any:
    """Its body, in which each softmax has a shorter `exp`, and a reciprocal that LLVM takes once for a row."""
    replaced = {}
    for call, quotient in softmaxes(func):
        replaced[call] = elementary.exp_of_nonpositive(call.args[0])
        replaced[quotient] = quotient.a * (real(1) / quotient.b)
    return mapped(func.body, ((tvm.ir.Call, tirx.Div), lambda node: replaced.get(node, node)))


def _without_libm(func: tirx.PrimFunc) -> tuple[Any, bool]:
    """Its body, and whether any call had to stay because it is nested too deep."""
    left = []

    def converted(call: Any) -> Any:
        function = _vector_form(call)
        if function is None:
            return call
        value = function(call.args[0])
        if size_of(value).is_too_large:
            left.append(call)
            return call
        return value

    return mapped(_with_softmaxes(func), (tvm.ir.Call, converted)), bool(left)


def _unnested_nests(rewriter: KernelRewriter, stage: Stage) -> list[Any]:
    """A map for each argument that itself calls one of the functions, and then the stage's own map."""
    extents, nests = [int(each.dom.extent) for each in stage.node.iter_vars], []

    def add_nest(name: str, buffer: Any, place: Any, value: Any) -> None:
        def store(*axes: Any) -> Any:
            names = dict(zip(stage.variables, axes, strict=True))
            return buffer, [substituted(index, names) for index in place], substituted(value, names)

        nests.append(rewriter.nest(name, extents, store))

    def unnested(call: Any) -> Any:
        if _vector_form(call) is None or not contains(call.args[0], tvm.ir.Call, _vector_form):
            return call
        buffer = rewriter.buffer(f"{stage.node.name_hint}_argument_{len(nests)}", extents, "float32")
        add_nest(buffer.name, buffer, stage.variables, call.args[0])
        arguments = [tirx.BufferLoad(buffer, stage.variables), *call.args[1:]]
        return tvm.ir.Call(call.op, arguments, call.attrs, ret_ty=call.ty)

    own = stage.node.body
    add_nest(
        stage.node.name_hint,
        own.buffer,
        own.indices,
        mapped(own.value, (tvm.ir.Call, unnested)),
    )
    return nests


def _unnested(kernel: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """The kernel with no function inside another, so that a rule can decide how many to inline."""

    def can_be_cut(stage: Stage) -> bool:
        """A value under a condition may load what is not there, and one under a `Let` needs its variable."""
        body = stage.node.body
        is_plain_map = not (stage.reduces or stage.is_precomputed or stage.is_compound)
        return (
            is_plain_map and not contains(body, tirx.Let) and not contains(body, tvm.ir.Call, is_if_then_else)
        )

    rewriter = KernelRewriter(kernel, target)
    nests = {stage: _unnested_nests(rewriter, stage) for stage in filter(can_be_cut, rewriter.stages)}
    return rewriter.replacing(nests) if nests else kernel


def with_vector_math(func: tirx.PrimFunc, target: tvm.target.Target) -> tirx.PrimFunc:
    """For a kernel that is written with its schedule."""
    return func if _reorders(target) else func.with_body(_without_libm(func)[0])


class VectorMath(Variant):
    """exp, log, log1p, tanh, sigmoid, erf, sin, cos, small powers and a softmax's division, in float32 on a CPU."""

    name, exact, stacks = "vector-math", False, True

    def functions(
        self, kernel: tvm.IRModule, target: tvm.target.Target
    ) -> Iterator[tuple[str, tvm.IRModule]]:
        if _reorders(target):
            return
        func = kernel["main"]
        body, is_too_deep = _without_libm(func)
        if is_too_deep:
            func = _unnested(kernel, target)["main"]
            body, _ = _without_libm(func)
        if not body.same_as(func.body):
            yield self.name, tvm.IRModule({"main": func.with_body(body)}, attrs=kernel.attrs)
