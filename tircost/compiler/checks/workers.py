"""What the harness's workers do. Each is a new process, so this imports little."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tircost.frontends.network import Arrays, Network, clock_for, latency
from tircost.measure.building import compile_kernel
from tircost.measure.kernel_runner import set_threads
from tircost.runtime.model import CompiledModel
from tircost.verify.network_compare import Explanation, NetworkTolerance, explain

RUN_SECONDS = 900.0
_SLOW_SECONDS = 2.0  # A run this long, as an untuned network's is, needs no warm-up and is not repeated.
_TURNS, _TURN_SECONDS = 9, 0.03
_VARIATION_SECONDS, _FEWEST_VARIATIONS = 20.0, 6
_NEAR_TIES = 1e-3  # Among the integers of one kernel, when the one to blame is sought.

_held: list[Network] = []


def hold(network: Network) -> None:
    """A worker keeps its network, and so the session that runs it, from one call to the next."""
    _held[:] = [network]


def with_held(function: Callable[..., Any], *args: Any) -> Any:
    return function(*_held, *args)


def method_of(network: Network, method: str, *args: Any) -> Any:
    return getattr(network, method)(*args)


def _variations(network: Network, inputs: Arrays, rounding: NetworkTolerance) -> Iterator[Arrays]:
    deadline = time.monotonic() + _VARIATION_SECONDS
    with suppress(Exception):  # A nudge may take the reference where it fails. Fewer variations excuse less.
        for count, each in enumerate(network.variations(inputs, rounding.narrowest == "bfloat16"), 1):
            yield each
            if count >= _FEWEST_VARIATIONS and time.monotonic() > deadline:
                return


def explain_outputs(
    network: Network, inputs: Arrays, found: Arrays, wanted: Arrays, rounding: NetworkTolerance
) -> dict[str, Explanation]:
    return explain(found, wanted, _variations(network, inputs, rounding), rounding)


@cache
def _model(path: Path, cores: int) -> CompiledModel:
    set_threads(cores)
    return CompiledModel(path)


def run_library(path: Path, cores: int, inputs: Arrays, is_timed: bool) -> tuple[Arrays, float]:
    model, clock = _model(path, cores), clock_for(cores == 1)
    started = clock()
    outputs = model(inputs)
    seconds = clock() - started
    if is_timed and seconds < _SLOW_SECONDS:
        seconds = latency(lambda: model(inputs), cores == 1)
    return outputs, seconds


def run_in_turns(paths: Sequence[Path], cores: int, sets: Sequence[Arrays]) -> list[list[float]]:
    """For each library, its latency on each set of inputs. They take turns, since a machine's speed drifts."""
    models = [_model(path, cores) for path in paths]

    def turn(model: CompiledModel, inputs: Arrays) -> float:
        model(inputs)
        return latency(lambda: model(inputs), cores == 1, _TURN_SECONDS)

    times = [[[turn(model, each) for model in models] for each in sets] for _ in range(_TURNS)]
    paces = np.mean(times, axis=2, keepdims=True)  # The machine's, in each turn.
    return (np.median(times / paces, axis=0) * np.median(paces, axis=0)).T.tolist()


def first_wrong_kernel(
    untuned: Path, programs: dict[str, tvm.IRModule], inputs: Arrays, rounding: NetworkTolerance
) -> str | None:
    """At each call in the untuned library, give the scheduled kernel the same arguments."""
    model = CompiledModel(untuned)
    compiled = {name: compile_kernel(program, model.target)["main"] for name, program in programs.items()}
    copies: list[Any] = []
    shares: list[tuple[str, float]] = []  # Of each call's elements that differ.

    def watch(_function: Any, name: str, before: bool, _result: Any, *arguments: Any) -> None:
        if name not in compiled:
            return
        if before:
            copies[:] = [each if isinstance(each, int) else each.copyto(each.device) for each in arguments]
            compiled[name](*copies)
            return
        pairs = [(a, b) for a, b in zip(copies, arguments, strict=True) if not isinstance(a, int)]
        masks = [rounding.exceeded(a.numpy(), b.numpy()) for a, b in pairs]
        shares.extend((name, float(each.mean())) for each in masks if each.any())

    model._machine.set_instrument(watch)
    model(inputs)
    plainly_wrong = [name for name, share in shares if share > _NEAR_TIES]
    return next(iter(plainly_wrong or [name for name, _ in shares]), None)
