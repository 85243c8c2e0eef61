"""A store's time on the target's card, worked out from the code that nvcc is expected to make.

A kernel is bound by one of a multiprocessor's units, by the l2 cache, by the device's memory, or by what a warp of
each wave has to wait for. The bounds overlap as a norm does. `benchmarks/prices.py` fits the prices, in cycles.
"""

from collections.abc import Callable

import numpy as np

import featurize.features.gpu_traffic  # noqa: F401  It registers its formulas.
from featurize.cpus import missing_share
from featurize.features.devices import gpu_only
from featurize.features.gpu import kernel_largest, kernel_total
from featurize.features.nvcc import SCHEDULERS
from featurize.features.prices import Prices
from featurize.tables import Column, Scope, Stores, ratio

_FULL_RATE_LANES = 128
# From Hopper on, the peak needs `wgmma` or its heirs. The instructions of one warp reach about this many a cycle.
MOST_WARP_PRODUCTS = 1300
_PRODUCTS_A_WORD = 128  # For each word of a thread's sums, in one call of a tensor intrinsic.
_LOADS_IN_FLIGHT = 16
_MOST_REGISTER_BYTES = 800
_L1_BYTES = 200_000


@Stores.derived
def is_async(s: Stores) -> Column:
    """Whether it is a `cp.async`, which moves four bytes or more."""
    is_wide = s.accesses.request_bytes[s.write] * s.joined_lanes >= 4
    return s.is_pipelined_fetch & is_wide & s.machine.gpu.has("cp.async")


@Stores.derived
def is_rolled_fetch(s: Stores) -> Column:
    """Whether a loop stays between two of its barriers."""
    return s.is_fetch & (s.body_copies * np.maximum(s.barriers, 1) < s.steps)


@Stores.derived
def tensor_cycles(s: Stores) -> Column:
    gpu = s.machine.gpu
    products = s.gpu_peak_tflops * (0.5e6 / gpu.multiprocessors / gpu.peak_mhz)
    most = np.where(s.narrowest_bytes == 1, 2 * MOST_WARP_PRODUCTS, MOST_WARP_PRODUCTS)
    return (
        s.tensor_products
        * SCHEDULERS
        / np.maximum(np.where(s.by_warpgroup > 0, products, np.minimum(products, most)), 1)
    )


@Stores.derived
def lane_cycles(s: Stores) -> Column:
    """As a multiple of those of a float32 instruction on a card with 128 lanes."""
    gpu = s.machine.gpu
    is_double = (s.narrowest_bytes == 8) & (s.float_ops > 0)
    lanes = np.where(is_double, gpu.double_lanes_per_multiprocessor, gpu.float_lanes_per_multiprocessor)
    return _FULL_RATE_LANES / lanes


@Stores.derived
def memory_local_moves(s: Stores) -> Column:
    """The elements of a local buffer that the unrolled loops use are loaded and stored around them."""
    a, level = s.accesses, s.unrolling.indexing_level
    elements = s.largest(a.at(a.level_elements, a.of(level)) * (a.space == Scope.LOCAL))
    return s.indexes_memory * s.steps / s.at(s.inside, level) * elements


@Stores.derived
def missed_rounds(s: Stores) -> Column:
    """Those of the `direct_rounds` in which a thread comes to a new line."""
    a = s.accesses
    lines = a.at(a.level_lines, a.of(s.thread_level)) * (a.space == Scope.GLOBAL) * (a.reads > 0)
    return np.minimum(s.direct_rounds, s.largest(lines))


@Stores.derived
def unpacked_lanes(s: Stores) -> Column:
    """Of a fetch whose vectors have to be loaded lane by lane, each with its own address."""
    a = s.accesses
    is_narrower = s.largest(a.request_bytes * (a.space == Scope.GLOBAL)) < a.request_bytes[s.write]
    return s.is_fetch * s.steps * s.lanes * ((s.vector_length == 3) | is_narrower)


@Stores.derived
def evicted_sectors(s: Stores) -> Column:
    """Those that are asked for without a fetch, by blocks whose data the l1 cache cannot hold."""
    a = s.accesses
    lost = missing_share(a.block_bytes * a.of(s.running_blocks), _L1_BYTES)
    return s.total(a.asked_sectors * lost) * ~s.is_fetch


Stores.formulas.update(
    scalar_steps=lambda s: s.steps / s.joined_lanes * ~s.is_tensor,
    vector_steps=lambda s: s.steps * s.lanes / s.vector_length / s.joined_lanes,
    index_divisions=lambda s: s.thread_divisions / s.joined_lanes,
    has_select=lambda s: (s.selects > 0) & ~s.selects_fold,
    conditions=lambda s: s.guards + s.selects / s.lanes * ~s.selects_fold,
    # A thread waits for what it fetches, since it has to store it. With `cp.async` it goes on.
    awaited_fetch=lambda s: s.is_fetch & ~s.is_async,
    is_swizzled=lambda s: kernel_largest(s, s.multiplies_shared) > 0,
    fetch_runs=lambda s: s.is_rolled_fetch * s.awaited_fetch * s.steps / s.body_copies,
    direct_rounds=lambda s: s.reads_global * ~s.is_fetch * s.body_runs / s.partial_copies,
    asked_sectors=lambda s: s.total(s.accesses.asked_sectors * (s.accesses.reads > 0)),
    read_sectors=lambda s: s.asked_sectors * ~s.is_async,  # Those that go through the l1 cache.
)

# What one warp does.
_COUNTS: dict[str, Callable[[Stores], Column]] = {
    "instructions": lambda s: s.scalar_steps * s.kept_instructions * s.lanes,
    "sum_cycles": lambda s: (
        s.scalar_steps * s.is_sum * np.minimum(s.kept_instructions, 1) * s.lanes * s.lane_cycles
    ),
    "other_cycles": lambda s: (
        s.scalar_steps * np.maximum(s.kept_instructions - s.is_sum, 0) * s.lanes * s.lane_cycles
    ),
    "chained_steps": lambda s: s.scalar_steps * s.is_sum / np.maximum(s.tile_elements * s.virtual_threads, 1),
    "tensor_cycles": lambda s: s.tensor_cycles,
    "calls": lambda s: s.thread_calls,
    "divisions": lambda s: s.index_divisions * ~s.selects_fold,
    "rolled_divisions": lambda s: s.index_divisions * ~s.selects_fold * (s.is_rolled_fetch | ~s.is_fetch),
    "selected_divisions": lambda s: s.index_divisions * s.is_rolled_fetch * s.has_select,
    "loop_steps": lambda s: s.body_runs * ~s.is_fetch,
    "shuffles": lambda s: s.barriers * np.log2(np.maximum(s.reducing_threads, 1)) * (s.is_init == 0),
    "unpacked_lanes": lambda s: s.unpacked_lanes,
    "rolled_unpacked_lanes": lambda s: s.unpacked_lanes * s.is_rolled_fetch,
    # Shared memory.
    "shared_requests": lambda s: s.total(s.accesses.warp_requests * (s.accesses.space == Scope.SHARED)),
    "shared_rounds": lambda s: s.reads_shared * s.body_runs / s.partial_copies,
    "turns": lambda s: s.total(s.accesses.warp_turns),
    "read_turns": lambda s: s.total(s.accesses.warp_turns) * ~s.is_fetch * (s.by_warpgroup == 0),
    # Local memory.
    "local_moves": lambda s: s.memory_local_moves,
    "local_rounds": lambda s: (
        s.indexes_memory * s.steps / s.virtual_threads / s.at(s.inside, s.unrolling.indexing_level)
    ),
    "spills": lambda s: (
        (s.scalar_steps * s.is_sum * ~s.sums_in_memory + s.tensor_products / _PRODUCTS_A_WORD)
        * s.excess_registers
    ),
    "crowded_steps": lambda s: (
        (s.scalar_steps * s.is_sum * ~s.indexes_memory)
        * ((s.rolled_local_iterations > 1) & (s.local_bytes >= _MOST_REGISTER_BYTES))
    ),
    # Global memory.
    "tags": lambda s: s.total(s.accesses.asked_tags * (s.accesses.reads > 0)) * ~s.is_async,
    "certain_sectors": lambda s: s.read_sectors * ~s.has_select,  # A padding leaves some loads out.
    "unguarded_sectors": lambda s: s.read_sectors * s.is_fetch * (s.guards == 0),
    "vector_sectors": lambda s: s.read_sectors * s.awaited_fetch * (s.vector_length > s.lanes),
    "fetched_sectors": lambda s: s.read_sectors * s.is_fetch,
    "async_sectors": lambda s: s.asked_sectors * s.is_async * ~s.is_swizzled,
    "swizzled_sectors": lambda s: s.asked_sectors * s.is_async * s.is_swizzled,
    "tested_copies": lambda s: s.vector_steps * s.is_async * (s.conditions > 0),
    "evicted_sectors": lambda s: s.evicted_sectors * (s.reducing_threads > 1),
    "written_sectors": lambda s: s.accesses.asked_sectors[s.write],
    "part_written_sectors": lambda s: (s.accesses.asked_sectors * (s.accesses.block_run_sectors < 1))[
        s.write
    ],
    "lines": lambda s: s.total(s.accesses.block_bytes) / 64 / s.warps,
    "direct_rounds": lambda s: s.direct_rounds * (s.reducing_threads <= 1),
    "missed_rounds": lambda s: s.missed_rounds,
    "guarded_loads": lambda s: s.vector_steps * s.reads_global * s.is_sum * (s.conditions > 0),
    "far_rounds": lambda s: s.far_share * (s.direct_rounds + s.awaited_fetch * s.barriers + s.fetch_runs),
    # A fetch waits once between two barriers, and again for each batch of loads or each run of a loop.
    "fetch_rounds": lambda s: s.awaited_fetch * s.barriers + s.is_async,
    "selected_rounds": lambda s: s.awaited_fetch * s.barriers * s.has_select,
    "fetch_batches": lambda s: (
        (s.awaited_fetch * ~s.is_rolled_fetch * s.barriers)
        * np.floor(s.vector_steps / np.maximum(s.barriers, 1) / _LOADS_IN_FLIGHT)
    ),
    "fetch_runs": lambda s: s.fetch_runs,
    "odd_fetch_runs": lambda s: s.fetch_runs * (s.rolled_extent % 2 == 1),
    "guarded_fetch_runs": lambda s: s.fetch_runs * (s.guards > 0) * (s.index_divisions > 0),
    # One condition becomes a predicate. Two make a branch, past which no load is moved.
    "branching_loads": lambda s: s.vector_steps * s.awaited_fetch * (s.conditions > 1),
    "nested_selects": lambda s: s.vector_steps * s.awaited_fetch * (s.conditions > 1) * (s.guards == 0),
    "rolled_branching_loads": lambda s: (
        s.vector_steps * s.awaited_fetch * s.is_rolled_fetch * (s.conditions > 1)
    ),
    "pipelined_rounds": lambda s: (
        s.is_async * s.barriers * (1 + s.far_share) / np.maximum(s.pipeline_stages - 1, 1)
    ),
}

# How many warps do it, one after another.
_WARPS: dict[str, Callable[[Stores], Column]] = {
    "scheduler": lambda s: (
        np.ceil(s.running_blocks * s.warps / SCHEDULERS) * s.busiest_blocks / s.running_blocks
    ),
    "busiest": lambda s: s.busiest_blocks * s.warps,
    "average": lambda s: s.blocks_per_multiprocessor * s.warps,
    "wave": lambda s: s.whole_waves,
    "block": lambda s: s.whole_waves * s.warps,  # Its warps wait for each other at a barrier.
}

_LIMITS = {
    "issue": {
        "scheduler.sum_cycles": 1.0,
        "scheduler.other_cycles": 0.11,
        "scheduler.calls": 10.0,
        "scheduler.divisions": 5.1,
        "scheduler.shared_requests": 0.55,
        "scheduler.tested_copies": 38.0,
        "scheduler.shuffles": 4.0,
        "scheduler.rolled_unpacked_lanes": 62.0,
    },
    "tensor": {"scheduler.tensor_cycles": 1.0},
    "l1": {
        "busiest.turns": 0.5,
        "busiest.tags": 0.41,
        "busiest.certain_sectors": 0.53,
        "busiest.unguarded_sectors": 0.41,
        "busiest.unpacked_lanes": 2.6,
        "busiest.local_moves": 5.2,
        "busiest.spills": 4.6,
    },
    "l2": {
        "busiest.fetched_sectors": 0.21,
        "busiest.async_sectors": 1.5,
        "busiest.swizzled_sectors": 0.44,
        "average.lines": 0.48,
        "average.written_sectors": 1.9,
        "average.part_written_sectors": 3.1,
    },
    "memory": {"bandwidth_cycles": 1.1},
    "pipeline": {"wave.pipelined_rounds": 440.0},
    "waits": {
        "wave.instructions": 1.0,
        "wave.chained_steps": 0.32,
        "wave.tensor_cycles": 1.0,
        "wave.rolled_divisions": 3.0,
        "wave.selected_divisions": 27.0,
        "wave.tested_copies": 13.0,
        "wave.loop_steps": 3.2,
        "wave.shuffles": 40.0,
        "wave.shared_rounds": 6.8,
        "wave.read_turns": 0.48,
        "block.read_turns": 0.69,
        "wave.local_moves": 8.0,
        "wave.local_rounds": 42.0,
        "wave.spills": 15.0,
        "wave.crowded_steps": 1.9,
        "wave.tags": 2.3,
        "wave.evicted_sectors": 3.7,
        "block.written_sectors": 1.4,
        "wave.vector_sectors": 0.77,
        "wave.direct_rounds": 59.0,
        "wave.missed_rounds": 12.0,
        "wave.guarded_loads": 33.0,
        "wave.far_rounds": 26.0,
        "wave.fetch_rounds": 200.0,
        "block.selected_rounds": 36.0,
        "wave.fetch_batches": 230.0,
        "wave.fetch_runs": 24.0,
        "wave.odd_fetch_runs": 45.0,
        "wave.guarded_fetch_runs": 170.0,
        "wave.nested_selects": 130.0,
        "wave.branching_loads": 21.0,
        "wave.rolled_branching_loads": 37.0,
    },
}
_STALLS = {"launch_cycles": 1.0, "block_launches": 110.0}

_CAUSES = {
    "arithmetic": "sum_cycles other_cycles tensor_cycles calls",
    "latency": "instructions chained_steps shuffles",
    "control": "divisions rolled_divisions selected_divisions loop_steps unpacked_lanes rolled_unpacked_lanes "
    "tested_copies",
    "l1": "shared_requests shared_rounds turns read_turns tags certain_sectors unguarded_sectors",
    "spills": "local_moves local_rounds spills crowded_steps",
    "memory": "bandwidth_cycles far_rounds",
    "launch": "launch_cycles block_launches",
}
# What the busiest multiprocessor does of these more than the average one is put down to the idle ones.
_OF_A_MULTIPROCESSOR = ("arithmetic", "latency", "control", "l1", "spills")
CARD_CAUSES = [*_CAUSES, "l2", "idle"]


def _define(name: str) -> None:
    warps, _, count = name.partition(".")
    Stores.formulas[name] = lambda s: _WARPS[warps](s) * _COUNTS[count](s)


def _cause(name: str) -> str:
    """All the other counts are of global memory."""
    return next((cause for cause, names in _CAUSES.items() if name.split(".")[-1] in names.split()), "l2")


_PRICED = [name for table in (*_LIMITS.values(), _STALLS) for name in table]
for _name in _PRICED:
    if "." in _name:
        _define(_name)

PRICES = Prices(
    limits=_LIMITS,
    stalls=_STALLS,
    causes={cause: tuple(name for name in _PRICED if _cause(name) == cause) for cause in CARD_CAUSES},
    squarings=1,
    together=kernel_total,
)

Stores.formulas.update(
    card_ns_per_cycle=lambda s: s.full(1000 / s.machine.gpu.peak_mhz),
    bandwidth_cycles=lambda s: s.memory_bytes / s.machine.gpu.bandwidth / s.card_ns_per_cycle,
    launch_cycles=lambda s: s.kernel_launches * s.machine.gpu.launch_ns / s.card_ns_per_cycle,
)


@Stores.derived
def card_cause_ns(s: Stores) -> dict[str, Column]:
    times = {cause: cycles * s.card_ns_per_cycle for cause, cycles in PRICES.by_cause(s).items()}
    times["idle"] = sum(times[cause] for cause in _OF_A_MULTIPROCESSOR) * (1 - s.multiprocessor_balance)
    return times | {cause: times[cause] * s.multiprocessor_balance for cause in _OF_A_MULTIPROCESSOR}


@Stores.feature("nanoseconds")
def card_ns(s: Stores) -> Column:
    """The time that the store adds to the program's on the target's card. On a CPU it is `estimated_ns`."""
    return np.where(s.is_gpu, sum(s.card_cause_ns.values()), s.estimated_ns) if s.any_gpu else s.estimated_ns


@Stores.feature("number")
@gpu_only
def card_capability(s: Stores) -> Column:
    """The card's compute capability, such as 86; 0 for a GPU that is not NVIDIA's."""
    return s.full(s.machine.gpu.capability)


@Stores.feature("share", each={cause: cause for cause in CARD_CAUSES})
@gpu_only
def card_X_share(s: Stores, cause: str) -> Column:
    """Of `card_ns` on a GPU: the cause that `{}_share` stands for."""
    return ratio(s.card_cause_ns[cause], s.card_ns)
