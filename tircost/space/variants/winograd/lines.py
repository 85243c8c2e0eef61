"""A convolution along one dimension, of any length and dilation.

The line is folded into rows as long as the dilation. A window then lies in one column of that image, without gaps.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any

from tvm import tirx

from featurize.machines import Machine
from tircost.ir.nests import VECTORS, Store, compound_nest, inner_nest
from tircost.space.knobs import ceil_div
from tircost.space.rules.analysis.stages import Stage
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.winograd.matching import Convolution
from tircost.space.variants.winograd.squares import vector_start
from tircost.space.variants.winograd.transforms import Transform
from tircost.space.variants.winograd.writer import Load, Writer

_SIDE = 4
# In a strip. A multiple of the first fills register tiles of most heights.
_EVEN_TILES, _MOST_TILES = 12, 144


class LineWriter(Writer):
    def __init__(self, rewriter: KernelRewriter, stage: Stage, found: Convolution, facts: Machine) -> None:
        (self._window,) = found.windows
        self._length, width = stage.extents[self._window.outputs], self._window.dilation
        transforms = Transform(_SIDE, stage.extents[self._window.taps]), Transform(1, 1)
        super().__init__(rewriter, stage, found, facts, (ceil_div(self._length, width), width), transforms)

    def _strip_heights(self) -> Sequence[int]:
        step, whole = _EVEN_TILES // gcd(_EVEN_TILES, self._width), ceil_div(self._height, _SIDE)
        counts = range(step, max(_MOST_TILES // self._width, step) + 1, step)
        return [_SIDE * min(each, whole) for each in counts]

    def _position(self, strip: Any, row: Any, column: Any) -> Any:
        return (strip * self._rows + row) * self._width + column

    def _place(self, row: Any, column: Any) -> dict[int, Any]:
        return {self._window.outputs: row * self._width + column}

    def _are_in_data(self, strip: Any, row: Any, column: Any) -> list[Any]:
        return [self._position(strip, row, column) < self._length + (self._down.taps - 1) * self._width]

    def _weights(self) -> tuple[Any, Any]:
        taps, transform = self._taps(), self._down

        def tap(at: Any, c: Any, k: Any) -> Any:
            """The last group is filled with zeros."""
            return tirx.if_then_else(at < transform.taps, taps[at, 0, c, k], tirx.const(0, self.operand_type))

        return taps, self._weight_buffer(
            "weights",
            (transform.span, transform.groups),
            lambda a, g, c, k: transform.of_weights(a, lambda i: tap(g * transform.window + i, c, k)),
        )

    def _products(self, data: Load, weights: Any) -> Load:
        (count, columns), transform = self._tiles, self._down
        whole = self._step(
            "winograd_in",
            self.operand_type,
            [count + transform.groups - 1, columns, transform.span, self._channels],
            lambda s, y, z, a, c: transform.into(a, lambda i: data(s, y * _SIDE + i, z, c)),
            order=(2, 0, 1, 3),
        )
        products = self._step(
            "winograd_products",
            self.sum_type,
            [transform.span, count, columns, self._filters, transform.groups, self._channels],
            lambda s, a, y, z, k, g, c: whole(s, a, y + g, z, c) * weights[a, g, c, k],
            summed=2,
        )
        return lambda strip, a, _, *place: products(strip, a, *place)

    def _result_nest(self, store: Store) -> tirx.Stmt:
        """Rules take no block with a condition, which the last strip needs. So it comes with its schedule."""
        filters, lanes = self._filters, self._lanes

        def steps(*axes: Any) -> list[Any]:
            *strip, y, column = axes

            def write_row(i: Any) -> list[Any]:
                def write(vector: Any, k: Any) -> Any:
                    return store(strip, y * _SIDE + i, column, vector_start(vector, filters, lanes) + k)

                nest = inner_nest("winograd_vectors", [ceil_div(filters, lanes), lanes], write, VECTORS)
                return [
                    tirx.IfThenElse(
                        self._position(strip[-1], y * _SIDE + i, column) < self._length, nest, None
                    )
                ]

            return [compound_nest("winograd_pixel", [_SIDE], write_row)]

        return compound_nest("winograd_result", [*self._outer, *self._tiles], steps)
