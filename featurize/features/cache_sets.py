"""Cache misses on the target's own CPU, where a nest's stores share the caches and strides crowd their sets.

The lines of a page fall into 64 classes by their offset, and no set of the l1 or l2 cache holds two classes. A
buffer's *ways* are its lines in each class that it uses. Rates are for each cycle of `estimated_ns`.
"""

import numpy as np

from featurize.cpus import missing_share
from featurize.features.caches import PAGE_BYTES, refetched_lines
from featurize.features.devices import cpu_only
from featurize.features.utilization import per_cycle
from featurize.tables import Accesses, Column, Grid, Stores, first, products_inside, ratio
from featurize.walks import LINE_BYTES

_CLASSES = PAGE_BYTES // LINE_BYTES
_FILLS = (0.6, 0.9, 1.3)  # A cache loses lines gradually, so the misses are the mean for these shares of it.
CACHES = {"l1": "l1", "l2": "l2"}


def _alignment(amounts: Grid, most: int) -> Grid:
    """The largest power of two, up to `most`, that divides each."""
    whole = np.maximum(amounts, -amounts).clip(0, 2.0**40).astype(np.int64)
    return np.where(whole > 0, np.minimum(whole & -whole, most), most)


@Accesses.derived
def ways(a: Accesses) -> Grid:
    step, row = a.level_stride * a.element_bytes, a.level_run * a.element_bytes
    offsets = PAGE_BYTES / np.maximum(_alignment(step, PAGE_BYTES), LINE_BYTES)
    rows = products_inside(np.where(step > row, np.minimum(a.of(a.stores.loop_extent), offsets), 1.0))
    classes = np.minimum(np.minimum(np.ceil(row / LINE_BYTES) * rows, _CLASSES), a.level_lines)
    return a.level_lines / np.maximum(classes, 1.0)


@Stores.derived
def turn_lines(s: Stores) -> Column:
    """Those that all stores of the nest touch in one turn each."""
    a = s.accesses
    return s.distinct_buffers(s.kernel, a.at(a.level_lines, a.of(s.own_level)))


@Accesses.derived
def contested_ways(a: Accesses) -> Grid:
    """With the lines of the other buffers, and in shared loops of the other stores, spread over all classes."""
    s = a.stores
    lines = s.total(a.level_lines)
    of_others = np.maximum(s.turn_lines - s.at(lines, s.own_level), 0.0) * (s.own_level < s.depth)
    return a.ways + (a.of(lines + of_others * (s.levels >= s.own_level)) - a.level_lines) / _CLASSES


def _set_misses(a: Accesses, cache_kib: float) -> Column:
    """For each result, when the program runs again and again."""
    s, size = a.stores, cache_kib * 1024
    room = size / PAGE_BYTES
    lines = sum(refetched_lines(a, first(a.contested_ways > room * fill), size) for fill in _FILLS)
    lost = np.where(a.ways[-1] > room, 1.0, a.of(missing_share(s.program_bytes / s.parallel_speedup, size)))
    return ratio(lines / len(_FILLS) * lost, a.of(s.executions * s.lanes))


Accesses.formulas.update(
    l1_set_misses=lambda a: _set_misses(a, a.machine.cpu.l1_kib),
    l2_set_misses=lambda a: _set_misses(a, a.machine.cpu.l2_kib),
)


def misses(s: Stores, cache: str) -> Column:
    return getattr(s.accesses, f"{cache}_set_misses")


@Stores.feature("cache lines/cycle", each=CACHES)
@cpu_only
def X_read_miss_rate(s: Stores, cache: str) -> Column:
    """Lines that the {} cache fetches of the buffers that are only read."""
    return per_cycle(s, s.total(misses(s, cache) * (s.accesses.writes == 0)))


@Stores.feature("cache lines/cycle", each=CACHES)
@cpu_only
def X_write_miss_rate(s: Stores, cache: str) -> Column:
    """Lines that the {} cache fetches of the written buffer."""
    return per_cycle(s, misses(s, cache)[s.write])


@Stores.feature("share")
@cpu_only
def repeated_miss_share(s: Stores) -> Column:
    """Of the nest's l1 misses, the share that is counted for two stores of one buffer, and may happen only once."""
    counted = s.group_total(s.kernel, s.total(misses(s, "l1")))
    return ratio(counted - s.distinct_buffers(s.kernel, misses(s, "l1")), counted)


@Stores.feature("cache lines")
@cpu_only
def body_ways(s: Stores) -> Column:
    """The most ways that a buffer takes in the body."""
    return s.largest(s.accesses.at(s.accesses.ways, s.accesses.hot_level))


@Stores.feature("ratio")
@cpu_only
def hot_loop_way_fill(s: Stores) -> Column:
    """The most ways that a buffer takes in the hot loop, as a multiple of the l1 cache's."""
    a = s.accesses
    return s.largest(a.at(a.ways, a.hot_level + 1)) * (PAGE_BYTES / 1024 / s.machine.cpu.l1_kib)


@Stores.feature("ratio")
@cpu_only
def turn_l1_fill(s: Stores) -> Column:
    """The lines that the nest's stores touch in one turn each, as a multiple of the l1 cache."""
    return s.turn_lines * (LINE_BYTES / 1024 / s.machine.cpu.l1_kib)


@Stores.feature("ratio")
@cpu_only
def program_l2_fill(s: Stores) -> Column:
    """A core's part of `program_bytes`, as a multiple of its l2 cache."""
    return s.program_bytes / s.parallel_speedup / (1024 * s.machine.cpu.l2_kib)


@Accesses.derived
def split_moves(a: Accesses) -> Column:
    """For each result. A buffer is taken to start on a line."""
    s = a.stores
    steps = np.where(s.levels == a.of(s.simd_level), 0.0, a.level_stride * a.element_bytes)
    of_steps = -(-_alignment(steps, LINE_BYTES)).max(axis=0)
    aligned = np.minimum(of_steps, _alignment(a.offset * a.element_bytes, LINE_BYTES))
    vector = np.minimum(a.of(s.simd_length / s.lanes) * a.element_bytes, a.machine.vector_bytes)
    share = np.maximum(vector - aligned, 0.0) / LINE_BYTES
    return a.moves_per_element * share * (a.is_in_lanes & ~a.is_gathered)


@Stores.feature("instructions/cycle", each={"load": "reads", "store": "writes"})
@cpu_only
def split_X_rate(s: Stores, direction: str) -> Column:
    """Vector {}s that straddle two cache lines."""
    return per_cycle(s, s.total(s.accesses.split_moves * (getattr(s.accesses, direction) > 0)))
