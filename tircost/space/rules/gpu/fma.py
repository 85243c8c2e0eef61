"""A contraction of float32, by multiply-adds. Each thread keeps a small tile of sums in its registers.

Neighbouring lanes have neighbouring rows, so that their reads of shared memory fall in different banks. nvcc joins
a thread's reads along the depth, or along four columns, into vectors.
"""

from collections.abc import Callable
from typing import Any

from tircost.space.rules.gpu.tiles import LANE_COLUMNS, LANE_ROWS
from tircost.space.rules.gpu.tiling import Fetch, TileScheduler


class ThreadScheduler(TileScheduler):
    def _multiply(self, left: Fetch, right: Fetch) -> Callable[[], None]:
        schedule, widest = self.schedule, self.contraction.widest
        run = (
            1 if self.contraction.right.is_depth_last else min(widest, self.tile.warp_columns // LANE_COLUMNS)
        )
        lanes, steps, inner = self._tile_loops(run)
        self._write_back(lanes, run)
        for fetch in (left, right):
            self._place_fetch(*fetch, steps)
            if fetch is left or self.contraction.right.is_depth_last:
                schedule.storage_align(fetch.block, 0, -2, 2 * widest, widest)
        schedule.decompose_reduction(self.block, steps)
        self._unroll(*inner)
        if self.tile.stages > 1:
            self._pipeline(steps, [0, 1, 2])
        return lambda: None

    def _tile_loops(self, run: int) -> tuple[Any, Any, list[Any]]:
        """The loop over lanes, that over the steps, and those inside a step. `run` columns lie side by side."""
        schedule, tile = self.schedule, self.tile
        rows, columns, depth = self._block_loops()
        i = schedule.split(rows, [tile.row_warps, None, LANE_ROWS])
        j = schedule.split(columns, [tile.column_warps, None, LANE_COLUMNS, run])
        steps, depth = schedule.split(depth, [None, tile.depth])
        schedule.reorder(i[1], j[1], i[0], j[0], i[2], j[2], steps, depth, j[3])
        lanes = schedule.fuse(i[2], j[2])
        for loop, name in zip(
            (i[1], j[1], i[0], j[0], lanes), ("vthread.y", "vthread.x", *self.threads), strict=True
        ):
            schedule.bind(loop, name)
        return lanes, steps, [depth, j[3]]

    def _write_back(self, lanes: Any, run: int) -> None:
        """The sums go from the registers through the epilogue."""
        schedule = self.schedule
        copy = schedule.cache_write(self.block, 0, "local")
        schedule.reverse_compute_at(copy, lanes, preserve_unit_loops=True)
        columns = schedule.get_loops(copy)[-1]
        if self.tile.splits == 1:
            schedule.reverse_compute_inline(self.contraction.write_back)
            run = min(run, self.contraction.write_width)
        vectors, elements = schedule.split(columns, [None, run])
        schedule.unroll(vectors)
        schedule.vectorize(elements)
