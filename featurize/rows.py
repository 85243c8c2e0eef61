"""The rows that users get: one for each store in the text, with the features of its statement.

A *statement* is what a schedule had in one place. In a scheduled program each store is one. Lowering turns it
into vector stores, unrolled copies and helpers, which the walker gathers again. Features are computed for
statements, so they are the same at every stage.
"""

from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from featurize.formula_compiler import compute
from featurize.machines import Machine
from featurize.tables import Column, Feature, RawTable, Stores, ratio

_OPERATIONS = [
    *(
        f"{on}_{kind}"
        for on in ("float", "int")
        for kind in ("addsub", "mul", "divmod", "cmp", "math", "other", "mad")
    ),
    *("float_ops", "bool_ops", "selects", "casts", "dots"),
]
# These say what the text says. The statement's own value is kept in a second column, or follows from one.
_ALSO_PER_STATEMENT = ["exact", "executions", "lanes"]
_LITERAL = {"buffer", "block", "is_call", "opaque", *_ALSO_PER_STATEMENT, *_OPERATIONS}
_LITERAL_OF_ACCESSES = {
    *("buffer", "scope", "exact", "indirect", "reads", "writes", "element_bytes"),
    *("stride", "innermost_stride", "unique_elements", "unique_bytes"),
}
# These are dealt out among a statement's stores, so that their sums are the same at every stage.
ADDITIVE_COLUMNS = {
    *(
        "work",
        "data_work",
        "total_float_ops",
        "total_bytes",
        "total_unique_bytes",
        "estimated_cycles",
        "estimated_ns",
        "peak_ns",
        "card_ns",
    ),
    *("gpu_issue_cycles", "gpu_memory_cycles", "gpu_latency_cycles"),
    *("global_requests", "shared_requests", "global_sectors", "shared_transactions"),
}
_ADDITIVE_ACCESS_COLUMNS = {"bytes", "lines"}

LOWERING_COLUMNS = {
    name: Feature(unit, meaning, "lowering")
    for name, unit, meaning in [
        ("is_call", "flag", "Whether the text has a call here, and no store."),
        ("opaque", "flag", "Whether the row calls something whose work is unknown."),
        ("leads", "flag", "Whether the row is the one that `statements` keeps for its statement."),
        ("statement_exact", "flag", "Whether the statement's counts are certain."),
        ("statement", "index", "Which statement of the program's schedule the store comes from."),
        ("statement_share", "share", "The store's share of that statement's work; 0 if lowering added it."),
        ("statement_executions", "count", "Times the statement runs."),
        ("statement_lanes", "elements", "Elements that the statement writes in one execution."),
    ]
}


def _positions_in_candidate(candidates: Column) -> Column:
    return np.arange(len(candidates)) - np.searchsorted(candidates, candidates)


def _rows_named(names: tuple[str, ...], chosen: set[str]) -> Column:
    return np.flatnonzero([name in chosen for name in names])


@cache
def _statement_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    """The statements' column behind each of these. `Batch.numbers` fills in the three that have none."""
    behind = dict.fromkeys(("statement", "statement_share", "leads"), "exact")
    return tuple(behind.get(name, name.removeprefix("statement_")) for name in names)


class Batch:
    """The walker's tables for some programs. `text` has the stores of those that are lowered, if any is."""

    def __init__(self, tables: Any, machine: Machine, line_bytes: int) -> None:
        self._tables = tables
        self.statements = Stores(tables, machine, line_bytes)
        self.text = Stores(tables["text"], machine, line_bytes) if "text" in tables else None
        self._rows = RawTable(tables["rows"])
        self.statement = self._rows["statement"].astype(np.intp)
        self.candidate = self.statements.candidate[self.statement]
        self.position = _positions_in_candidate(self.candidate)
        self.leads = self._rows["leads"] > 0

    def texts(self, name: str) -> Column:
        """A column of `extract` that holds text."""
        values = getattr(self.statements, name)[self.statement]
        if self.text is not None:
            values[self._rows["text"] >= 0] = getattr(self.text, name)
        return values

    def numbers(self, names: tuple[str, ...]) -> np.ndarray:
        """A row for each of the other columns, which must all be named."""
        block, share = compute(self.statements, _statement_columns(names)), self._rows["share"]
        if self.text is not None:
            block, literal = block[:, self.statement], _rows_named(names, _LITERAL)
            block[_rows_named(names, ADDITIVE_COLUMNS)] *= share
            in_text = np.flatnonzero(self._rows["text"] >= 0)
            block[np.ix_(literal, in_text)] = compute(self.text, tuple(names[at] for at in literal))
        block[names.index("exact")] *= self._rows["certain"]
        block[names.index("leads")], block[names.index("statement_share")] = self.leads, share
        block[names.index("statement")] = _positions_in_candidate(self.statements.candidate)[self.statement]
        return block

    @cached_property
    def _uses(self) -> Column:
        """For each row of `accesses`: its store, and where the statements and the text have it, or -1."""
        uses = RawTable(self._tables["uses"])
        return np.array([uses["row"], uses["access"], uses["text"]], np.intp)

    @property
    def row_of_access(self) -> Column:
        return self._uses[0]

    def access_texts(self, name: str) -> Column:
        _, access, text = self._uses
        values = getattr(self.statements.accesses, name)[access]
        return (
            values
            if self.text is None
            else np.where(text < 0, values, getattr(self.text.accesses, name)[text])
        )

    def access_numbers(self, names: tuple[str, ...]) -> np.ndarray:
        """An access that the statement does not have is measured in the text."""
        block = compute(self.statements.accesses, names)
        if self.text is None:
            return block
        row, access, text = self._uses
        block, amounts = block[:, access], _rows_named(names, _ADDITIVE_ACCESS_COLUMNS)
        literal = (text >= 0) & ((access < 0) | np.isin(names, list(_LITERAL_OF_ACCESSES))[:, None])
        block = np.where(literal, compute(self.text.accesses, names)[:, text], block)
        # A copy may have lost an operand, whose bytes then fall to the other copies.
        shares = self._rows["share"][row] * (access >= 0)
        block[amounts] *= ratio(shares, np.bincount(access + 1, shares)[access + 1])
        # A 0-dim buffer may have been put in a larger one's memory.
        scalars = np.flatnonzero((access >= 0) & (self.statements.accesses.scalar[access] > 0))
        block[np.ix_(_rows_named(names, {"stride", "innermost_stride"}), scalars)] = 1
        return block


def _has_lowering_columns(features: pd.DataFrame) -> bool:
    return all(name in features for name in (*LOWERING_COLUMNS, *_ALSO_PER_STATEMENT, "tensorized"))


def as_statements(features: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """`statements` with the group `lowering` still in it, and which of the rows it has kept."""
    if not _has_lowering_columns(features):
        return features, np.ones(len(features), bool)
    leads, is_call, opaque = (features[name].to_numpy(bool) for name in ("leads", "is_call", "opaque"))
    kept = leads & ~(is_call & opaque & ~features["tensorized"].to_numpy(bool))
    rows = features if kept.all() else features[kept]
    changed = {name: rows[f"statement_{name}"].to_numpy() for name in _ALSO_PER_STATEMENT}
    changed = {name: values for name, values in changed.items() if (values != rows[name].to_numpy()).any()}
    shares = rows["statement_share"].to_numpy()
    if (shares != 1).any():
        changed |= {name: rows[name].to_numpy() / shares for name in ADDITIVE_COLUMNS if name in rows}
    if "lanes" in changed:
        scale = changed["lanes"] / rows["lanes"].to_numpy()
        changed |= {name: rows[name].to_numpy() * scale for name in _OPERATIONS if name in rows}
    return rows.assign(**changed) if changed else rows, kept


def statements(features: pd.DataFrame) -> pd.DataFrame:
    """A frame from `extract`, with one row for each statement of the schedule. This is what models read.

    The unrolled copies of a store become one row, and a vector's lanes become executions, so a program gives
    much the same frame at every stage of lowering. Calls with unknown work and the columns of the group
    `lowering` are left out. A frame without those columns comes back as it is.
    """
    return (
        as_statements(features)[0].drop(columns=list(LOWERING_COLUMNS))
        if _has_lowering_columns(features)
        else features
    )
