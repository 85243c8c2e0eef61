"""Rough cycle counts on a GPU.

A kernel is bound by its multiprocessors' instructions, by their memory requests, by the device's memory, or
by what each thread waits for.
"""

import numpy as np

from featurize.features.devices import gpu_only
from featurize.features.gpu import kernel_largest, kernel_total
from featurize.tables import Column, Scope, Stores, priced, ratio

# The cycles for one unit of each column. They were fitted to the H200 corpus, and saved models count on them.
ARITHMETIC = {"thread_arithmetic": 0.5}
OTHER_INSTRUCTIONS = {
    "thread_tensor_steps": 0.62,
    "thread_calls": 0.25,
    "thread_divisions": 3.4,
    "thread_selects": 5.1,
    "thread_loop_steps": 0.43,
    "thread_rolled_locals": 0.24,
    "global_requests": 0.81,
    "shared_requests": 0.2,
}
REQUESTS = {
    "block_shared_turns": 0.3,
    "block_sectors": 0.73,
    "block_local_moves": 3.9,
    "block_spills": 3.7,
}
DEVICE_MEMORY = {"multiprocessor_lines": 0.99}
WAITS = {"thread_instructions": 3.9, "barriers": 140.0}
FIXED = {"kernel_launches": 1500.0, "block_launches": 130.0, "thread_statements": 1.2}

_TENSOR_STEP = 256  # Operations of a tensor intrinsic that take a thread about as long as one instruction.
_SCHEDULERS = 4
_SPILLS_FROM = 0.8  # The `register_demand`, given that estimate's error.


@Stores.derived
def thread_steps(s: Stores) -> Column:
    return s.executions_per_thread * (s.executions > 0)


@Stores.derived
def plain_steps(s: Stores) -> Column:
    return s.thread_steps * (s.tensorized == 0)


@Stores.derived
def local_moves(s: Stores) -> Column:
    """The uses of local buffers by a block's warps."""
    return s.plain_steps * s.total(s.accesses.space == Scope.LOCAL) * s.warps


@Stores.derived
def kernel_launches(s: Stores) -> Column:
    return s.rows == -kernel_largest(s, -s.rows)


Stores.formulas.update(
    thread_arithmetic=lambda s: s.plain_steps * s.instructions * s.lanes,
    thread_tensor_steps=lambda s: (s.thread_steps - s.plain_steps) * s.instructions * s.lanes / _TENSOR_STEP,
    thread_calls=lambda s: s.thread_steps * s.calls_per_element,
    thread_divisions=lambda s: s.thread_steps * s.divisions_per_element,
    thread_selects=lambda s: s.thread_steps * s.selects,
    thread_loop_steps=lambda s: s.thread_steps / s.at(s.inside, s.gpu_body_level),
    thread_rolled_locals=lambda s: s.plain_steps * (s.rolled_local_iterations > 1),
    thread_statements=lambda s: s.unrolled_statements * s.virtual_threads,
    thread_instructions=lambda s: priced(s, ARITHMETIC) + priced(s, OTHER_INSTRUCTIONS),
    block_shared_turns=lambda s: ratio(s.shared_transactions, s.blocks),
    block_sectors=lambda s: ratio(s.global_sectors, s.blocks),
    block_local_moves=lambda s: s.local_moves * s.locals_in_memory,
    block_spills=lambda s: s.local_moves * (1 - _SPILLS_FROM / np.maximum(s.register_demand, _SPILLS_FROM)),
    block_launches=lambda s: s.kernel_launches * np.ceil(s.blocks_per_multiprocessor),
    multiprocessor_lines=lambda s: (
        s.total(s.accesses.unique_lines * (s.accesses.space == Scope.GLOBAL)) / s.machine.gpu.multiprocessors
    ),
)


@Stores.feature("cycles")
@gpu_only
def gpu_issue_cycles(s: Stores) -> Column:
    """Cycles that the busiest multiprocessor needs for the store's instructions."""
    arithmetic = priced(s, ARITHMETIC) * s.machine.warp / s.machine.gpu.float_lanes_per_multiprocessor
    each_warp = arithmetic + priced(s, OTHER_INSTRUCTIONS) / _SCHEDULERS
    return each_warp * s.warps * np.ceil(s.blocks_per_multiprocessor)


@Stores.feature("cycles")
@gpu_only
def gpu_memory_cycles(s: Stores) -> Column:
    """Cycles that the busiest multiprocessor needs for the store's memory requests and spills."""
    return priced(s, REQUESTS) * np.ceil(s.blocks_per_multiprocessor)


@Stores.feature("cycles")
@gpu_only
def gpu_latency_cycles(s: Stores) -> Column:
    """Cycles that one thread needs for the store if no other holds it up, times the waves."""
    return priced(s, WAITS) * np.ceil(s.waves)


@Stores.derived
def gpu_cycles(s: Stores) -> Column:
    """The bounds overlap within a kernel, and its stores share the outcome by what each demands."""
    bounds = [s.gpu_issue_cycles, s.gpu_memory_cycles, s.gpu_latency_cycles, priced(s, DEVICE_MEMORY)]
    busy, demand = np.sqrt(sum(kernel_total(s, each) ** 2 for each in bounds)), sum(bounds, s.full(0))
    return busy * ratio(demand, kernel_total(s, demand)) + priced(s, FIXED)
