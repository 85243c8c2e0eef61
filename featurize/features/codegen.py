"""The instructions that LLVM is expected to make of the body: how wide, how many, and what it hoists.

`body.py` defines the body and the hot loop.
"""

import numpy as np

from featurize.features.buffers import in_slots
from featurize.features.inner_nest import vector_registers
from featurize.features.passes import distinct_operands
from featurize.tables import Accesses, Column, Grid, Stores, first

_USABLE_REGISTERS = 0.75  # The share that can keep values for another use. The rest hold passing operands.
_LOOK_AHEAD = 128  # Statements.


@Stores.feature("elements")
def simd_width(s: Stores) -> Column:
    """Results that one instruction is expected to compute, by TVM's vectors or by the compiler's own."""
    return s.simd_length / s.simd_pieces


@Stores.feature("share")
def simd_fill(s: Stores) -> Column:
    """The `simd_width` as a share of the target's lanes."""
    return s.simd_width / s.machine_lanes


@Accesses.feature("elements")
def simd_stride(a: Accesses) -> Column:
    """How far the address moves from one lane of a vector to the next: 0 is a broadcast, above 1 a gather."""
    return a.at(a.level_stride, a.of(a.stores.simd_level))


@Accesses.derived
def is_in_lanes(a: Accesses) -> Column:
    """Whether the lanes of a vector take different elements."""
    is_wide = (a.of(a.stores.lanes) > 1) & (a.level_elements[0] > 1)
    return a.at(a.level_moves, a.of(a.stores.simd_level)) | is_wide


@Accesses.derived
def is_gathered(a: Accesses) -> Column:
    """A first step of 0 or 1 may still be part of an uneven walk, as in `A[i // 2]`."""
    level, extent = a.of(a.stores.simd_level), a.of(a.stores.at(a.stores.loop_extent, a.stores.simd_level))
    uneven = (a.simd_stride == 0) | (a.at(a.level_run, level + 1) < extent)
    return (a.simd_stride > 1) | (a.at(a.level_moves, level) & uneven)


@Stores.feature("count")
def gathers(s: Stores) -> Column:
    """Buffers whose lanes do not lie side by side, and have to be moved one by one."""
    return s.total(s.accesses.is_gathered)


@Stores.derived
def hot_loop_is_simd(s: Stores) -> Column:
    return s.simd_level == s.body_level


@Accesses.derived
def simd_operands(a: Accesses) -> Grid:
    return distinct_operands(a, a.stores.simd_level)


@Accesses.derived
def operands_per_element(a: Accesses) -> Column:
    """Operands that come from the buffer for each result. What a loop leaves unchanged is hoisted from it."""
    s = a.stores
    level = a.of(s.body_level + s.hot_loop_is_simd)
    end = np.maximum(first(a.level_moves & (s.levels >= a.hot_level)), level)
    return a.at(a.simd_operands, level) / (a.at(a.inside, end) * a.of(s.lanes))


@Accesses.derived
def moves_per_operand(a: Accesses) -> Column:
    """What does not fill a register is moved in pieces."""
    s = a.stores
    pieces = np.where(s.vector_length > 1, vector_registers(s.simd_length, s.machine_lanes), s.simd_pieces)
    return np.where(a.is_gathered, a.of(s.simd_length), np.where(a.is_in_lanes, a.of(pieces), 1.0))


@Accesses.derived
def kept_registers(a: Accesses) -> Grid:
    """Registers whose operands each loop, up to the hot one, uses again in its next iteration."""
    s = a.stores
    looping = (s.levels <= s.body_level) & (s.loop_extent > 1)
    looping &= (s.levels != s.simd_level) | s.hot_loop_is_simd
    each = np.where(a.is_in_lanes & ~a.of(s.hot_loop_is_simd), a.of(s.simd_pieces), 1.0)
    return a.simd_operands * each * (a.of(looping) & ~a.level_moves)


@Stores.derived
def kept_registers_in_all(s: Stores) -> Grid:
    return s.total(s.accesses.kept_registers)


@Stores.feature("ratio")
def accumulator_fill(s: Stores) -> Column:
    """The registers for results that wait for their next update, as a multiple of those that the target has."""
    return s.accesses.kept_registers[:, s.write].max(axis=0) / s.machine.vector_registers


@Stores.feature("ratio")
def register_pressure(s: Stores) -> Column:
    """The registers for all that waits for another use, as a multiple of those that the target has."""
    return s.kept_registers_in_all.max(axis=0) / s.machine.vector_registers


@Stores.derived
def spilled_share(s: Stores) -> Grid:
    """For each loop, the share of what it would keep for which there is no register."""
    room = _USABLE_REGISTERS * s.machine.vector_registers
    return 1 - room / np.maximum(s.kept_registers_in_all, room)


@Stores.derived
def spill_rate(s: Stores) -> Grid:
    """The moves, for each result, that one register costs which each loop would keep."""
    together = np.where(s.hot_loop_is_simd, s.simd_width, s.simd_length)
    results = s.inside * np.where(s.levels <= s.simd_level, together, s.lanes)
    return s.spilled_share * (1 - 1 / s.loop_extent) / results


@Stores.feature("instructions")
def reloads_per_element(s: Stores) -> Column:
    """Estimated loads of spilled registers for each result."""
    return (s.spill_rate * s.kept_registers_in_all).sum(axis=0)


@Stores.feature("instructions")
def spills_per_element(s: Stores) -> Column:
    """Estimated stores of results for which there is no register, for each result."""
    return (s.spill_rate * s.accesses.kept_registers[:, s.write]).sum(axis=0)


@Stores.feature("instructions")
def operand_spills_per_element(s: Stores) -> Column:
    """Estimated stores of loaded operands for which there is no register, for each result."""
    a = s.accesses
    share = (a.of(s.spilled_share) * (a.kept_registers > 0)).max(axis=0)
    return s.total(
        share * (a.writes == 0) * a.operands_per_element * np.where(a.is_in_lanes, a.of(s.simd_pieces), 1.0)
    )


@Stores.feature("instructions")
def masked_stores_per_element(s: Stores) -> Column:
    """Stores of some lanes only, for each result. They end a short loop that LLVM has vectorized."""
    return s.simd_is_masked * s.stores_per_element


@Stores.feature("elements")
def hoisted_odd_per_element(s: Stores) -> Column:
    """Lanes of odd vectors that are hoisted from the hot loop, and may be put together again for each result."""
    a = s.accesses
    hoisted = a.is_invariant * a.is_in_lanes * (a.writes == 0) * a.at(a.simd_operands, a.hot_level)
    return s.odd_vector * s.total(hoisted) * s.vector_length / s.body_elements


@Accesses.derived
def moves_per_element(a: Accesses) -> Column:
    return a.operands_per_element * a.moves_per_operand


@Stores.feature("instructions")
def loads_per_element(s: Stores) -> Column:
    """Estimated load instructions for each result, once the body shares and hoists what it can."""
    return s.total(s.accesses.moves_per_element * (s.accesses.reads > 0))


@Stores.feature("instructions")
def stores_per_element(s: Stores) -> Column:
    """Estimated store instructions for each result."""
    return s.accesses.moves_per_element[s.write]


@Stores.feature("instructions")
def shuffles_per_element(s: Stores) -> Column:
    """Instructions that join a register's pieces or take it apart, for each result. Gathers are not counted."""
    a = s.accesses
    pieces = np.maximum(a.moves_per_operand - a.of(s.simd_pieces), 0.0) * ~a.is_gathered
    return s.total(a.operands_per_element * pieces * a.directions)


@Stores.feature("elements")
def gathered_per_element(s: Stores) -> Column:
    """Elements that are put into vectors one by one, or taken out so, for each result."""
    a = s.accesses
    return s.total(a.moves_per_element * a.is_gathered * a.directions)


@Stores.feature("instructions")
def unaligned_per_element(s: Stores) -> Column:
    """Moves of vectors that may straddle two cache lines, for each result."""
    a = s.accesses
    steps = a.level_stride.astype(np.int64) % a.of(s.machine_lanes).astype(np.int64)
    unaligned = ((steps > 0) & (s.levels != a.of(s.simd_level))).any(axis=0) & a.is_in_lanes & ~a.is_gathered
    return s.total(a.moves_per_element * unaligned * a.directions)


@Stores.feature("flag")
def odd_vector(s: Stores) -> Column:
    """Whether the vector is longer than a register and no power of two. LLVM cannot keep such a one whole."""
    return (s.vector_roundness < 1) & (s.vector_length > s.machine_lanes)


@Stores.feature("elements")
def rebuilt_per_element(s: Stores) -> Column:
    """Lanes that are put together again for each result, because the hot loop carries an odd vector."""
    return s.odd_vector * s.accesses.is_invariant[s.write] / s.body_reduction


@Stores.feature("operations")
def divisions_per_element(s: Stores) -> Column:
    """Divisions that the addresses take for each result, once they are hoisted and folded as far as they go."""
    divisions = s.loop_shared_divisions + s.loop_own_divisions * (s.levels >= s.early_level)
    return (divisions / s.inside).sum(axis=0) / s.lanes


@Stores.feature("count")
def tests_per_element(s: Stores) -> Column:
    """Conditions on loop variables that are tested for each result."""
    tested = s.loop_branches.any(axis=0)
    return tested * (s.guards + s.selects) / s.iterations_between_branches / s.lanes


@Stores.feature("count")
def branches_per_element(s: Stores) -> Column:
    """Branches on loop variables in the code of each result, if the compiler removes none."""
    return s.loop_branches.any(axis=0) * (s.guards + s.selects) / s.vector_length


@Stores.feature("calls")
def calls_per_element(s: Stores) -> Column:
    """Calls into a math library for each result, once they are hoisted as far as they go."""
    return (s.loop_library_calls / s.inside).sum(axis=0)


@Stores.feature("instructions")
def arithmetic_per_element(s: Stores) -> Column:
    """Estimated arithmetic instructions for each result."""
    return s.instructions / s.simd_width


@Stores.derived
def multiply_adds_per_element(s: Stores) -> Column:
    return s.float_mad / s.lanes / s.simd_width


@Stores.derived
def odd_operations_per_element(s: Stores) -> Column:
    return s.odd_vector / s.simd_width


@Stores.feature("count")
def loop_entries_per_element(s: Stores) -> Column:
    """Times that the hot loop is started, for each result."""
    return 1 / (s.body_elements * s.hot_loop_extent)


@Stores.feature("count")
def waits_per_element(s: Stores) -> Column:
    """Waits for the update before it in the same register, for each result."""
    chains = s.body_elements / s.body_reduction * np.where(s.hot_loop_is_simd, s.simd_width, 1.0)
    # Chains that follow each other overlap, as far as the processor looks ahead.
    overlap = 1 + _LOOK_AHEAD * s.simd_width / (chains * s.register_reduction)
    return (s.register_reduction > 1) / (chains * overlap)


@Stores.feature("count")
def memory_waits_per_element(s: Stores) -> Column:
    """Waits for the update before it, where the tile's results pass through memory, for each result."""
    return ((s.body_level < s.tile_level) & (s.tile_level < s.depth)) / s.tile_elements


in_slots("simd_stride")
