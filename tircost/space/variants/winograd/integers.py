"""Winograd's smaller square for a convolution of bytes, where the CPU multiplies 16-bit integers.

With the weights' transform doubled, every coefficient is whole. So the result is four times the exact one, and
needs no test for outliers.
"""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import tirx

from featurize.machines import machine
from tircost.ir.expressions import dtype_of, is_constant
from tircost.space.variants.dot_instructions import saturates_on_bytes
from tircost.space.variants.dot_products import DotProducts
from tircost.space.variants.epilogue import epilogue_in_place
from tircost.space.variants.variant import Variant
from tircost.space.variants.winograd.images import ImageWriter
from tircost.space.variants.winograd.matching import convolutions
from tircost.space.variants.winograd.writer import Load

_SIDE = 2
# Four bytes make a pixel of the transformed data, and at most 64 of the weights' go into the sums of one output.
_GROWTH = 4 * 64


def _largest(factor: Any) -> int:
    bounds = tvm.sym.Analyzer().const_int_bound(factor)
    return int(max(-bounds.min_value, bounds.max_value))


def _byte_in(factor: Any) -> Any:
    """None unless it is a byte that is loaded, maybe clamped, and widened."""
    value = factor.value if isinstance(factor, tirx.Cast) and dtype_of(factor) == "int32" else None
    while isinstance(value, tirx.Min | tirx.Max) and is_constant(value.b):
        value = value.a
    return value if isinstance(value, tvm.ir.TensorLoad) and dtype_of(value) in ("int8", "uint8") else None


class _IntegerWriter(ImageWriter):
    operand_type, sum_type, weight_scale = "int16", "int32", 2

    def _squares(self, products: Load, data: Load, taps: Any) -> Load:
        span, back = self._down.span, self._down.back

        def down(strip: Any, y: Any, z: Any, i: Any, b: Any, k: Any) -> Any:
            return back(i, lambda a: products(strip, a, b, y, z, k))

        def along(strip: Any, y: Any, z: Any, i: Any, j: Any, k: Any) -> Any:
            return back(j, lambda b: half(strip, y, z, i, b, k)) >> 2

        half = self._step(
            "winograd_half_out", self.sum_type, [*self._tiles, _SIDE, span, self._filters], down
        )
        out = self._step(
            "winograd_out", self.sum_type, [*self._tiles, _SIDE, _SIDE, self._filters], along, (0, 2, 1, 3, 4)
        )
        return lambda strip, row, column, k: out(
            strip, row // _SIDE, row % _SIDE, column // _SIDE, column % _SIDE, k
        )


class IntegerWinograd(Variant):
    name, exact = "winograd-int16", True

    def functions(
        self, kernel: tvm.IRModule, target: tvm.target.Target
    ) -> Iterator[tuple[str, tvm.IRModule]]:
        if not saturates_on_bytes(target):
            return
        for rewriter, stage, found in convolutions(kernel, target, "int32", _byte_in):
            largest_term = _largest(found.data) * _largest(found.weight)
            if len(found.windows) == 1 or _GROWTH * stage.extents[found.channels] * largest_term >= 2**31:
                continue
            writer = _IntegerWriter(rewriter, stage, found, machine(target), _SIDE)
            if (written := writer.written(epilogue_in_place(rewriter, stage))) is not None:
                yield from ((self.name, each) for _, each in DotProducts().functions(written, target))
            return
