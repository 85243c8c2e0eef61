"""How a warp's requests meet global and shared memory."""

import numpy as np

from featurize.features.devices import gpu_only
from featurize.tables import Accesses, Column, Scope, Stores

_SAMPLED_THREADS = 32  # The walker evaluates addresses for this many.
_SECTOR_BYTES = 32
_GROUP_WARPS = 4  # They read the right operand of a `wgmma` once between them.


@Accesses.derived
def request_bytes(a: Accesses) -> Column:
    """Bytes that a thread moves in one instruction."""
    vector = np.minimum(
        a.at(a.level_run, a.of(a.stores.is_vector[0].astype(np.intp))), a.of(a.stores.vector_length)
    )
    return np.clip(vector * a.element_bytes, 1, 16)


@Accesses.feature("sectors")
@gpu_only
def warp_sectors(a: Accesses) -> Column:
    """The 32-byte sectors of global memory that one request of the first 32 threads touches."""
    return a.warp_spread * (a.space == Scope.GLOBAL)


@Stores.derived
def multiplies_shared(s: Stores) -> Column:
    """Whether it is one of tircost's products that read their operands from shared memory, where they are swizzled."""
    return (s.tensorized > 0) & (s.float_mad > 0) & (s.total(s.accesses.space == Scope.SHARED) > 0)


@Accesses.feature("ways")
@gpu_only
def bank_conflicts(a: Accesses) -> Column:
    """The most words that one request of the first 32 threads asks of one bank of shared memory."""
    ways = a.warp_spread * (a.space == Scope.SHARED)
    # A tensor intrinsic reads eight rows of its tile at once.
    pitch = (a.tile_pitch * a.element_bytes).clip(16, 2**30).astype(np.int64)
    by_rows = np.where(a.of(a.stores.multiplies_shared), 1.0, np.minimum(pitch & -pitch, 128) / 16)
    return np.where(a.of(a.stores.tensorized > 0) & (a.space == Scope.SHARED), by_rows, ways)


@Stores.feature("share")
@gpu_only
def coalescing(s: Stores) -> Column:
    """Bytes that a warp asks of global memory, as a share of those in the sectors it gets; the worst buffer's."""
    a = s.accesses
    asked = a.request_bytes * a.of(np.clip(s.threads, 1, _SAMPLED_THREADS))
    return 1 / np.maximum(s.largest(a.warp_sectors * _SECTOR_BYTES / asked), 1.0)


@Stores.feature("ways")
@gpu_only
def worst_bank_conflicts(s: Stores) -> Column:
    """The `bank_conflicts` of the store's worst buffer; 0 if it uses no shared memory."""
    return s.largest(s.accesses.bank_conflicts)


@Accesses.derived
def requests(a: Accesses) -> Column:
    """Load or store instructions of one thread. In a tensor intrinsic, a warp's threads share the tile."""
    s = a.stores
    bodies = a.of(s.executions_per_thread) / a.at(a.inside, a.operand_level) / a.of(a.virtual_copies[s.write])
    per_request = np.where(a.of(s.tensorized > 0), 16.0 * s.machine.warp, a.request_bytes)
    is_right = a.of(s.by_warpgroup > 0) & (a.operands == a.of(s.largest(a.operands)))
    sharers = np.where(is_right, _GROUP_WARPS, 1)
    return bodies * a.operands * a.element_bytes / per_request * a.directions / sharers


@Stores.feature("instructions", each={"global": Scope.GLOBAL, "shared": Scope.SHARED})
@gpu_only
def X_requests(s: Stores, scope: Scope) -> Column:
    """Estimated instructions with which one thread moves data to or from {} memory."""
    return s.total(s.accesses.requests * (s.accesses.space == scope))


@Stores.feature("sectors")
@gpu_only
def global_sectors(s: Stores) -> Column:
    """Estimated sectors of global memory that all the warps' requests touch."""
    a = s.accesses
    sectors = np.where(a.of(s.tensorized > 0), 16.0 * (a.space == Scope.GLOBAL), a.warp_sectors)
    return s.total(a.requests * sectors) * s.warps * s.blocks


@Stores.feature("cycles")
@gpu_only
def shared_transactions(s: Stores) -> Column:
    """Estimated turns of shared memory that all the warps' requests take, bank conflicts included."""
    a = s.accesses
    turns = a.bank_conflicts * np.where(a.of(s.tensorized > 0), 4.0, 1.0)
    return s.total(a.requests * turns) * s.warps * s.blocks
