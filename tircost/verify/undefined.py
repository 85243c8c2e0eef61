"""Finds the output elements that a kernel does not define, so that no schedule is blamed for them.

With extreme inputs, right schedules differ: in the maximum of a NaN, in a sum that overflows in one order and
not in another, in whether a product is fused into an addition. The probe is the kernel with one more argument,
which says what each such step gives. An element that changes with that argument is not defined.
"""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx
from tvm.s_tir import SBlock

from tircost.ir.blocks import block_with
from tircost.ir.expressions import HALVES, dtype_of, intrinsic_name, summand
from tircost.ir.walk import contains, mapped, substituted

# Each is the value of an undefined step, whether reductions run backwards, and a seed for the rounding errors.
CHOICES = [
    np.array([value, seed % 2, seed], "float32")
    for seed, value in enumerate((math.nan, math.inf, -math.inf, 0.5, -3.0, 0.0))
]
_FLOATS = ("float64", "float32", "float16", "bfloat16")
_WAVES = ("sin", "cos")
_APPROXIMATED = {
    "exp",
    "exp2",
    "exp10",
    "log",
    "log2",
    "log10",
    "log1p",
    "sigmoid",
    "tanh",
    "erf",
    "pow",
    "rsqrt",
}
_FUNCTION_ULPS = 4

Bind = Callable[[Any], Any]


def _limits(value: Any) -> Any:
    return ml_dtypes.finfo(np.dtype(dtype_of(value)))


def _like(value: Any, number: float) -> Any:
    return tirx.const(float(number), dtype_of(value))


def _wide(value: Any) -> Any:
    return value.astype("float32") if dtype_of(value) in HALVES else value


def _below(value: Any, limit: float) -> Any:
    """Whether its magnitude is at most `limit`. A NaN's is not."""
    return tirx.abs(_wide(value)) <= _like(_wide(value), limit)


def _is_finite(value: Any) -> Any:
    return _below(value, _limits(value).max)


def _has_bfloat(root: Any) -> bool:
    """TVM cannot lower a Let whose value holds a bfloat16. So the errors of rounding are not probed there."""
    return contains(root, (tvm.ir.TensorLoad, tirx.Cast), lambda node: dtype_of(node) == "bfloat16")


def _with_lets(function: Callable[..., Any], *operands: Any) -> Any:
    """Calls it with a variable for each operand, and a way to name further values.

    Written out at each use, nested steps would grow exponentially.
    """
    bound: list[tuple[Any, Any]] = []

    def bind(value: Any) -> Any:
        if _has_bfloat(value):
            return value
        bound.append((tirx.Var("step", dtype_of(value)), value))
        return bound[-1][0]

    result = function(*map(bind, operands), bind)
    for binding in reversed(bound):
        result = tirx.Let(*binding, result)
    return result


class _Probe:
    def __init__(self, terms: float, share: float) -> None:
        self.choice = tirx.decl_buffer((3,), "float32", "choice")
        self._undefined, self._backwards, self._seed = (tirx.BufferLoad(self.choice, [at]) for at in range(3))
        self._terms, self._share = terms, share

    def _unless(self, is_undefined: Any, value: Any) -> Any:
        return tirx.Select(is_undefined, self._undefined.astype(dtype_of(value)), value)

    def _noise(self, key: Any) -> Any:
        """A number from -1 to 1 that depends on the key and the seed."""
        factor = tirx.const(2654435761, "uint32")
        bits = tirx.reinterpret("uint32", key.astype("float32"))
        mixed = (bits ^ (self._seed.astype("uint32") + tirx.const(1, "uint32")) * factor) * factor
        return tirx.reinterpret("int32", mixed).astype("float32") * tirx.const(2.0**-31, "float32")

    def _inexact(self, value: Any, key: Any, share: float, may_underflow: Any) -> Any:
        """The value with an error of up to this share. Below the normal range it may be lost altogether."""
        limits, wide = _limits(value), _wide(value)
        noise = self._noise(key).astype(dtype_of(wide))
        lost = 2 * limits.smallest_subnormal if dtype_of(value) == "float16" else limits.smallest_normal
        is_subnormal = tirx.And(may_underflow, _below(value, limits.smallest_normal))
        error = tirx.Select(is_subnormal, _like(wide, lost), wide * _like(wide, share)) * noise
        return tirx.Select(
            _below(value, float(limits.max) / 2), (wide + error).astype(dtype_of(value)), value
        )

    def extremum(self, node: Any) -> Any:
        if dtype_of(node) not in _FLOATS:
            return node

        def step(a: Any, b: Any, _: Bind) -> Any:
            return self._unless(tirx.Or(tirx.isnan(_wide(a)), tirx.isnan(_wide(b))), type(node)(a, b))

        return _with_lets(step, node.a, node.b)

    def arithmetic(self, node: Any) -> Any:
        """A product may be fused into an addition, and any step of a narrow type may be done in a wider one."""
        is_product = isinstance(node, tirx.Mul)
        if dtype_of(node) not in (_FLOATS if is_product else HALVES) or _has_bfloat(node):
            return node

        def step(a: Any, b: Any, bind: Bind) -> Any:
            result, both_finite = bind(type(node)(a, b)), tirx.And(_is_finite(a), _is_finite(b))
            is_undefined = tirx.And(both_finite, tirx.Not(_is_finite(result)))
            has_zero = tirx.Or(_below(a, 0), _below(b, 0))
            if is_product:  # TVM drops a product with a zero that it can see, such as padding.
                is_undefined = tirx.Or(is_undefined, tirx.And(has_zero, tirx.Not(both_finite)))
            rounded = self._inexact(result, result, 2 * _limits(result).eps, tirx.Not(has_zero))
            return self._unless(is_undefined, rounded)

        return _with_lets(step, node.a, node.b)

    def function(self, call: Any) -> Any:
        name = intrinsic_name(call)
        if name not in {*_APPROXIMATED, *_WAVES} or dtype_of(call) not in _FLOATS or _has_bfloat(call):
            return call

        def step(argument: Any, bind: Bind) -> Any:
            result = bind(getattr(tirx, name)(argument, *list(call.args)[1:]))
            share = _FUNCTION_ULPS * float(_limits(result).eps)
            found = self._inexact(result, argument, share, _is_finite(argument))
            if name == "tanh":  # TVM's own comes from 1 - exp(-2x), so it is exact only to a share of 1.
                found = result + (self._noise(argument) * tirx.const(share, "float32")).astype(
                    dtype_of(result)
                )
            if name in ("tanh", "erf"):  # Far out they are exactly 1, which a large factor relies on.
                found = tirx.Select(_below(argument, 16), found, result)
            if name in _WAVES:  # A large angle's own rounding makes any value right.
                is_lost = tirx.And(_is_finite(argument), tirx.Not(_below(argument, 1 / share)))
                found = tirx.Select(
                    is_lost, (self._seed.astype("int32") % 3 - 1).astype(dtype_of(result)), found
                )
            if dtype_of(call) in HALVES:
                found = self._unless(tirx.And(_is_finite(argument), tirx.Not(_is_finite(result))), found)
            return found

        return _with_lets(step, call.args[0])

    def cast(self, node: tirx.Cast) -> Any:
        dtype = dtype_of(node)
        if dtype_of(node.value) not in _FLOATS or dtype not in np.sctypeDict:
            return node

        def to_narrow(value: Any, bind: Bind) -> Any:
            result = bind(tirx.Cast(dtype, value))
            return self._unless(tirx.And(_is_finite(value), tirx.Not(_is_finite(result))), result)

        def to_integer(value: Any, _: Bind) -> Any:
            limits, wide = np.iinfo(dtype), value.astype("float64")
            fits = tirx.And(wide >= _like(wide, limits.min), wide < _like(wide, limits.max + 1))
            anything = (self._seed.astype("int64") * tirx.const(0x1333333333333333, "int64")).astype(dtype)
            return tirx.Select(fits, tirx.Cast(dtype, value), anything)

        if dtype == "float16":
            return _with_lets(to_narrow, node.value)
        return _with_lets(to_integer, node.value) if "int" in dtype else node

    def sum(self, store: tirx.BufferStore, term: Any) -> tirx.BufferStore:
        def step(value: Any, _: Bind) -> Any:
            is_safe = _below(value, float(_limits(value).max) / self._terms)
            reordered = self._inexact(value, value, self._share, tirx.const(False, "bool"))
            return self._unless(tirx.And(_is_finite(value), tirx.Not(is_safe)), reordered)

        total = tirx.BufferLoad(store.buffer, store.indices)
        added = _with_lets(step, term) if dtype_of(term) in _FLOATS else term
        return tirx.BufferStore(store.buffer, total + added, store.indices)

    def reduction(self, block: SBlock) -> SBlock:
        """One that chooses by comparing, such as an argmax, may depend on its order once it meets a NaN."""
        axes = [each for each in block.iter_vars if each.iter_type == tirx.IterVar.CommReduce]
        if not axes or not contains(
            block.body, tirx.Select, lambda choice: contains(choice.condition, tvm.ir.TensorLoad)
        ):
            return block
        is_backwards = self._backwards > tirx.const(0, "float32")
        places = {
            each.var: tirx.Select(is_backwards, 2 * each.dom.min + each.dom.extent - 1 - each.var, each.var)
            for each in axes
        }
        return block_with(block, substituted(block.body, places))


def probe(kernel: tvm.IRModule, terms: float, share: float) -> tvm.IRModule:
    """The kernel with a last argument that takes one of `CHOICES`. Its longest sum has so many `terms`."""
    func, steps = kernel["main"], _Probe(max(terms, 2), share)
    rewrites = [
        ((tirx.Max, tirx.Min), steps.extremum),
        ((tirx.Add, tirx.Sub, tirx.Mul, tirx.Div), steps.arithmetic),
        (tvm.ir.Call, steps.function),
        (tirx.Cast, steps.cast),
    ]

    def statement(node: Any) -> Any:
        """A sum is known by its shape, so its term is rewritten apart from the addition."""
        if isinstance(node, tirx.Bind):
            return tirx.Bind(node.var, mapped(node.value, rewrites))
        term = summand(node)
        if term is None:
            return tirx.BufferStore(node.buffer, mapped(node.value, rewrites), node.indices)
        return steps.sum(node, mapped(term, rewrites))

    body = mapped(func.body, (SBlock, steps.reduction))
    body = mapped(body, ((tirx.BufferStore, tirx.Bind), statement))
    return tvm.IRModule({"main": tirx.PrimFunc([*func.params, steps.choice], body, attrs=func.attrs)})
