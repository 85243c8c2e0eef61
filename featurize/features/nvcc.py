"""What nvcc is expected to make of a kernel: the loops that stay, the registers, and so the blocks that run at once.

These are the steps behind `card_ns`. Their limits were chosen by how well that column then fits the H200 corpus.
"""

from typing import NamedTuple

import numpy as np

from featurize.features.gpu import kernel_largest
from featurize.tables import Column, Grid, Loop, Scope, Stores, first

SCHEDULERS = 4  # Of a multiprocessor. Each has a quarter of its registers, and a tensor core.
# The most instructions that a loop is unrolled to. It goes furthest to keep a local buffer in registers.
_UNROLLED_OVER_LOCALS, _UNROLLED_FETCH, _UNROLLED_SUM, _UNROLLED_OTHER = 330, 200, 200, 30
_UNROLLED_IN_PART, _MOST_PARTS = 50, 4
_LEVELS = 8  # Loops further out than so many always stay.
_SPILLS_FROM = 1.1  # The `needed_registers` over the limit, given that estimate's error.


class Unrolling(NamedTuple):
    rolled_level: Column  # The innermost loop that stays a loop; the store's depth if none does.
    indexing_level: Column  # The innermost of those that also indexes a local buffer.
    body_instructions: Column  # Inside the first of these.


@Stores.derived
def is_tensor(s: Stores) -> Column:
    return s.tensorized > 0


@Stores.derived
def has_tensors(s: Stores) -> Column:
    """Whether the store's kernel uses tensor cores."""
    return kernel_largest(s, s.tensorized) > 0


@Stores.derived
def is_sum(s: Stores) -> Column:
    return s.reduction_iterations > 1


@Stores.derived
def is_fetch(s: Stores) -> Column:
    return (s.cooperative_fetch > 0) & ~s.is_sum


@Stores.derived
def is_pipelined_fetch(s: Stores) -> Column:
    """Whether it is one of tircost's own rules. Stock's pipelines are built with plain copies."""
    is_marked = (s.loop_copies_async > 0).any(axis=0)
    return s.is_fetch & (is_marked | (s.has_tensors | (s.is_call > 0)) & (s.pipeline_stages > 1))


@Stores.derived
def joined_lanes(s: Stores) -> Column:
    """The lanes that stay one vector although a padding tests them, since that rule has proved them alike."""
    return np.where(s.is_pipelined_fetch, s.vectorized_iterations * s.lanes / s.vector_length, 1.0)


@Stores.derived
def is_own_loop(s: Stores) -> Grid:
    """Whether each thread goes through all of a loop."""
    return s.loop_kind < Loop.BLOCK_X


@Stores.derived
def thread_level(s: Stores) -> Column:
    return np.minimum(first(~s.is_own_loop), s.depth)


@Stores.derived
def own_sum_steps(s: Stores) -> Column:
    return s.product(s.is_own_loop & s.loop_reduces)


@Stores.derived
def steps(s: Stores) -> Column:
    """Times that a thread runs the store. An init stands inside its reduction's loops, but runs once."""
    return s.thread_steps / np.where(s.is_init > 0, s.own_sum_steps, 1.0)


@Stores.derived
def unrolling(s: Stores) -> Unrolling:
    """From the innermost loop outwards, each is unrolled if the code then stays small enough."""
    a = s.accesses
    indexes_locals = s.total(a.level_moves * (a.space >= Scope.LOCAL)) > 0
    limits = np.where(s.loop_reduces, _UNROLLED_SUM, _UNROLLED_OTHER)
    limits = np.where(s.is_fetch, _UNROLLED_FETCH, np.where(indexes_locals, _UNROLLED_OVER_LOCALS, limits))
    size = s.virtual_threads * np.where(s.is_tensor, 2.0, np.maximum(s.kept_instructions, 1.0))
    size = np.where(s.is_fetch, 4 + s.index_divmod + 4 * s.selects / s.lanes, size)
    rolled_level, indexing_level, body = s.depth, s.depth, size
    for level in range(_LEVELS):
        grown = np.where(s.at(s.is_vector, level), size, size * s.at(s.loop_extent, level))
        is_own = s.at(s.is_own_loop, level) & (level < s.depth)
        stays = is_own & ~s.at(s.is_flat, level) & (grown > s.at(limits, level))
        body = np.where(rolled_level < s.depth, body, size)
        rolled_level = np.minimum(rolled_level, np.where(stays, level, s.depth))
        is_indexing = stays & s.at(indexes_locals, level)
        indexing_level = np.minimum(indexing_level, np.where(is_indexing, level, s.depth))
        size = np.where(is_own & ~stays, grown, size)
    return Unrolling(rolled_level, indexing_level, body)


@Stores.derived
def body_copies(s: Stores) -> Column:
    return s.product(s.is_own_loop & (s.levels < s.unrolling.rolled_level))


@Stores.derived
def body_runs(s: Stores) -> Column:
    return s.steps / s.virtual_threads / s.body_copies


@Stores.derived
def rolled_extent(s: Stores) -> Column:
    return s.at(s.loop_extent, s.unrolling.rolled_level)


@Stores.derived
def partial_copies(s: Stores) -> Column:
    """A small loop that stays is still unrolled two or four times."""
    fitting = np.maximum(_UNROLLED_IN_PART / np.maximum(s.unrolling.body_instructions, 1), 1)
    return np.minimum(np.exp2(np.floor(np.log2(fitting))), _MOST_PARTS)


@Stores.derived
def indexes_memory(s: Stores) -> Column:
    """Registers have no addresses, so a local buffer that a rolled loop indexes lies in memory."""
    return (s.unrolling.indexing_level < s.depth) & ~s.is_tensor


@Stores.derived
def sums_in_memory(s: Stores) -> Column:
    return (kernel_largest(s, s.indexes_memory * s.is_sum) > 0) & ~s.has_tensors


@Stores.derived
def tensor_products(s: Stores) -> Column:
    """The multiply-adds of one warp on its tensor core."""
    return s.is_tensor * s.steps * (s.float_mad + s.int_mad)


@Stores.derived
def needed_registers(s: Stores) -> Column:
    """A sum holds its registers throughout. The fragments of operands come and go."""
    words = s.local_bytes / 4
    passing = s.wanted_registers - 0.7 * words * (s.locals_in_memory == 0)
    fragment_words = s.accesses.storage_bytes[s.write] / 4 / s.machine.warp
    sums = kernel_largest(s, (s.tensor_products > 0) * fragment_words)
    return np.where(
        s.has_tensors, 40 + sums + 0.3 * (words - sums), passing + 0.9 * words * ~s.sums_in_memory
    )


@Stores.derived
def excess_registers(s: Stores) -> Column:
    return np.maximum(1 - _SPILLS_FROM * s.register_limit / np.maximum(s.needed_registers, 1), 0)


@Stores.derived
def busiest_blocks(s: Stores) -> Column:
    """The blocks of the multiprocessor that gets most."""
    return np.maximum(np.ceil(s.blocks_per_multiprocessor), 1)


@Stores.derived
def running_blocks(s: Stores) -> Column:
    """Those of them that run at a time."""
    gpu, warp = s.machine.gpu, s.machine.warp
    registers = np.ceil(np.minimum(np.maximum(s.needed_registers, 24), s.register_limit) / 8) * 8
    by_registers = SCHEDULERS * np.floor(gpu.registers_per_multiprocessor / SCHEDULERS / warp / registers)
    by_warps = np.minimum(gpu.threads_per_multiprocessor / warp, by_registers) / s.warps
    each_kib = np.maximum(s.shared_bytes / 1024 + gpu.reserved_kib_per_block, 0.125)
    by_memory = np.minimum(gpu.shared_kib_per_multiprocessor / each_kib, gpu.blocks_per_multiprocessor)
    return np.minimum(np.maximum(np.floor(np.minimum(by_warps, by_memory)), 1), s.busiest_blocks)


@Stores.derived
def whole_waves(s: Stores) -> Column:
    return np.ceil(s.busiest_blocks / s.running_blocks)
