"""Every feature's name, unit, meaning and formula. Importing a module registers its features."""

from importlib import import_module

from featurize.tables import Stores

# In the order of the columns.
GROUPS = ["operations", "loops", "buffers", "caches", "allocations", "inner_nest", "passes"]
GROUPS += ["body", "codegen", "gpu", "gpu_memory", "gpu_cost", "cost", "causes", "roofs", "card_time"]
_CPU_DETAILS = ["utilization", "tails", "cache_sets", "streams"]  # They are 0 on a GPU.
GROUPS += _CPU_DETAILS

for _group in GROUPS:
    import_module(f"featurize.features.{_group}")

CPU_DETAIL_COLUMNS = [name for name, each in Stores.features.items() if each.group in _CPU_DETAILS]
