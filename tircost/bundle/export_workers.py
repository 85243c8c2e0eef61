"""The parts of an export that run in workers, where a crash or a hang costs one call."""

import hashlib
import itertools
import json
import signal
from collections import Counter
from dataclasses import dataclass
from random import Random
from typing import Any, Self

import tvm

from _tircost_base.workers import Worker, WorkerLost, map_unordered
from tircost.bundle import devices
from tircost.ir.tir import program_key
from tircost.measure.building import limited
from tircost.measure.machine_faults import require_room
from tircost.space.space import Candidate, Space
from tircost.text import cause_in

# Workers end themselves when a candidate takes too long to build. This catches any other hang.
CALL_SECONDS = 900.0


@dataclass(frozen=True)
class ExportKernel:
    """A kernel and its target, with the id that it has in the bundle's files."""

    id: str
    name: str
    mod: tvm.IRModule
    target: tvm.target.Target

    @classmethod
    def of(cls, name: str, mod: tvm.IRModule, target: tvm.target.Target) -> Self:
        return cls(f"{program_key(mod) % 2**64:016x}", name, mod, target)


@dataclass(frozen=True)
class ExportCandidate:
    key: int
    trace: Any
    mod: tvm.IRModule
    origin: str
    rule: str | None

    @classmethod
    def of(cls, candidate: Candidate, origin: str) -> Self:
        trace = json.dumps(candidate.schedule.trace.as_json(), default=lambda number: number.value)
        return cls(candidate.key, json.loads(trace), candidate.mod, origin, candidate.rule)


_spaces: dict[str, Space] = {}


def draw(kernel: ExportKernel, seed: str, count: int, seen: set[int]) -> tuple[list[ExportCandidate], str]:
    """Up to `count` random valid candidates that are not among `seen`, and why there may be none."""
    if kernel.id not in _spaces:
        _spaces.clear()
        _spaces[kernel.id] = Space(kernel.mod, kernel.target)
    space = _spaces[kernel.id]
    found = itertools.islice(space.random(Random(seed), seen), count)
    return [ExportCandidate.of(candidate, "random") for candidate in found], space.why_empty()


def _lower(
    kernel: ExportKernel, drawn: ExportCandidate, scalars: dict[int, float], timeout: float
) -> tuple[Any, Any]:
    """The candidate's code and its entry in a shard, or None and the reason why it has no code."""
    name = hashlib.sha256(json.dumps([kernel.id, drawn.trace]).encode()).hexdigest()[:16]
    try:
        with limited(timeout, cpu_time=True):
            code, entry = devices.lower(drawn.mod, kernel.target, name, scalars)
    except Exception as error:
        return None, cause_in(error)
    notes = {"origin": drawn.origin, "rule": drawn.rule}
    return code, {"id": name, "key": drawn.key, **entry, **notes, "trace": drawn.trace}


def lowered(
    workers: list[Worker],
    kernel: ExportKernel,
    drawn: list[ExportCandidate],
    scalars: dict[int, float],
    timeout: float,
) -> tuple[list[tuple[Any, dict[str, Any]]], Counter[str]]:
    """The code and the entry of each candidate that builds, in order, and why the others do not."""
    calls, found, failures = [(kernel, each, scalars, timeout) for each in drawn], [], Counter[str]()
    for _, outcome in sorted(map_unordered(workers, _lower, calls, timeout + CALL_SECONDS)):
        if isinstance(outcome, WorkerLost):
            late = outcome.ended_by is signal.SIGPROF
            failures[f"building took more than {timeout:g} s" if late else str(outcome)] += 1
        elif outcome[0] is None:
            require_room(outcome[1])
            failures[outcome[1]] += 1
        else:
            found.append(outcome)
    return found, failures
