"""Operators that work in any layout take a transposed value as it is stored, so that transposes meet and cancel.

A value's *order* gives the stored axis of each of its own. The operators that one order reaches form a region, and
each region keeps its values as they are stored only if fewer elements are then moved.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import relax, tirx

from tircost.ir.dataflow import (
    bindings_of,
    bound_value,
    element_count,
    input_dependent,
    is_constant_tensor,
    permutation_of,
    shape_of,
)
from tircost.ir.expressions import constant_or, operator_name
from tircost.ir.rewrite import rewrite_functions
from tircost.ir.walk import nodes, substituted

Order = tuple[int, ...]
_TRANSPOSE = "relax.permute_dims"
_CROSSING_COST = 2  # Of a transpose that moves the last axis, over one that copies whole rows.
_PRIMES = (10007, 11003, 12007, 13001)
_ELEMENTWISE = {
    f"relax.{name}"
    for name in (
        *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "where", "astype"),
        *("abs", "negative", "exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos", "round"),
        *("less", "less_equal", "greater", "greater_equal", "equal", "nn.relu", "nn.gelu", "nn.gelu_tanh"),
    )
}


class _Step(NamedTuple):
    """A call on its operands as they are stored."""

    operands: list[Any]
    taken: Order  # The order in which it takes them.
    order: Order  # That of its result.
    call: Callable[..., Any]


def _inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _cost(shape: Sequence[Any], have: Sequence[int], want: Sequence[int]) -> int:
    """Of changing a value's order. A symbolic size counts as 1, and axes of one element move for nothing."""
    old, new = ([at for at in _inverse(each) if shape[at] is not None] for each in (have, want))
    if old == new:
        return 0
    elements = prod(size for size in shape if isinstance(size, int))
    return elements * (1 if old[-1] == new[-1] else _CROSSING_COST)


def _long_axes(value: Any, rank: int) -> list[Any]:
    """Its sizes once it is broadcast to a rank, with None for 1."""
    sizes = [None if isinstance(size, int) and size == 1 else size for size in shape_of(value) or ()]
    return [None] * (rank - len(sizes)) + sizes


def _transpose_cost(transpose: Any) -> int:
    rank = transpose.ty.ndim
    return _cost(_long_axes(transpose, rank), permutation_of(transpose), range(rank))


def moved_elements(func: relax.Function) -> int:
    """What the transposes of each run cost, in elements of whole rows."""
    varying = input_dependent(func)
    return sum(
        _transpose_cost(each.value)
        for each in bindings_of(func)
        if each.var in varying and operator_name(each.value) == _TRANSPOSE
    )


def _runs(old: list[int], new: list[int]) -> list[tuple[list[int], list[int]]]:
    """The fewest axes before and after a reshape that hold the same elements. Axes of one element are left out."""
    runs: list[tuple[list[int], list[int]]] = []
    before, after = ([at for at, size in enumerate(shape) if size > 1] for shape in (old, new))
    while before:
        merged, made = [before.pop(0)], [after.pop(0)]
        while (had := prod(old[at] for at in merged)) != (has := prod(new[at] for at in made)):
            if had < has:
                merged.append(before.pop(0))
            else:
                made.append(after.pop(0))
        runs.append((merged, made))
    return runs


def _with_primes(shape: list[Any], variables: list[Any]) -> list[int]:
    """With a large prime for each variable. A size that is then unknown, or under 2, is 0."""
    values = {each: tirx.const(prime, "int64") for each, prime in zip(variables, _PRIMES, strict=False)}

    def number(size: Any) -> int:
        value = constant_or(tvm.sym.Analyzer().simplify(substituted(size, values)), 0)
        return value if value > 1 else 0

    return [size if isinstance(size, int) else number(size) for size in shape]


def _proven_runs(old: list[Any], new: list[Any]) -> list[tuple[list[int], list[int]]] | None:
    """Where sizes vary, they are found for one value of each variable, and have to hold for all."""
    variables = list(
        dict.fromkeys(nodes([size for size in (*old, *new) if not isinstance(size, int)], tvm.ir.Var))
    )
    before, after = _with_primes(old, variables), _with_primes(new, variables)
    if not prod(before) == prod(after) > 0:
        return None
    runs, analyzer = _runs(before, after), tvm.sym.Analyzer()
    surpluses = (prod(old[at] for at in merged) - prod(new[at] for at in made) for merged, made in runs)
    return (
        runs
        if all(isinstance(each, int) or analyzer.can_prove_equal(each, 0) for each in surpluses)
        else None
    )


def _reshaping(call: Any, order: Order) -> _Step | None:
    """Each run of axes is stored where its innermost one was."""
    old, new = shape_of(call.args[0]) or [], shape_of(call) or []
    if (runs := _proven_runs(old, new)) is None:
        return None
    runs.sort(key=lambda run: max(order[at] for at in run[0]))
    taken, stored = (
        [at for at, size in enumerate(_long_axes(each, each.ty.ndim)) if size is None]
        + [at for run in runs for at in run[side]]
        for side, each in enumerate((call.args[0], call))
    )
    sizes = [new[at] for at in stored]
    return _Step([call.args[0]], _inverse(taken), _inverse(stored), lambda x: relax.op.reshape(x, sizes))


def _step(call: Any, order: Order) -> _Step | None:
    """For a call one of whose operands has this order."""
    name, first = operator_name(call), call.args[0]

    def along(operands: list[Any], make: Callable[..., Any]) -> _Step:
        return _Step(operands, order, order, make)

    if name == _TRANSPOSE:
        return _Step([first], order, tuple(order[at] for at in permutation_of(call)), lambda x: x)
    if name == "relax.reshape":
        return _reshaping(call, order)
    if call.ty.ndim != len(order):
        return None
    if name in _ELEMENTWISE:
        return along(list(call.args), lambda *given: relax.Call(call.op, list(given), call.attrs))
    if name == "relax.strided_slice":
        axes = [order[int(each)] for each in call.args[1].fields]
        ends = [list(each.fields) for each in call.args[2:]]
        return along(
            [first],
            lambda x: relax.op.strided_slice(x, axes, *ends, assume_inbound=call.attrs.assume_inbound),
        )
    if name not in ("relax.concat", "relax.repeat", "relax.take") or call.attrs.axis is None:
        return None
    axis = order[int(call.attrs.axis)]
    if name == "relax.repeat":
        return along([first], lambda x: relax.op.repeat(x, call.attrs.repeats, axis))
    if name == "relax.take" and call.args[1].ty.ndim == 1:
        return along([first], lambda x: relax.op.take(x, call.args[1], axis, call.attrs.mode))
    if isinstance(first, relax.Tuple):
        return along(list(first.fields), lambda *given: relax.op.concat(given, axis))
    return None


def _steps(func: relax.Function, varying: set[Any]) -> dict[Any, _Step]:
    """By the variable of its result, each call that an order reaches."""
    steps: dict[Any, _Step] = {}
    for binding in bindings_of(func):
        call = binding.value
        if not isinstance(call, relax.Call) or binding.var not in varying or shape_of(binding.var) is None:
            continue
        stored = [each for each in nodes(list(call.args), tvm.ir.Var) if _is_transposed(each, steps)]
        if stored:
            step = _step(call, steps[max(stored, key=element_count)].order)
        else:
            step = _step(call, tuple(range(call.ty.ndim))) if operator_name(call) == _TRANSPOSE else None
        if step and all(shape_of(each) is not None for each in step.operands):
            steps[binding.var] = step
    return steps


def _plain_cost(value: Any, step: _Step) -> int:
    """Of giving a step's result to a call that needs it in its own order."""
    return _cost(_long_axes(value, len(step.order)), step.order, range(len(step.order)))


def _is_transposed(value: Any, steps: dict[Any, _Step]) -> bool:
    return value in steps and _plain_cost(value, steps[value]) > 0


def _regions(steps: dict[Any, _Step]) -> dict[Any, Any]:
    """For each step's variable, one variable that stands for its region."""
    parents = {each: each for each in steps}

    def root(value: Any) -> Any:
        while not parents[value].same_as(value):
            value = parents[value]
        return value

    for value, step in steps.items():
        for operand in step.operands:
            if _is_transposed(operand, steps):
                parents[root(value)] = root(operand)
    return {each: root(each) for each in steps}


def _steps_that_pay(func: relax.Function) -> dict[Any, _Step]:
    varying = input_dependent(func)
    steps = _steps(func, varying)
    regions, gains = _regions(steps), Counter[Any]()
    needed = set(nodes(func.body.body, tvm.ir.Var))
    for binding in bindings_of(func):
        if (step := steps.get(binding.var)) is None:
            needed.update(nodes(binding.value, tvm.ir.Var))
            continue
        plain = range(len(step.taken))
        if operator_name(binding.value) == _TRANSPOSE:
            gains[regions[binding.var]] += _transpose_cost(binding.value)
        for operand in filter(varying.__contains__, step.operands):
            have = steps[operand].order if _is_transposed(operand, steps) else plain
            gains[regions[binding.var]] -= _cost(
                _long_axes(operand, len(plain)), _widened(have, len(plain)), step.taken
            )
    for value in needed & steps.keys():
        gains[regions[value]] -= _plain_cost(value, steps[value])
    # A transpose that moves nothing costs the same, but is a kernel or keeps two from being fused.
    return {
        value: step
        for value, step in steps.items()
        if gains[regions[value]] > 0 or (not _plain_cost(value, step) and regions[value].same_as(value))
    }


def _widened(order: Sequence[int], rank: int) -> Order:
    """For a value that is broadcast to a rank."""
    added = rank - len(order)
    return (*range(added), *(added + at for at in order))


@relax.expr_functor.mutator
class _AsStored(relax.PyExprMutator):
    """Each step's result is also transposed back. That is dead code unless another call needs it."""

    def __init__(self, mod: tvm.IRModule, func: relax.Function) -> None:
        super().__init__(mod)
        self._steps = _steps_that_pay(func)
        self._stored: dict[Any, Any] = {}

    def _in_order(self, value: Any, have: Order, want: Order) -> Any:
        """From a value as it is stored."""
        rank, axes = len(want), [_widened(have, len(want))[at] for at in _inverse(want)]
        if not value.ty.ndim:
            return value
        if is_constant_tensor(known := bound_value(self.builder_, value)):
            array = known.value.numpy()
            array = np.expand_dims(array, tuple(range(rank - array.ndim))).transpose(axes).copy()
            return relax.const(array, str(array.dtype))
        sizes = [1] * (rank - value.ty.ndim) + (shape_of(value) or [])
        if value.ty.ndim == rank and axes == sorted(axes):
            return value
        if not _cost(_long_axes(value, rank), range(rank), _inverse(axes)):
            return self.builder_.emit(relax.op.reshape(value, [sizes[at] for at in axes]))
        whole = value if value.ty.ndim == rank else relax.op.reshape(value, sizes)
        return self.builder_.emit(relax.op.permute_dims(whole, axes))

    def _operand(self, value: Any, want: Order) -> Any:
        if value in self._stored:
            return self._in_order(self._stored[value], self._steps[value].order, want)
        return self._in_order(self.visit_expr(value), tuple(range(value.ty.ndim)), want)

    def visit_dataflow_block_(self, block: Any) -> Any:
        rewritten = super().visit_dataflow_block_(block)
        self._stored.clear()  # Only the block's outputs are known after it.
        return rewritten

    def visit_var_binding_(self, binding: Any) -> None:
        step = self._steps.get(binding.var)
        if step is None:
            super().visit_var_binding_(binding)
            return
        stored = step.call(*(self._operand(each, step.taken) for each in step.operands))
        self._stored[binding.var] = stored = self.builder_.emit(stored)
        plain = self._in_order(stored, step.order, tuple(range(len(step.order))))
        self.builder_.emit_normalized(relax.VarBinding(binding.var, plain))


def with_fewer_transposes(mod: tvm.IRModule) -> tvm.IRModule:
    mod = rewrite_functions(mod, _AsStored, only={"main"})
    return relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(mod))
