"""Writes the stages of one Winograd convolution, a strip of rows at a time."""

from collections.abc import Callable, Sequence
from math import log2, prod
from typing import Any

import tvm
from tvm import tirx

from featurize.machines import Machine
from tircost.ir.nests import compound_nest
from tircost.space.knobs import ceil_div, divisors
from tircost.space.rules.analysis.stages import Stage
from tircost.space.variants.epilogue import Epilogue, store_of
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.winograd.matching import LEAST_CHANNELS, Convolution
from tircost.space.variants.winograd.squares import Square, SquareWriter
from tircost.space.variants.winograd.transforms import WINDOW, Matrix, row_times, transform_matrices

Load = Callable[..., Any]  # From a strip's place and further indices to an element of the strip's buffer.
_CACHES_IN_NEXT = 4  # A strip that is this many times the cache is still safe in the next level.


def _strip_rows(height: int, width: int, side: int, channels: int, filters: int, cache: int) -> int:
    """The rows of a strip: enough tiles to pay for reading the weights, and few enough to stay in the cache."""

    def cost(rows: int) -> float:
        tiles = ceil_div(rows, side) * ceil_div(width, side)
        caches = 4 * (side + 2) ** 2 * tiles * (channels + filters) / cache
        overflow = min(max(caches - 1, 0), 1) + max(log2(caches / _CACHES_IN_NEXT), 0)
        return height // rows * (tiles + 2) * (1 + 12 * overflow * (1 / channels + 1 / filters))

    return min(divisors(height), key=cost)


class Writer:
    """Writes the blocks for one convolution and one side of the square."""

    operand_type, sum_type = "float32", "float32"
    weight_scale = 1  # A factor on the matrix that transforms the weights.

    def __init__(
        self, rewriter: KernelRewriter, stage: Stage, found: Convolution, side: int, facts: Machine
    ) -> None:
        self._rewriter, self._stage, self._found, self._side = rewriter, stage, found, side
        self._channels, self._filters = stage.extents[found.channels], stage.extents[found.filters]
        self._height, self._width = stage.extents[found.rows[0]], stage.extents[found.columns[0]]
        self._rows = _strip_rows(
            self._height, self._width, side, self._channels, self._filters, facts.l2_bytes
        )
        self._lanes = min(facts.vector_bytes // 4, LEAST_CHANNELS)
        self._outer = [*(stage.extents[at] for at in found.batch), self._height // self._rows]
        self._tiles = [ceil_div(self._rows, side), ceil_div(self._width, side)]
        self._nests: list[Any] = []

    @property
    def products(self) -> int:
        return prod(self._outer) * (prod(self._tiles) + 2) * (self._side + 2) ** 2

    def _step(
        self,
        name: str,
        dtype: str,
        extents: list[int],
        value: Any,
        order: Sequence[int] = (),
        summed: int = 0,
    ) -> Any:
        """A buffer for each strip. `value` takes the strip's place and the axes, which `order` lays out."""
        count, order = len(self._outer), order or range(len(extents) - summed)
        buffer = self._rewriter.buffer(name, [*self._outer, *(extents[at] for at in order)], dtype)

        def store(*axes: Any) -> tuple[Any, list[Any], Any]:
            strip, own = axes[:count], axes[count:]
            return buffer, [*strip, *(own[at] for at in order)], value(strip, *own)

        self._nests.append(self._rewriter.nest(name, [*self._outer, *extents], store, summed))
        return lambda strip, *place: tirx.BufferLoad(buffer, [*strip, *map(tirx.convert, place)])

    def _pixel(self, strip: Sequence[Any], row: Any, column: Any, channel: Any) -> Any:
        found = self._found
        place = {
            found.rows[0]: strip[-1] * self._rows + row,
            found.columns[0]: column,
            found.channels: channel,
        }
        load = self._stage.at(found.data, place | dict(zip(found.batch, strip, strict=False))).astype(
            self.operand_type
        )
        ends = [(row, self._rows), (column, self._width)]
        inside = [index < size + WINDOW - 1 for index, size in ends if size % self._side]
        return (
            tirx.if_then_else(tirx.all(*inside), load, tirx.const(0, self.operand_type)) if inside else load
        )

    def _weights(self, matrix: Matrix) -> tuple[Any, Any]:
        """Their buffers with the filters last, before the transform and after it."""
        rewriter, found, span = self._rewriter, self._found, self._side + 2
        once, singly = rewriter.reads_only_weights(found.weight), [(0, 2), (1,)]
        sizes = [self._channels, self._filters]
        taps, half, whole = (
            rewriter.buffer(f"winograd_{name}", [*shape, *sizes], self.operand_type)
            for name, shape in (("taps", (3, 3)), ("half_weights", (span, 3)), ("weights", (span, span)))
        )

        def tap(c: Any, i: Any, j: Any, k: Any) -> Any:
            place = {found.channels: c, found.filters: k, found.rows[1]: i, found.columns[1]: j}
            return taps, [i, j, c, k], self._stage.at(found.weight, place).astype(self.operand_type)

        def down(c: Any, a: Any, j: Any, k: Any) -> Any:
            return half, [a, j, c, k], row_times(matrix, a, lambda i: taps[i, j, c, k], singly)

        def along(c: Any, a: Any, b: Any, k: Any) -> Any:
            return whole, [a, b, c, k], row_times(matrix, b, lambda j: half[a, j, c, k], singly)

        for buffer, store in ((taps, tap), (half, down), (whole, along)):
            extents = [self._channels, *map(int, buffer.shape[:2]), self._filters]
            self._nests.append(rewriter.nest(buffer.name, extents, store, once=once))
        return taps, whole

    def written(self, epilogue: Epilogue | None) -> tvm.IRModule | None:
        """The kernel with these blocks, or None if their buffers are too large."""
        side, span, tiles = self._side, self._side + 2, self._tiles
        channels, filters = self._channels, self._filters
        into, of_weights, back = transform_matrices(side)
        parities = [range(0, span, 2), range(1, span, 2)]
        taps, u = self._weights([[self.weight_scale * each for each in row] for row in of_weights])
        x = self._step(
            "winograd_data", self.operand_type, [*(each * side + 2 for each in tiles), channels], self._pixel
        )
        half = self._step(
            "winograd_half_in",
            self.operand_type,
            [*tiles, span, span, channels],
            lambda s, y, z, a, b, c: row_times(
                into, a, lambda i: x(s, y * side + i, z * side + b, c), parities
            ),
        )
        v = self._step(
            "winograd_in",
            self.operand_type,
            [*tiles, span, span, channels],
            lambda s, y, z, a, b, c: row_times(into, b, lambda j: half(s, y, z, a, j, c), parities),
            order=(2, 3, 0, 1, 4),
        )
        m = self._step(
            "winograd_products",
            self.sum_type,
            [span, span, *tiles, filters, channels],
            lambda s, a, b, y, z, k, c: (
                v(s, a, b, y, z, c).astype(self.sum_type) * u[a, b, c, k].astype(self.sum_type)
            ),
            summed=1,
        )
        self._write_out(self._squares(back, m, x, taps), epilogue)
        merged: dict[Stage, list[Any]] = {epilogue.stage: []} if epilogue else {}
        rewriter = self._rewriter
        return rewriter.replacing({self._stage: self._nests} | merged) if rewriter.is_addressable else None

    def _squares(self, back: Matrix, products: Load, data: Load, taps: Any) -> Load:
        """Each square of outputs is transformed back, tested, and computed plainly if it fails the test."""
        side = self._side
        shape = [*self._outer, *(each * side for each in self._tiles), self._filters]
        out = self._rewriter.buffer("winograd_out", shape, "float32")
        size = self._rows, self._width
        squares = SquareWriter(self._outer, size, side, self._channels, self._filters, self._lanes)

        def steps(*axes: Any) -> list[Any]:
            # `compute_at` needs an axis in each dimension that a block writes. `zero` is the filters'.
            *strip, y, z, zero = axes
            square = Square(
                strip,
                (y * side, z * side),
                out,
                place=lambda i, j, k: [*strip, y * side + i, z * side + j, zero * self._filters + k],
                product=lambda a, b, k: products(strip, a, b, y, z, k),
                pixel=lambda i, j, c: data(strip, y * side + i, z * side + j, c),
            )
            both = [squares.transformed_back(square, back), squares.guard(square, taps)]
            # TVM gives threads to a block only if a single block directly inside it writes its results.
            return [compound_nest("winograd_guarded", [], lambda: both)]

        self._nests.append(compound_nest("winograd_square", [*self._outer, *self._tiles, 1], steps))
        return lambda strip, *place: tirx.BufferLoad(out, [*strip, *place])

    def _write_out(self, out: Any, epilogue: Epilogue | None) -> None:
        found = self._found

        def store(*axes: Any) -> Any:
            *strip, row, column, k = axes
            place = {found.rows[0]: strip[-1] * self._rows + row, found.columns[0]: column, found.filters: k}
            place |= dict(zip(found.batch, strip, strict=False))
            return store_of(self._stage, epilogue, place, out(strip, row, column, k))

        extents = [*self._outer, self._rows, self._width, self._filters]
        self._nests.append(self._rewriter.nest("winograd_result", extents, store))
