"""Programs in, pandas frames out."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

import featurize.features  # noqa: F401  Registers them.
from featurize import walker
from featurize.errors import FeatureError
from featurize.machines import machine
from featurize.tables import Accesses, Loop, Stores, Table

_BATCH = 1024  # Programs whose tables still fit in a core's cache.
_TYPES = {"text": object, "flag": bool}
_LOOP_KINDS = ["serial", "parallel", "vectorized", "unrolled"]
_LOOP_KINDS += [f"{unit}Idx.{axis}" for unit in ("block", "thread") for axis in "xyz"] + ["vthread"]
assert len(_LOOP_KINDS) == len(Loop)


def batches(
    programs: Any, target: Any, bindings: Mapping[Any, int] | None, line_bytes: int = 64
) -> Iterator[Stores]:
    """The tables of the programs that have stores, a batch at a time."""
    programs, sizes, hardware = walker.as_programs(programs), walker.as_sizes(bindings), machine(target)
    for start in range(0, len(programs), _BATCH):
        tables = walker.walk(programs[start : start + _BATCH], sizes, line_bytes, start)
        if len(tables["stores"][0]):
            yield Stores(tables, hardware, line_bytes)


@Stores.derived
def position(s: Stores) -> np.ndarray:
    """Each store's number within its program."""
    return np.arange(s.count) - np.searchsorted(s.candidate, s.candidate)


def _joined(parts: list[np.ndarray], kind: type) -> np.ndarray:
    return np.concatenate([np.empty(0, kind), *parts]).astype(kind, copy=False)


def _index(candidates: list[np.ndarray], stores: list[np.ndarray], **more: np.ndarray) -> pd.MultiIndex:
    codes = [_joined(candidates, np.int64), _joined(stores, np.int64)]
    levels = [np.arange(numbers.max(initial=-1) + 1) for numbers in codes]
    for values in more.values():
        numbers, distinct = pd.factorize(values, sort=True)
        codes.append(numbers)
        levels.append(distinct)
    return pd.MultiIndex(levels, codes, names=["candidate", "store", *more], verify_integrity=False)


def _layout(kind: type[Table]) -> tuple[list[str], list[str]]:
    """The columns that are not plain numbers, which come first, and the rest."""
    special = [name for name, feature in kind.features.items() if feature.unit in _TYPES]
    return special, [name for name in kind.features if name not in special]


@cache
def _labels(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


class _Rows:
    """Collects the columns of one batch after another, so that no batch outlives its turn."""

    def __init__(self, kind: type[Table]) -> None:
        self._kind = kind
        self._special, self._numbers = _layout(kind)
        self._blocks = [np.empty((len(self._numbers), 0))]
        self._others: dict[str, list[np.ndarray]] = {name: [] for name in self._special}

    def add(self, table: Table) -> None:
        block = np.empty((len(self._numbers), table.count))
        for row, name in zip(block, self._numbers, strict=True):
            row[:] = getattr(table, name)
        self._blocks.append(block)
        for name, parts in self._others.items():
            parts.append(getattr(table, name))

    def frame(self, index: pd.MultiIndex) -> pd.DataFrame:
        block = self._blocks[1] if len(self._blocks) == 2 else np.concatenate(self._blocks, axis=1)
        runs = []
        for unit, same in groupby(self._special, lambda name: self._kind.features[name].unit):
            names = tuple(same)
            values = np.array([_joined(self._others[name], _TYPES[unit]) for name in names])
            runs.append(pd.DataFrame(values.T, columns=_labels(names), copy=False))
        runs.append(pd.DataFrame(block.T, columns=_labels(tuple(self._numbers)), copy=False))
        frame = pd.concat(runs, axis=1)
        frame.index = index
        return frame


def extract(programs: Any, target: Any = None, bindings: Mapping[Any, int] | None = None) -> pd.DataFrame:
    """One row for each store, in program order, indexed by (candidate, store).

    `programs` is one or many of PrimFunc, IRModule, Schedule and MeasureCandidate; many at once are much
    faster. `target` is anything that `tvm.target.Target` accepts, and `bindings` gives symbolic sizes their
    values. `describe()` explains the columns.
    """
    rows, candidates, stores = _Rows(Stores), [], []
    for batch in batches(programs, target, bindings):
        rows.add(batch)
        candidates.append(batch.candidate)
        stores.append(batch.position)
    return rows.frame(_index(candidates, stores))


def accesses(programs: Any, target: Any = None, bindings: Mapping[Any, int] | None = None) -> pd.DataFrame:
    """One row for each buffer of each store, the written one first, indexed by (candidate, store, buffer)."""
    rows, candidates, stores, buffers = _Rows(Accesses), [], [], []
    for batch in batches(programs, target, bindings):
        rows.add(batch.accesses)
        candidates.append(batch.accesses.of(batch.candidate))
        stores.append(batch.accesses.of(batch.position))
        buffers.append(batch.accesses.buffer)
    return rows.frame(_index(candidates, stores, buffer=_joined(buffers, object)))


def loops(programs: Any, bindings: Mapping[Any, int] | None = None) -> pd.DataFrame:
    """The loops around each store, indexed by (candidate, store, loop), with loop 0 outermost.

    Its columns are `name`, `extent`, `kind`, `reduces`, `auto_unrolled` and `footprint_bytes`: the distinct
    bytes that one run of the loop touches. Loops of one iteration are left out.
    """
    kinds = {"name": object, "extent": float, "kind": object, "reduces": bool, "auto_unrolled": bool}
    kinds |= {"footprint_bytes": float, "loop": np.int64}
    columns: dict[str, list[np.ndarray]] = {name: [] for name in kinds}
    candidates, stores = [], []
    for s in batches(programs, None, bindings):
        store, loop = np.nonzero(s.depth[:, None] > s.levels.T)
        at = (s.depth[store] - 1 - loop, store)
        name, kind = s.names[s.loop_name[at]], np.array(_LOOP_KINDS, object)[s.loop_kind[at]]
        found = (name, s.loop_extent[at], kind, s.loop_reduces[at], s.loop_auto_unrolled[at])
        for parts, values in zip(
            columns.values(), (*found, s.footprint[at[0] + 1, store], loop), strict=True
        ):
            parts.append(values)
        candidates.append(s.candidate[store])
        stores.append(s.position[store])
    joined = {name: _joined(parts, kinds[name]) for name, parts in columns.items()}
    index = _index(candidates, stores, loop=joined.pop("loop"))
    return pd.DataFrame(joined, index)


def describe(frame: str = "extract") -> pd.DataFrame:
    """One row for each column of `extract`, or of `accesses`: its `unit`, `meaning` and `group`."""
    kinds: dict[str, type[Table]] = {"extract": Stores, "accesses": Accesses}
    if frame not in kinds:
        raise FeatureError(f"describe takes 'extract' or 'accesses', not {frame!r}.")
    special, numbers = _layout(kinds[frame])
    names = pd.Index(special + numbers, name="column")
    return pd.DataFrame([vars(kinds[frame].features[name]) for name in names], names)
