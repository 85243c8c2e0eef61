"""Arithmetic, comparisons and logic on single elements. `graph/ieee.py` keeps TVM from changing their meaning."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from tircost.frontends.operators import graph
from tircost.frontends.operators.graph import Unsupported
from tircost.frontends.operators.table import movement, pointwise
from tircost.frontends.operators.tensor import Tensor, binary, elementwise, number, where

Unary = Callable[[Tensor], Tensor]


def relax_operator(name: str, element: Callable[..., Any], like: str) -> Callable[..., Any]:
    """A new Relax operator on operands of one shape. Unlike a kernel, it lets a layout pass through it."""
    model, full_name = tvm.ir.Op.get(like), f"relax.tircost.{name}"

    def kernel(*operands: te.Tensor) -> te.Tensor:
        return te.compute(operands[0].shape, lambda *at: element(*(each[at] for each in operands)), name=name)

    def legalize(builder: relax.BlockBuilder, call: Any) -> Any:
        return builder.call_te(kernel, *call.args, primfunc_name_hint=name)

    tvm.ir.register_op_attr(full_name, "FLegalize", legalize)
    for attribute in ("FInferType", "FRelaxInferLayout", "FPurity"):
        tvm.ir.register_op_attr(full_name, attribute, model.get_attr(attribute))
    new = tvm.ir.Op.get(full_name)
    new.set_num_inputs(model.num_inputs)
    for at in range(model.num_inputs):
        new.add_argument(f"x{at}", "Tensor", "")
    return lambda *operands: relax.Call(new, list(operands))


def _function(onnx: str, aten: str, fold: Any, build: Any = None) -> Unary:
    """Register a function of floats. By default it is Relax's operator of the ATen name."""
    build = build or getattr(relax.op, aten)

    @pointwise(onnx, aten)
    def function(x: Tensor) -> Tensor:
        if not x.is_float:
            return function(x.astype("float64")).astype(x.dtype)
        return elementwise(build, [x], fold)

    return function


def _rounding(onnx: str, aten: str, fold: Any) -> Unary:
    build = getattr(relax.op, aten.partition(".")[0])
    return pointwise(onnx, aten)(lambda x: elementwise(build, [x], fold) if x.is_float else x)


exp = _function("Exp", "exp", np.exp)
log = _function("Log", "log", np.log)
sqrt = _function("Sqrt", "sqrt", np.sqrt)
rsqrt = _function("", "rsqrt", lambda x: 1 / np.sqrt(x))
tanh = _function("Tanh", "tanh", np.tanh)
sigmoid = _function("Sigmoid", "sigmoid", None)
erf = _function("Erf", "erf", None)
log1p = _function("Log1p", "log1p", np.log1p, relax_operator("log1p", tirx.log1p, "relax.exp"))
for _name in ("log2", "log10", "exp2"):
    _function("", _name, getattr(np, _name), relax_operator(_name, getattr(tirx, _name), "relax.exp"))
for _name in ("sin", "cos", "tan", "sinh", "cosh"):
    _function(_name.title(), _name, getattr(np, _name))
for _name in ("asin", "acos", "atan", "asinh", "acosh", "atanh"):
    _function(_name.title(), _name, getattr(np, f"arc{_name[1:]}"))

floor = _rounding("Floor", "floor", np.floor)
ceil = _rounding("Ceil", "ceil", np.ceil)
trunc = _rounding("", "trunc", np.trunc)
round_to_even = _rounding("Round", "round.default", np.round)

pointwise("Abs", "abs")(Tensor.__abs__)
pointwise("Neg", "neg")(Tensor.__neg__)
pointwise("Mul", "mul")(Tensor.__mul__)
pointwise("Less", "lt")(Tensor.__lt__)
pointwise("LessOrEqual", "le")(Tensor.__le__)
pointwise("Greater", "gt")(Tensor.__gt__)
pointwise("GreaterOrEqual", "ge")(Tensor.__ge__)
pointwise("Equal", "eq")(Tensor.equal)
pointwise("", "ne")(Tensor.not_equal)
pointwise("BitwiseAnd", "bitwise_and")(Tensor.__and__)
pointwise("BitwiseOr", "bitwise_or")(Tensor.__or__)
pointwise("BitwiseXor", "bitwise_xor")(Tensor.__xor__)
movement("BitwiseNot", "bitwise_not")(Tensor.__invert__)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


@pointwise("Add", "add")
def add(a: Tensor, b: Tensor, *, alpha: float = 1) -> Tensor:
    return a + scaled(b, alpha)


@pointwise("Sub", "sub")
def subtract(a: Tensor, b: Tensor, *, alpha: float = 1) -> Tensor:
    return a - scaled(b, alpha)


@pointwise("Reciprocal", "reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


def _fmod(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind in "iu" and not b.all():
        raise Unsupported("it divides an integer by zero")
    return np.fmod(a, b)


@pointwise(aten="fmod")
def fmod(a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of `a`."""
    if a.has_sizes or b.has_sizes:
        return a - a / b * b
    return binary(relax.op.mod, a, b, _fmod)


def _is_rounded_up(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether a division toward zero, which left this rest, gave more than the floor."""
    return rest.not_equal(0) & ((rest < 0) ^ (divisor < 0))


@pointwise(aten="remainder")
def remainder(a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of `b`."""
    rest = fmod(a, b)
    return where(_is_rounded_up(rest, b), rest + b, rest)


@pointwise("Mod")
def mod(a: Tensor, b: Tensor, **attributes: int) -> Tensor:
    if (
        a.has_sizes
        and b.known is not None
        and not b.has_sizes
        and (b.known > 0).all()
        and not attributes.get("fmod")
    ):
        return binary(relax.op.floor_mod, a, b, on_sizes=lambda size, divisor: size % divisor)
    return fmod(a, b) if attributes.get("fmod") else remainder(a, b)


@pointwise(aten="floor_divide")
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """As Python's, which agrees with the remainder even where `a / b` rounds up to a whole number."""
    rest = fmod(a, b)
    too_large = _is_rounded_up(rest, b).astype(a.dtype)
    if not a.is_float:
        return a / b - too_large
    return where(b.equal(0), a / b, round_to_even((a - rest) / b - too_large))


@pointwise("Div", "div")
def divide(a: Tensor, b: Tensor, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return trunc(a / b) if rounding_mode else a / b


def _whole_power(x: Tensor, exponent: int) -> Tensor:
    if exponent <= 1:
        return x if exponent else x.like(1).broadcast_to(x.shape)
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _power(x: Tensor, exponent: Tensor) -> Tensor:
    is_number = exponent.known is not None and exponent.ndim == 0 and not exponent.has_sizes
    if x.is_float:
        return binary(relax.op.power, x, exponent, np.power)
    if is_number and number(exponent) >= 0:
        return _whole_power(x, int(number(exponent)))
    raise Unsupported("an integer's exponent has to be one constant that is not negative")


@pointwise(aten="pow.Tensor_Tensor pow.Scalar")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    return _power(x, exponent)


@pointwise(aten="pow.Tensor_Scalar")
def power_of_number(x: Tensor, exponent: Tensor) -> Tensor:
    """torch takes these two as roots, which differ from C's powers at minus infinity."""
    roots = {0.5: sqrt, -0.5: rsqrt}
    return roots[number(exponent)](x) if number(exponent) in roots else _power(x, exponent)


@pointwise("Pow")
def onnx_power(x: Tensor, exponent: Tensor) -> Tensor:
    """The two may differ in type."""
    if x.is_float:
        return _power(x, exponent.astype(x.dtype))
    if not exponent.is_float and exponent.known is not None and not exponent.ndim and number(exponent) >= 0:
        return _power(x, exponent)
    return _power(x.astype("float64"), exponent.astype("float64")).astype(x.dtype)


@pointwise(aten="atan2")
def atan2(y: Tensor, x: Tensor) -> Tensor:
    return binary(relax.op.atan2, y, x, np.arctan2)


def expm1_below_one(x: Tensor) -> Tensor:
    """e^x - 1 with all of its digits. It is of no use for a large x."""
    half = tanh(x * 0.5)
    return half * 2 / (1 - half)


@pointwise("Expm1", "expm1")
def expm1(x: Tensor) -> Tensor:
    return where(x < 1, expm1_below_one(x), exp(x) - 1)


@pointwise("Max", "maximum max.other clamp_min")
def maximum(first: Tensor, *others: Any) -> Tensor:
    """A NaN in any operand is the result."""
    return reduce(
        lambda a, b: binary(relax.op.maximum, a, a.like(b), np.maximum, graph.larger), others, first
    )


@pointwise("Min", "minimum min.other clamp_max")
def minimum(first: Tensor, *others: Any) -> Tensor:
    return reduce(
        lambda a, b: binary(relax.op.minimum, a, a.like(b), np.minimum, graph.smaller), others, first
    )


def _register_without_nans(name: str, extreme: Callable[[Tensor, Tensor], Tensor]) -> None:
    @pointwise(aten=name)
    def convert(a: Tensor, b: Tensor) -> Tensor:
        return where(is_nan(a), b, where(is_nan(b), a, extreme(a, b)))


_register_without_nans("fmax", maximum)
_register_without_nans("fmin", minimum)


@pointwise("Clip", "clamp hardtanh")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@pointwise("ai.onnx.ml.Binarizer")
def binarize(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x.astype("float64") > threshold).astype(x.dtype)


@pointwise("Sum")
def total(*terms: Tensor) -> Tensor:
    return reduce(Tensor.__add__, terms)


@pointwise("Mean")
def average(*terms: Tensor) -> Tensor:
    return total(*terms) / len(terms)


@pointwise(aten="sign sgn")
def sign(x: Tensor) -> Tensor:
    """0 for a NaN."""
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@pointwise("Sign")
def onnx_sign(x: Tensor) -> Tensor:
    return where(is_nan(x), x, sign(x)) if x.is_float else sign(x)


@pointwise("IsNaN", "isnan")
def is_nan(x: Tensor) -> Tensor:
    return ~(x >= -math.inf) if x.is_float else falses(x)


def falses(x: Tensor) -> Tensor:
    return x.like(0).astype("bool").broadcast_to(x.shape)


@pointwise("IsInf", "isinf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if not x.is_float or not (detect_negative or detect_positive):
        return falses(x)
    if detect_negative and detect_positive:
        return abs(x).equal(math.inf)
    return x.equal(math.inf if detect_positive else -math.inf)


@movement("And", "logical_and")
def logical_and(a: Tensor, b: Tensor) -> Tensor:
    return a.astype("bool") & b.astype("bool")


@movement("Or", "logical_or")
def logical_or(a: Tensor, b: Tensor) -> Tensor:
    return a.astype("bool") | b.astype("bool")


@movement("Xor", "logical_xor")
def logical_xor(a: Tensor, b: Tensor) -> Tensor:
    return a.astype("bool") ^ b.astype("bool")


@movement("Not", "logical_not")
def logical_not(x: Tensor) -> Tensor:
    return ~x.astype("bool")


def _is_within_bits(count: Tensor) -> Tensor:
    """LLVM leaves any other shift undefined."""
    return (count >= 0) & (count < np.iinfo(count.dtype).bits)


@pointwise(aten="bitwise_left_shift __lshift__")
def shift_left(x: Tensor, count: Tensor) -> Tensor:
    fits = _is_within_bits(count)
    return where(fits, binary(relax.op.left_shift, x, where(fits, count, 0), np.left_shift), 0)


@pointwise(aten="bitwise_right_shift __rshift__")
def shift_right(x: Tensor, count: Tensor) -> Tensor:
    fits = _is_within_bits(count)
    limited = where(fits, count, np.iinfo(x.dtype).bits - 1)
    shifted = binary(relax.op.right_shift, x, limited, np.right_shift)
    return where(fits, shifted, 0) if x.dtype.startswith("u") else shifted


@pointwise("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    return shift_left(x, count) if direction == "LEFT" else shift_right(x, count)


movement("Where")(where)
