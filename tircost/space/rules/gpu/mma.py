"""A contraction whose warps each multiply their parts of both operands, which lie swizzled in shared memory."""

from collections.abc import Callable

from tircost.space.rules.gpu.tiling import Fetch
from tircost.space.rules.gpu.wmma import WarpScheduler
from tuning_logs.intrinsics import wmma_names
from tuning_logs.tensor_cores.functions import FRAGMENT
from tuning_logs.tensor_cores.mma import DEPTH, STORE, Product


class SwizzledScheduler(WarpScheduler):
    def _multiply(self, left: Fetch, right: Fetch) -> Callable[[], None]:
        schedule, tile = self.schedule, self.tile
        product = Product(
            self.contraction.dtype, tile.warp_rows, tile.warp_columns, self.contraction.right.is_depth_last
        )
        rows, columns, depth = self._block_loops()
        i, j = (
            schedule.split(rows, [tile.row_warps, None]),
            schedule.split(columns, [tile.column_warps, None]),
        )
        steps, substeps, terms = schedule.split(depth, [None, tile.depth // DEPTH, DEPTH])
        schedule.reorder(i[0], j[0], steps, substeps, i[1], j[1], terms)
        schedule.bind(i[0], "threadIdx.z")
        schedule.bind(j[0], "threadIdx.y")
        stored_square = self._write_back(j[0], has_own_axis=tile.warp_rows > FRAGMENT)
        for fetch in (left, right):
            self._place_fetch(*fetch, steps)
            schedule.annotate(fetch.block, "permuted_layout", 1)
        fill_square = self._in_fragments(schedule.decompose_reduction(self.block, steps))
        if tile.depth > DEPTH:
            self._unroll(substeps)
        if tile.stages > 1:
            self._pipeline(steps, [0, 1, 2])

        def tensorize() -> None:
            schedule.tensorize(fill_square, wmma_names(product.dtype, product.is_right_transposed).fill)
            schedule.tensorize(i[1], product.name)
            self._store_by(STORE, stored_square)

        return tensorize
