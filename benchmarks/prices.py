"""Fits the prices in featurize/features/cpu_time.py or card_time.py to a corpus, and prints them for that file.

    prices.py tuning_logs/corpora/cpu
    prices.py tuning_logs/corpora/{h200,h100} PUBLIC/a100-resnet34

Fast candidates weigh most, and large errors count linearly. A price that the corpus cannot tell stays as it is.
"""

import argparse
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd

import featurize
import tuning_logs
from costmodel.data.extraction import Extraction, replayed
from costmodel.learning import objective
from costmodel.learning.time_model import CALL_NS
from costmodel.pretrained.rebuild import undisturbed_seconds
from featurize.features import card_time, cpu_time
from featurize.formula_compiler import compute
from featurize.frames import batches

_CENTRING = 0.5  # The share of a kernel's mean error that is forgiven. The rest keeps the prices in cycles.
_LINEAR_BEYOND, _PULL, _STEPS = 0.25, 1.0, 15
_PHYSICAL = {
    ("pipes", "multiply_add_slots"),
    ("memory", "memory_cycles"),
    ("issue", "scheduler.sum_cycles"),
    ("tensor", "scheduler.tensor_cycles"),
    ("waits", "wave.tensor_cycles"),
    ("memory", "bandwidth_cycles"),
    ("stalls", "launch_cycles"),
}  # No kernel is priced beyond these.


def counts(log: tuning_logs.Log, records: pd.DataFrame, names: tuple[str, ...]) -> pd.DataFrame:
    """These columns of every statement, with its `record` and a number for its `kernel`."""
    frames, start, kernels = [], 0, 0
    for some, parts in replayed(log, records, Extraction(show_progress=True)):
        for part in parts:
            owners = {number: start + position for position, number in part.numbers.items()}
            for batch in batches(part.walk, part.target, None):
                s = batch.statements
                frame = pd.DataFrame(compute(s, names).T, columns=list(names))
                frames.append(
                    frame.assign(record=pd.Series(s.candidate).map(owners), kernel=s.kernel + kernels)
                )
                kernels += s.kernel.max() + 1
        start += len(some)
    return (
        pd.concat(frames).dropna(subset="record").query("untimed == 0").astype({"record": int, "kernel": int})
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="+")
    log = tuning_logs.read(*parser.parse_args().logs)
    records = log.records.assign(seconds=undisturbed_seconds(log))
    records = records[~records.failed & ~records.cut_short]
    is_gpu = featurize.machine(records.target.iloc[0]).is_gpu
    prices, scale = (
        (card_time.PRICES, "card_ns_per_cycle") if is_gpu else (cpu_time.PRICES, "cpu_ns_per_cycle")
    )
    tables = {name: dict(table) for name, table in {**prices.limits, "stalls": prices.stalls}.items()}
    keys = [(table, name) for table in tables for name in tables[table]]
    frame = counts(log, records, (*dict.fromkeys(name for _, name in keys), scale, "untimed"))
    stores = SimpleNamespace(**{name: frame[name].to_numpy() for name in frame})
    prices = replace(prices, limits={name: tables[name] for name in prices.limits}, stalls=tables["stalls"])
    if is_gpu:
        prices = replace(prices, together=lambda s, size: np.bincount(s.kernel, size)[s.kernel])

    groups = pd.factorize(records.workload + records.target + records.device)[0]
    weight = objective.labels(records.seconds.to_numpy(), groups)[1]
    weight = weight * np.isin(np.arange(len(records)), stores.record)
    free = np.array([key not in _PHYSICAL for key in keys])

    def forgiven(values: np.ndarray) -> np.ndarray:
        return values - _CENTRING * (values - objective.centred(values, weight, groups))

    start = np.log([tables[table][name] for table, name in keys])
    logs = start.copy()
    for step in range(_STEPS + 1):
        for (table, name), price in zip(keys, np.exp(logs), strict=True):
            tables[table][name] = price
        parts = prices.parts(stores)
        times = np.array(
            [np.bincount(stores.record, parts[key] * vars(stores)[scale], len(records)) for key in keys]
        )
        total = times.sum(axis=0) + CALL_NS
        error = np.log(total * 1e-9 / records.seconds.to_numpy())
        if step in (0, _STEPS):
            median, far = np.exp(np.quantile(np.abs(error[weight > 0]), [0.5, 0.9]))
            print(f"Error {'after' if step else 'before'}: {median:.3f}x in the median, {far:.3f}x at 90%")
        # A part's share of the time is also the slope of log time against its log price.
        error, slopes = forgiven(error), np.array([forgiven(each) for each in times[free] / total])
        pulls = slopes * weight / np.hypot(1, error / _LINEAR_BEYOND)
        curvature = pulls @ slopes.T + _PULL * np.eye(len(slopes))
        logs[free] -= np.linalg.solve(curvature, pulls @ error + _PULL * (logs - start)[free]).clip(-0.5, 0.5)
    for title, table in tables.items():
        print(f'"{title}":', {name: float(f"{price:.2g}") for name, price in table.items()})


if __name__ == "__main__":
    main()
