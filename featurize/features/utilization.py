"""How busy each part of a CPU core is expected to be, during the store's `estimated_ns`."""

import numpy as np

from featurize.features.cpu_time import PRICES
from featurize.features.devices import cpu_only
from featurize.tables import Column, Stores, priced, ratio


@Stores.derived
def cycles_per_element(s: Stores) -> Column:
    return ratio(s.estimated_ns, s.cpu_ns_per_cycle)


def per_cycle(s: Stores, per_element: Column) -> Column:
    return ratio(per_element, s.cycles_per_element)


@Stores.feature("index")
@cpu_only
def cpu_kind(s: Stores) -> Column:
    """The place of the target's entry in `cpus.toml`: 0 for the default, 2 for Zen 3, 4 for Zen 5, and so on."""
    return s.full(s.machine.cpu_kind)


@Stores.feature("share", each={limit: limit for limit in ("pipes", "ports", "issue", "chain", "streams")})
@cpu_only
def X_utilization(s: Stores, limit: str) -> Column:
    """The share of the time that the limit `{}` alone would take.

    They are the vector pipes, the ports to the l1 cache, instruction issue, a chain of updates, and the outer caches.
    """
    return per_cycle(s, priced(s, PRICES.limits[limit]))


@Stores.feature("pages/cycle")
@cpu_only
def page_rate(s: Stores) -> Column:
    """Pages whose address has to be translated again."""
    return per_cycle(s, s.new_pages)


@Stores.feature("nanoseconds")
@cpu_only
def turn_ns(s: Stores) -> Column:
    """The store's time until another store has its turn. A short turn overlaps with the next."""
    return s.estimated_ns / np.maximum(s.at(s.outside, s.own_level), 1.0)
