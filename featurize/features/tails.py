"""Ragged tiles. Where a size is no multiple of a loop's extent, the loop's last run is shorter: its *tail*."""

import numpy as np

from featurize.features.devices import cpu_only
from featurize.features.inner_nest import vector_registers
from featurize.tables import Column, Grid, Stores

_CHAINS = 8  # Independent sums that keep a core's multipliers busy.


@Stores.derived
def used_share(s: Stores) -> Grid:
    """Each loop's mean extent, as a share of its full one."""
    return 1 - (1 - s.loop_tail / np.maximum(s.loop_extent, 1.0)) * s.loop_tail_share


@Stores.feature("loops")
@cpu_only
def ragged_loops(s: Stores) -> Column:
    """Loops around the store that have a tail."""
    return (s.loop_tail_share > 0).sum(axis=0)


@Stores.feature("share")
@cpu_only
def vector_tail_share(s: Stores) -> Column:
    """The share of the vector statements that are a tail."""
    return s.at(s.loop_tail_share, s.simd_level)


@Stores.feature("elements")
@cpu_only
def vector_tail(s: Stores) -> Column:
    """The length of those vectors; 0 if there are none."""
    return s.at(s.loop_tail, s.simd_level) * (s.vector_tail_share > 0)


@Stores.feature("share")
@cpu_only
def tail_moves(s: Stores) -> Column:
    """The moves that those vectors take because they fill no register, for each move of a whole one."""
    spare = vector_registers(s.vector_tail, s.machine_lanes) - s.vector_tail / s.machine_lanes
    return s.vector_tail_share * spare / s.simd_pieces


@Stores.feature("share")
@cpu_only
def tile_use(s: Stores) -> Column:
    """The mean size of a tile, as a share of a whole one's."""
    return np.where(s.levels < s.tile_level, s.used_share, 1.0).prod(axis=0)


@Stores.feature("count")
@cpu_only
def smallest_tile(s: Stores) -> Column:
    """The vectors of results in the tile whose loops are all tails."""
    return np.where(s.levels < s.tile_level, s.loop_tail, 1.0).prod(axis=0) / s.simd_width


@Stores.feature("ratio")
@cpu_only
def tail_waits(s: Stores) -> Column:
    """The multiply-adds that short tiles forgo, with too few sums to hide the latency, for each one done."""
    lanes = np.where(s.levels == s.simd_level, s.machine_lanes, 1.0)
    sums = s.tile_elements / s.simd_width
    in_tail = sums * np.ceil(s.loop_tail / lanes) / np.maximum(np.ceil(s.loop_extent / lanes), 1.0)
    idle = (s.levels < s.tile_level) * s.loop_tail_share * np.maximum(_CHAINS - in_tail, 0.0)
    return (s.tile_level < s.depth) * idle.sum(axis=0) / np.maximum(sums * s.tile_use, 1.0)


@Stores.feature("instructions")
@cpu_only
def peeled_code(s: Stores) -> Column:
    """Copies of each of the store's instructions, if every ragged loop doubles the unrolled code."""
    return s.unrolled_statements * s.simd_pieces * np.exp2(s.ragged_loops)
