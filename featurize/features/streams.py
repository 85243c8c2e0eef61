"""The order in which missing lines are asked for, which decides whether a CPU's prefetchers keep ahead.

A buffer's *streams* are the rows of it that take turns, each advancing by a *piece*. The columns are geometric
means over a store's buffers, weighted by their l1 misses, and 0 if there are none.
"""

import numpy as np

from featurize.features.cache_sets import CACHES, misses
from featurize.features.devices import cpu_only
from featurize.features.utilization import per_cycle
from featurize.tables import Accesses, Column, Stores, first, ratio
from featurize.walks import LINE_BYTES

_FOLLOWED_STREAMS = 16
_LEAST = 2.0**-6  # Stands for 0 in a geometric mean.


@Accesses.derived
def stream_level(a: Accesses) -> Column:
    """The innermost rolled loop that goes on along the rows."""
    return first((a.stores.levels >= a.hot_level) & a.level_moves & (a.level_stride <= a.level_run))


def _row_lines(a: Accesses, level: Column) -> Column:
    return a.at(a.level_run, level) * a.element_bytes / LINE_BYTES


Accesses.formulas.update(
    stream_count=lambda a: a.at(a.level_elements / np.maximum(a.level_run, 1.0), a.stream_level),
    piece_lines=lambda a: _row_lines(a, a.stream_level),
    stream_lines=lambda a: _row_lines(a, a.stream_level + 1),
)


def _mean(s: Stores, values: Column) -> Column:
    weights = misses(s, "l1")
    total = s.total(weights)
    return np.exp2(ratio(s.total(weights * np.log2(np.maximum(values, _LEAST))), total)) * (total > 0)


@Stores.feature("count")
@cpu_only
def miss_streams(s: Stores) -> Column:
    """A buffer's streams."""
    return _mean(s, s.accesses.stream_count)


@Stores.feature("cache lines")
@cpu_only
def stream_piece(s: Stores) -> Column:
    """What is read of one stream before the next has its turn."""
    return _mean(s, s.accesses.piece_lines)


@Stores.feature("cache lines")
@cpu_only
def stream_length(s: Stores) -> Column:
    """How far a stream runs."""
    return _mean(s, s.accesses.stream_lines)


@Stores.feature("bytes")
@cpu_only
def miss_stride(s: Stores) -> Column:
    """How far a step of the hot loop moves the address."""
    return _mean(s, s.accesses.hot_loop_stride * s.accesses.element_bytes)


def _starts(s: Stores, cache: str) -> Column:
    a = s.accesses
    followed = np.where(a.stream_count > _FOLLOWED_STREAMS, a.piece_lines, a.stream_lines)
    return misses(s, cache) / np.maximum(followed, 1.0)


@Stores.feature("cache lines/cycle", each=CACHES)
@cpu_only
def X_read_start_rate(s: Stores, cache: str) -> Column:
    """Those of `{0}_read_miss_rate` that start a stream, or a piece if the streams are too many to follow."""
    return per_cycle(s, s.total(_starts(s, cache) * (s.accesses.writes == 0)))


@Stores.feature("cache lines/cycle", each=CACHES)
@cpu_only
def X_write_start_rate(s: Stores, cache: str) -> Column:
    """The same of `{}_write_miss_rate`."""
    return per_cycle(s, _starts(s, cache)[s.write])
