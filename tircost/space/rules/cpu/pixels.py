"""Loops for a depthwise convolution or a pool that takes all the channels of a few pixels before the next ones.

So its image is read in the order in which it lies, and with no padded copy: each load at an edge tests where it is.
"""

from typing import Any

from featurize.machines import Machine
from tircost.space.knobs import divisors
from tircost.space.plan import Choose
from tircost.space.rules.analysis.stages import Stage, is_argument
from tircost.space.rules.cpu import injective
from tircost.space.rules.cpu.nest import Nest
from tircost.space.rules.cpu.register_tiles import Tile
from tircost.space.rules.cpu.tiled_loops import cut_tile, unroll_tile

_FEWEST_ROWS = 3


def even_tile(stage: Stage, tile: Tile) -> Tile:
    """Its rows divide their axis. Lowering cannot peel a loop on which the tests of a padding depend."""
    if tile.row is None:
        return tile
    rows = max(each for each in divisors(stage.extents[tile.row]) if each <= tile.rows)
    return tile._replace(rows=rows, row=tile.row if rows > 1 else None)


def pays(stage: Stage, tile: Tile, machine: Machine) -> bool:
    """An image that is read a panel of channels at a time comes slowly from beyond the l2 cache."""
    image = max(read.size * read.width for read in stage.reads)
    return 2 * image >= machine.l2_bytes and even_tile(stage, tile).rows >= min(tile.rows, _FEWEST_ROWS)


def only_pads(schedule: Any, block: Any) -> bool:
    """Whether a map reads one argument in order, and tests only where its pixel is."""
    padding = Stage(schedule, block)
    lane = injective.lane_axis(padding)
    if lane is None or len(padding.reads) != 1 or padding.calls != 1 or lane in padding.guarded_axes:
        return False
    (read,) = padding.reads
    return bool(padding.guarded_axes) and read.strides[lane] == 1 and is_argument(schedule, read.buffer)


def arrange(nest: Nest, tile: Tile, choose: Choose) -> Any:
    """Returns the loop under which the sums are written out."""
    axes = [at for at in nest.stage.spatial if at != tile.lane and at in nest.loops]
    panel, pixels, summed, body = cut_tile(nest, tile, axes)
    nest.order([*pixels, panel, *summed, *body])
    unroll_tile(nest, tile, summed, body, choose)
    nest.start = summed[0]
    return panel
