"""Measures this machine's clock, peak rate and bandwidths."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import tvm

import featurize
from _tircost_base import host_cpu
from _tircost_base.errors import TircostError
from _tircost_base.workers import Worker, WorkerLost, usable_cores
from costmodel.seconds.calibration import Calibration
from featurize.cpus import Cpu
from featurize.machines import Machine
from tircost import targets
from tircost.measure import microkernels as micro
from tircost.measure.building import compile_kernel
from tircost.measure.kernel_runner import set_threads

_KIB, _MIB = 2**10, 2**20
_LARGEST = 512 * _MIB
_WINDOW_SECONDS = 0.003
_FEWEST_ROUNDS = 3
_DISTINCT = 1.2  # Memory must be this much slower than l3, for the step between them to be found.
# On Zen, pages at some addresses evict each other from l1 however little is read. So the best of a few places counts.
_L1_PLACES = 3
_OFFSETS = (352, 704)  # Apart from each other, and from the elements that are written, also modulo a page.

Rates = dict[Any, float]


class _Probe:
    """A kernel, and the amount of work that one of its repeats does."""

    def __init__(self, function: Any, arguments: tuple[Any, ...], amount: float, threads: int = 1) -> None:
        self._function, self._arguments, self._amount = function, arguments, amount
        # One thread is timed as a candidate is, by its CPU clock.
        self._clock = time.thread_time if threads == 1 else time.perf_counter
        self._repeats = 1
        while self._seconds(self._repeats) < _WINDOW_SECONDS and self._repeats < 2**29:
            self._repeats *= 2

    def _seconds(self, repeats: int) -> float:
        tensor, *rest = self._arguments
        self._function(tensor, 1, *rest)  # Fills the caches, and wakes the threads.
        start = self._clock()
        self._function(tensor, repeats, *rest)
        return max(self._clock() - start, 1e-9)

    def rate(self) -> float:
        """The work in a nanosecond."""
        return self._amount * self._repeats / self._seconds(self._repeats) / 1e9


def _probes(target: Any, assumed: Cpu) -> dict[Any, _Probe]:
    """By name, or for a size beyond the l2 cache, by its bytes."""
    machine, cores = featurize.machine(target), targets.cores_of(target)
    lanes, chains = machine.explicit_vector_bytes // 4, machine.vector_registers * 3 // 4

    def built(source: str) -> Any:
        return compile_kernel(tvm.IRModule({"main": tvm.script.from_source(source)}), target, False)["main"]

    def small(source: str, amount: float, threads: int = 1, dtype: str = "float32") -> _Probe:
        tensor = tvm.runtime.tensor(np.ones(threads * micro.ROW, dtype))
        return _Probe(built(source), (tensor, *_OFFSETS), amount, threads)

    largest = 2 ** int(np.log2(min(_LARGEST, psutil.virtual_memory().available / 8)))
    large = tvm.runtime.tensor(np.ones(largest // 4, "int32"))
    step = micro.SUMS * lanes * 4
    size = largest // step // cores * cores * step // 4
    large = large._create_view((size,))
    readers = {threads: built(micro.reading(size, lanes, threads)) for threads in {1, cores}}

    def reading(amount: float, threads: int = 1, place: int = 0) -> _Probe:
        steps = int(min(amount, size * 4)) // step // threads
        return _Probe(readers[threads], (large, steps, place * steps), steps * step * threads, threads)

    probes: dict[Any, _Probe] = {
        "clock": small(micro.clock(), micro.CHAIN, dtype="int32"),
        "multiply_adds": small(micro.multiply_adds(chains, lanes), chains),
        "latency": small(micro.multiply_adds(1, 1), 1),
        "scalar_updates": small(micro.scalar_updates(1), micro.UPDATES),
        "call": small(micro.calls(), micro.CALLS),
        **{("l1", at): reading(assumed.l1_kib * _KIB / 2, place=at) for at in range(_L1_PLACES)},
        "l2": reading(max(assumed.l2_kib / 3, 2 * assumed.l1_kib) * _KIB),
    }
    amount = 3 * int(assumed.l2_kib) * _KIB
    while amount < largest / 2:
        probes[amount] = reading(amount)
        amount *= 2
    probes[largest] = reading(largest)
    if cores > 1:
        probes["all_memory"] = reading(largest, cores)
        probes["all_updates"] = small(micro.scalar_updates(cores), micro.UPDATES, cores)
        probes["launch"] = small(micro.launches(cores), 1, cores)
    return probes


def _l3_kib(far: dict[int, float], unknown: float) -> float:
    """The size at which reading is halfway from the speed of l3 to that of memory. Other tenants shrink it."""
    sizes, times = np.log(list(far)), np.maximum.accumulate([1 / each for each in far.values()])
    if times[-1] < _DISTINCT * times[0]:
        return unknown
    return float(np.exp(np.interp((times[0] + times[-1]) / 2, times, sizes))) / _KIB


def _as_cpu(rates: Rates, ghz: float, assumed: Cpu, machine: Machine) -> Cpu:
    far = {size: rate for size, rate in rates.items() if isinstance(size, int)}
    l1_gbs = max(rates["l1", at] for at in range(_L1_PLACES))
    found = replace(
        assumed,
        ghz=ghz,
        multiply_adds=rates["multiply_adds"] / ghz,
        loads=l1_gbs / machine.explicit_vector_bytes / ghz,
        scalar_updates=rates["scalar_updates"] / ghz,
        latency=ghz / rates["latency"],
        call=ghz / rates["call"],
        l3_kib=_l3_kib(far, assumed.l3_kib),
        l2_gbs=rates["l2"],
        l3_gbs=far[min(far)],
        memory_gbs=far[max(far)],
    )
    gains = found.loads / assumed.loads, found.scalar_updates / assumed.scalar_updates
    found = replace(found, issue=assumed.issue * float(np.sqrt(np.prod(gains))))
    if "launch" not in rates:
        return found
    return replace(
        found,
        memory_scaling=float(
            np.clip(np.log(rates["all_memory"] / found.memory_gbs) / np.log(machine.cores), 0.01, 1)
        ),
        launch_us=1e-3 / rates["launch"],
        scaling=min(rates["all_updates"] / rates["scalar_updates"], 1.0),
    )


def _measure(target: Any, seconds: float) -> tuple[Cpu, Cpu]:
    """Runs in a worker. The probes take turns, since a shared core's speed wanders."""
    set_threads(targets.cores_of(target))
    machine = featurize.machine(target)
    assumed = replace(
        machine.cpu,
        l1_kib=host_cpu.cache_kib(1) or machine.cpu.l1_kib,
        l2_kib=host_cpu.cache_kib(2) or machine.cpu.l2_kib,
        l3_kib=host_cpu.cache_kib(3) or machine.cpu.l3_kib,
    )
    probes = _probes(target, assumed)
    rounds: list[Rates] = []
    end = time.monotonic() + seconds
    while len(rounds) < _FEWEST_ROUNDS or time.monotonic() < end:
        rounds.append({name: probe.rate() for name, probe in probes.items()})

    def summary(how: Callable[[list[float]], Any]) -> Rates:
        return {name: float(how([each[name] for each in rounds])) for name in probes}

    typical, best = summary(np.median), summary(max)
    ghz = typical["clock"]
    return _as_cpu(typical, ghz, assumed, machine), _as_cpu(best, ghz, assumed, machine)


def calibrate(cores: int | None = None, seconds: float = 20.0) -> Calibration:
    """Measure for about `seconds`, after a few for building. `cores` threads measure what they share."""
    if cores is not None and cores > usable_cores():
        raise TircostError(f"this process may use {usable_cores()} cores, not {cores}.")
    target = targets.resolve("native", cores)
    with Worker() as worker:
        worker.submit(_measure, target, seconds)
        try:
            typical, best = worker.result()
        except WorkerLost as lost:
            raise TircostError(f"the calibration's process ended: {lost}.") from None
    return Calibration(
        str(target.attrs["mcpu"]), targets.local_device(target), targets.cores_of(target), typical, best
    )
