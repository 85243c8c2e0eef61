"""What a front end gives: a network with resolved shapes, and a reference to compare its library with."""

import os
import time
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from statistics import median
from typing import Any

import numpy as np

from _tircost_base.errors import TircostError
from tircost.frontends.ranges import FIXED, Ranges, Shape, samples, shape_at
from tircost.verify.network_inputs import Extreme
from tircost.verify.tolerance import is_float, tolerance

Arrays = dict[str, np.ndarray]
_TIMING_SECONDS = 0.3
_MOST_RUNS = 200
_MOST_NUDGED = 2**22  # Elements of weights. The smallest, such as biases and scales, reach every layer.


def nudge_for(dtype: Any, is_rounded: bool) -> float:
    """The share by which one operator's rounding may move a value: a few of its last digits, or of a bfloat16's."""
    return tolerance("bfloat16" if is_rounded else dtype, 1) / 4


class Network(ABC):
    is_portable = True  # Whether it can be pickled, so that `run` can have a process of its own.
    # Equal only for networks that compute the same. With one, its library is cached.
    digest: str | None = None
    reference: str  # What `run` uses, by name.
    inputs: dict[str, tuple[Shape, np.dtype]]  # Shapes and types, in the order of the arguments.
    ranges: Ranges = FIXED  # Of the sizes that vary.
    # Whether the reference has to run all over the ranges. Else the sizes that it refuses are not compared.
    runs_at_every_size = True
    outputs: list[str]
    # For an integer input that only picks rows of tables, the length of the shortest.
    index_limits: Mapping[str, int] = {}
    operators: Collection[str] = ()  # As the network's own format spells them.
    weights: Collection[str] = ()  # The inputs that keep their values in every sample.
    seed_input: str | None = None  # The input that decides its random numbers.
    extremes: Sequence[Extreme] = tuple(Extreme)  # On which the reference is to be trusted.
    # Whether the reference is only one implementation of a standard, with a `second_opinion`.
    has_quirks = False
    knows_what_is_undefined = False  # Whether `is_undefined_on` tells.

    @abstractmethod
    def to_relax(self) -> Any:
        """A Relax IRModule whose `main` takes the inputs and holds the weights."""

    @abstractmethod
    def run(self, inputs: Arrays, cores: int) -> tuple[Arrays, float]:
        """The right outputs, and the reference's latency on `cores` of this machine's CPU."""

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape for name, (shape, _) in self.inputs.items()}

    def evaluate(self, inputs: Arrays) -> Arrays:
        """The right outputs. Override it to spare the timing."""
        return self.run(inputs, 1)[0]

    def simplified(self) -> "Network":
        """The same network in a form to try when TVM fails on this one."""
        return self

    def limited_like(self, mod: Any) -> "Network":
        """The same network, whose reference refuses data that give a size for which `mod` has no room."""
        return self

    def with_fallback_reference(self) -> "Network | None":
        """The same network with another reference, to try if this one accepts no inputs."""
        return None

    def variations(self, inputs: Arrays, is_rounded: bool = False) -> Iterator[Arrays]:
        """Other outputs that the reference gives with as much right. There may be no end to them.

        `is_rounded` says that the library rounds to bfloat16.
        """
        floats = {name: each for name, each in inputs.items() if is_float(each.dtype)}
        weights = sorted(floats.keys() & set(self.weights), key=lambda name: (floats[name].size, name))
        totals = accumulate(floats[name].size for name in weights)
        for name, total in zip(weights, totals, strict=True):
            if total > _MOST_NUDGED and name != weights[0]:
                del floats[name]
        rng = np.random.default_rng(0)
        while floats:
            shares = {
                name: nudge_for(each.dtype, is_rounded) * rng.uniform(-1, 1, each.shape)
                for name, each in floats.items()
            }
            for sign in (1, -1):  # A tie that one does not break, the other does.
                nudged = {name: each * (1 + sign * shares[name]) for name, each in floats.items()}
                yield self.evaluate(
                    inputs | {name: np.asarray(each, floats[name].dtype) for name, each in nudged.items()}
                )

    def second_opinion(self, inputs: Arrays) -> Arrays | None:
        """The outputs by another implementation of the same standard."""
        return None

    def is_undefined_on(self, inputs: Arrays) -> bool:
        """Whether an operator gets values for which the reference defines no result."""
        return False

    def opened(self) -> tuple["Network", dict[str, str]]:
        """The network with its inner values as outputs, in the order of their making, and what makes each."""
        return self, {name: f"the output {name}" for name in self.outputs}

    def evaluate_each_operator(self, inputs: Arrays, values: Arrays) -> Arrays:
        """Each output of `opened`, as its operator makes it from operands that are taken from `values`."""
        return self.evaluate(inputs)

    def sample_sizes(self, given: Arrays) -> list[dict[str, int]]:
        """The values of the sizes that vary, for each run that is compared with the reference."""
        return samples(self.shapes, self.ranges, given)

    def sample_inputs(self, given: Arrays, seed: int, sizes: Mapping[str, int] = {}) -> Arrays:
        return sample_inputs(self.inputs, given, seed, self.index_limits, sizes)


def sample_inputs(
    inputs: Mapping[str, tuple[Shape, np.dtype]],
    given: Arrays,
    seed: int,
    index_limits: Mapping[str, int] = {},
    sizes: Mapping[str, int] = {},
) -> Arrays:
    """Random values for the inputs not given. Integers that are no indices are 0 or 1, like most masks.

    `sizes` has a value for each size that varies. Those given are cut to them, or repeated.
    """
    rng, arrays = np.random.default_rng(seed), {}
    for name, (declared, dtype) in inputs.items():
        shape = shape_at(declared, sizes)
        if name in given and (given[name].size or not sizes):
            values = _of_type(name, given[name], dtype)
            for axis, size in enumerate(shape if sizes else ()):
                if size != values.shape[axis]:
                    values = values.take(range(size), axis, mode="wrap")
        elif dtype.kind in "biu":
            values = rng.integers(0, index_limits.get(name, 2), shape)
        else:
            values = rng.uniform(-1, 1, shape)
        arrays[name] = np.asarray(values, dtype, order="C")
    return arrays


def _of_type(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind in "biu" or is_float(array.dtype):
        with np.errstate(all="ignore"):
            cast = array.astype(dtype, copy=False)  # Weights may be among the inputs.
        if dtype.kind not in "biu" or np.array_equal(cast, array):
            return cast
    raise TircostError(f"the input {name} is {dtype}, which does not hold the values that were given.")


def read_arrays(path: str | os.PathLike[str]) -> Arrays:
    try:
        with np.load(path, allow_pickle=False) as file:
            return dict(file)
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise TircostError(f"{path} is not an .npz file of numbers. Write it with numpy.savez.") from None


def clock_for(one_thread: bool) -> Callable[[], float]:
    return time.thread_time if one_thread else time.perf_counter  # CPU time leaves other processes out.


def latency(run: Callable[[], Any], one_thread: bool, seconds: float = _TIMING_SECONDS) -> float:
    """The median seconds of calls that take about `seconds` in all. Make one call first, to warm up."""
    clock = clock_for(one_thread)
    times: list[float] = []
    while sum(times) < seconds and len(times) < _MOST_RUNS:
        start = clock()
        run()
        times.append(clock() - start)
    return median(times)
