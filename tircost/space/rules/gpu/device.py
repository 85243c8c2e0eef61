"""What the rules need to know of a CUDA target."""

from typing import NamedTuple

import tvm

from _tircost_base.gpus import Gpu
from featurize.machines import machine

WARP = 32
_KIB = 1024
# Every card's target gives this. It limits static shared memory only, and the tiles are in dynamic.
_STATIC_SHARED_BYTES = 48 * _KIB


class Device(NamedTuple):
    card: Gpu
    shared_bytes: int  # The most that one block may have.
    most_threads: int
    has_warpgroups: bool  # `wgmma` needs sm_90a, whose code runs on Hopper alone.


def device_of(target: tvm.target.Target) -> Device:
    """A target that states another limit of shared memory is held to it."""
    card = machine(target).gpu
    stated = int(target.attrs.get("max_shared_memory_per_block", _STATIC_SHARED_BYTES))
    most = card.shared_kib_per_block * _KIB
    shared_bytes = most if stated == _STATIC_SHARED_BYTES else min(stated, most)
    most_threads = int(target.attrs.get("max_threads_per_block", 1024))
    return Device(card, shared_bytes, most_threads, target.attrs.get("arch") == "sm_90a")
