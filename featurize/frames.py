"""Programs in, pandas frames out."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

import featurize.features  # noqa: F401  Registers them.
from featurize import walker
from featurize.custom import Extra, as_features, with_features
from featurize.errors import FeatureError
from featurize.formula_compiler import compute
from featurize.machines import machine
from featurize.rows import LOWERING_COLUMNS, Batch
from featurize.tables import Accesses, Column, Loop, RawTable, Stores
from featurize.walks import LINE_BYTES, Walk

ONLY_CALLS = "tircost.only_calls"  # In a frame's attrs: the programs that have no rows, but call something.
_BATCH = 1024  # Programs whose tables still fit in a core's cache.
_COLUMNS = {"extract": Stores.features | LOWERING_COLUMNS, "accesses": Accesses.features}
_LOOP_KINDS = ["serial", "parallel", "vectorized", "unrolled"]
_LOOP_KINDS += [f"{unit}Idx.{axis}" for unit in ("block", "thread") for axis in "xyz"] + ["vthread"]
assert len(_LOOP_KINDS) == len(Loop)


def _tables(programs: Any, bindings: Mapping[Any, int] | None, line_bytes: int) -> Iterator[Any]:
    if isinstance(programs, Walk):
        return iter([programs.tables()])
    programs, sizes = walker.as_programs(programs), walker.as_sizes(bindings)
    starts = range(0, len(programs), _BATCH)
    return (walker.walk(programs[start : start + _BATCH], sizes, line_bytes, start) for start in starts)


def batches(
    programs: Any,
    target: Any,
    bindings: Mapping[Any, int] | None,
    line_bytes: int = LINE_BYTES,
    only_calls: list[int] | None = None,
) -> Iterator[Batch]:
    """The tables of the programs that have stores, a batch at a time. `only_calls` gets those that just call."""
    walked, hardware = _tables(programs, bindings, line_bytes), machine(target)
    for tables in walked:
        if only_calls is not None and len(tables["only_calls"][0]):
            only_calls += map(int, RawTable(tables["only_calls"])["candidate"])
        if len(tables["stores"][0]):
            yield Batch(tables, hardware, line_bytes)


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


@cache
def _layout(frame: str) -> dict[str, tuple[str, ...]]:
    """A frame's columns in order: those of text, the flags and, last, the other numbers."""
    kinds = {
        name: each.unit if each.unit in ("text", "flag") else "number"
        for name, each in _COLUMNS[frame].items()
    }
    order = sorted(dict.fromkeys(kinds.values()), key="number".__eq__)
    return {kind: tuple(name for name in kinds if kinds[name] == kind) for kind in order}


@cache
def _labels(frame: str) -> pd.Index:
    return pd.Index(list(chain(*_layout(frame).values())))


class _Rows:
    """Collects the columns of one batch after another, so that no batch outlives its turn."""

    def __init__(self, frame: str) -> None:
        self._frame = frame
        self._text_names, self._flags = _layout(frame)["text"], _layout(frame)["flag"]
        self._number_names = self._flags + _layout(frame)["number"]
        self._texts = [np.empty((len(self._text_names), 0), object)]
        self._numbers = [np.empty((len(self._number_names), 0))]

    def add(self, texts: Callable[[str], Column], numbers: Callable[[tuple[str, ...]], np.ndarray]) -> None:
        self._texts.append(np.array([texts(name) for name in self._text_names], object))
        self._numbers.append(numbers(self._number_names))

    def frame(self, index: pd.MultiIndex) -> pd.DataFrame:
        texts, numbers = (
            parts[1] if len(parts) == 2 else np.concatenate(parts, axis=1)
            for parts in (self._texts, self._numbers)
        )
        blocks = {
            "text": texts,
            "flag": numbers[: len(self._flags)] != 0,
            "number": numbers[len(self._flags) :],
        }
        parts = [pd.DataFrame(blocks[kind].T, index, copy=False) for kind in _layout(self._frame)]
        frame = pd.concat(parts, axis=1, ignore_index=True)
        frame.columns = _labels(self._frame).view()
        return frame


def extract(
    programs: Any, target: Any = None, bindings: Mapping[Any, int] | None = None, extra: Extra = None
) -> pd.DataFrame:
    """One row for each store and each call that does work, in program order, indexed by (candidate, store).

    `programs` is one or many of PrimFunc, IRModule, Schedule, MeasureCandidate and printed TVMScript, at any
    stage of lowering; many at once are faster. `target` is anything that `tvm.target.Target` accepts, and
    `bindings` gives symbolic sizes their values. `describe()` explains the columns. `extra` adds one for each of
    the user's own features.
    """
    if own := as_features(extra):
        return with_features(_frames(programs, target, bindings), machine(target), own)
    rows, candidates, stores = _Rows("extract"), [], []
    only_calls: list[int] = []
    for batch in batches(programs, target, bindings, only_calls=only_calls):
        rows.add(batch.texts, batch.numbers)
        candidates.append(batch.candidate)
        stores.append(batch.position)
    frame = rows.frame(_index(candidates, stores))
    if only_calls:
        frame.attrs[ONLY_CALLS] = only_calls
    return frame


def accesses(programs: Any, target: Any = None, bindings: Mapping[Any, int] | None = None) -> pd.DataFrame:
    """One row for each buffer of each store, the written one first, indexed by (candidate, store, buffer)."""
    rows, candidates, stores, buffers = _Rows("accesses"), [], [], []
    for batch in batches(programs, target, bindings):
        rows.add(batch.access_texts, batch.access_numbers)
        candidates.append(batch.candidate[batch.row_of_access])
        stores.append(batch.position[batch.row_of_access])
        buffers.append(batch.access_texts("buffer"))
    return rows.frame(_index(candidates, stores, buffer=_joined(buffers, object)))


def _frames(programs: Any, target: Any, bindings: Mapping[Any, int] | None) -> Callable[[str], pd.DataFrame]:
    """Gives each of the programs' three frames by name, made when it is first asked for."""
    programs = programs if isinstance(programs, Walk) else walker.as_programs(programs)
    makers = {
        "stores": lambda: extract(programs, target, bindings),
        "accesses": lambda: accesses(programs, target, bindings),
        "loops": lambda: loops(programs, bindings),
    }
    return cache(lambda name: makers[name]())


def accesses_of_statements(programs: Any, target: Any = None) -> pd.DataFrame:
    """`accesses` for the rows that `statements` keeps, each measured in its statement's loops."""
    rows, candidates, stores, buffers = _Rows("accesses"), [], [], []
    for batch in batches(programs, target, None):
        a, leads = batch.statements.accesses, batch.leads
        rows.add(partial(getattr, a), partial(compute, a))
        candidates.append(a.of(batch.statements.candidate))
        stores.append(a.of(batch.position[leads][np.argsort(batch.statement[leads])]))
        buffers.append(a.buffer)
    return rows.frame(_index(candidates, stores, buffer=_joined(buffers, object)))


def loops(programs: Any, bindings: Mapping[Any, int] | None = None) -> pd.DataFrame:
    """The loops around each store, indexed by (candidate, store, loop), with loop 0 outermost.

    Its columns are `name`, `extent`, `kind`, `reduces`, `auto_unrolled` and `footprint_bytes`: the distinct
    bytes that one run of the loop touches. Loops of one iteration are left out. In a lowered program these are
    the loops of the store's statement, with those that became copies or lanes.
    """
    kinds = {"name": object, "extent": float, "kind": object, "reduces": bool, "auto_unrolled": bool}
    kinds |= {"footprint_bytes": float, "loop": np.int64}
    columns: dict[str, list[np.ndarray]] = {name: [] for name in kinds}
    candidates, stores = [], []
    for batch in batches(programs, None, bindings):
        s = batch.statements
        row, loop = np.nonzero(s.depth[batch.statement, None] > s.levels.T)
        store = batch.statement[row]
        at = (s.depth[store] - 1 - loop, store)
        name, kind = s.names[s.loop_name[at]], np.array(_LOOP_KINDS, object)[s.loop_kind[at]]
        found = (name, s.loop_extent[at], kind, s.loop_reduces[at], s.loop_auto_unrolled[at])
        for parts, values in zip(
            columns.values(), (*found, s.footprint[at[0] + 1, store], loop), strict=True
        ):
            parts.append(values)
        candidates.append(batch.candidate[row])
        stores.append(batch.position[row])
    joined = {name: _joined(parts, kinds[name]) for name, parts in columns.items()}
    index = _index(candidates, stores, loop=joined.pop("loop"))
    return pd.DataFrame(joined, index)


def describe(frame: str = "extract", extra: Extra = None) -> pd.DataFrame:
    """One row for each column of `extract`, or of `accesses`: its `unit`, `meaning` and `group`."""
    if frame not in _COLUMNS:
        raise FeatureError(f"describe takes 'extract' or 'accesses', not {frame!r}.")
    own = {each.name: each.facts for each in as_features(extra) if frame == "extract"}
    names, facts = (
        pd.Index([*_labels(frame).drop(list(own), errors="ignore"), *own], name="column"),
        _COLUMNS[frame] | own,
    )
    return pd.DataFrame([vars(facts[name]) for name in names], names)
