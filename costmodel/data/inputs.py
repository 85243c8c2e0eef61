"""From a per-store frame to the model's inputs: one row a candidate.

An input's name is `view.column`. A saved model keeps these names, so a name never changes its meaning.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from featurize.features import CPU_DETAIL_COLUMNS
from featurize.features.card_time import CARD_CAUSES
from featurize.features.causes import CAUSES
from featurize.rows import ADDITIVE_COLUMNS, LOWERING_COLUMNS, as_statements

_VIEWS = {
    "main": "of the store that does the most work",
    "second": "of the costliest other store",
    "rest": "averaged by cost over the stores after the main one and the second",
    "mean": "averaged over stores by their cost",
    "sum": "summed over stores",
    "rate": "summed over stores, for each unit of useful work",
    "record": "of the record",
}
# The columns that add up over a candidate's stores: those that add up within a statement, and some more.
_SUMMED = ADDITIVE_COLUMNS - {"total_float_ops"} | {
    *("executions", "allocation_bytes", "parallel_launches", "unrolled_statements", "barriers")
}
# Trees gain nothing from these.
_ONLY_EXPLAIN = {f"{cause}_share" for cause in CAUSES} - {"memory_share"} | {"peak_ns", "touched_bytes"}
# On a CPU these say nothing new.
_OF_CARDS = {"card_ns", "card_capability", *(f"card_{cause}_share" for cause in CARD_CAUSES)}
# A model starts from the first that it has.
ESTIMATES = ("rate.card_ns", "rate.estimated_ns", "rate.estimated_cycles")
LARGEST = 1e30  # xgboost refuses what float32 cannot hold.


def input_names(features: pd.DataFrame, per_store: bool = True, own: Sequence[str] = ()) -> list[str]:
    """The inputs to train on. Without `per_store`, the frame has one row a candidate.

    `own` names the columns of the user's features.
    """
    unread = {"untimed", *_ONLY_EXPLAIN, *(LOWERING_COLUMNS if "statement_share" in features else ())}
    is_cpu = "is_gpu" in features and not features["is_gpu"].any()
    if is_cpu:
        unread |= _OF_CARDS
    elif "is_gpu" in features and features["is_gpu"].all():
        unread.update(CPU_DETAIL_COLUMNS)
    columns = [str(name) for name in features.select_dtypes(["number", "bool"]) if name not in unread]
    if not per_store:
        return [f"record.{column}" for column in columns]
    # Nothing is known of the columns that a user made, so all of them are summed.
    summed = _SUMMED if "estimated_cycles" in features else columns
    columns = [column for column in columns if column not in own]
    amounts = [column for column in columns if column in summed]
    views = {"main": columns, "second": columns, "mean": columns, "sum": amounts, "rate": amounts}
    views["rest"] = columns if is_cpu else []
    return [f"{view}.{column}" for view, chosen in views.items() for column in chosen] + summed_inputs(own)


def summed_inputs(columns: Sequence[str]) -> list[str]:
    """Every input of columns that are summed, as the user's are."""
    return [f"{view}.{column}" for column in columns for view in _VIEWS if view not in ("rest", "record")]


def work_column(names: Sequence[str]) -> str:
    """The column that picks the main store. A model that was trained without `data_work` never reads it."""
    return "data_work" if "sum.data_work" in names else "work"


def is_input(name: str) -> bool:
    view, _, column = name.partition(".")
    return view in _VIEWS and bool(column)


def needed_columns(names: Iterable[str]) -> list[str]:
    """The feature columns that these inputs are made from."""
    return list(dict.fromkeys(name.partition(".")[2] for name in names))


@lru_cache(maxsize=16)
def _layout(names: tuple[str, ...]) -> tuple[list[str], dict[str, np.ndarray]]:
    """The needed columns, and for each view its inputs' positions beside their columns' positions."""
    position = {column: at for at, column in enumerate(needed_columns(names))}
    pairs: dict[str, list[tuple[int, int]]] = {}
    for at, name in enumerate(names):
        view, _, column = name.partition(".")
        pairs.setdefault(view, []).append((at, position[column]))
    return list(position), {view: np.array(each).T for view, each in pairs.items()}


def _work_and_cost(features: pd.DataFrame, work_name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each store's useful work and cost, and whether it is timed."""

    def column(name: str, default: np.ndarray | float) -> np.ndarray:
        values = features[name].to_numpy(float) if name in features else np.full(len(features), default)
        return np.nan_to_num(values).clip(0, LARGEST)

    operations = column("executions", 1) * (1 + column("float_ops", 0))
    work = column(work_name, column("work", operations))
    useful_work = work / column("recomputation", 1).clip(1)
    return useful_work, column("estimated_cycles", work), column("untimed", 0) == 0


def _mean(block: np.ndarray, weights: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Like a geometric mean of each run of rows, but defined at zero and below."""
    return np.sinh(np.add.reduceat(np.arcsinh(block) * weights, starts) / np.add.reduceat(weights, starts))


def build(features: pd.DataFrame, owners: np.ndarray, count: int, names: Sequence[str]) -> np.ndarray:
    """A float32 matrix of `count` candidates by `names`. `owners` gives each row's candidate, from 0.

    What a candidate lacks (a second store, or any) is NaN.
    """
    columns, views = _layout(tuple(names))
    matrix = np.full((count, len(names)), np.nan, np.float32)
    features, kept = as_statements(features)
    owners = owners[kept]
    useful, cost, timed = _work_and_cost(features, work_column(names))
    order = np.lexsort((-cost, -useful, owners))
    order = order[timed[order]]
    if not len(order):
        return matrix
    present, starts, stores = np.unique(owners[order], return_index=True, return_counts=True)
    # Each candidate's main store stays first, and its others follow by cost.
    others = -cost[order]
    others[starts] = -np.inf
    order = order[np.lexsort((others, owners[order]))]
    values, weights = features[columns].to_numpy(float)[order], cost[order, None] + 1e-9
    for view, (targets, sources) in views.items():
        rows, block = present, values[:, sources]
        if view == "second":
            rows, block = present[stores > 1], block[starts[stores > 1] + 1]
        elif view == "rest":
            is_rest, counts = np.arange(len(order)) > np.repeat(starts, stores) + 1, stores[stores > 2] - 2
            rows, block = (
                present[stores > 2],
                _mean(block[is_rest], weights[is_rest], counts.cumsum() - counts),
            )
        elif view == "mean":
            block = _mean(block, weights, starts)
        elif view == "sum":
            block = np.add.reduceat(block, starts)
        elif view == "rate":
            block = np.add.reduceat(block, starts) / useful[order[starts], None].clip(1)
        else:
            block = block[starts]
        matrix[np.ix_(rows, targets)] = block.clip(-LARGEST, LARGEST)
    return matrix


def describe_inputs(names: Iterable[str], columns: pd.DataFrame) -> pd.DataFrame:
    """Each input's `column`, `unit` and `meaning`, given the same of columns (as `featurize.describe()`)."""
    rows = {}
    for name in names:
        view, _, column = name.partition(".")
        unit, meaning = columns.loc[column, ["unit", "meaning"]] if column in columns.index else ("", column)
        unit = f"{unit}/operation" if view == "rate" and unit else unit
        rows[name] = (column, unit, f"{meaning.rstrip('.')} ({_VIEWS[view]})")
    return pd.DataFrame.from_dict(rows, orient="index", columns=["column", "unit", "meaning"])
