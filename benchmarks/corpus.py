"""Upkeep of the CPU corpus: pack what `tircost collect` measured, count it, and time a sample again.

python benchmarks/corpus.py pack LOG tuning_logs/corpora/cpu/NAME --test tuning_logs/corpora/cpu-NAME-test
python benchmarks/corpus.py count tuning_logs/corpora/cpu
python benchmarks/corpus.py retime tuning_logs/corpora/cpu-test
python benchmarks/corpus.py turns tuning_logs/corpora/cpu-NAME-test
"""

import lzma
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean

import click
import numpy as np
import orjson
import pandas as pd
from _retiming import build_all, least_disturbed

import tuning_logs
from _tircost_base.workers import Worker, usable_cores
from tircost import targets
from tircost.measure import Failure
from tircost.tuning.corpus import drift
from tuning_logs.formats import notes
from tuning_logs.store.log import GROUP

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
        rows.itertuples(), log.texts(), log.notes(), drift(log), strict=True
    ):
        record = orjson.loads(text)
        record[0] = numbers.setdefault(record[0], len(numbers))
        if not row.failed:
            record[1][1] = [float(f"{each / factor:.5g}") for each in record[1][1]]
            further = further | {"drift": factor * further.get("drift", 1)}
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


def timed_in_turns(
    log: tuning_logs.Log, groups: list[pd.DataFrame], anew: bool = False
) -> Iterator[pd.Series]:
    """Each group of one workload's records is built in a new process, and timed while no other is at work.

    Unless `anew`, the geometric mean of its times stays, since its notes say how busy the host was then.
    """
    for start in range(0, len(groups), usable_cores()):
        with ExitStack() as stack:
            wave = [(stack.enter_context(Worker()), each) for each in groups[start : start + usable_cores()]]
            for worker, group in wave:
                programs, kernel = (
                    [each.mod for each in log.schedules(group)],
                    log.module(group.workload.iloc[0]),
                )
                worker.submit(build_all, programs, kernel, targets.resolve(group.target.iloc[0]))
            for worker, _ in wave:
                worker.result()
            for worker, group in wave:
                times = worker.call(least_disturbed)
                worker.close()
                yield pd.Series(times, group.index) * (1 if anew else geometric_mean(group.seconds / times))


def with_whole_times(log: tuning_logs.Log) -> pd.DataFrame:
    return table(log)[~log.records.failed & ~log.records.cut_short]


def write_times(folder: Path, log: tuning_logs.Log, times: pd.DataFrame, anew: bool) -> None:
    """A row of `times` becomes its record's `run_secs`."""
    records, noted, at = [], [], 0
    for row, text, further in zip(log.records.itertuples(), log.texts(), log.notes(), strict=True):
        record = orjson.loads(text)
        if row.Index in times.index:
            record[1][1] = [float(f"{each:.5g}") for each in times.loc[row.Index]]
        if anew:
            further = {name: value for name, value in further.items() if name not in ("probe", "drift")}
        records.append(orjson.dumps(record))
        facts = {"device": row.device, "cause": row.cause, "blameless": row.blameless, "notes": further}
        noted.append(notes.line(records[-1], at, facts))
        at += len(records[-1]) + 1
    write_lines(folder / "database_tuning_record.json.xz", records)
    write_lines(folder / f"{notes.FILE_NAME}.xz", noted)


@main.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--timings", default=2, show_default=True, help="Each is kept in `run_secs`.")
@click.option("--only", default="", help="A regular expression for the kernels' names.")
@click.option("--anew", is_flag=True, help="Keep nothing of the earlier times. It needs a quiet host.")
def turns(folder: Path, timings: int, only: str, anew: bool) -> None:
    """Time each kernel's candidates of a packed folder again, in turns, on the kind of CPU that first timed them."""
    log = tuning_logs.read(folder)
    rows = with_whole_times(log)
    groups = [group for _, group in rows[rows.kernel.str.contains(only)].groupby(GROUP)]
    passes = [pd.concat(timed_in_turns(log, groups, anew)) for _ in range(timings)]
    write_times(folder, log, pd.concat(passes, axis=1), anew)


@main.command()
@click.argument("folder")
@click.option("--kernels", default=8, show_default=True)
@click.option("--candidates", default=24, show_default=True)
def retime(folder: str, kernels: int, candidates: int) -> None:
    """Time a random sample again in turns, and say how well the stored times agree with that."""
    log = tuning_logs.read(folder)
    rows = with_whole_times(log)
    rows = rows[rows.groupby("workload").seconds.transform("size") >= candidates]
    rows = rows[rows.workload.isin(rows.workload.drop_duplicates().sample(kernels, random_state=0))]
    groups = [group.sample(candidates, random_state=0) for _, group in rows.groupby(GROUP)]
    pairs = [(rows.seconds[again.index], again) for again in timed_in_turns(log, groups)]
    errors = pd.concat([np.log(first / second) for first, second in pairs]).abs()
    ranks = np.mean([first.rank().corr(second.rank()) for first, second in pairs])
    click.echo(
        f"{len(errors)} differ by {np.expm1(errors.median()):.1%} in the median and "
        f"{np.expm1(errors.quantile(0.9)):.1%} at the 90th percentile; Spearman {ranks:.3f}"
    )


if __name__ == "__main__":
    main()
