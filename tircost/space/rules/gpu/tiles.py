"""The tiles of a contraction that fit a card."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from tircost.space.knobs import ceil_div
from tircost.space.rules.gpu.contraction import Contraction
from tircost.space.rules.gpu.device import WARP, Device
from tuning_logs.tensor_cores import mma, wgmma
from tuning_logs.tensor_cores.functions import FRAGMENT

# 16-bit elements left unused after each row in shared memory. The eight rows that a warp reads then share no bank.
ROW_GAP = 8
LANE_ROWS, LANE_COLUMNS = 4, 8  # How a warp lies over its sums, outside the tensor cores.
# A block's rows and columns, and its warps along each.
_WMMA_SHAPES = [
    (128, 256, 2, 4),
    (256, 128, 4, 2),
    (128, 128, 2, 2),
    (128, 128, 2, 4),
    (256, 64, 4, 1),
    (64, 256, 1, 4),
    (128, 64, 2, 2),
    (64, 128, 2, 2),
    (64, 64, 2, 2),
    (128, 32, 4, 1),
    (32, 128, 1, 4),
    (64, 32, 2, 2),
    (32, 64, 2, 2),
    (32, 32, 2, 2),
    (128, 16, 4, 1),
    (16, 128, 1, 4),
    (64, 16, 4, 1),
    (16, 64, 1, 4),
    (32, 16, 2, 1),
    (16, 32, 1, 2),
    (16, 16, 1, 1),
]
_MMA_SHAPES = [
    *(each for each in _WMMA_SHAPES if (each[0] // each[2], each[1] // each[3]) in mma.SHAPES),
    (64, 32, 4, 1),
    (32, 32, 2, 1),
]
_WGMMA_SHAPES = [
    (rows, width, rows // wgmma.ROWS, 1) for rows in (64, 128, 192, 256) for width in wgmma.WIDTHS
]
_FMA_SHAPES = [
    (128, 256, 4, 2),
    (128, 128, 4, 2),
    (128, 64, 4, 1),
    (128, 64, 4, 2),
    (64, 128, 2, 2),
    (64, 128, 4, 2),
    (64, 64, 2, 2),
    (64, 64, 4, 1),
    (64, 64, 4, 2),
    (128, 32, 4, 1),
    (32, 128, 2, 2),
    (64, 32, 4, 1),
    (32, 64, 2, 2),
    (32, 32, 2, 1),
    (32, 32, 4, 1),
    (64, 16, 4, 1),
    (16, 64, 2, 2),
    (32, 16, 4, 1),
    (16, 32, 4, 1),
    (8, 64, 2, 2),
    (8, 32, 2, 1),
    (16, 16, 2, 1),
]
# For each instruction: its shapes, the depths of a step, and the stages of a pipeline.
_SPACES = {
    "fma": (_FMA_SHAPES, (32, 16, 8), (2, 3, 4)),
    "wmma": (_WMMA_SHAPES, (64, 32, 16), (2, 3, 4)),
    "mma": (_MMA_SHAPES, (2 * mma.DEPTH, mma.DEPTH), (2, 3, 4)),
    "wgmma": (_WGMMA_SHAPES, (wgmma.PANEL,), (2, 3, 4, 6)),
}
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32, 64)
_LEAST_SLICE = 256  # Bytes of the depth, for one block of a split sum.
_MOST_REGISTERS = 255


class Tile(NamedTuple):
    rows: int
    columns: int
    row_warps: int
    column_warps: int
    depth: int
    stages: int  # The slices of the operands that are in shared memory at once.
    splits: int  # The blocks that share the sum for one tile.
    instruction: str

    @property
    def warps(self) -> int:
        return self.row_warps * self.column_warps

    @property
    def warp_rows(self) -> int:
        return self.rows // self.row_warps

    @property
    def warp_columns(self) -> int:
        return self.columns // self.column_warps

    @property
    def is_swizzled(self) -> bool:
        """Whether the operands' rows in shared memory are. Otherwise each is followed by a gap."""
        return self.instruction in ("mma", "wgmma")

    @property
    def registers(self) -> int:
        """Of a thread: the sums, the operands that are on their way, and addresses."""
        sums = self.warp_rows * self.warp_columns // WARP
        if self.instruction == "wgmma":
            return sums + 32
        if self.instruction == "fma":
            return sums + 4 * (self.warp_rows // LANE_ROWS + self.warp_columns // LANE_COLUMNS) + 24
        return sums + (self.warp_rows + self.warp_columns) // 2 + 40

    def steps(self, contraction: Contraction) -> int:
        return ceil_div(contraction.depth, self.depth * self.splits)

    def shared_bytes(self, contraction: Contraction) -> int:
        """The sums of tensor cores leave through the memory that the operands had, 16 rows for each warp at a time."""
        gap = 0 if self.is_swizzled else contraction.widest
        left = self.rows * (self.depth + gap)
        right = self.depth * (self.columns + gap * (self.instruction == "wmma"))
        if contraction.right.is_depth_last:
            right = self.columns * (self.depth + gap)
        sums = 0 if self.instruction == "fma" else self.row_warps * FRAGMENT * (self.columns + ROW_GAP)
        return max(contraction.element_bytes * self.stages * (left + right), 4 * sums)


def _sides(options: set[int], size: int) -> set[int]:
    """Those of which it fills half, or else the smallest."""
    return {each for each in options if each < 2 * size} or {min(options)}


def _stages(tile: Tile, options: tuple[int, ...], steps: int, device: Device) -> list[int]:
    if steps == 1 or not device.card.has("cp.async"):
        return [1]
    # A product that is still running needs a stage of its own.
    return [each for each in options if min(steps, 2 + (tile.instruction == "wgmma")) <= each <= steps]


def _tiles(instruction: str, contraction: Contraction, device: Device) -> Iterator[Tile]:
    shapes, depths, stages = _SPACES[instruction]
    rows = _sides({each[0] for each in shapes}, contraction.rows)
    columns = _sides({each[1] for each in shapes}, contraction.columns)
    depth_bytes = contraction.depth * contraction.element_bytes
    splits = [each for each in _SPLITS if each == 1 or each * _LEAST_SLICE <= depth_bytes]
    shapes = [each for each in shapes if each[0] in rows and each[1] in columns] or shapes
    for shape, depth, split in product(shapes, _sides(set(depths), contraction.depth), splits):
        tile = Tile(*shape, depth, 1, split, instruction)
        yield from (
            tile._replace(stages=each) for each in _stages(tile, stages, tile.steps(contraction), device)
        )


def _instructions(contraction: Contraction, device: Device) -> list[str]:
    if contraction.dtype == "float32":
        return ["fma"]
    fills_a_warpgroup = device.has_warpgroups and contraction.rows >= wgmma.GROUP_WARPS * wgmma.ROWS
    has_use_for_mma = device.card.has("cp.async") and not fills_a_warpgroup
    return ["wmma", *["mma"] * has_use_for_mma, *["wgmma"] * device.has_warpgroups]


def _fits(tile: Tile, contraction: Contraction, device: Device) -> bool:
    threads = tile.warps * WARP
    return (
        tile.registers <= min(_MOST_REGISTERS, device.card.registers_per_multiprocessor // threads)
        and threads <= device.most_threads
        and tile.shared_bytes(contraction) <= device.shared_bytes
    )


def fitting_tiles(contraction: Contraction, device: Device) -> list[Tile]:
    """`wmma` gets none that `mma` can do."""
    every = (
        tile for each in _instructions(contraction, device) for tile in _tiles(each, contraction, device)
    )
    tiles = [each for each in every if _fits(each, contraction, device)]
    replaced = {each._replace(instruction="wmma") for each in tiles if each.instruction == "mma"}
    return [each for each in tiles if each not in replaced]
