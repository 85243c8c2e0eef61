"""Brings an older model file's `model.json` to the form that `learning/modelfile.py` writes.

It runs once, as the file is opened, so no other code knows of older models. Feature files have `data/migrations.py`.
"""

from typing import Any


def _upgrade_time_model(fields: dict[str, Any]) -> dict[str, Any]:
    # An earlier model keeps its estimates for CPUs. The roofs, which are only typical, came with `corpus_cpus`.
    return {"corpus_cpus": {}, "has_cpu_roofs": "corpus_cpus" in fields, "carry_over": 1.0} | fields


def upgrade(index: dict[str, Any]) -> dict[str, Any]:
    """The content of `model.json`, with every key that an older file leaves out."""
    # No custom features, no parameters for xgboost, and no time model.
    absent: dict[str, Any] = {"extra": [], "params": None, "seconds": None}
    stages = [{"estimate": False, "gain": 0} | stage for stage in index["stages"]]
    index = absent | index | {"stages": stages}
    if index["seconds"] is not None:
        index["seconds"] = _upgrade_time_model(index["seconds"])
    return index
