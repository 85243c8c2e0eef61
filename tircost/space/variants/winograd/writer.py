"""Writes the stages of one Winograd convolution, a strip of rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import log2, prod
from typing import Any

import tvm
from tvm import tirx

from featurize.machines import Machine
from tircost.ir.nests import Store, compound_nest
from tircost.space.knobs import ceil_div
from tircost.space.rules.analysis.stages import Stage
from tircost.space.variants.epilogue import Epilogue, store_of
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.winograd.matching import LEAST_CHANNELS, Convolution
from tircost.space.variants.winograd.squares import Square, SquareWriter
from tircost.space.variants.winograd.transforms import Transform

Load = Callable[..., Any]  # From a strip's place and further indices to an element of the strip's buffer.
_CACHES_IN_NEXT = 4  # A strip that is this many times the cache is still safe in the next level.


class Writer(ABC):
    """An image has this `size`, and a transform for its rows and one for its columns."""

    operand_type, sum_type = "float32", "float32"

    def __init__(
        self,
        rewriter: KernelRewriter,
        stage: Stage,
        found: Convolution,
        facts: Machine,
        size: tuple[int, int],
        transforms: tuple[Transform, Transform],
    ) -> None:
        self._rewriter, self._stage, self._found, self._cache = rewriter, stage, found, facts.l2_bytes
        self._channels, self._filters = stage.extents[found.channels], stage.extents[found.filters]
        (self._height, self._width), (self._down, self._along) = size, transforms
        self._rows = min(self._strip_heights(), key=self._cost_of_strips)
        self._lanes = min(facts.vector_bytes // 4, LEAST_CHANNELS)
        self._outer = [*(stage.extents[at] for at in found.batch), ceil_div(self._height, self._rows)]
        self._tiles = self._tiles_in(self._rows)
        self._nests: list[Any] = []

    @abstractmethod
    def _strip_heights(self) -> Sequence[int]: ...

    @abstractmethod
    def _place(self, row: Any, column: Any) -> dict[int, Any]:
        """The values of the stage's axes at a pixel of the image."""

    @abstractmethod
    def _are_in_data(self, strip: Any, row: Any, column: Any) -> list[Any]:
        """Conditions for a pixel that a tile reads."""

    @abstractmethod
    def _weights(self) -> tuple[Any, Any]:
        """Their buffers with the filters last, before the transform and after it."""

    @abstractmethod
    def _products(self, data: Load, weights: Any) -> Load:
        """By a place in the transformed tile, the tile's row and column, and the filter."""

    @abstractmethod
    def _result_nest(self, store: Store) -> tirx.Stmt:
        """`store` takes a strip, a row, a column and a filter."""

    def _tiles_in(self, rows: int) -> list[int]:
        return [ceil_div(rows, self._down.side), ceil_div(self._width, self._along.side)]

    def _cost_of_strips(self, rows: int) -> float:
        """A strip should have enough tiles to pay for reading the weights, and few enough to stay in the cache."""
        tiles, channels, filters = prod(self._tiles_in(rows)), self._channels, self._filters
        caches = 4 * self._down.span * self._along.span * tiles * (channels + filters) / self._cache
        overflow = min(max(caches - 1, 0), 1) + max(log2(caches / _CACHES_IN_NEXT), 0)
        return ceil_div(self._height, rows) * (tiles + 2) * (1 + 12 * overflow * (1 / channels + 1 / filters))

    @property
    def products(self) -> int:
        return prod(self._outer) * (prod(self._tiles) + 2) * self._down.span * self._along.span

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

    def _place_in(self, strip: Sequence[Any], row: Any, column: Any) -> dict[int, Any]:
        return self._place(strip[-1] * self._rows + row, column) | dict(
            zip(self._found.batch, strip, strict=False)
        )

    def _pixel(self, strip: Sequence[Any], row: Any, column: Any, channel: Any) -> Any:
        place = self._place_in(strip, row, column) | {self._found.channels: channel}
        load = self._stage.at(self._found.data, place).astype(self.operand_type)
        inside = self._are_in_data(strip[-1], row, column)
        return (
            tirx.if_then_else(tirx.all(*inside), load, tirx.const(0, self.operand_type)) if inside else load
        )

    def _weight_buffer(self, name: str, shape: Sequence[int], value: Callable[..., Any]) -> Any:
        """`value` takes two places within `shape`, a channel and a filter."""
        rewriter = self._rewriter
        buffer = rewriter.buffer(
            f"winograd_{name}", [*shape, self._channels, self._filters], self.operand_type
        )

        def store(c: Any, i: Any, j: Any, k: Any) -> Any:
            return buffer, [i, j, c, k], value(i, j, c, k)

        extents, once = (
            [self._channels, *shape, self._filters],
            rewriter.reads_only_weights(self._found.weight),
        )
        self._nests.append(rewriter.nest(buffer.name, extents, store, once=once))
        return buffer

    def _taps(self) -> Any:
        found = self._found

        def tap(i: Any, j: Any, c: Any, k: Any) -> Any:
            place = dict(zip((each.taps for each in found.windows), (i, j), strict=False))
            place |= {found.channels: c, found.filters: k}
            return self._stage.at(found.weight, place).astype(self.operand_type)

        return self._weight_buffer("taps", (self._down.taps, self._along.taps), tap)

    def written(self, epilogue: Epilogue | None) -> tvm.IRModule | None:
        """The kernel with these blocks, or None if their buffers are too large."""
        taps, weights = self._weights()
        both = zip(self._tiles, (self._down, self._along), strict=True)
        size = [each.reach(tiles) for tiles, each in both]
        data = self._step("winograd_data", self.operand_type, [*size, self._channels], self._pixel)
        out = self._squares(self._products(data, weights), data, taps)

        def store(strip: Sequence[Any], row: Any, column: Any, k: Any) -> Any:
            place = self._place_in(strip, row, column) | {self._found.filters: k}
            return store_of(self._stage, epilogue, place, out(strip, row, column, k))

        self._nests.append(self._result_nest(store))
        merged: dict[Stage, list[Any]] = {epilogue.stage: []} if epilogue else {}
        rewriter = self._rewriter
        return rewriter.replacing({self._stage: self._nests} | merged) if rewriter.is_addressable else None

    def _squares(self, products: Load, data: Load, taps: Any) -> Load:
        """Each square of outputs is transformed back, tested, and computed plainly if it fails the test."""
        high, wide = self._down.side, self._along.side
        shape = [*self._outer, self._tiles[0] * high, self._tiles[1] * wide, self._filters]
        out = self._rewriter.buffer("winograd_out", shape, "float32")
        size, transforms = (self._rows, self._width), (self._down, self._along)
        squares = SquareWriter(self._outer, size, transforms, self._channels, self._filters, self._lanes)

        def steps(*axes: Any) -> list[Any]:
            # `compute_at` needs an axis in each dimension that a block writes. `zero` is the filters'.
            *strip, y, z, zero = axes
            top, left = y * high, z * wide
            square = Square(
                strip,
                (top, left),
                out,
                place=lambda i, j, k: [*strip, top + i, left + j, zero * self._filters + k],
                product=lambda a, b, k: products(strip, a, b, y, z, k),
                pixel=lambda i, j, c: data(strip, top + i, left + j, c),
            )
            both = [squares.transformed_back(square), squares.guard(square, taps)]
            # TVM gives threads to a block only if a single block directly inside it writes its results.
            return [compound_nest("winograd_guarded", [], lambda: both)]

        self._nests.append(compound_nest("winograd_square", [*self._outer, *self._tiles, 1], steps))
        return lambda strip, *place: tirx.BufferLoad(out, [*strip, *place])
