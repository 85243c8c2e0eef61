"""Turns a bundle's results into a tuning log."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd
import tvm
from tvm.s_tir import meta_schedule as ms

import tuning_logs
from _tircost_base.errors import TircostError
from _tircost_base.progress import progress
from _tircost_base.targets import parse
from tircost.bundle.folder import user_errors
from tircost.bundle.runner.store import RESULTS, Bundle, read_results
from tircost.measure.failure import Failure, log_fields
from tircost.tuning.journal import on_target


def _imported(log: Path, target: tvm.target.Target) -> set[tuple[Any, str]]:
    """The candidates that the log has from earlier imports, each with its device."""
    records = log / "database_tuning_record.json"
    if not records.stat().st_size:
        return set()
    found = tuning_logs.read(records)
    rows = on_target(found.records, target)
    return {
        (notes.get("candidate"), device)
        for notes, device in zip(found.notes(rows), rows["device"], strict=True)
    }


def _failure(result: dict[str, Any]) -> Failure | None:
    """The runner spells a kind of failure with underscores."""
    if "cause" not in result:
        return None
    return Failure.parse(f"{result['cause'].replace('_', ' ')}: {result.get('detail', '')}")


@user_errors()
def import_bundle(
    folder: str | os.PathLike[str],
    log: str | os.PathLike[str],
    *,
    results: str | os.PathLike[str] | None = None,
    show_progress: bool = False,
) -> pd.DataFrame:
    """Append to the database in `log` those of the bundle's results that it does not have yet.

    The frame has a row for each workload: the results `added`, those it had `already`, how many of both
    `failed`, the candidates still `waiting` for a result, and the `best_seconds` in the bundle.
    """
    bundle = Bundle(folder)
    path = Path(results or bundle.folder / RESULTS)
    outcomes, shards = read_results(path), bundle.shards()
    if not any(entry["id"] in outcomes for shard in shards for entry in shard.candidates):
        raise TircostError(
            f"{path} has no results of this bundle. Run `python {bundle.folder / 'run.py'}` on the machine "
            f"with the device, and copy {RESULTS} back."
        )
    entries: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    for shard in shards:
        entries[shard.workload] += shard.candidates
    target, writer, rows = parse(bundle.manifest["target"]), tuning_logs.Writer(log), []
    known = _imported(writer.folder, target)
    with progress("Importing", len(entries), show_progress) as advance:
        for name, candidates in entries.items():
            workload = bundle.workload(name)
            mod = ms.database.Workload.from_json(workload["workload"]).mod
            tried = [(entry, outcomes[entry["id"]]) for entry in candidates if entry["id"] in outcomes]
            new = [(entry, result) for entry, result in tried if (entry["id"], result["device"]) not in known]
            of_kernel = {"kernel": workload["name"]}
            if new and "variant" in workload:
                original = writer.add_workload(ms.database.Workload.from_json(workload["original"]).mod)
                of_kernel |= {"variant": workload["variant"], "original": original}
            for entry, result in new:
                notes = of_kernel | {"candidate": entry["id"], "origin": entry["origin"]}
                notes |= {"rule": entry["rule"]} if entry["rule"] else {}
                notes |= {"launches": result["kernels"]} if "kernels" in result else {}
                notes |= {"device": result["device"]} | log_fields(_failure(result))
                writer.add(mod, entry["trace"], target, result.get("seconds"), **notes)
            times = [sum(r["seconds"]) / len(r["seconds"]) for _, r in tried if "seconds" in r]
            rows.append(
                {
                    "workload": workload["name"],
                    "added": len(new),
                    "already": len(tried) - len(new),
                    "failed": len(tried) - len(times),
                    "waiting": len(candidates) - len(tried),
                    "best_seconds": min(times, default=float("nan")),
                }
            )
            advance(1)
    return pd.DataFrame(rows)
