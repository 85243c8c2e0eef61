"""How many threads a learner gets.

OpenMP's threads spin while they wait for each other, so one that shares its core makes training many times
slower than a single thread. And a process that was forked after they started hangs when it needs them.
"""

import os
import sys
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import psutil
from threadpoolctl import ThreadpoolController

from _tircost_base.workers import usable_cores

_WORTH_SHARING = 4_000_000  # Examples times inputs. One thread takes a few seconds for this many.
_FIRST_PROCESS = os.getpid()


def for_training(cells: int) -> int:
    """One thread for a small table, and for a large one the cores that are idle now."""
    if cells < _WORTH_SHARING or os.getpid() != _FIRST_PROCESS:
        return 1
    busy = psutil.cpu_percent(0.2, percpu=True)
    ours = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(busy))
    idle = len(ours) - sum(percent for core, percent in enumerate(busy) if core in ours) / 100
    return max(min(int(idle + 0.25), usable_cores()), 1)


@cache
def _controller(api: str) -> ThreadpoolController:
    import xgboost  # noqa: F401  Only libraries that are loaded are found.

    return ThreadpoolController().select(user_api=api)


def limited(count: int) -> AbstractContextManager[Any]:
    """xgboost's own `nthread` does not reach the loading of a model, or the reading of data."""
    return _controller("openmp").limit(limits=count)


def serial_blas() -> AbstractContextManager[Any]:
    """For numpy's small products. Its idle threads would spin beside a kernel that is being timed."""
    return _controller("blas").limit(limits=1)
