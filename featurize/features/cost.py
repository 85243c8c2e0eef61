"""Rough cycle counts on a CPU, and the estimate for any target.

They weigh stores against each other and give the model a place to start; they are not predictions.
"""

import numpy as np

from featurize.tables import Column, Stores

# The cycles for one unit of each column, on one core. `benchmarks/cycles.py` fits them to the corpus.
ISSUE = {
    "arithmetic_per_element": 0.055,
    "loads_per_element": 0.56,
    "stores_per_element": 0.54,
    "reloads_per_element": 0.58,
    "spills_per_element": 1.3,
    "operand_spills_per_element": 1.0,
    "shuffles_per_element": 0.14,
    "gathered_per_element": 0.03,
    "rebuilt_per_element": 1.0,
    "odd_operations_per_element": 0.54,
    "divisions_per_element": 1.7,
    "branches_per_element": 0.094,
    "calls_per_element": 13,
    "loop_entries_per_element": 2.7,
}
MULTIPLY_ADD = {"multiply_adds_per_element": 0.54}
LATENCY = {"waits_per_element": 2.8, "memory_waits_per_element": 1.8}
MEMORY = {
    "conflict_misses_per_element": 0.79,
    "l1_misses_per_element": 0.83,
    "l2_misses_per_element": 2.0,
    "l3_misses_per_element": 4.0,
    "l1_jumps_per_element": 0.51,
    "l2_jumps_per_element": 0.28,
}
SET_UP = {"heap_allocations": 48.0}
LAUNCH = {"parallel_launches": 2000.0, "thread_wakeups": 2000.0}


def _cycles(s: Stores, prices: dict[str, float]) -> Column:
    return sum((price * getattr(s, name) for name, price in prices.items()), np.zeros(s.count))


@Stores.feature("cycles")
def latency_per_element(s: Stores) -> Column:
    """Cycles for each result that a CPU waits for the one before it, along a reduction."""
    return _cycles(s, LATENCY)


@Stores.feature("cycles")
def issue_per_element(s: Stores) -> Column:
    """Cycles for each result on one CPU core, if all data were in the l1 cache."""
    # The three limits overlap, though never perfectly.
    return np.sqrt(_cycles(s, ISSUE) ** 2 + _cycles(s, MULTIPLY_ADD) ** 2 + s.latency_per_element**2)


@Stores.feature("cycles")
def memory_per_element(s: Stores) -> Column:
    """Cycles for each result that a CPU core spends on cache misses, when the program runs again and again."""
    return _cycles(s, MEMORY)


@Stores.derived
def thread_wakeups(s: Stores) -> Column:
    return s.parallel_launches * (s.machine.cores > 1)


@Stores.feature("cycles")
def estimated_cycles(s: Stores) -> Column:
    """A rough count of the cycles that the store adds to the program's time on the target."""
    results = s.executions * s.lanes / s.hoisted_iterations
    on_core = (s.issue_per_element + s.memory_per_element) * results + _cycles(s, SET_UP)
    on_cpu = on_core / s.parallel_speedup + _cycles(s, LAUNCH)
    return np.where(s.is_gpu, s.gpu_cycles, on_cpu) if s.any_gpu else on_cpu
