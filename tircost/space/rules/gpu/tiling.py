"""The schedule of a contraction, as far as `fma.py`, `wmma.py`, `mma.py` and `wgmma.py` share it.

A block fetches slices of both operands into shared memory, some steps ahead of their use. Each warp keeps its
part of the sums in registers. Those of tensor cores go through shared memory to the epilogue.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from tvm import tirx

from tircost.ir.attributes import ASYNC_COPY, ASYNC_STAGES
from tircost.ir.walk import contains, variables_in
from tircost.space.knobs import ceil_div, divisors
from tircost.space.plan import Menu, menu
from tircost.space.rules.gpu.contraction import Contraction, Operand, map_axes
from tircost.space.rules.gpu.device import WARP, Device
from tircost.space.rules.gpu.maps import leave_unrolling_to_nvcc, schedule_map, spread
from tircost.space.rules.gpu.tile_cycles import tile_menu
from tircost.space.rules.gpu.tiles import Tile
from tuning_logs.tensor_cores.functions import FRAGMENT

SHARED = "shared.dyn"
_BAND = 8  # Blocks that run together cover so many rows of tiles, and so share both operands in the L2 cache.
_PACKING_PRODUCTS = 2**25  # With less work, one more launch takes longer than narrow loads do.
_PACKING_REUSE = 256  # The rows of the other operand from which narrow loads cost more than a copy.
_SUMS_WIDTH = 4


class Fetch(NamedTuple):
    block: Any  # It copies an operand to shared memory.
    width: int  # Of its vectors.


def _packing_menu(operand: Operand, contraction: Contraction, reuse: int) -> Menu:
    """Whether a launch of its own first copies the operand to a layout that has whole vectors."""
    if operand.width == contraction.widest or (operand.is_windowed and operand.channels is None):
        return {False: 1.0}
    products = contraction.batches * contraction.rows * contraction.columns * contraction.depth
    is_slow = not operand.is_coalesced or (2 * operand.width < contraction.widest and reuse >= _PACKING_REUSE)
    pays = is_slow and products >= _PACKING_PRODUCTS
    return menu(pays, not pays, odds=0.3)


def _as_fetched(operand: Operand, packing: Menu, widest: int) -> Operand:
    is_packed = next(iter(packing))
    return replace(operand, width=widest) if is_packed else operand


def menus(contraction: Contraction, device: Device) -> dict[str, Menu]:
    left = _packing_menu(contraction.left, contraction, contraction.columns)
    right = _packing_menu(contraction.right, contraction, contraction.rows)
    as_guessed = replace(
        contraction,
        left=_as_fetched(contraction.left, left, contraction.widest),
        right=_as_fetched(contraction.right, right, contraction.widest),
    )
    return {"tile": tile_menu(as_guessed, device), "pack left": left, "pack right": right}


def _moving_last(dimension: Any) -> Callable[..., list[Any]]:
    return lambda *place: [*place[:dimension], *place[dimension + 1 :], place[dimension]]


def _divides_last_axis(block: Any) -> bool:
    last = block.iter_vars[-1].var
    return contains(block.body.value, tirx.FloorDiv, lambda quotient: last in variables_in(quotient))


class TileScheduler(ABC):
    """The steps that do not depend on the instruction."""

    def __init__(self, schedule: Any, contraction: Contraction, tile: Tile) -> None:
        self.schedule, self.contraction, self.tile = schedule, contraction, tile
        self.block = contraction.block
        self.threads = {"threadIdx.z": tile.row_warps, "threadIdx.y": tile.column_warps, "threadIdx.x": WARP}

    def run(self, packs_left: bool, packs_right: bool) -> Callable[[], None]:
        """Returns its last steps. They must follow all other launches' steps, which TVM refuses after them."""
        left, right = self._pad()
        if self.tile.splits > 1:
            self._split_sum()
        return self._multiply(
            self._fetch(self.contraction.left, left, packs_left),
            self._fetch(self.contraction.right, right, packs_right),
        )

    @abstractmethod
    def _multiply(self, left: Fetch, right: Fetch) -> Callable[[], None]:
        """Schedule all from the fetches on, and return the last steps."""

    def _pipeline(self, steps: Any, order: list[int]) -> None:
        """`order` has a place for each statement of a step. The last of those is the product."""
        stages = [0] * (len(order) - 1) + [self.tile.stages - 1]
        self.schedule.annotate(steps, "software_pipeline_stage", stages)
        self.schedule.annotate(steps, "software_pipeline_order", order)
        self.schedule.annotate(steps, ASYNC_STAGES, [0])
        self.schedule.annotate(steps, ASYNC_COPY, 1)

    def _unroll(self, *loops: Any) -> None:
        """Fragments stay in registers only if their indices are constants. The outermost loop comes first."""
        for loop in loops:
            self.schedule.unroll(loop)
        leave_unrolling_to_nvcc(self.schedule, loops[0])

    def _pad(self) -> tuple[Any, Any]:
        """Pad the sizes to whole tiles. Returns the block that pads each operand, or None."""
        schedule, contraction, tile = self.schedule, self.contraction, self.tile
        multiples = [tile.rows, tile.columns, tile.depth * tile.splits]
        sizes = [contraction.rows, contraction.columns, contraction.depth]
        rows, columns, depth = (size % multiple for size, multiple in zip(sizes, multiples, strict=True))
        if rows or columns or depth:
            schedule.pad_einsum(self.block, [1, *multiples] if contraction.batches > 1 else multiples)
        if rows or columns:
            schedule.compute_inline(*schedule.get_consumers(self.block))
        left = schedule.get_consumers(contraction.left.block)[0] if rows or depth else None
        right = schedule.get_consumers(contraction.right.block)[0] if columns or depth else None
        return left, right

    def _split_sum(self) -> None:
        """Each block sums a part of the depth. A second launch adds the parts up, and applies the epilogue."""
        schedule = self.schedule
        splits, _ = schedule.split(schedule.get_loops(self.block)[-1], [self.tile.splits, None])
        total, self.block = self.block, schedule.rfactor(splits, 0)
        schedule_map(schedule, self.contraction.write_back, [total])

    def _read_index(self, producer: Any) -> int:
        buffer = self.schedule.get(producer).writes[0].source
        return [each.source.same_as(buffer) for each in self.schedule.get(self.block).reads].index(True)

    def _fetch(self, operand: Operand, padding: Any, packs: bool) -> Fetch:
        schedule, copy = self.schedule, operand.block
        channels_last = schedule.cache_read(copy, 0, "global") if packs and operand.is_windowed else None
        if operand.producer is not None:
            schedule.compute_inline(operand.producer)
        if channels_last is not None:
            schedule.transform_layout(channels_last, ("write", 0), _moving_last(operand.channels))
            schedule_map(schedule, channels_last)
        if padding is not None:
            schedule.compute_inline(copy)
            copy = padding
        if packs and not operand.is_windowed:
            fetch = schedule.cache_read(self.block, self._read_index(copy), SHARED)
            schedule_map(schedule, copy)
            return Fetch(fetch, self.contraction.widest)
        schedule.set_scope(copy, 0, SHARED)
        return Fetch(copy, self.contraction.widest if packs else operand.width)

    def _block_loops(self) -> tuple[Any, Any, Any]:
        """Deal out the tiles to blocks. Returns the loops over a tile's rows and columns, and over its depth."""
        schedule, tile = self.schedule, self.tile
        loops = schedule.get_loops(self.block)
        batch = loops[:1] if self.contraction.batches > 1 else []
        rows, columns, *split, depth = loops[len(batch) :]
        row_tiles = ceil_div(self.contraction.rows, tile.rows)
        is_wide = self.contraction.columns > _BAND * tile.columns
        band = max(each for each in divisors(row_tiles) if each <= _BAND) if is_wide else 1
        bands, in_band, rows = schedule.split(rows, [None, band, tile.rows])
        across, columns = schedule.split(columns, [None, tile.columns])
        blocks = [*batch, *split, bands, across, in_band]
        schedule.reorder(*blocks, rows, columns, depth)
        schedule.bind(schedule.fuse(*blocks), "blockIdx.x")
        return rows, columns, depth

    def _in_fragments(self, block: Any) -> Any:
        """Cut a copy's last two loops into fragments. Returns the first loop inside one."""
        schedule = self.schedule
        *_, rows, columns = schedule.get_loops(block)
        i, j = (schedule.split(each, [None, FRAGMENT]) for each in (rows, columns))
        schedule.reorder(i[0], j[0], i[1], j[1])
        self._unroll(i[0], j[0])
        return i[1]

    def _copy_out(self, copy: Any) -> None:
        """Each warp takes its sums from shared memory through the epilogue."""
        schedule = self.schedule
        loops, width = schedule.get_loops(copy)[-2:], _SUMS_WIDTH
        if self.tile.splits == 1:
            schedule.reverse_compute_inline(self.contraction.write_back)
            width = self.contraction.write_width
            if not self.contraction.writes_rows:
                loops.reverse()
                schedule.reorder(*loops)
        spread(schedule, loops, {"threadIdx.x": WARP}, width)

    def _place_fetch(self, fetch: Any, width: int, steps: Any) -> None:
        schedule = self.schedule
        # In a pipeline, TVM may not see that a vector's lanes share their quotients, and then fetches lane by lane.
        # It does if they have an axis of their own, and the block is simplified before it is lowered.
        has_lanes = width > 1 and self.tile.stages > 1 and _divides_last_axis(schedule.get(fetch))
        if has_lanes:
            map_axes(schedule, fetch, lambda *place: [*place[:-1], place[-1] // width, place[-1] % width])
        schedule.compute_at(fetch, steps, preserve_unit_loops=has_lanes)
        *_, rows, vectors = schedule.get_loops(fetch)
        if has_lanes:
            *_, rows, vectors, lanes = schedule.get_loops(fetch)
        elif width > 1:
            vectors, lanes = schedule.split(vectors, [None, width])
        if width > 1:
            schedule.vectorize(lanes)
        loops, count = [rows, vectors], int(schedule.get(vectors).extent)
        if width == self.contraction.widest and count < 8 and not self.tile.is_swizzled:
            # Eight threads store at once. Rows that are this far apart cover all banks between them.
            outer, far, near = schedule.split(rows, [None, 8 // count, count])
            schedule.reorder(near, far)
            loops = [outer, near, far, vectors]
        turns = spread(schedule, loops, self.threads)
        # A marked loop of one turn outlives simplifying, and then fails TVM's search for copies to do by DMA.
        if width > 1 and int(schedule.get(turns).extent) > 1:
            self._unroll(turns)
