"""Fits the prices in featurize/features/cost.py to a corpus, and prints them for that file.

    cycles.py [LOG...] [--gigahertz F]

Fast candidates weigh most, and large errors count linearly. A price that the corpus cannot tell stays as it is.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

import tuning_logs
from costmodel import objective
from featurize.features import cost
from featurize.frames import batches

_TABLES = ("ISSUE", "MULTIPLY_ADD", "LATENCY", "MEMORY", "SET_UP", "LAUNCH")
_FORMULAS = ("latency_per_element", "issue_per_element", "memory_per_element", "estimated_cycles")
_CENTRING = 0.6  # The share of a kernel's mean error that is forgiven. The rest keeps the prices in cycles.
_LINEAR_BEYOND, _PULL = 0.3, 0.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="*", default=[Path(tuning_logs.__file__).with_name("corpus") / "cpu"])
    parser.add_argument("--gigahertz", type=float, default=3.2)
    options = parser.parse_args()

    log = tuning_logs.read(*options.logs)
    was_timed = [notes.get("probe", 0) is not None for notes in log.notes()]
    records = log.records[~log.records.failed & was_timed]
    parts = [
        (group.index.to_numpy(), stores)
        for target, group in records.reset_index(drop=True).groupby("target")
        for stores in batches(log.schedules(group), target, None)
    ]
    groups = pd.factorize(records.workload + records.target + records.device)[0]
    weight = objective.labels(records.seconds.to_numpy(), groups)[1]
    measured = np.log(records.seconds.to_numpy() * options.gigahertz * 1e9)
    prices = [(getattr(cost, table), name) for table in _TABLES for name in getattr(cost, table)]
    start = np.log([table[name] for table, name in prices])

    def errors(logs: np.ndarray) -> np.ndarray:
        for (table, name), price in zip(prices, np.exp(logs), strict=True):
            table[name] = price
        cycles = np.ones(len(records))
        for rows, stores in parts:
            for formula in _FORMULAS:
                vars(stores).pop(formula, None)
            np.add.at(
                cycles, rows[stores.candidate.astype(int)], stores.estimated_cycles * (stores.untimed == 0)
            )
        error = np.log(cycles) - measured
        error -= _CENTRING * (np.bincount(groups, weight * error) / np.bincount(groups, weight))[groups]
        softened = _LINEAR_BEYOND * np.sqrt(2 * (np.hypot(1, error / _LINEAR_BEYOND) - 1)) * np.sign(error)
        return np.append(np.sqrt(weight) * softened, _PULL * (logs - start))

    for label, logs in (("before", start), ("after", least_squares(errors, start, max_nfev=15).x)):
        print(f"Error {label}: {np.sqrt(np.mean(errors(logs) ** 2)):.4f}")
    for table in _TABLES:
        print(table, "=", {name: float(f"{price:.2g}") for name, price in getattr(cost, table).items()})


if __name__ == "__main__":
    main()
