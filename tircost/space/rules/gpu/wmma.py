"""A contraction whose warps each load fragments from shared memory, and multiply those."""

from collections.abc import Callable
from typing import Any

from tircost.space.rules.gpu.tiles import ROW_GAP
from tircost.space.rules.gpu.tiling import SHARED, Fetch, TileScheduler
from tuning_logs.intrinsics import wmma_names
from tuning_logs.tensor_cores.functions import FRAGMENT


class WarpScheduler(TileScheduler):
    def _multiply(self, left: Fetch, right: Fetch) -> Callable[[], None]:
        schedule = self.schedule
        names = wmma_names(self.contraction.dtype, self.contraction.right.is_depth_last)
        warp, steps, substeps, square = self._tile_loops()
        stored_square = self._write_back(
            warp, has_own_axis=self.tile.row_warps > 1 and self.tile.warp_rows > FRAGMENT
        )
        for fetch in (left, right):
            self._place_fetch(*fetch, steps)
            schedule.storage_align(fetch.block, 0, -2, 2 * ROW_GAP, ROW_GAP)
        left_square = self._load_fragments(left.block, "wmma.matrix_a", substeps)
        right_square = self._load_fragments(right.block, "wmma.matrix_b", substeps)
        fill = schedule.decompose_reduction(self.block, steps)
        *_, rows, columns, fill_square, _ = schedule.get_loops(fill)
        self._unroll(rows, columns)
        self._unroll(substeps, *square[:-1])
        if self.tile.stages > 1:
            self._pipeline(steps, [0, 1, 2])

        def tensorize() -> None:
            schedule.tensorize(fill_square, names.fill)
            schedule.tensorize(left_square, names.left)
            schedule.tensorize(right_square, names.right)
            schedule.tensorize(square[-1], names.product)
            self._store_by(names.store, stored_square)

        return tensorize

    def _store_by(self, intrinsic: str, square: Any) -> None:
        store = self.schedule.blockize(square)
        self.schedule.tensorize(store, intrinsic)
        self.schedule.storage_align(store, 0, -2, 2 * ROW_GAP, ROW_GAP)

    def _tile_loops(self) -> tuple[Any, Any, Any, list[Any]]:
        """The innermost loop over warps, the two over the depth, and those over and inside a warp's fragments."""
        schedule, tile = self.schedule, self.tile
        rows, columns, depth = self._block_loops()
        i = schedule.split(rows, [tile.row_warps, tile.warp_rows // FRAGMENT, FRAGMENT])
        j = schedule.split(columns, [tile.column_warps, tile.warp_columns // FRAGMENT, FRAGMENT])
        k = schedule.split(depth, [None, tile.depth // FRAGMENT, FRAGMENT])
        schedule.reorder(i[0], j[0], k[0], k[1], i[1], j[1], i[2], j[2], k[2])
        schedule.bind(i[0], "threadIdx.z")
        schedule.bind(j[0], "threadIdx.y")
        return j[0], k[0], k[1], [i[1], j[1], i[2]]

    def _by_warp(self, *place: Any) -> list[Any]:
        *outer, row, column = place
        height = self.tile.warp_rows
        return [*outer, row // height, row % height // FRAGMENT, row % FRAGMENT, column]

    def _write_back(self, warp: Any, has_own_axis: bool) -> Any:
        """The sums leave a row of fragments at a time. Returns the first loop inside the store of one.

        With several warps, lowering allocates only the row in use if the buffer `has_own_axis` for it.
        """
        schedule = self.schedule
        copy = schedule.cache_write(self.block, 0, SHARED)
        if has_own_axis:
            # This copy undoes the layout for whole tiles. Left to the crop, that would lose its test of the row.
            schedule.transform_layout(self.block, ("write", 0), self._by_warp)
            undoing, copy = copy, schedule.cache_write(self.block, 0, SHARED)
            schedule.reverse_compute_inline(undoing)
        store = schedule.cache_write(self.block, 0, "wmma.accumulator")
        schedule.reverse_compute_at(store, warp, preserve_unit_loops=True)
        *_, fragment_rows, rows, columns = schedule.get_loops(store)
        if not has_own_axis:
            fragment_rows, rows = schedule.split(rows, [None, FRAGMENT])
        fragment_columns, columns = schedule.split(columns, [None, FRAGMENT])
        schedule.reorder(fragment_columns, rows)
        schedule.reverse_compute_at(copy, fragment_rows, preserve_unit_loops=True)
        self._copy_out(copy)
        self._unroll(fragment_rows, fragment_columns)
        return rows

    def _load_fragments(self, fetch: Any, scope: str, substeps: Any) -> Any:
        load = self.schedule.cache_read(self.block, self._read_index(fetch), scope)
        self.schedule.compute_at(load, substeps)
        return self._in_fragments(load)
