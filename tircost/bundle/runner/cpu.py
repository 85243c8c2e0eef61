"""Calls and times CPU candidates through the C interface of TVM's runtime, which the bundle carries."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from .ffi import DTYPE_CODES, FLOAT, INT, TENSOR, Runtime, Tensor, Value, held_bytes, text
from .store import Bundle, BundleError

_ALONE_SECONDS = 0.005
_WINDOW_SECONDS, _TURNS_SECONDS = 0.0006, 0.06  # Of one turn, and of all of a candidate's.
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15  # In each half.
_QUIET_SHARE = 0.2  # Of the rounds. Another tenant slows some programs more than others.
_ALIGNMENT = 64


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    raw = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _cpu_name() -> str:
    try:
        found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        found = None
    return found.group(1).strip() if found else platform.processor() or platform.machine()


class Cpu:
    def __init__(self, bundle: Bundle) -> None:
        cores = int(bundle.manifest["target"].get("num-cores", 1))
        if cores > usable_cores():
            raise BundleError(f"The bundle is for {cores} cores, and {usable_cores()} can be used here.")
        os.environ["TVM_NUM_THREADS"] = str(cores)
        # Left to itself, TVM pins its threads to the first cores, even ones that this job was not given.
        os.environ.setdefault("TVM_BIND_THREADS", "0")
        self._runtime = Runtime(bundle.folder / "runtime" / name for name in bundle.manifest["runtime"])
        self._bundle, self._one_thread = bundle, cores == 1
        self._module = lru_cache(maxsize=None)(self._open)
        self.facts = {"device": f"{_cpu_name()} ({bundle.manifest['target'].get('mcpu', 'generic')})"}

    def _open(self, shard: str) -> Value:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"{shard}.so")
            path.write_bytes(self._bundle.code(shard))
            name = os.fsencode(path)
            return self._runtime.call_global(b"ffi.ModuleLoadFromFile", text(name))

    def upload(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return arrays

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def load(self, code: str, candidate: dict[str, Any], originals: list[np.ndarray]) -> list[np.ndarray]:
        """Get ready to run the candidate on copies of `originals`, and return those copies."""
        self._library, self._candidate = self._module(code), candidate
        self._arrays = [_aligned_copy(array) for array in originals]
        self._alive: list[Any] = []
        return self._arrays

    def _arguments(self, function: dict[str, Any]) -> list[Value]:
        arguments = []
        signature = function["signature"]
        for at, (dtype, shape) in zip(function.get("sources", range(len(signature))), signature):  # noqa: B905
            is_prepared = at >= len(
                self._arrays
            )  # From a weight, beforehand. Its values do not affect the time.
            value = 0 if "float" in str(dtype) else 1  # Ones would trip the guard of Winograd's variant.
            array = _aligned_copy(np.full(shape, value, dtype)) if is_prepared else self._arrays[at]
            family = dtype.rstrip("0123456789")
            if shape is None and family == "float":
                arguments.append(Value(FLOAT, 0, int(array.astype(np.float64).view(np.int64))))
            elif shape is None:
                arguments.append(Value(INT, 0, int(array)))
            else:
                sizes = np.array(shape, np.int64)
                code, bits = DTYPE_CODES[family], 8 * array.itemsize
                tensor = Tensor(array.ctypes.data, 1, 0, sizes.size, code, bits, 1, sizes.ctypes.data)
                self._alive += [array, sizes, tensor]
                arguments.append(Value(TENSOR, 0, ctypes.addressof(tensor)))
        return arguments

    def run(self) -> None:
        checked = self._candidate["checked"]
        name = checked["symbol"].encode()
        function = self._runtime.function_of(self._library, name)
        self._runtime.call(function, *self._arguments(checked))

    def _timer(self, candidate: dict[str, Any], calls: int, least_seconds: float = 0) -> Callable[[], float]:
        """TVM's own, which makes a call to warm up, and then loops in C++."""
        timed = candidate["timed"]
        name = timed["symbol"].encode()
        # The CPU, its number, calls, repeats, least milliseconds, and no cooling down or cache flush.
        settings = (1, 0, calls, 1, int(least_seconds * 1e3), 100, 0, 1, 0)
        timer = self._runtime.call_global(
            b"runtime.RPCTimeEvaluator",
            self._library,
            text(name),
            *(Value(INT, 0, each) for each in settings),
            text(b""),
        )
        arguments = self._arguments(timed)
        return lambda: float(np.frombuffer(held_bytes(self._runtime.call(timer, *arguments).value))[0])

    def time(self) -> list[float]:
        timer = self._timer(self._candidate, 1, _ALONE_SECONDS)
        wall, used = time.perf_counter(), time.thread_time()
        seconds = timer()
        # As in `tircost tune`, one thread is not charged for the time in which others had its core.
        share = (time.thread_time() - used) / (time.perf_counter() - wall)
        return [seconds * min(share, 1) if self._one_thread else seconds]

    def time_in_turns(self, candidates: list[dict[str, Any]], seconds: list[float]) -> list[list[float]]:
        """Two times for each candidate of the loaded shard, whose `seconds` are known roughly.

        The machine's drift falls on all alike.
        """
        calls = [max(int(_WINDOW_SECONDS / max(each, 1e-8)), 1) for each in seconds]
        timers = list(map(self._timer, candidates, calls))
        rounds = _TURNS_SECONDS / 2 * len(timers) / max(np.dot(seconds, np.add(calls, 1)), _WINDOW_SECONDS)
        rounds = int(np.clip(rounds, _FEWEST_ROUNDS, _MOST_ROUNDS))
        halves = [[[timer() for timer in timers] for _ in range(rounds)] for _ in range(2)]
        return np.quantile(halves, _QUIET_SHARE, axis=1).T.tolist()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
