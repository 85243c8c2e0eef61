"""Supplies the columns that an older feature file lacks, so that a newer model can score it.

A user may read such a file with pandas and pass the frame, so the features are upgraded where a frame becomes a
model's inputs. They are approximations, or NaN: a model that is trained on the file does not get them as inputs.
"""

import re

import numpy as np
import pandas as pd

from featurize.cpus import kind_number
from featurize.features import CPU_DETAIL_COLUMNS
from featurize.features.card_time import CARD_CAUSES

OPTIONAL_RECORD_COLUMNS = {"cut_short": False}  # With the value that their absence stands for.

_INTEGER_OPERATIONS = ["int_addsub", "int_mul", "int_divmod"]
_SOURCES_OF_DATA_WORK = {
    *("work", "executions", "selects", "float_ops", "float_cmp", "resident_blocks"),
    *_INTEGER_OPERATIONS,
}
_SOURCES_OF_TIME = {
    *("estimated_cycles", "is_gpu"),
    *("issue_per_element", "memory_per_element", "l3_misses_per_element"),
}
_CPU_GHZ, _GPU_GHZ, _CYCLES_PER_L3_MISS = 3.6, 1.75, 2.7


def _cpu_kind(target: str) -> float:
    """A record's target is JSON, or empty."""
    named = re.search(r'"mcpu":\s*"([^"]*)"', target)
    return float(kind_number(named[1] if named else ""))


def upgrade_records(table: pd.DataFrame) -> pd.DataFrame:
    """A feature file's rows, with every column that follows from their record."""
    if "cpu_kind" not in table and "estimated_ns" in table:
        kinds = {each: _cpu_kind(each) for each in table["target"].unique()}
        table = _with_columns(table, table["target"].map(kinds).to_frame("cpu_kind"))
    return _with_columns(table, pd.DataFrame(OPTIONAL_RECORD_COLUMNS, table.index))


def upgrade_features(features: pd.DataFrame) -> pd.DataFrame:
    """The frame itself if it is current, or is not one of ours. Otherwise, a copy with the newer columns."""
    present = set(features.columns.tolist())
    if "data_work" not in present and present >= _SOURCES_OF_DATA_WORK:
        features = _with_columns(features, _work_columns(features))
    if "estimated_ns" not in present and present >= _SOURCES_OF_TIME:
        features = _with_columns(features, _time_columns(features))
    if "card_ns" not in present and "estimated_ns" in features:
        features = _with_columns(features, _card_columns(features))
    if "dots" not in present and "estimated_ns" in features:
        features = _with_columns(features, pd.DataFrame({"dots": 0.0}, features.index))
    if not present.issuperset(CPU_DETAIL_COLUMNS) and "estimated_ns" in features:
        features = _with_columns(features, pd.DataFrame(np.nan, features.index, CPU_DETAIL_COLUMNS))
    return features


def _with_columns(old: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    missing = [name for name in added if name not in old]
    return pd.concat([old, added[missing]], axis=1) if missing else old


def _work_columns(old: pd.DataFrame) -> pd.DataFrame:
    # Where a store chooses between floats, its integer arithmetic is that of the conditions.
    chooses_floats = (old["selects"] > 0) & (old["float_ops"] + old["float_cmp"] > 0)
    condition_operations = old[_INTEGER_OPERATIONS].sum(axis=1).where(chooses_floats, 0)
    data_work = old["work"] - old["executions"] * condition_operations
    return pd.DataFrame({"data_work": data_work, "launchable_blocks": old["resident_blocks"]})


def _card_columns(old: pd.DataFrame) -> pd.DataFrame:
    """From the earlier estimate. A share that the file lacks too is unknown."""
    shares = old.reindex(columns=[f"{cause}_share" for cause in CARD_CAUSES])
    return shares.add_prefix("card_").assign(card_ns=old["estimated_ns"], card_capability=np.nan)


def _time_columns(old: pd.DataFrame) -> pd.DataFrame:
    """Those of the group `causes` that models read, from the estimated cycles."""
    is_gpu = old["is_gpu"].astype(bool)
    nanoseconds = old["estimated_cycles"] / np.where(is_gpu, _GPU_GHZ, _CPU_GHZ)
    cycles = old["issue_per_element"] + old["memory_per_element"]
    memory_share = (_CYCLES_PER_L3_MISS * old["l3_misses_per_element"] / cycles).fillna(0)
    return pd.DataFrame({"estimated_ns": nanoseconds, "memory_share": memory_share.where(~is_gpu, 0)})
