"""The Relax function that is being written, and arithmetic on sizes, which may vary over a range."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from tircost.frontends.operators.size_values import linear_form
from tircost.graph.ieee import STRICT
from tircost.ir.expressions import DIVISIONS, constant_or, is_constant
from tircost.ir.walk import contains
from tircost.runtime.sizes import Ranges, Shape, value_of

Size = Any  # An int, or an expression of the sizes that vary.
_TAKE_STEPS = ". If the model takes only multiples of some size, give the range a step, as in 32..640:32"


class Unsupported(Exception):
    """An operator cannot be converted with these arguments. The message says why."""


class NotStatic(Unsupported):
    """The conversion needs a value that is known only when the network runs."""


class Graph:
    def __init__(self, ranges: Ranges) -> None:
        self.builder, self.analyzer = relax.BlockBuilder(), tvm.sym.Analyzer()
        self.is_repeating = False
        self.outputs: list[Any] = []
        self.variables = {name: tirx.Var(name, "int64") for name in ranges}
        self.sizes = dict(self.variables)
        for name, each in ranges.items():
            self.analyzer.update(self.variables[name], tvm.sym.ConstIntBound(each.low, each.high))
            if each.step > 1:  # It is written so that TVM sees what divides it.
                self.sizes[name] = self.variables[name] // each.step * each.step + each.low % each.step

    def _with_steps(self, param: relax.Var, shape: Shape) -> relax.Var:
        kind = relax.TensorType([value_of(size, self.sizes) for size in shape], param.ty.dtype)
        return param if tvm_ffi.structural_equal(kind, param.ty) else self.builder.match_cast(param, kind)

    @contextmanager
    def function(self, inputs: Mapping[str, tuple[Shape, Any]]) -> Iterator[list[relax.Var]]:
        """Open `main`, and give its parameters. It returns the `outputs` that the block has set."""
        given = self.sizes | self.variables
        params = [
            relax.Var(name, relax.TensorType([value_of(size, given) for size in shape], str(dtype)))
            for name, (shape, dtype) in inputs.items()
        ]
        # `data_sizes.py` makes a call that TVM cannot know to be pure.
        attributes = {"num_input": len(params), STRICT: True, "relax.force_pure": True}
        token = _current.set(self)
        try:
            with self.builder.function("main", params, attributes):
                try:
                    yield list(map(self._with_steps, params, (shape for shape, _ in inputs.values())))
                finally:  # TVM would warn of a function that is left open.
                    result = self.outputs[0] if len(self.outputs) == 1 else relax.Tuple(self.outputs)
                    self.builder.emit_func_output(self.builder.emit(result))
        finally:
            _current.reset(token)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """While one step of a loop is converted."""
        before, self.is_repeating = self.is_repeating, True
        try:
            yield
        finally:
            self.is_repeating = before

    def module(self) -> tvm.IRModule:
        return relax.transform.DeadCodeElimination()(relax.transform.ConvertToDataflow(1)(self.builder.get()))


_current: ContextVar[Graph] = ContextVar("graph")


def current() -> Graph:
    return _current.get()


def expression(size: Size) -> Any:
    return size if tvm.ir.is_prim_expr(size) else tirx.const(int(size), "int64")


def shape_expression(sizes: Sequence[Size]) -> relax.ShapeExpr:
    return relax.ShapeExpr(list(map(expression, sizes)))


def simplified(size: Size) -> Size:
    """An int wherever the ranges leave only one value."""
    if hasattr(size, "asobject"):  # What TVM's == gives.
        size = size.asobject()
    if tvm.ir.is_prim_expr(size) and not isinstance(size, tirx.IntImm):
        size = current().analyzer.simplify(size)
        if (
            contains(size, (tirx.Min, tirx.Max))
            and (form := linear_form(size, current().analyzer)) is not None
        ):
            size = form
    return int(size) if isinstance(size, tirx.IntImm | int | np.integer | np.bool_) else size


def holds(condition: Any) -> bool:
    """Whether a condition on sizes is true. It has to be the same all over their ranges."""
    decided = simplified(condition)
    if not isinstance(decided, int):
        raise NotStatic(f"{decided} is true for only some sizes in the range")
    return bool(decided)


def always(condition: Any) -> bool:
    """Whether a condition on sizes is true all over their ranges."""
    decided = simplified(condition)
    return isinstance(decided, int) and bool(decided)


def is_static(*sizes: Size) -> bool:
    return all(isinstance(each, int) for each in sizes)


def static(sizes: Sequence[Size]) -> list[int]:
    if not is_static(*sizes):
        advice = (
            _TAKE_STEPS if contains([each for each in sizes if not is_static(each)], tirx.FloorMod) else ""
        )
        raise NotStatic(f"it needs fixed sizes, and {list(sizes)} has a range{advice}")
    return list(sizes)


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal all over their ranges."""
    if is_static(a, b):
        return bool(a == b)
    analyzer, a, b = current().analyzer, expression(a), expression(b)
    if analyzer.can_prove_equal(a, b):
        return True
    multiplies = all(contains(each, tirx.Mul, lambda product: not is_constant(product.b)) for each in (a, b))
    return multiplies and linear_form(tirx.EQ(a, b), analyzer) == 1


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if is_static(a, b) else simplified(tirx.min(expression(a), expression(b)))


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if is_static(a, b) else simplified(tirx.max(expression(a), expression(b)))


def steps_between(start: Size, end: Size, step: int) -> Size:
    """The length of Python's `range`, for a positive step."""
    return larger(simplified((end - start + step - 1) // step), 0)


def advice_on(*sizes: Size) -> str:
    """For a message about sizes that have to be equal."""
    varying = [each for each in sizes if not is_static(each)]
    if contains(varying, DIVISIONS):
        return _TAKE_STEPS
    return ". If two sizes are always equal, say so, as in --bind total=past+tokens" if varying else ""


def broadcast_shape(*shapes: Sequence[Size]) -> list[Size]:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if same(result[axis], 1):
                result[axis] = size
            elif not (same(size, 1) or same(size, result[axis])):
                listed = " and ".join(str(list(each)) for each in shapes)
                raise Unsupported(f"the shapes {listed} do not broadcast{advice_on(size, result[axis])}")
    return result


def _factors(size: Size) -> list[Size]:
    if isinstance(size, tirx.Mul):
        return [*_factors(size.a), *_factors(size.b)]
    return [constant_or(size, size)]


def product(sizes: Sequence[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return simplified(total)


def quotient(above: Sequence[Size], below: Sequence[Size]) -> Size:
    """Of two products. TVM's simplifier does not cancel a variable."""
    left, divisor = [factor for size in above for factor in _factors(size)], 1
    for factor in (factor for size in below for factor in _factors(size)):
        equal = [at for at, each in enumerate(left) if same(each, factor)]
        if equal:
            del left[equal[0]]
        else:
            divisor = divisor * factor
    return simplified(product(left) // divisor)
