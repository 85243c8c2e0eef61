"""Records with their model inputs, extracted once and then used for any number of fits."""

import os
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from costmodel.data import frames
from costmodel.data.arrays import Arrays, StoreArrays, log_speeds, padded
from costmodel.data.examples import Examples
from costmodel.data.extraction import METASCHEDULE, Extraction
from costmodel.data.inputs import input_names, needed_columns, summed_inputs, work_column
from costmodel.data.matrix import Matrix
from costmodel.data.sources import Sources
from costmodel.errors import ModelError
from featurize.custom import CustomFeature, Extra, as_features
from tuning_logs import Log
from tuning_logs.store.log import GROUP

_TEXT = [*GROUP, "name", "source"]


def _require_format(found: str, wanted: str | None) -> None:
    if wanted not in (None, found):
        raise ModelError(
            f"the model is for {wanted} logs, but this one is {found}, whose features differ."
            " Train a model on such logs with `tircost train`."
        )


def _joined(parts: list[pd.DataFrame]) -> pd.DataFrame:
    texts = {name: pd.api.types.union_categoricals([part[name] for part in parts]) for name in _TEXT}
    records = pd.concat([part.drop(columns=_TEXT) for part in parts], ignore_index=True).assign(**texts)
    return records[parts[0].columns]


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """What `Ranker.fit`, `Ranker.adapt` and `evaluate` make of a log. Each of them takes one in its place."""

    records: pd.DataFrame
    inputs: list[str]
    format: str
    credits: list[str]
    matrix: Matrix
    slots: np.ndarray  # Each record's row of the matrix, or -1 if it has no features.
    client: Any
    problems: pd.DataFrame
    extra: tuple[CustomFeature, ...]  # The user's own features, as they were when the inputs were made.
    _sources: Sources  # The labels of `records` are positions in these.

    @classmethod
    def of(
        cls,
        log: "Log | Dataset",
        inputs: list[str] | None = None,
        format: str | None = None,
        extra: Extra = None,
        **how: Any,
    ) -> "Dataset":
        """A log's dataset, with all inputs or those named. `extra` and `how` are as for `read`."""
        if isinstance(log, Log):
            max_bytes, snapshot = how.pop("max_bytes", None), copy(log)
            snapshot.records = log.records.copy()
            return cls._collect(Sources([], snapshot, Extraction(**how)), inputs, format, extra, max_bytes)
        if not isinstance(log, Dataset):
            raise ModelError(f"give a log from tuning_logs.read, not a {type(log).__name__}.")
        _require_format(log.format, format)
        return log._with(inputs, log.extra if extra is None else as_features(extra))

    @classmethod
    def read(
        cls,
        *paths: str | os.PathLike[str],
        inputs: list[str] | None = None,
        format: str | None = None,
        device: str | None = None,
        extra: Extra = None,
        **how: Any,
    ) -> Self:
        """The dataset of logs, of folders of printed programs, and of Parquet files from `tircost features`.

        `extra` adds the user's own features. `how` may set `cache`, `workers`, `client` (Dask's),
        `show_progress`, and `max_bytes`, beyond which the inputs are kept on disk.
        """
        max_bytes = how.pop("max_bytes", None)
        return cls._collect(Sources.at(paths, device, Extraction(**how)), inputs, format, extra, max_bytes)

    @classmethod
    def _collect(
        cls,
        sources: Sources,
        inputs: list[str] | None,
        format: str | None,
        extra: Extra,
        max_bytes: float | None,
        wanted: np.ndarray | None = None,
    ) -> Self:
        found = sources.format
        _require_format(found, format)
        matrix, parts, own = Matrix(max_bytes), [], as_features(extra)
        for records, features in sources.batches(own, wanted):
            if records["usable"].any():
                inputs = inputs or input_names(features, found == METASCHEDULE, [each.name for each in own])
                if found != METASCHEDULE:  # A knob that these tasks lack is absent, which is no error.
                    knobs = [name for name in needed_columns(inputs) if name.startswith("knob.")]
                    features = features.reindex(columns=features.columns.union(knobs))
                matrix.append(frames.to_matrix(features, inputs, len(records))[records["usable"]])
            parts.append(records.astype(dict.fromkeys(_TEXT, str)).astype(dict.fromkeys(_TEXT, "category")))
        problems = pd.DataFrame() if sources.log is None else sources.log.problems
        if not any(part["usable"].any() for part in parts):
            example = " {}:{}: {}".format(*problems.iloc[-1]) if len(problems) else ""
            raise ModelError(f"no record has features.{example}")
        records = _joined([part for part in parts if len(part)])
        records["seconds"] = np.where(records["failed"], np.nan, frames.to_seconds(records["seconds"]))
        slots = np.where(records["usable"], records["usable"].cumsum() - 1, -1)
        # The cluster may be gone when the sources are read again.
        client, again = sources.how.client, replace(sources, how=replace(sources.how, client=None))
        return cls(records, inputs or [], found, sources.credits, matrix, slots, client, problems, own, again)

    def _with(self, names: list[str] | None, extra: tuple[CustomFeature, ...]) -> Self:
        """The same records with these inputs, or else with its own, of these features of the user's."""
        dropped = {each.name for each in self.extra if each not in extra}
        if names is None:
            names = [name for name in self.inputs if name.partition(".")[2] not in dropped]
            names += summed_inputs([each.name for each in extra if each not in self.extra])
        has_other_main_store = work_column(names) != work_column(self.inputs)
        has_new_features = bool(set(extra) - set(self.extra))
        lacks_inputs = not (set(names) <= set(self.inputs) and dropped.isdisjoint(needed_columns(names)))
        if has_other_main_store or has_new_features or lacks_inputs:
            max_bytes = 0 if self.matrix.on_disk else None
            fresh = self._collect(self._sources, names, None, extra, max_bytes, self.records.index.to_numpy())
            return replace(self, inputs=names, extra=extra, matrix=fresh.matrix, slots=fresh.slots)
        if names == self.inputs:
            return self
        columns = pd.Index(self.inputs).get_indexer(names)
        matrix = Matrix(0 if self.matrix.on_disk else None)
        for block in self.matrix:
            matrix.append(block.take(columns, axis=1))
        return replace(self, inputs=names, extra=extra, matrix=matrix)

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} {self.format} records, {len(self.inputs)} inputs)"

    def subset(self, mask: Any) -> Self:
        """The records where a boolean mask is true. Their inputs are shared, not copied."""
        mask = np.asarray(frames.in_order_of(self.records.index, mask), bool)
        return replace(self, records=self.records[mask], slots=self.slots[mask])

    def groups(self) -> np.ndarray:
        return frames.to_groups(self.records[GROUP])

    @property
    def columns(self) -> list[str]:
        """The features that the inputs are made from, as `store_arrays` has them."""
        return needed_columns(self.inputs)

    def timed(self) -> Self:
        """The records that have features and ran to their end. These are the rows of the arrays."""
        return self.subset((self.slots >= 0) & self.records["seconds"].notna() & ~self.records["cut_short"])

    def _outcomes(self) -> tuple[np.ndarray, np.ndarray]:
        if not len(self):
            raise ModelError("no record has both features and a time.")
        return log_speeds(self.records["seconds"].to_numpy(), self.groups()), self.groups()

    def arrays(self, fill: float = 0.0) -> Arrays:
        """`inputs`, `log_speeds` and `groups`, with one row for each record of `timed()`.

        The columns are `self.inputs`. What a candidate lacks, such as a second store, is `fill`.
        """
        data = self.timed()
        outcomes, blocks = data._outcomes(), [block for _, block in data.matrix.take(data.slots)]
        return Arrays(np.nan_to_num(np.concatenate(blocks), copy=False, nan=fill), *outcomes)

    def store_arrays(self, stores: int | None = None, fill: float = 0.0) -> StoreArrays:
        """`inputs` by candidate, store and column, their `mask`, and the `log_speeds` and `groups` of `arrays`.

        Each candidate is padded to `stores`, or to the longest. One with more keeps its costliest.
        """
        if stores is not None and stores < 1:
            raise ModelError(f"stores must be 1 or more, not {stores}.")
        data = self.timed()
        outcomes, batches = data._outcomes(), self._sources.batches(self.extra, data.records.index.to_numpy())
        return StoreArrays(*padded(batches, self.columns, stores, fill), *outcomes)

    def log(self) -> Log:
        """The log in which the labels of `records` are positions."""
        if self._sources.log is None or self._sources.files:
            raise ModelError("only a log has schedules, and this dataset was read from features or programs.")
        return self._sources.log

    def examples(self, keep_lone: bool = False) -> Examples:
        """All but the records without features, and the failures that were not the candidate's doing.

        A time with no other to compare it with is left out too, unless `keep_lone`.
        """
        kept = (self.slots >= 0) & (self.records["seconds"].notna() | ~self.records["blameless"]).to_numpy()
        records = self.records[kept]
        return Examples.select(
            self.matrix,
            records["seconds"].to_numpy(),
            self.groups()[kept],
            rows=self.slots[kept],
            workloads=records["workload"].cat.codes.to_numpy(),
            client=self.client,
            cut_short=records["cut_short"].to_numpy(bool),
            keep_lone=keep_lone,
        )

    def score(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`function` of each record's inputs, or NaN for a record that has none."""
        scores, usable = np.full(len(self), np.nan), self.slots >= 0
        if usable.any():
            scores[usable] = np.concatenate(
                [function(block) for _, block in self.matrix.take(self.slots[usable])]
            )
        return scores
