"""Rough cycle counts on a GPU, from throughputs and latencies that are typical of NVIDIA's."""

import numpy as np

from featurize.features.gpu import gpu_only
from featurize.tables import Column, Stores, ratio

_GLOBAL_LATENCY = 300
_BARRIER = 40
_TENSOR_SPEEDUP = 8
_KERNEL_LAUNCH = 3000


@Stores.derived
def thread_instructions(s: Stores) -> Column:
    each = s.instructions + 4 * s.calls_per_element
    each = each * s.lanes / np.where(s.tensorized, _TENSOR_SPEEDUP * s.machine.warp, 1.0)
    indexing = 4 * s.index_divmod * s.cooperative_fetch / s.vector_length + s.guards / s.vector_length
    return s.executions_per_thread * (each + indexing) + s.global_requests + s.shared_requests


@Stores.feature("cycles")
@gpu_only
def gpu_throughput_cycles(s: Stores) -> Column:
    """Cycles that the busiest multiprocessor needs for the store's instructions and memory requests."""
    issue = s.thread_instructions * s.warps * s.machine.warp / s.machine.gpu.float_lanes_per_multiprocessor
    memory = ratio(s.shared_transactions + s.global_sectors / 2, s.blocks)
    return np.maximum(issue, memory) * np.ceil(s.blocks_per_multiprocessor)


@Stores.feature("cycles")
@gpu_only
def gpu_latency_cycles(s: Stores) -> Column:
    """Cycles that one thread needs for the store if nothing holds it up, times the waves."""
    in_flight = np.clip(s.at(s.inside, s.gpu_body_level) * s.lanes / s.vector_length, 1, 16)
    waits = np.maximum(s.global_requests / in_flight, s.cooperative_fetch * s.barriers) * _GLOBAL_LATENCY
    waits /= np.maximum(s.pipeline_stages, 1)
    combining = s.barriers * _BARRIER * (1 + np.log2(np.maximum(s.reducing_threads, 1)))
    return (2 * s.thread_instructions + waits + combining) * np.ceil(s.waves)


@Stores.derived
def gpu_cycles(s: Stores) -> Column:
    busy = np.maximum(s.gpu_throughput_cycles, s.gpu_latency_cycles) * np.maximum(s.register_demand, 1)
    starts_kernel = np.diff(s.kernel, prepend=-1) > 0
    return busy * (s.executions > 0) + starts_kernel * _KERNEL_LAUNCH
