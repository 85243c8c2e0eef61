"""A contraction on Hopper, whose tensor cores read both operands from shared memory while the warps go on.

A step starts its product, waits for that of the step before, and then fetches into the memory which that one read.
"""

from collections.abc import Callable
from typing import Any

from tircost.space.rules.gpu.tiles import ROW_GAP
from tircost.space.rules.gpu.tiling import SHARED, Fetch, TileScheduler
from tuning_logs.intrinsics import wmma_names
from tuning_logs.tensor_cores.wgmma import PANEL, ROWS, Product, store_name


def _in_panels(*place: Any) -> list[Any]:
    *outer, row, column = place
    return [*outer, column // PANEL, row, column % PANEL]


class WarpgroupScheduler(TileScheduler):
    def _multiply(self, left: Fetch, right: Fetch) -> Callable[[], None]:
        schedule, tile = self.schedule, self.tile
        product = Product(self.contraction.dtype, tile.columns, self.contraction.right.is_depth_last)
        warp, steps, rows = self._tile_loops()
        store = self._write_back(warp)
        for fetch in (left, right):
            self._place_fetch(*fetch, steps)
            schedule.annotate(fetch.block, "permuted_layout", 1)
        if not product.is_right_transposed:
            schedule.transform_layout(right.block, ("write", 0), _in_panels)
        fill_square = self._in_fragments(schedule.decompose_reduction(self.block, steps))
        if tile.stages > 1:
            self._join(left, right)
            # Two stages are for two steps. TVM would give them one buffer if the product came first.
            self._pipeline(steps, [1, 0] if tile.stages > 2 else [0, 1])

        def tensorize() -> None:
            schedule.tensorize(fill_square, wmma_names(product.dtype, product.is_right_transposed).fill)
            schedule.tensorize(rows, product.name)
            stored = schedule.blockize(schedule.get_loops(store)[-2])
            schedule.tensorize(stored, store_name(tile.columns))
            schedule.storage_align(stored, 0, -2, 2 * ROW_GAP, ROW_GAP)

        return tensorize

    def _tile_loops(self) -> tuple[Any, Any, Any]:
        """The innermost loop over warps, that over the steps, and the first one inside a warp's product."""
        schedule = self.schedule
        rows, columns, depth = self._block_loops()
        warps, rows = schedule.split(rows, [None, ROWS])
        only, columns = schedule.split(columns, [1, None])
        steps, depth = schedule.split(depth, [None, PANEL])
        schedule.reorder(warps, only, steps, rows, columns, depth)
        schedule.bind(warps, "threadIdx.z")
        schedule.bind(only, "threadIdx.y")
        return only, steps, rows

    def _write_back(self, warp: Any) -> Any:
        """Returns the block that puts the sums in shared memory."""
        copy = self.schedule.cache_write(self.block, 0, SHARED)
        store = self.schedule.cache_write(self.block, 0, "wmma.accumulator")
        for block in (store, copy):
            self.schedule.reverse_compute_at(block, warp, preserve_unit_loops=True)
        self._copy_out(copy)
        return store

    def _join(self, *fetches: Fetch) -> None:
        """Of two fetches that follow their use, TVM counts the copies in flight twice, and so waits too little."""
        schedule = self.schedule
        inside_step = len(schedule.get_loops(self.block)) - 3
        schedule.merge(
            *(schedule.add_unit_loop(schedule.get_loops(each.block)[inside_step]) for each in fetches)
        )
