"""Threads, warps and on-chip memory. Every feature here is 0 for a store that does not run on a GPU."""

import numpy as np

from featurize.features.devices import gpu_only
from featurize.tables import Accesses, Column, Grid, Loop, Scope, Stores, first, ratio

_MOST_REGISTERS = 255
_AXES = ("x", "y", "z")
_MOST_UNROLLED_LOCAL_WORDS = 320
_MOST_COPIES, _MOST_REDUCING_COPIES = 27, 48  # Of a store, in a loop that nvcc unrolls by itself.


@Stores.feature("flag")
def is_gpu(s: Stores) -> Column:
    """Whether the target is a GPU, or the store is bound to threads."""
    return (s.on_threads > 0) | s.machine.is_gpu


Accesses.formulas["is_gpu"] = lambda a: a.of(a.stores.is_gpu)


@Stores.feature("blocks", each={axis: Loop.BLOCK_X + at for at, axis in enumerate(_AXES)})
@gpu_only
def blocks_X(s: Stores, kind: int) -> Column:
    """The extent of blockIdx.{} around the store."""
    return s.product(s.loop_kind == kind)


@Stores.feature("threads", each={axis: Loop.THREAD_X + at for at, axis in enumerate(_AXES)})
@gpu_only
def threads_X(s: Stores, kind: int) -> Column:
    """The extent of threadIdx.{} around the store."""
    return s.product(s.loop_kind == kind)


@Stores.feature("threads")
@gpu_only
def virtual_threads(s: Stores) -> Column:
    """The extents of the virtual threads around the store, together."""
    return s.product(s.loop_kind == Loop.VIRTUAL)


def kernel_largest(s: Stores, values: Column) -> Column:
    return s.group_largest(s.kernel, values)


def kernel_total(s: Stores, values: Column) -> Column:
    return s.group_total(s.kernel, values)


@Stores.feature("blocks")
@gpu_only
def blocks(s: Stores) -> Column:
    """Thread blocks that the store's kernel launches."""
    return kernel_largest(s, s.blocks_x * s.blocks_y * s.blocks_z)


@Stores.feature("threads")
@gpu_only
def threads(s: Stores) -> Column:
    """Threads in each block of the store's kernel."""
    return kernel_largest(s, s.threads_x) * kernel_largest(s, s.threads_y) * kernel_largest(s, s.threads_z)


@Stores.derived
def warps(s: Stores) -> Column:
    return np.maximum(np.ceil(s.threads / s.machine.warp), 1.0)


@Stores.feature("share")
@gpu_only
def warp_fill(s: Stores) -> Column:
    """The share of the lanes of a block's warps that hold a thread."""
    return s.threads / (s.warps * s.machine.warp)


@Stores.derived
def is_thread(s: Stores) -> Grid:
    return (s.loop_kind >= Loop.THREAD_X) & (s.loop_kind <= Loop.THREAD_Z)


@Stores.feature("count")
@gpu_only
def executions_per_thread(s: Stores) -> Column:
    """Iterations that one thread goes through for the store, guards ignored. Virtual threads share a fetch."""
    idle = (s.loop_kind == Loop.VIRTUAL) & ~s.accesses.level_selects[:, s.write]
    return s.product(((s.loop_kind < Loop.BLOCK_X) | (s.loop_kind == Loop.VIRTUAL)) & ~idle)


@Stores.feature("threads")
@gpu_only
def reducing_threads(s: Stores) -> Column:
    """Threads that share one reduction and have to combine their results; 1 if each reduces alone."""
    return s.product(s.is_thread & s.loop_reduces)


@Stores.feature("flag")
@gpu_only
def cooperative_fetch(s: Stores) -> Column:
    """Whether a block's threads together fill shared memory from global memory."""
    a = s.accesses
    return (a.space[s.write] == Scope.SHARED) & (s.total((a.space == Scope.GLOBAL) * a.reads) > 0)


@Stores.feature("count")
@gpu_only
def barriers(s: Stores) -> Column:
    """Times that a thread waits for its block to fill the written shared buffer, or to combine a reduction."""
    serial = s.loop_kind < Loop.BLOCK_X
    fills = s.product(serial & (s.levels >= s.allocation_level)) * (s.accesses.space[s.write] == Scope.SHARED)
    return np.where(s.reducing_threads > 1, s.product(serial & ~s.loop_reduces), fills)


@Stores.feature("stages")
@gpu_only
def pipeline_stages(s: Stores) -> Column:
    """Iterations that an asynchronous software pipeline around the store has under way at once; 1 if none."""
    return s.loop_stages.max(axis=0)


@Stores.feature("bytes")
@gpu_only
def shared_bytes(s: Stores) -> Column:
    """The most shared memory that a block of the kernel needs at a time, with a reduction's scratch space."""
    a = s.accesses
    sizes = (
        np.ceil(a.storage_bytes / 16) * 16 * (a.space == Scope.SHARED)
    )  # TVM aligns the buffers that it merges.
    scratch = (s.reducing_threads > s.machine.warp) * (s.warps + 1) * a.element_bytes[s.write]
    return kernel_largest(s, s.live_buffers(s.kernel, sizes)) + kernel_total(s, scratch)


@Accesses.derived
def virtual_copies(a: Accesses) -> Column:
    """The virtual threads that use elements of their own."""
    virtual = a.of(a.stores.loop_kind == Loop.VIRTUAL) & a.level_selects
    return np.where(virtual, a.of(a.stores.loop_extent), 1.0).prod(axis=0)


@Stores.feature("bytes")
@gpu_only
def local_bytes(s: Stores) -> Column:
    """Local buffers and its share of fragments that each thread of the kernel holds, for all virtual threads."""
    a = s.accesses
    share = (a.space == Scope.LOCAL) + (a.space == Scope.FRAGMENT) / s.machine.warp
    return s.distinct_buffers(s.kernel, a.storage_bytes * a.virtual_copies * share)


@Stores.feature("iterations")
@gpu_only
def rolled_local_iterations(s: Stores) -> Column:
    """The most iterations of loops that index a local buffer of the kernel and that TVM leaves rolled.

    Unless the compiler unrolls them, the buffer cannot live in registers.
    """
    a = s.accesses
    rolled = a.of((s.loop_kind < Loop.BLOCK_X) & ~s.is_flat) & a.level_moves
    iterations = np.where(rolled, a.of(s.loop_extent), 1.0).prod(axis=0)
    return kernel_largest(s, s.largest(iterations * (a.space >= Scope.LOCAL)))


@Stores.feature("flag")
@gpu_only
def locals_in_memory(s: Stores) -> Column:
    """Whether the kernel's local buffers are expected to stay in memory: they are large, and in rolled loops."""
    return (s.rolled_local_iterations > 1) & (s.local_bytes / 4 > _MOST_UNROLLED_LOCAL_WORDS)


@Stores.derived
def gpu_body_level(s: Stores) -> Column:
    """The innermost loop that nvcc is expected to leave rolled."""
    limit = np.where(s.loop_reduces, _MOST_REDUCING_COPIES, _MOST_COPIES)
    copies = s.inside * s.loop_extent * s.lanes / s.vector_length
    return np.minimum(first(~(s.is_flat | (copies <= limit) & (s.loop_kind == Loop.SERIAL))), s.depth)


@Accesses.derived
def operand_level(a: Accesses) -> Column:
    """The loops within which a thread loads an element only once."""
    s = a.stores
    own = np.minimum(first(s.loop_kind >= Loop.BLOCK_X), s.depth)
    return a.of(
        np.minimum(np.maximum(s.gpu_body_level, np.where(s.tile_level < s.depth, s.tile_level, 0)), own)
    )


@Accesses.derived
def operands(a: Accesses) -> Column:
    """Elements that a thread loads for the unrolled body, for all its virtual threads."""
    return a.at(a.level_elements, a.operand_level) * a.virtual_copies * (a.space <= Scope.SHARED)


@Stores.derived
def wanted_registers(s: Stores) -> Column:
    """The constants are fitted to what ptxas reported for the H200 corpus."""
    a = s.accesses
    operands = kernel_largest(s, s.total(a.operands * (a.reads > 0)) * ~(s.tensorized > 0))
    fetches = kernel_total(s, s.cooperative_fetch * s.executions_per_thread / np.maximum(s.barriers, 1))
    held = 0.7 * s.local_bytes / 4 * (s.locals_in_memory == 0)
    passing = 2.4 * np.log2(1 + operands) + 5 * np.log2(1 + fetches)
    looping = 2.1 * np.log2(1 + kernel_total(s, s.executions_per_thread))
    return np.maximum(7 + held + passing + looping - 22 * kernel_largest(s, s.tensorized), 16.0)


@Stores.derived
def register_limit(s: Stores) -> Column:
    """TVM tells the compiler the block's size, so it keeps to what lets one block run."""
    most = s.machine.gpu.registers_per_multiprocessor / (np.ceil(s.warps / 4) * 4 * s.machine.warp)
    return np.minimum(np.maximum(np.floor(most / 8) * 8, 8), _MOST_REGISTERS)


@Stores.feature("registers")
@gpu_only
def registers(s: Stores) -> Column:
    """Estimated registers for each thread of the kernel."""
    return np.minimum(s.wanted_registers, s.register_limit)


@Stores.feature("ratio")
@gpu_only
def register_demand(s: Stores) -> Column:
    """The registers that a thread would like, as a multiple of what it can have. Above 1 it spills."""
    return s.wanted_registers / s.register_limit


@Stores.feature("blocks")
@gpu_only
def resident_blocks(s: Stores) -> Column:
    """Blocks that fit on one multiprocessor at a time, by threads, registers and shared memory."""
    gpu, lanes = s.machine.gpu, s.warps * s.machine.warp
    by_threads = np.minimum(gpu.threads_per_multiprocessor / lanes, gpu.blocks_per_multiprocessor)
    by_registers = gpu.registers_per_multiprocessor / (lanes * np.maximum(np.ceil(s.registers / 8) * 8, 8))
    by_memory = gpu.shared_kib_per_multiprocessor * 1024 / np.maximum(s.shared_bytes, 1)
    return np.maximum(np.floor(np.minimum(np.minimum(by_threads, by_registers), by_memory)), 1)


@Stores.feature("blocks")
@gpu_only
def launchable_blocks(s: Stores) -> Column:
    """The `resident_blocks` once the shared memory that CUDA reserves for each block is counted too."""
    gpu = s.machine.gpu
    each = np.maximum(s.shared_bytes + gpu.reserved_kib_per_block * 1024, 1)
    return np.clip(np.floor(gpu.shared_kib_per_multiprocessor * 1024 / each), 1, s.resident_blocks)


@Stores.feature("share")
@gpu_only
def occupancy(s: Stores) -> Column:
    """The share of a multiprocessor's warps that the resident blocks can fill."""
    return np.minimum(
        s.resident_blocks * s.warps * s.machine.warp / s.machine.gpu.threads_per_multiprocessor, 1
    )


@Stores.feature("blocks")
@gpu_only
def blocks_per_multiprocessor(s: Stores) -> Column:
    """The kernel's blocks, for each multiprocessor of the device."""
    return s.blocks / s.machine.gpu.multiprocessors


@Stores.feature("warps")
@gpu_only
def active_warps(s: Stores) -> Column:
    """Warps that the busiest multiprocessor has at a time."""
    return np.minimum(np.ceil(s.blocks_per_multiprocessor), s.resident_blocks) * s.warps


@Stores.feature("waves")
@gpu_only
def waves(s: Stores) -> Column:
    """The kernel's blocks, as a multiple of those that the whole device runs at a time."""
    return ratio(s.blocks_per_multiprocessor, s.resident_blocks)


@Stores.feature("share")
@gpu_only
def multiprocessor_balance(s: Stores) -> Column:
    """The blocks of the average multiprocessor, as a share of those of the busiest."""
    return ratio(s.blocks_per_multiprocessor, np.ceil(s.blocks_per_multiprocessor))
