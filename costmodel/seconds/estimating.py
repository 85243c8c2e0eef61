"""Programs in, seconds out."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import featurize
from costmodel.data import inputs
from costmodel.learning import modelfile, provenance
from costmodel.learning.time_model import CALL_NS, CARD_ESTIMATE, TimeModel
from costmodel.seconds import rates, roofs, uncertainty
from costmodel.seconds.cold_cache import Cold, cold_bytes, with_fetching
from featurize.features.card_time import CARD_CAUSES
from featurize.features.causes import CAUSES
from featurize.rows import as_statements
from featurize.walker import as_programs

_UNCORRECTED = TimeModel([], [], (-0.7, 0.9), {}, [], [])


@dataclass(frozen=True)
class Estimates:
    table: pd.DataFrame  # As `Ranker.estimate` gives it.
    causes: pd.DataFrame  # The `seconds` of each program, split by cause.
    reasons: list[list[str]]  # Why each program's interval is wider than usual. Its `note` joins them.


def note_of(reasons: list[str]) -> str:
    return "; ".join(reasons)


@lru_cache(maxsize=4)
def _pretrained_time_model(path: Path) -> TimeModel:
    return modelfile.read(path).time_model or _UNCORRECTED


def _time_model_for(own: TimeModel | None, target: Any, machine: rates.Rates) -> TimeModel:
    """A model that has learned no seconds on this class of device borrows the pretrained one's."""
    if own and any(rates.is_gpu_kind(kind) == machine.machine.is_gpu for kind in own.kinds):
        return own
    return _pretrained_time_model(provenance.pretrained_path(target or {"kind": "llvm"}))


def _ns_by_cause(stores: pd.DataFrame, time_model: TimeModel) -> np.ndarray:
    """Of each store, by the estimate that the time model corrects."""
    shares, column = stores[[f"{cause}_share" for cause in CAUSES]].to_numpy(), "estimated_ns"
    if CARD_ESTIMATE in time_model.inputs:
        on_card = stores[[f"card_{cause}_share" for cause in CARD_CAUSES]].set_axis(CARD_CAUSES, axis=1)
        on_card = on_card.reindex(columns=list(CAUSES), fill_value=0.0).to_numpy()
        shares, column = np.where(stores[["is_gpu"]].to_numpy(), on_card, shares), "card_ns"
    return shares * (stores[column].to_numpy() * ~stores["untimed"].to_numpy())[:, None]


def _seconds_by_cause(
    features: pd.DataFrame, count: int, time_model: TimeModel, machine: rates.Rates
) -> np.ndarray:
    """Each program's seconds by cause, before any learned correction."""
    stores = as_statements(features)[0]
    times = _ns_by_cause(stores, time_model)
    typical = np.zeros((count, len(CAUSES)))
    np.add.at(typical, stores.index.get_level_values(0), times)
    typical[:, list(CAUSES).index("launch")] += CALL_NS
    factors = machine.factors()
    busy = typical * [cause in factors for cause in CAUSES]
    rated = typical * [factors.get(cause, 0) for cause in CAUSES]
    waiting = (typical - busy) * (rated.sum(axis=1) / busy.sum(axis=1))[:, None]
    return (rated + waiting) * 1e-9


def from_features(
    own: TimeModel | None, features: pd.DataFrame, count: int, target: Any, fetching: Any = 0.0
) -> Estimates:
    """For a frame of `featurize.extract`, whose candidates are numbered below `count`.

    `fetching` is the seconds that each would take only to fetch what is cold.
    """
    machine = rates.of(target)
    time_model = _time_model_for(own, target, machine)
    matrix = inputs.build(features, features.index.get_level_values(0).to_numpy(), count, time_model.inputs)
    priced = machine
    if machine.device in time_model.devices:  # The model knows its speed, so a calibration would count twice.
        priced = replace(machine, cpu=machine.machine.cpu)
    elif machine.device:
        priced = replace(machine, reference=time_model.corpus_cpus.get(machine.kind))
    has_work = ~np.isnan(matrix).all(axis=1)
    share = 1.0 if machine.kind in time_model.kinds else time_model.carry_over
    learned_factor = np.exp(np.where(has_work, share * time_model.log_factor(matrix), 0))
    causes = _seconds_by_cause(features, count, time_model, priced) * learned_factor[:, None]
    has_roofs = machine.machine.is_gpu or time_model.has_cpu_roofs
    least = roofs.least_seconds(features, count, machine) if has_roofs else (np.zeros(count), np.zeros(count))
    for cause, roof in zip(("arithmetic", "memory"), least, strict=True):
        causes[:, list(CAUSES).index(cause)] += (roof - causes.sum(axis=1)).clip(0)
    warm = causes.sum(axis=1)
    seconds = with_fetching(warm, fetching)
    causes[:, list(CAUSES).index("memory")] += seconds - warm

    sources = [
        *uncertainty.from_programs(features, count),
        uncertainty.from_missing_instructions(features, count, machine),
        *uncertainty.from_extrapolation(time_model, matrix, machine),
    ]
    added = np.sqrt(sum(each.half_widths**2 for each in sources))
    error_scale = time_model.error_scale(matrix)
    below, above = (np.hypot(quantile * error_scale, added) for quantile in time_model.quantiles)
    reasons = [[each.reason for each in sources if each.half_widths[at]] for at in range(count)]
    floor = np.maximum(np.maximum(*least), fetching if has_roofs else 0)
    table = {
        "seconds": seconds,
        "low": np.clip(seconds / np.exp(below), floor, seconds),
        "high": seconds * np.exp(above),
        "note": pd.array([note_of(each) for each in reasons], "str"),
    }
    index = pd.RangeIndex(count, name="candidate")
    return Estimates(pd.DataFrame(table, index), pd.DataFrame(causes, index, list(CAUSES)), reasons)


def estimate(
    own: TimeModel | None,
    programs: Any,
    target: Any,
    bindings: Mapping[Any, int] | None = None,
    cold: Cold = False,
) -> Estimates:
    programs = as_programs(programs)
    features = featurize.extract(programs, target, bindings)
    fetching = cold_bytes(programs, target, bindings, cold) * rates.of(target).seconds_per_byte(np.inf)
    return from_features(own, features, len(programs), target, fetching)
