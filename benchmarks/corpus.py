"""Upkeep of the CPU corpus: pack what `tircost collect` measured, count it, and time a sample again.

python benchmarks/corpus.py pack LOG tuning_logs/corpora/cpu/NAME --test tuning_logs/corpora/cpu-NAME-test
python benchmarks/corpus.py count tuning_logs/corpora/cpu
python benchmarks/corpus.py retime tuning_logs/corpora/cpu-test
python benchmarks/corpus.py twice tuning_logs/corpora/cpu-NAME-test
"""

import lzma
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import orjson
import pandas as pd

import tuning_logs
from tircost import targets
from tircost.measure import Failure, LocalMeasurer, MeasureContext
from tircost.tuning.corpus import SETTINGS, drift
from tuning_logs.formats import notes

CORPORA = Path(tuning_logs.__file__).resolve().with_name("corpora")


def table(log: tuning_logs.Log) -> pd.DataFrame:
    noted = pd.DataFrame(log.notes(), index=log.records.index)
    return log.records.join(noted.drop(columns=log.records.columns, errors="ignore"))


@click.group(help=__doc__)
def main() -> None:
    pass


def write_lines(path: Path, lines: list[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(b"\n".join(lines) + b"\n"))


def write_shard(log: tuning_logs.Log, source: Path, shard: Path) -> None:
    """Write the log's records, and those lines of `source`'s workload file that they refer to."""
    rows = table(log)
    workload_lines = (source / "database_workload.json").read_bytes().splitlines()
    numbers: dict[int, int] = {}  # A workload's line in the source -> its line in the shard.
    records, noted, at = [], [], 0
    for row, text, further, factor in zip(
        rows.itertuples(), log.texts(), log.notes(), drift(rows.probe, rows.workload), strict=True
    ):
        record = orjson.loads(text)
        record[0] = numbers.setdefault(record[0], len(numbers))
        if not row.failed:
            record[1][1] = [float(f"{each / factor:.5g}") for each in record[1][1]]
            further = further | {"drift": factor}
        further = {name: float(f"{v:.4g}") if isinstance(v, float) else v for name, v in further.items()}
        blameless = row.failed and Failure.parse(row.cause).is_blameless
        records.append(orjson.dumps(record))
        facts = {"device": row.device, "cause": row.cause, "blameless": blameless, "notes": further}
        noted.append(notes.line(records[-1], at, facts))
        at += len(records[-1]) + 1
    write_lines(shard / "database_workload.json.xz", [workload_lines[number] for number in numbers])
    write_lines(shard / "database_tuning_record.json.xz", records)
    write_lines(shard / f"{notes.FILE_NAME}.xz", noted)


def in_folders(rows: pd.DataFrame, folders: list[Path]) -> pd.Series:
    """Whether each record's kernel is in these folders too, by its spec or as the workload of any variant."""
    known = table(tuning_logs.read(*folders))
    is_known = rows.kernel.isin(known.kernel) | rows.workload.isin(known.workload)
    return is_known.groupby(rows.kernel).transform("any")


@main.command()
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.argument("shard", type=click.Path(path_type=Path))
@click.option("--test", type=click.Path(path_type=Path), help="Put some kernels into this test set instead.")
@click.option("--share", default=0.2, show_default=True, help="The test set's share of the kernels.")
def pack(source: Path, shard: Path, test: Path | None, share: float) -> None:
    """Compress one folder, with the drift divided out of its times and kept in its notes.

    With --test, the kernels of the other test sets are dropped, and the new one gets none that is trained on.
    """
    log = tuning_logs.read(source)
    if test is None:
        write_shard(log, source, shard)
        return
    rows = table(log)
    other_tests = [each for each in CORPORA.glob("cpu*-test") if each != test.resolve()]
    other_shards = [each for each in (CORPORA / "cpu").iterdir() if each != shard.resolve()]
    is_kept = ~in_folders(rows, other_tests)
    # Two specs may share a workload, and then neither can be held out.
    shares_workload = (
        rows.groupby("workload").kernel.transform("nunique").groupby(rows.kernel).transform("max") > 1
    )
    unseen = rows.kernel[is_kept & ~shares_workload & ~in_folders(rows, other_shards)].drop_duplicates()
    is_tested = rows.kernel.isin(unseen.sample(round(share * rows.kernel.nunique()), random_state=0))
    write_shard(log.subset(is_kept & ~is_tested), source, shard)
    if is_tested.any():
        write_shard(log.subset(is_tested), source, test)


@main.command()
@click.argument("folders", nargs=-1, required=True)
def count(folders: tuple[str, ...]) -> None:
    """Kernels and records, by family."""
    rows = table(tuning_logs.read(*folders))
    rows["family"] = rows.kernel.str.partition(":")[0]
    counts = rows.groupby("family").agg(
        kernels=("workload", "nunique"), records=("failed", "size"), failed=("failed", "sum")
    )
    counts.loc["all"] = counts.sum()
    click.echo(counts.to_string())
    click.echo(rows.origin.value_counts().to_string())
    click.echo(rows.cause[rows.failed].str.partition(":")[0].value_counts().to_string())


def timed_again(log: tuning_logs.Log, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows with the columns `again` and `probe_again`."""
    rows = rows.copy()
    for (workload, text), group in rows.groupby(["workload", "target"]):
        context = MeasureContext(log.module(workload), targets.resolve(text))
        with closing(LocalMeasurer(context.target, replace(SETTINGS, build_timeout=4))) as measurer:
            for at, result in measurer.measure(context, [each.mod for each in log.schedules(group)]):
                rows.loc[group.index[at], ["again", "probe_again"]] = (
                    result.seconds,
                    result.notes.get("probe"),
                )
    return rows


def write_both_timings(folder: Path, log: tuning_logs.Log, rows: pd.DataFrame) -> None:
    """A record's `run_secs` becomes its first time and its second, each with the drift divided out."""
    rows = rows.dropna(subset="probe_again")
    second = rows.again / drift(rows.probe_again.astype(float), rows.workload)
    records, noted, at = [], [], 0
    for row, text, further in zip(log.records.itertuples(), log.texts(), log.notes(), strict=True):
        record = orjson.loads(text)
        if row.Index in second:
            record[1][1] = [float(f"{each:.5g}") for each in (row.seconds, second[row.Index])]
        records.append(orjson.dumps(record))
        facts = {"device": row.device, "cause": row.cause, "blameless": row.blameless, "notes": further}
        noted.append(notes.line(records[-1], at, facts))
        at += len(records[-1]) + 1
    write_lines(folder / "database_tuning_record.json.xz", records)
    write_lines(folder / f"{notes.FILE_NAME}.xz", noted)


@main.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
def twice(folder: Path) -> None:
    """Time all of a packed test set again, and keep both times."""
    log = tuning_logs.read(folder)
    write_both_timings(folder, log, timed_again(log, log.records.dropna(subset="seconds")))


@main.command()
@click.argument("folder")
@click.option("--kernels", default=8, show_default=True)
@click.option("--candidates", default=24, show_default=True)
def retime(folder: str, kernels: int, candidates: int) -> None:
    """Build and time a random sample again, and say how well the two timings agree."""
    log = tuning_logs.read(folder)
    rows = table(log).dropna(subset=["seconds", "probe"])
    rows = rows[rows.groupby("workload").seconds.transform("size") >= candidates]
    rows = rows[rows.workload.isin(rows.workload.drop_duplicates().sample(kernels, random_state=0))]
    rows = rows.groupby("workload").sample(candidates, random_state=0)
    rows = timed_again(log, rows)
    rows = rows.dropna(subset="probe_again")
    pairs = {
        "as timed": (rows.seconds * rows.drift, rows.again),
        "drift divided out": (
            rows.seconds,
            rows.again / drift(rows.probe_again.astype(float), rows.workload),
        ),
    }
    for name, (first, second) in pairs.items():
        error = np.log(first / second)
        error -= error.groupby(rows.workload).transform("median")
        ranks = (
            first.groupby(rows.workload)
            .rank()
            .groupby(rows.workload)
            .corr(second.groupby(rows.workload).rank())
        )
        click.echo(
            f"{name}: {len(rows)} differ by {np.expm1(error.abs().median()):.1%} in the median and "
            f"{np.expm1(error.abs().quantile(0.9)):.1%} at the 90th percentile; Spearman {ranks.mean():.3f}"
        )


if __name__ == "__main__":
    main()
