"""The machine code's innermost loop.

The *body* is the straight-line code that is left of the innermost loops once they are vectorized and unrolled,
and the *hot loop* is the one around the body.
"""

import numpy as np

from featurize.features.buffers import in_slots
from featurize.tables import Accesses, Column, Stores, first, ratio


@Stores.feature("elements")
def body_elements(s: Stores) -> Column:
    """Results computed in the body, with the small loops that the compiler unrolls by itself."""
    return s.at(s.inside, s.body_level) * s.lanes


@Stores.feature("iterations")
def body_reduction(s: Stores) -> Column:
    """Updates of each result within the body."""
    return s.product(s.loop_reduces & (s.levels < s.body_level))


@Stores.feature("iterations")
def hot_loop_extent(s: Stores) -> Column:
    """The extent of the loop around the body."""
    return s.at(s.loop_extent, s.body_level)


@Stores.feature("flag")
def hot_loop_reduces(s: Stores) -> Column:
    """Whether the loop around the body is a reduction, so that results can stay in registers."""
    return s.at(s.loop_reduces, s.body_level)


@Stores.feature("loops")
def own_rolled_loops(s: Stores) -> Column:
    """The loops around the body that hold no other store."""
    return np.maximum(s.own_level - s.body_level, 0)


@Stores.feature("iterations")
def register_reduction(s: Stores) -> Column:
    """Updates that a result can take in a register before it has to be stored."""
    end = first((s.levels >= s.body_level) & ~s.loop_reduces)
    return s.body_reduction * s.at(s.inside, end) / s.at(s.inside, s.body_level)


@Accesses.derived
def hot_level(a: Accesses) -> Column:
    return a.of(a.stores.body_level)


@Accesses.feature("elements")
def body_footprint(a: Accesses) -> Column:
    """Distinct elements that the body touches."""
    return a.at(a.level_elements, a.hot_level)


@Accesses.feature("elements")
def body_run(a: Accesses) -> Column:
    """The longest row of elements without a gap that the body touches."""
    return a.at(a.level_run, a.hot_level)


@Accesses.feature("elements")
def hot_loop_stride(a: Accesses) -> Column:
    """How far the address moves in a step of the loop around the body."""
    return a.at(a.level_stride, a.hot_level)


@Accesses.derived
def is_invariant(a: Accesses) -> Column:
    return ~a.at(a.level_moves, a.hot_level) & (a.of(a.stores.hot_loop_extent) > 1)


@Stores.feature("share")
def hot_loop_contiguity(s: Stores) -> Column:
    """Of the body's elements that the hot loop moves, the share that it moves by one element."""
    a = s.accesses
    return ratio(
        s.total(a.body_footprint * (a.hot_loop_stride == 1)), s.total(a.body_footprint * ~a.is_invariant)
    )


@Stores.feature("iterations")
def row_extent(s: Stores) -> Column:
    """The extent of the innermost loop that writes side by side; 1 if none does."""
    return s.at(s.loop_extent, s.row_level)


@Stores.feature("iterations")
def row_body(s: Stores) -> Column:
    """The iterations inside that loop, which have to be unrolled before the compiler can vectorize it."""
    return s.at(s.inside, s.row_level)


@Stores.feature("loops")
def row_rolled_loops(s: Stores) -> Column:
    """Loops inside that loop which TVM does not unroll."""
    return (~s.is_flat & (s.levels < np.minimum(s.row_level, s.depth))).sum(axis=0)


@Stores.feature("iterations")
def rolled_reduction(s: Stores) -> Column:
    """The extent of the innermost loop that TVM leaves rolled, if that is a reduction, and otherwise 0."""
    return s.at(s.loop_extent * s.loop_reduces, s.flat_level)


@Stores.derived
def beyond_reduction_level(s: Stores) -> Column:
    """The first rolled loop that is spatial, and outside the tile."""
    return first(
        (s.levels >= np.where(s.tile_level < s.depth, s.tile_level, 0)) & ~s.loop_reduces & ~s.is_flat
    )


@Stores.feature("statements")
def reduction_copies(s: Stores) -> Column:
    """Copies of the store if the innermost reduction loops were unrolled too. LLVM does so up to some limit."""
    return s.at(s.inside, s.beyond_reduction_level) * s.lanes / s.vector_length


@Stores.feature("iterations")
def row_beyond_reduction(s: Stores) -> Column:
    """The extent of the loop around those reduction loops if it writes side by side, and otherwise 0."""
    level = s.beyond_reduction_level
    return s.at(s.loop_extent, level) * (s.at(s.accesses.level_stride[:, s.write], level) == 1)


@Stores.feature("ratio")
def reduction_operand_reuse(s: Stores) -> Column:
    """Uses of each operand that is loaded within those reduction loops and the tile."""
    a, level = s.accesses, s.beyond_reduction_level
    loaded = s.total(a.at(a.level_elements, a.of(level)))
    return ratio(s.at(s.inside, level) * s.lanes, loaded)


@Stores.derived
def is_idle(s: Stores) -> Column:
    return s.total(s.accesses.level_selects) == 0


@Stores.feature("iterations")
def idle_iterations(s: Stores) -> Column:
    """The iterations of the loops that no index follows: each repeats the very same work."""
    return s.product(s.is_idle)


@Stores.feature("iterations")
def hoisted_iterations(s: Stores) -> Column:
    """Those of the idle iterations that the compiler can drop, because they hold no loop that stays rolled."""
    end = first((s.levels >= s.body_level) & ~s.is_idle)
    return s.product(s.is_idle & (s.levels < end))


in_slots("body_footprint", "body_run", "hot_loop_stride")
