"""Each kernel's time inside a compiled network."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from _tircost_base.errors import TircostError
from tircost.backend import backend_for
from tircost.frontends.network import clock_for, latency, sample_inputs
from tircost.frontends.ranges import samples
from tircost.runtime.model import CompiledModel
from tircost.targets import cores_of

_SECONDS, _LEAST_RUNS, _MOST_RUNS = 1.0, 3, 100
_MACHINERY = "vm.builtin."


class Profile(NamedTuple):
    kernels: pd.DataFrame  # kernel, calls, seconds (of one call), share, predicted, alone
    seconds: float  # Of the whole network, with nothing watched.
    has_ranges: bool  # Then `predicted` and `alone` are for the largest sizes.


def profile(library: str | os.PathLike[str], inputs: Mapping[str, Any] | None = None) -> Profile:
    """Inputs that are not given are random. A size that varies is theirs, or else an awkward one."""
    model, given = CompiledModel(library), {name: np.asarray(each) for name, each in (inputs or {}).items()}
    if unknown := sorted(given.keys() - model.inputs.keys()):
        raise TircostError(f"the model has no input {unknown[0]}. Its inputs are {', '.join(model.inputs)}.")
    declared = {name: (shape, np.dtype(dtype)) for name, (shape, dtype) in model.inputs.items()}
    sizes = samples({name: shape for name, (shape, _) in declared.items()}, model.ranges, given)[0]
    arrays = sample_inputs(declared, given, 0, sizes=sizes)
    model(arrays)
    one_thread = cores_of(model.target) == 1
    whole, clock = latency(lambda: model(arrays), one_thread), clock_for(one_thread)

    run: dict[str, list[float]] = defaultdict(list)
    started, wait = 0.0, (lambda: None) if backend_for(model.target).runs_in_process else model._device.sync

    def watch(_function: Any, name: str, before: bool, *_: Any) -> None:
        nonlocal started
        wait()
        if before:
            started = clock()
        else:
            ended = clock()
            run[name].append(ended - started)

    model._machine.set_instrument(watch)
    runs = min(max(int(_SECONDS / max(whole, 1e-6)), _LEAST_RUNS), _MOST_RUNS)
    for _ in range(runs):
        model(arrays)
    # The machine's own steps take next to no time, so theirs is what watching costs.
    watching = min(median(times) for name, times in run.items() if name.startswith(_MACHINERY))
    totals: dict[str, Any] = {}
    for name, times in ((name, times) for name, times in run.items() if not name.startswith(_MACHINERY)):
        facts, by_run = (
            model._description.kernels.get(name, {}),
            np.array_split(np.array(times) - watching, runs),
        )
        row = totals.setdefault(facts.get("task", name), [0, 0.0, facts])
        row[0] += len(times) // runs
        row[1] += max(median(each.sum() for each in by_run), 0)
    everything = sum(seconds for _, seconds, _ in totals.values()) or 1
    rows = [
        (
            name,
            calls,
            seconds / max(calls, 1),
            seconds / everything,
            *(facts.get(each) or math.nan for each in ("predicted", "alone")),
        )
        for name, (calls, seconds, facts) in totals.items()
    ]
    table = pd.DataFrame(rows, columns=["kernel", "calls", "seconds", "share", "predicted", "alone"])
    return Profile(table.sort_values("share", ascending=False, ignore_index=True), whole, bool(model.ranges))
