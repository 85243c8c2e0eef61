"""Traffic through the caches, and arithmetic intensity."""

import numpy as np

from featurize.tables import Accesses, Column, Grid, Stores, first, products_inside, ratio

CURVE_POINTS = 10
_CACHES = {"l1": "l1_bytes", "l2": "l2_bytes", "l3": "l3_bytes"}
PAGE_BYTES = 4096
_WAYS = 8


@Stores.derived
def cached_bytes(s: Stores) -> Grid:
    """The room that the cache lines inside each level take."""
    return s.total(s.accesses.level_lines) * s.accesses.line_bytes


def _overflow_level(s: Stores, cache: str) -> Column:
    """The first level whose lines do not fit. Its loop still finds the lines of its last iteration."""
    return first(s.cached_bytes > getattr(s.machine, cache))


def _misses(a: Accesses, level: Column) -> Column:
    return a.at(a.level_lines, level) * a.at(a.outside, level)


@Accesses.feature("cache lines", each=_CACHES)
def X_misses(a: Accesses, cache: str) -> Column:
    """Estimated lines fetched into the {} cache, which starts empty and holds this store's buffers alone."""
    return _misses(a, a.of(_overflow_level(a.stores, cache)))


@Stores.feature("operations/byte", each={name: f"{name}_misses" for name in _CACHES})
def X_intensity(s: Stores, misses: str) -> Column:
    """Work for each byte fetched into the {} cache."""
    return ratio(s.work, s.total(getattr(s.accesses, misses)) * s.accesses.line_bytes)


@Stores.feature("iterations", each={name: _CACHES[name] for name in ("l1", "l2")})
def X_tile_iterations(s: Stores, cache: str) -> Column:
    """Iterations of the largest inner nest whose lines fit in the {} cache."""
    return s.at(s.inside, np.maximum(_overflow_level(s, cache) - 1, 0))


@Stores.feature("ratio", each={name: _CACHES[name] for name in ("l1", "l2")})
def X_fill(s: Stores, cache: str) -> Column:
    """All the lines that the store touches, as a multiple of the {} cache."""
    return s.cached_bytes[-1] / getattr(s.machine, cache)


@Stores.feature("bytes")
def program_bytes(s: Stores) -> Column:
    """The sizes of all the buffers that the program's stores use, together."""
    return s.distinct_buffers(s.candidate, s.accesses.storage_bytes)


def refetched_lines(a: Accesses, level: Column, cache_bytes: float) -> Column:
    """The misses of a cache that overflows at this level. A small buffer that was just filled is still in it."""
    just_filled = (a.allocated > 0) & (a.storage_bytes < cache_bytes / 2)
    return np.maximum(_misses(a, level) - just_filled * a.unique_lines, 0)


def _warm_misses(a: Accesses, cache: str) -> Column:
    """The misses that are left when the program runs again and again."""
    size, level = getattr(a.machine, _CACHES[cache]), a.of(_overflow_level(a.stores, _CACHES[cache]))
    return refetched_lines(a, level, size) * a.of(a.stores.program_bytes > size)


@Stores.feature("cache lines", each={name: name for name in _CACHES})
def X_misses_per_element(s: Stores, cache: str) -> Column:
    """Estimated lines fetched into the {} cache for each result, when the program runs again and again."""
    return ratio(s.total(_warm_misses(s.accesses, cache)), s.executions * s.lanes)


@Stores.feature("cache lines", each={name: name for name in ("l1", "l2")})
def X_jumps_per_element(s: Stores, cache: str) -> Column:
    """Those of the {} misses for each result that start a new row, which a prefetcher can hardly foresee."""
    a = s.accesses
    row = a.at(a.level_run, a.of(_overflow_level(s, _CACHES[cache]))) * a.element_bytes
    jumps = _warm_misses(a, cache) * a.line_bytes / np.maximum(row, a.line_bytes)
    return ratio(s.total(jumps), s.executions * s.lanes)


@Accesses.derived
def crowded_lines(a: Accesses) -> Grid:
    """Lines inside each level that compete for one set of the l1 cache.

    Rows whose distance is a multiple of a high power of two fall into few of the sets.
    """
    step = (a.level_stride * a.element_bytes).clip(0, 2.0**62).astype(np.int64)
    alignment = np.minimum(step & -step, PAGE_BYTES)
    sets = PAGE_BYTES / np.maximum(alignment, a.line_bytes)
    growth = np.maximum(a.of(a.stores.loop_extent) / sets, 1.0)
    crowd = products_inside(np.where(alignment > a.line_bytes, growth, 1.0))
    return np.minimum(crowd, a.level_lines)


@Accesses.feature("cache lines")
def l1_conflict_misses(a: Accesses) -> Column:
    """Estimated lines fetched into the l1 cache again, because power-of-two strides crowd a few of its sets."""
    level = np.maximum(first(a.crowded_lines > _WAYS), 1)
    return np.maximum(_misses(a, level) - a.l1_misses, 0.0)


@Stores.feature("cache lines")
def conflict_misses_per_element(s: Stores) -> Column:
    """The `l1_conflict_misses` of all buffers, for each element written."""
    return ratio(s.total(s.accesses.l1_conflict_misses), s.executions * s.lanes)


@Stores.derived
def level_intensity(s: Stores) -> Grid:
    """Float operations per distinct byte inside each level."""
    on_floats = s.float_ops + s.float_cmp + s.float_math + s.float_other
    whole = ratio(on_floats * s.executions, s.total_unique_bytes)
    return np.where(s.levels >= s.depth, whole, ratio(on_floats * s.inside, s.footprint))


@Stores.derived
def log_inside(s: Stores) -> Grid:
    return np.log2(s.inside)


@Stores.feature("operations/byte", each={str(point): point for point in range(CURVE_POINTS)})
def intensity_X(s: Stores, point: int) -> Column:
    """Point {} of 0-9 on the arithmetic-intensity curve: float operations for each distinct byte, in inner
    nests that grow evenly in log iterations up to the whole nest."""
    wanted, lowest = s.log_inside[-1] * ((point + 1) / CURVE_POINTS), np.minimum(s.depth, 1)
    above = np.maximum(first(s.log_inside >= wanted - 1e-9), lowest)
    below = np.maximum(above - 1, lowest)
    low, high, start = s.at(s.log_inside, below), s.at(s.log_inside, above), s.at(s.level_intensity, below)
    return start + (s.at(s.level_intensity, above) - start) * ratio(wanted - low, high - low)
