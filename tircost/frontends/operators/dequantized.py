"""Tensors that stand for bytes. Between `DequantizeLinear` and `QuantizeLinear`, a contraction multiplies those.

x86's dot products take unsigned data and signed weights. Moving a zero point by 128 turns either into the other.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

import numpy as np
from tvm import relax

from tircost.frontends.operators import graph
from tircost.frontends.operators.arithmetic import round_to_even
from tircost.frontends.operators.graph import Size
from tircost.frontends.operators.tensor import Tensor, are_small, constant, emit

BYTES = ("int8", "uint8")
_MOST_TERMS = (2**31 - 1) // 255**2  # Of a sum that is sure to fit 32 bits.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-60, 2.0**40  # The product of two, and of any sum, is a normal float.
_ROUNDER = 3 * 2**22  # A float32 sum with it is a whole number, if the other term is below a third of it.
_LARGEST_SUMS = {"int32": 2**31 - 1, "float32": 2**24}  # That are exact.
_BIAS_ROUNDING = 2.0**-22  # A quantized bias and its scale have each been rounded to float32.


def _flipped(steps: Tensor) -> Tensor:
    """The other type of byte, with each value moved by 128."""
    if isinstance(steps, SignedSteps):
        return steps.unsigned
    other = "uint8" if steps.dtype == "int8" else "int8"
    if steps.known is not None:
        return constant((steps.known.view("uint8") ^ np.uint8(128)).view(other))
    return (steps.astype("int32") + (128 if other == "uint8" else -128)).astype(other)


class SignedSteps(Tensor):
    """int8 that the network computes as uint8, unless something needs it as it is."""

    def __init__(self, unsigned: Tensor) -> None:
        super().__init__(unsigned.shape, "int8")
        self.unsigned = unsigned

    @property
    def expr(self) -> Any:
        return _flipped(self.unsigned).expr


class Dequantized(Tensor):
    """`(steps - zero_point) * scale` in float32. The two arrays have the rank of the steps."""

    def __init__(self, steps: Tensor, scale: np.ndarray, zero_point: np.ndarray) -> None:
        if isinstance(steps, SignedSteps):
            steps, zero_point = steps.unsigned, zero_point + 128
        super().__init__(steps.shape, "float32")
        self.steps, self.scale, self.zero_point = steps, scale, zero_point
        if are_small([steps]):
            self.known = self._values().known

    @staticmethod
    def suits(steps: Tensor, scale: Tensor, zero_point: Tensor | None) -> bool:
        if steps.dtype not in BYTES or not steps.ndim or steps.is_empty or scale.dtype != "float32":
            return False
        if scale.known is None or (zero_point is not None and zero_point.known is None):
            return False
        return bool(((scale.known > _SMALLEST_SCALE) & (scale.known < _LARGEST_SCALE)).all())

    def centred(self) -> Tensor:
        """The steps less their zero point, in float32."""
        wide = self.steps.astype("float32")
        return wide - constant(self.zero_point, "float32") if self.zero_point.any() else wide

    def _values(self) -> Tensor:
        return self.centred() * constant(self.scale)

    @property
    def expr(self) -> Any:
        return super().expr if self.known is not None else self._values().expr

    def with_steps_as(self, dtype: str) -> "Dequantized":
        if self.steps.dtype == dtype:
            return self
        shift = 128 if dtype == "uint8" else -128
        return Dequantized(_flipped(self.steps), self.scale, self.zero_point + shift)

    def varies_only_along(self, *axes: int) -> bool:
        """Whether its scale and its zero point do."""
        allowed = set(map(self.axis, axes))
        sizes = np.broadcast_shapes(self.scale.shape, self.zero_point.shape)
        return all(size == 1 or axis in allowed for axis, size in enumerate(sizes))

    def moved(self, move: Callable[[Tensor], Tensor]) -> Tensor:
        """After an operator that only picks or moves elements."""
        if not self.varies_only_along() or self.known is not None:
            return move(self._values())
        steps = move(self.steps)
        ones = [1] * steps.ndim
        return Dequantized(steps, self.scale.reshape(ones), self.zero_point.reshape(ones))

    def reshape(self, shape: Sequence[Size]) -> Tensor:
        return self.moved(lambda x: x.reshape(shape)) if shape else super().reshape(shape)

    def transpose(self, order: Iterable[int]) -> Tensor:
        order = list(map(self.axis, order))
        known = self.steps.known
        steps = self.steps.transpose(order) if known is None else constant(known.transpose(order))
        return Dequantized(steps, self.scale.transpose(order), self.zero_point.transpose(order))


class ScaledSums(Tensor):
    """`sums * factor + offset` in float32. A bias and the next quantization's scale go into the two constants."""

    def __init__(
        self, sums: Tensor, terms: Size, factor: np.ndarray, offset: np.ndarray | float = 0.0
    ) -> None:
        super().__init__(sums.shape, "float32")
        self._terms = terms
        self._sums, self._factor, self._offset = sums, factor.astype("float64"), np.asarray(offset)

    @property
    def expr(self) -> Any:
        values = self._sums.astype("float32") * constant(self._factor, "float32")
        return (values + constant(self._offset, "float32") if self._offset.any() else values).expr

    def __add__(self, other: Any) -> Tensor:
        bias = self.like(other)
        if bias.known is None or bias.dtype != self.dtype or self._offset.any():
            return super().__add__(other)
        if not graph.same_shape(graph.broadcast_shape(self.shape, bias.shape), self.shape):
            return super().__add__(other)
        return ScaledSums(self._sums, self._terms, self._factor, bias.known.astype("float64"))

    __radd__ = __add__

    def in_steps_of(self, scale: np.ndarray) -> tuple[Tensor, int] | None:
        """Whole steps as int32, and their origin. None unless each is sure to fit, with room for a zero point."""
        with np.errstate(all="ignore"):
            factor, offset = self._factor / scale, self._offset / scale
            if not (abs(factor) * 2**31 + abs(offset) < 2**31 - 2**17).all():
                return None
        steps = ScaledSums(self._sums, self._terms, factor, offset)
        once = steps._rounded_once()
        return (round_to_even(steps).astype("int32"), 0) if once is None else (once, _ROUNDER)

    def _rounded_once(self) -> Tensor | None:
        """A product that is first rounded to float32 may land on a tie. One multiply-add rounds it straight to steps.

        The offset must then go into the sums, as a quantized bias can. None if it cannot, or if the steps are too many.
        """
        bias = np.rint(units := self._offset / self._factor)
        if not np.allclose(bias, units, rtol=_BIAS_ROUNDING, atol=0):
            return None
        largest = (
            min(_LARGEST_SUMS[self._sums.dtype], _ROUNDER / 3 / abs(self._factor).max()) - abs(bias).max()
        )
        if largest <= 0 or not graph.always(self._terms <= int(largest // 255**2)):
            return None
        sums = self._sums + constant(bias, self._sums.dtype) if bias.any() else self._sums
        moved = sums.astype("float32") * constant(self._factor, "float32") + float(_ROUNDER)
        return moved.astype("int32")


def _fits_32_bits(summed: Sequence[Size]) -> bool:
    return graph.always(graph.product(summed) <= _MOST_TERMS)


def widened_bytes(steps: Tensor, zero_point: Tensor | None) -> Tensor:
    """Less the zero point, as int32. The cast is never folded, so that the passes on operands see the bytes."""
    wide = emit(relax.op.astype(steps.expr, "int32"))
    return wide if zero_point is None else wide - zero_point


def _factor(x: Dequantized, dtype: str) -> Tensor:
    x = x.with_steps_as(dtype)
    return widened_bytes(x.steps, constant(x.zero_point, "int32") if x.zero_point.any() else None)


def integer_product(a: Tensor, b: Tensor) -> Tensor | None:
    """The matmul, if both operands are bytes whose scales come out of the sum."""
    if not (isinstance(a, Dequantized) and isinstance(b, Dequantized)) or min(a.ndim, b.ndim) < 2:
        return None
    if not (a.varies_only_along(-2) and b.varies_only_along(-1) and _fits_32_bits(a.shape[-1:])):
        return None
    left, right = _factor(a, "uint8"), _factor(b, "int8")
    sums = emit(relax.op.matmul(left.expr, right.expr, "int32"))
    return ScaledSums(sums, a.shape[-1], a.scale.astype("float64") * b.scale)


def narrow_weight(steps: np.ndarray, zero_point: np.ndarray) -> Tensor:
    """Less its zero point, in the fewest bits that hold it."""
    centred = steps.astype("int16") - zero_point.astype("int16")
    return constant(centred, "int8" if centred.min() >= -128 and centred.max() <= 127 else "int16")


def integer_convolution(
    x: Tensor, weight: Tensor, sums_of: Callable[[Tensor, Tensor], Tensor]
) -> Tensor | None:
    """The convolution, if both operands are bytes whose scales come out of the sum, and the weight is constant."""
    if not (isinstance(x, Dequantized) and isinstance(weight, Dequantized)) or weight.steps.known is None:
        return None
    if not (x.varies_only_along() and weight.varies_only_along(0) and _fits_32_bits(weight.shape[1:])):
        return None
    factors = narrow_weight(weight.steps.known, weight.zero_point)
    # A depthwise filter has no channels for a dot product to sum. Its few terms are exact in float32.
    if weight.shape[1] == 1 and prod(weight.shape[1:]) * 255**2 < 2**24:
        sums = sums_of(x.centred(), constant(factors.known, "float32"))
    else:
        sums = sums_of(_factor(x, "uint8"), factors)
    return ScaledSums(sums, prod(weight.shape[1:]), x.scale.astype("float64") * weight.scale.swapaxes(0, 1))
