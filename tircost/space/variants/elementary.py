"""exp, sigmoid, tanh, erf, log, log1p, sin and cos of a float32, in operations that all have vector forms.

Each is within 5 ulp of the true value, and right for infinities, NaN and signed zeros. Only `sigmoid` gives zero
for some results that are subnormal. The coefficients are weighted minimax fits, by Lawson's iteration, of what
stands beside them.

A value that is used twice is bound by a `Let`, which also hides `(x + c) - c` from TVM's simplifier.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce, wraps
from typing import Any

from tvm import tirx

from tircost.ir.expressions import dtype_of

Expr = Any
Bind = Callable[[Expr], Expr]

_LN2 = math.log(2)
_LN2_HIGH = 0.693359375  # Nine bits, so that its product with an exponent is exact.
_ROUNDER = 1.5 * 2**23  # A sum with it is rounded to a whole number, which its low bits then hold.
FRACTION_BITS, BIAS = 23, 127
_LEAST_EXPONENT = -104.6  # e to this power rounds to zero.
_SUBNORMAL_SHIFT = 24  # Times 2 to this power, every subnormal number is normal.
SIGN, _NAN, _HALF_ROOT_TWO = -(2**31), 0x7FC00000, 0x3F3504F3
_TURNS, _TURN_BITS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F, 200  # 1 / (2 pi), in fixed point.
# A float32 times a piece of that is exact in float64. Times what five pieces leave, it is far less than a turn.
_PIECE_BITS, _PIECES = 29, 5

# fmt: off
# (e^r - 1) / r, for |r| <= ln(2) / 2.
_EXP = (0.9999997, 0.49999145, 0.1666764, 0.041898414, 0.008290239)
_EXPM1 = (1.0, 0.49999997, 0.16666543, 0.0416672, 0.008366584, 0.0013882518)
# (2^r - 1) / r, for |r| <= 1 / 2.
_EXP2 = (0.6931461, 0.24021955, 0.055513296, 0.009679476, 0.0013137442)
# log2(erfc(a)) / a, for 0 <= a <= 4. It is fitted together with the one above, for the relative error of erf.
_ERFC = (-1.6279098, -0.91840273, -0.14845864, 0.027980028, -0.00019461117, -0.0020088872, 0.0006558269, -7.685719e-05)
# (log(1 + f) - f) / f^2, for sqrt(1/2) <= 1 + f < sqrt(2).
_LOG = (-0.4999999, 0.3333395, -0.25001755, 0.19962066, -0.16570489, 0.14918017, -0.14307697, 0.087349385)
# sin(pi r) / r, in powers of r^2, for |r| <= 1 / 2.
_SIN = (3.141592636893395, -5.167709684462317, 2.5500697184539662, -0.5982420689677663, 0.07756025821879095)
# fmt: on


def real(value: float) -> Expr:
    return tirx.const(value, "float32")


def with_lets(function: Callable[[Expr, Bind], Expr]) -> Callable[[Expr], Expr]:
    """Give the function its argument as a variable, and a way to name further values."""

    @wraps(function)
    def expression(x: Expr) -> Expr:
        bound: list[tuple[Expr, Expr]] = []

        def bind(value: Expr) -> Expr:
            bound.append((tirx.Var(f"{function.__name__}_{len(bound)}", dtype_of(value)), value))
            return bound[-1][0]

        result = function(bind(x), bind)
        return reduce(lambda body, binding: tirx.Let(*binding, body), reversed(bound), result)

    return expression


def to_bits(x: Expr) -> Expr:
    return tirx.reinterpret("int32", x)


def from_bits(bits: Expr) -> Expr:
    return tirx.reinterpret("float32", bits)


def _at_most(x: Expr, limit: float) -> Expr:
    """A NaN stays, which TVM's `min` does not promise. It is still one instruction."""
    return tirx.Select(real(limit) < x, real(limit), x)


def _at_least(x: Expr, limit: float) -> Expr:
    return tirx.Select(x < real(limit), real(limit), x)


def _clamped(x: Expr, low: float, high: float, bind: Bind) -> Expr:
    return bind(_at_most(bind(_at_least(x, low)), high))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    constants = (tirx.const(each, dtype_of(x)) for each in reversed(coefficients))
    return reduce(lambda higher, lower: higher * x + lower, constants)


def _whole_part(power: Expr, bind: Bind) -> tuple[Expr, Expr]:
    """The nearest whole number n, and 2^n. That is 0 and infinity at the ends of the exponent's range."""
    rounder = real(_ROUNDER + BIAS)
    rounded = bind(power + rounder)
    return bind(rounded - rounder), from_bits(to_bits(rounded) << FRACTION_BITS)


def _remainder(x: Expr, n: Expr, bind: Bind, sign: int = 1) -> Expr:
    """x - sign * n * ln(2), in two steps, so that a large n costs no digits."""
    return bind(n * real(sign * (_LN2_HIGH - _LN2)) + bind(n * real(-sign * _LN2_HIGH) + x))


@with_lets
def exp(x: Expr, bind: Bind) -> Expr:
    """2^n is no normal float at either end of the range, so a power of two moves from it to the polynomial."""
    x = _clamped(x, _LEAST_EXPONENT, 89.0, bind)
    n, scale = _whole_part(x * real(1 / _LN2), bind)
    moved = bind(tirx.Select(x < real(0), _SUBNORMAL_SHIFT << FRACTION_BITS, -1 << FRACTION_BITS))
    rest = _polynomial(_remainder(x, n, bind), (1, *_EXP)) * from_bits((BIAS << FRACTION_BITS) - moved)
    return rest * from_bits(to_bits(scale) + moved)


@with_lets
def exp_of_nonpositive(x: Expr, bind: Bind) -> Expr:
    """For a softmax. Most subnormal results are zero, since they would slow down the products that follow."""
    x = bind(_at_least(x, -88.0))
    n, scale = _whole_part(x * real(1 / _LN2), bind)
    return _polynomial(_remainder(x, n, bind), (1, *_EXP)) * scale


@with_lets
def sigmoid(x: Expr, bind: Bind) -> Expr:
    x = _clamped(x, -88.8, 32.0, bind)
    n, scale = _whole_part(x * real(-1 / _LN2), bind)
    r = _remainder(x, n, bind, sign=-1)
    signed = [(-1) ** power * each for power, each in enumerate((1, *_EXP))]
    return real(1) / (_polynomial(r, signed) * scale + real(1))


@with_lets
def tanh(x: Expr, bind: Bind) -> Expr:
    """From e^2x - 1, so that a small result keeps its digits."""
    x = _clamped(x, -10.0, 10.0, bind)
    n, scale = _whole_part(x * real(2 / _LN2), bind)
    r, scale = bind(n * real(-_LN2 / 2) + x), bind(scale)
    doubled = [2 ** (power + 1) * each for power, each in enumerate(_EXPM1)]
    less_one = bind(real(1) - scale) * real(-1)  # Near zero it is -0, which keeps the sign of a zero.
    grown = bind(bind(scale * r) * _polynomial(r, doubled) + bind(less_one))
    return grown / (grown + real(2))


@with_lets
def erf(x: Expr, bind: Bind) -> Expr:
    """1 - 2^(a * polynomial(a)) for a = |x|, with no division and no second branch."""
    a = bind(_at_most(bind(tirx.abs(x)), 4.0))
    power = a * bind(_polynomial(a, _ERFC))
    n, scale = _whole_part(power, bind)
    r, scale = bind(power + bind(n * real(-1))), bind(scale)
    size = bind(scale * r) * _polynomial(r, [-each for each in _EXP2]) + bind(real(1) - scale)
    return from_bits(to_bits(size) | (to_bits(x) & tirx.const(SIGN, "int32")))


def _log(x: Expr, bind: Bind) -> Expr:
    tiny = x < real(2.0**-126)  # A subnormal number's bits, as a number, are 2^149 times it.
    shifted = bind(to_bits(tirx.Select(tiny, to_bits(x).astype("float32"), x)) - _HALF_ROOT_TWO)
    n = (shifted >> FRACTION_BITS).astype("float32") + tirx.Select(tiny, real(-149), real(0))
    f = bind(from_bits((shifted & (2**FRACTION_BITS - 1)) + _HALF_ROOT_TWO) - real(1))
    usual = bind(n) * real(_LN2) + bind(f * f * _polynomial(f, _LOG) + f)
    outside = tirx.Select(x < real(0), from_bits(tirx.const(_NAN, "int32")), real(-math.inf))
    return tirx.Select(x <= real(0), outside, tirx.Select(x < real(math.inf), usual, x))


@with_lets
def log(x: Expr, bind: Bind) -> Expr:
    return _log(x, bind)


@with_lets
def log1p(x: Expr, bind: Bind) -> Expr:
    """The logarithm of the rounded sum, and a first-order term for what the rounding lost."""
    whole = bind(x + real(1))
    lost = bind(x + bind(bind(whole - real(1)) * real(-1)))
    # At -1 and at infinity the term would be NaN.
    term = tirx.Select(tirx.abs(lost) > real(0), lost / whole, real(0))
    return tirx.Select(tirx.abs(x) < real(2.0**-24), x, bind(_log(whole, bind)) + term)


def _double(value: float) -> Expr:
    return tirx.const(value, "float64")


def _fraction(x: Expr, bind: Bind) -> Expr:
    x = bind(x)
    return bind(x - tirx.nearbyint(x))


def _turns(x: Expr, bind: Bind) -> Expr:
    """|x| in turns, less the nearest whole number, as a float64. Whole turns drop out of each piece exactly."""
    size, left, parts = bind(tirx.abs(x).astype("float64")), _TURNS, []
    for _ in range(_PIECES):
        rest = left % 2 ** (left.bit_length() - _PIECE_BITS)
        parts.append(_fraction(size * _double((left - rest) / 2**_TURN_BITS), bind))
        left = rest
    return _fraction(reduce(tirx.Add, [*parts, size * _double(left / 2**_TURN_BITS)]), bind)


def _sine(half_turns: Expr, bind: Bind) -> Expr:
    r = bind(half_turns)
    return (r * _polynomial(bind(r * r), _SIN)).astype("float32")


@with_lets
def sin(x: Expr, bind: Bind) -> Expr:
    half_turns = bind(_turns(x, bind) * _double(2))
    n = bind(tirx.nearbyint(half_turns))  # -1, 0 or 1.
    value = _sine(bind(half_turns - n) * bind(n * n * _double(-2) + _double(1)), bind)
    return from_bits(to_bits(value) ^ (to_bits(x) & tirx.const(SIGN, "int32")))


@with_lets
def cos(x: Expr, bind: Bind) -> Expr:
    return _sine(tirx.abs(_turns(x, bind)) * _double(-2) + _double(0.5), bind)
