"""One square of outputs: its transform back, its test for outliers, and the plain sum that it falls back to.

In one dimension, the square is a single column.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from tvm import tirx

from tircost.ir.expressions import across_lanes
from tircost.ir.nests import (
    SQUARE_OF_VECTORS,
    UNROLLED_VECTORS,
    VECTORS,
    compound_nest,
    guard_nest,
    inner_nest,
)
from tircost.space.knobs import ceil_div
from tircost.space.variants.winograd import outliers
from tircost.space.variants.winograd.transforms import Transform


class Square(NamedTuple):
    """One square of outputs. Its functions count rows and columns from its corner."""

    strip: list[Any]
    corner: tuple[Any, Any]  # Its first row and column in the strip.
    out: Any
    place: Callable[[Any, Any, Any], list[Any]]  # The indices in `out` of a row, a column and a filter.
    product: Callable[[Any, Any, Any], Any]  # The same of the transformed tile.
    pixel: Callable[[Any, Any, Any], Any]  # The data at a row, a column and a channel.


class _Test(NamedTuple):
    steps: list[Any]
    buffers: list[Any]
    fails: Any


def vector_start(vector: Any, size: int, lanes: int) -> Any:
    """If the vectors do not divide the size, the last overlaps the one before it."""
    return tirx.min(vector * lanes, size - lanes) if size % lanes else vector * lanes


class SquareWriter:
    """`outer` has the extents of the loops over strips, and `size` the rows and columns of one strip."""

    def __init__(
        self,
        outer: list[int],
        size: tuple[int, int],
        transforms: tuple[Transform, Transform],
        channels: int,
        filters: int,
        lanes: int,
    ) -> None:
        self._outer, self._lanes = outer, lanes
        (self._rows, self._width), (self._down, self._along) = size, transforms
        self._channels, self._filters = channels, filters
        self._shape = [self._down.side, self._along.side, lanes]
        self._is_line = self._along.span == 1

    def _telling_products(self) -> list[tuple[int, int]]:
        """Between them they weigh every pixel that the transforms mix, even one that no output weighs."""
        if self._is_line:
            return [(at, 0) for at in range(self._down.span)]
        inner, last = self._down.side - 1, self._down.span - 1
        return [*((at, at) for at in range(1, last)), (0, inner), (last, inner), (inner, 0), (inner, last)]

    def _test_of_outputs(self, square: Square) -> _Test:
        (high, wide, lanes), strip = self._shape, square.strip
        count, vectors = high * wide + 1, ceil_div(self._filters, lanes)
        # Each has a row for each pixel, and a last one for the products.
        by_lane = self._local("winograd_lane_sizes", [count, lanes], "int32")
        sizes = self._local("winograd_sizes", [count], "int32")

        def start(*at: Any) -> Any:
            return by_lane, [*strip, *at], tirx.const(0, "int32")

        def of_pixel(vector: Any, i: Any, j: Any, k: Any) -> Any:
            # A pixel beyond the edge is made from zeros, and would seem small. The last real one stands in.
            top, left = square.corner
            row = tirx.min(i, self._rows - 1 - top) if self._rows % high else i
            column = tirx.min(j, self._width - 1 - left) if self._width % wide else j
            output = tirx.BufferLoad(square.out, square.place(row, column, self._first_filter(vector) + k))
            at = (*strip, i * wide + j, k)
            return by_lane, at, outliers.grown(by_lane[at], [output])

        def of_products(vector: Any, k: Any) -> Any:
            first = self._first_filter(vector)
            mixed = [square.product(a, b, first + k) for a, b in self._telling_products()]
            at = (*strip, count - 1, k)
            return by_lane, at, outliers.grown(by_lane[at], mixed)

        def fold(row: Any) -> Any:
            vector = tirx.BufferLoad(by_lane, [*strip, row, tirx.Ramp(0, 1, lanes)])
            return sizes, [*strip, row], across_lanes(tirx.Max, vector)

        *pixels, products = (sizes[(*strip, row)] for row in range(count))
        steps = [
            inner_nest("no_sizes", [count, lanes], start, UNROLLED_VECTORS),
            inner_nest("pixel_sizes", [vectors, *self._shape], of_pixel, SQUARE_OF_VECTORS, summed=[0]),
            inner_nest("product_size", [vectors, lanes], of_products, VECTORS, summed=[0]),
            inner_nest(sizes.name, [count], fold, [tirx.ForKind.UNROLLED]),
        ]
        return _Test(steps, [by_lane, sizes], outliers.is_spoiled(pixels, products))

    def _test_of_data(self, square: Square) -> _Test:
        strip, lanes, half = square.strip, self._lanes, self._lanes // 2
        count, vectors = self._down.reach(1), ceil_div(self._channels, lanes)
        pixel, most, least = (
            self._local(f"winograd_{each}_lanes", [lanes], "int32") for each in ("pixel", "most", "least")
        )
        sizes = self._local("winograd_data_sizes", [3], "int32")

        def assign(buffer: Any, value: Callable[[Any], Any]) -> Any:
            return inner_nest(
                buffer.name, [lanes], lambda c: (buffer, [*strip, c], value((*strip, c))), VECTORS
            )

        def of_pixel(i: Any) -> list[Any]:
            def grow(vector: Any, c: Any) -> Any:
                value, at = square.pixel(i, 0, vector_start(vector, self._channels, lanes) + c), (*strip, c)
                return pixel, at, outliers.grown(pixel[at], [value])

            return [
                assign(pixel, lambda _: tirx.const(0, "int32")),
                inner_nest("pixel_size", [vectors, lanes], grow, VECTORS, summed=[0]),
                assign(most, lambda at: tirx.Max(most[at], pixel[at])),
                assign(least, lambda at: outliers.shrunk(least[at], pixel[at])),
            ]

        def fold(buffer: Any, at: int, first: int, width: int) -> Any:
            vector = tirx.BufferLoad(buffer, [*strip, tirx.Ramp(first, 1, width)])
            return inner_nest(sizes.name, [], lambda: (sizes, [*strip, at], across_lanes(tirx.Max, vector)))

        steps = [
            assign(most, lambda _: tirx.const(0, "int32")),
            assign(least, lambda _: tirx.const(outliers.NO_SIZE, "int32")),
            compound_nest("winograd_data_pixels", [count], of_pixel, [pixel]),
            assign(least, lambda at: outliers.or_zero(least[at])),
            fold(most, 0, 0, half),
            fold(most, 1, half, half),
            fold(least, 2, 0, lanes),
        ]
        return _Test(
            steps, [most, least, sizes], outliers.stands_out([sizes[(*strip, at)] for at in range(3)])
        )

    def guard(self, square: Square, taps: Any) -> Any:
        tests = [self._test_of_outputs(square), *([self._test_of_data(square)] if self._is_line else [])]
        fallback = tirx.IfThenElse(
            reduce(tirx.Or, (each.fails for each in tests)), self._by_definition(square, taps), None
        )
        steps = [step for each in tests for step in each.steps]
        return guard_nest(
            "winograd_guard", [*steps, fallback], [own for each in tests for own in each.buffers]
        )

    def _local(self, name: str, shape: list[int], dtype: str = "float32") -> Any:
        """Lowering keeps only one strip's part. The strip's axes let a batch of varying size be followed."""
        return tirx.decl_buffer([*self._outer, *shape], dtype, name)

    def _first_filter(self, vector: Any) -> Any:
        return vector_start(vector, self._filters, self._lanes)

    def transformed_back(self, square: Square) -> Any:
        half_shape = [self._down.side, self._along.span, self._lanes]
        half, strip = self._local("winograd_half_out", half_shape), square.strip

        def steps(vector: Any) -> list[Any]:
            first = self._first_filter(vector)

            def down(i: Any, b: Any, k: Any) -> Any:
                value = self._down.back(i, lambda a: square.product(a, b, first + k))
                return half, [*strip, i, b, k], value

            def along(i: Any, j: Any, k: Any) -> Any:
                value = self._along.back(j, lambda b: half[(*strip, i, b, k)])
                return square.out, square.place(i, j, first + k), value

            return [
                inner_nest(half.name, half_shape, down, SQUARE_OF_VECTORS),
                inner_nest(square.out.name, self._shape, along, SQUARE_OF_VECTORS),
            ]

        return compound_nest("winograd_back", [ceil_div(self._filters, self._lanes)], steps, [half])

    def _by_definition(self, square: Square, taps: Any) -> Any:
        shape = self._shape
        sums, strip = self._local("plain_sums", shape), square.strip

        def steps(vector: Any) -> list[Any]:
            first = self._first_filter(vector)

            def start(*at: Any) -> Any:
                return sums, [*strip, *at], tirx.const(0, "float32")

            def add(row: Any, column: Any, c: Any, i: Any, j: Any, k: Any) -> Any:
                at = (*strip, i, j, k)
                term = square.pixel(i + row, j + column, c) * taps[row, column, c, first + k]
                return sums, at, sums[at] + term

            def write(i: Any, j: Any, k: Any) -> Any:
                return square.out, square.place(i, j, first + k), sums[(*strip, i, j, k)]

            terms = [self._down.taps, self._along.taps, self._channels]
            return [
                inner_nest("plain_start", shape, start, SQUARE_OF_VECTORS),
                inner_nest(sums.name, [*terms, *shape], add, SQUARE_OF_VECTORS, summed=range(len(terms))),
                inner_nest("plain_out", shape, write, SQUARE_OF_VECTORS),
            ]

        return compound_nest("plain_square", [ceil_div(self._filters, self._lanes)], steps, [sums])
