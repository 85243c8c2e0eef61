"""How fast each kind of CPU typically is. It needs no TVM."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Cpu:
    """An entry of `cpus.toml`. Rates are those of one core, unless they say otherwise."""

    ghz: float
    multiply_adds: float  # Of whole vector registers, in a cycle.
    loads: float  # Of whole vector registers from the l1 cache, in a cycle.
    scalar_updates: float  # Of two loads, a multiply-add and a store each, in a cycle.
    issue: float  # Instructions of mixed kinds in a cycle, as a multiple of Zen 3's.
    latency: float  # The cycles of a multiply-add.
    call: float  # The cycles of libm's exp.
    l1_kib: float
    l2_kib: float
    l3_kib: float  # As much as one core gets the use of.
    l2_gbs: float
    l3_gbs: float
    memory_gbs: float
    memory_scaling: float  # What several cores read together grows as their number to this power.
    launch_us: float  # To start all threads on a loop, and to wait for them.
    scaling: float  # A core's speed while all are busy, as a share of its speed alone.

    def memory_ns(self, busy_cores: Any) -> Any:
        """What a byte from main memory takes each core."""
        return np.exp2(np.log2(busy_cores) * (1 - self.memory_scaling)) / self.memory_gbs


def missing_share(touched_bytes: Any, cache_bytes: float) -> Any:
    """The share of a working set that a cache has lost when it comes round again: from half its size to twice."""
    return np.clip((np.log2(np.maximum(touched_bytes, 1.0) / cache_bytes) + 1) / 2, 0.0, 1.0)


@cache
def _entries() -> list[dict[str, Any]]:
    """The default is the first."""
    return list(tomllib.loads(Path(__file__).with_name("cpus.toml").read_text("utf-8")).values())


def kind_number(mcpu: str) -> int:
    """The place in `cpus.toml` of the entry for one of LLVM's names of a CPU."""
    return next((at for at, each in enumerate(_entries()) if at and re.match(each["mcpu"], mcpu)), 0)


@cache
def typical(mcpu: str) -> Cpu:
    """The figures for that name."""
    figures = _entries()[0] | _entries()[kind_number(mcpu)]
    return Cpu(**{name: value for name, value in figures.items() if name != "mcpu"})
