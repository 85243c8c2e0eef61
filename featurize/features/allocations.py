"""The memory that a program allocates for itself."""

import numpy as np

from featurize.tables import Accesses, Column, Stores

_STACK_BYTES = 1024  # TVM's limit.


@Accesses.feature("bytes")
def allocated_bytes(a: Accesses) -> Column:
    """The buffer's size after compaction if the function allocates it, and 0 for an argument."""
    return a.allocated * a.storage_bytes


@Stores.feature("bytes")
def allocation_bytes(s: Stores) -> Column:
    """The written buffer's size after compaction if the function allocates it, and 0 for an argument."""
    return s.accesses.allocated_bytes[s.write]


@Stores.derived
def allocation_level(s: Stores) -> Column:
    """The number of loops between the allocation of the written buffer and the store."""
    return np.maximum(s.depth - s.accesses.allocation_depth[s.write].astype(np.intp), 0)


@Stores.feature("count")
def allocations(s: Stores) -> Column:
    """Times that the written buffer is allocated: the iterations of the loops around its allocation."""
    return s.accesses.allocated[s.write] * s.inside[-1] / s.iterations_per_allocation


@Stores.feature("iterations")
def iterations_per_allocation(s: Stores) -> Column:
    """The iterations of the loops between the written buffer's allocation and the store."""
    return s.at(s.inside, s.allocation_level)


@Stores.feature("bytes")
def read_allocation_bytes(s: Stores) -> Column:
    """The compacted sizes of the other allocated buffers that the store reads, together."""
    return s.total(s.accesses.allocated_bytes) - s.allocation_bytes


@Stores.feature("count")
def heap_allocations(s: Stores) -> Column:
    """The `allocations` that are too large for a CPU's stack. A reduction's are counted at its init store."""
    return s.allocations * (s.allocation_bytes > _STACK_BYTES) * (s.reduction_iterations == 1)
