"""A user's own features: functions of the frames that `extract`, `accesses` and `loops` give."""

import inspect
from collections.abc import Callable, Iterable
from functools import cached_property, update_wrapper
from typing import Any, Self, TypeAlias

import cloudpickle
import numpy as np
import pandas as pd

from featurize.errors import FeatureError
from featurize.features import CPU_DETAIL_COLUMNS
from featurize.machines import Machine
from featurize.rows import LOWERING_COLUMNS
from featurize.tables import Feature, Stores

_INDEX = ["candidate", "store"]
# A stored model may have a feature of its own under one of these names, which an earlier release left free.
_REPLACEABLE = {"dots", *CPU_DETAIL_COLUMNS}


class Tables:
    """The frames of some programs, and the `machine` that they are for. Each feature gets copies of its own."""

    def __init__(self, frame: Callable[[str], pd.DataFrame], machine: Machine) -> None:
        self._frame, self.machine = frame, machine

    @cached_property
    def stores(self) -> pd.DataFrame:
        return self._frame("stores").copy()

    @cached_property
    def accesses(self) -> pd.DataFrame:
        return self._frame("accesses").copy()

    @cached_property
    def loops(self) -> pd.DataFrame:
        return self._frame("loops").copy()


class CustomFeature:
    """What `feature` makes of a function. Calling it calls the function."""

    def __init__(self, function: Callable[[Tables], Any], unit: str) -> None:
        self.name = str(getattr(function, "__name__", ""))
        if not self.name.isidentifier():
            raise FeatureError(
                f"A feature is named after its function, so write it with def; got {function!r}."
            )
        if self.name in {*_INDEX, *Stores.features, *LOWERING_COLUMNS} - _REPLACEABLE:
            raise FeatureError(
                f"The feature {self.name} takes a name that tircost uses. Rename the function."
            )
        if not isinstance(unit, str) or unit == "text":
            raise FeatureError(
                f"The feature {self.name} needs a unit of numbers, like 'count'; got {unit!r}."
            )
        update_wrapper(self, function, updated=())
        meaning = " ".join(inspect.cleandoc(function.__doc__ or "").split("\n\n")[0].split())
        self.function, self.facts = function, Feature(unit, meaning or self.name, "own")

    def __call__(self, tables: Tables) -> Any:
        return self.function(tables)

    def __repr__(self) -> str:
        return f"<feature {self.name}>"

    def __deepcopy__(self, memo: object) -> Self:
        """As with a function. A dataset knows the features that it was made with by their identity."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process cannot import a notebook, so the function travels whole."""
        return _unpickled, (cloudpickle.dumps(self.function), self.facts.unit)

    def column(self, tables: Tables, stores: pd.Index) -> np.ndarray:
        """The function's values for these stores, checked."""
        try:
            values = self.function(tables)
        except Exception as error:
            raise FeatureError(f"The feature {self.name} raised {type(error).__name__}: {error}") from error
        numbers = self._numbers(values)
        if len(numbers) != len(stores):
            raise FeatureError(
                f"The feature {self.name} gave {len(numbers)} values for {len(stores)} stores. Give one for each"
                ' row of tables.stores: group other rows by ["candidate", "store"], and fill the gaps with'
                " .reindex(tables.stores.index, fill_value=0)."
            )
        if isinstance(values, pd.Series) and values.index.nlevels > 1:
            order = values.index.get_indexer(stores) if values.index.is_unique else None
            if order is None or (order < 0).any():
                raise FeatureError(f"The feature {self.name} gave a Series whose rows are not the stores.")
            numbers = numbers[order]
        return numbers != 0 if self.facts.unit == "flag" else numbers

    def _numbers(self, values: Any) -> np.ndarray:
        found = f"a {type(values).__name__}"
        if isinstance(values, list | tuple | np.ndarray | pd.Series | pd.Index):
            if getattr(values, "ndim", 1) != 1:
                found = f"an array of {np.ndim(values)} dimensions"
            elif (series := pd.Series(values).infer_objects()).dtype.kind in "biuf" or series.empty:
                return series.to_numpy(float, na_value=np.nan)
            else:
                found = f"values of type {series.dtype}"
        raise FeatureError(f"The feature {self.name} must give one number a store, but gave {found}.")


Extra: TypeAlias = Iterable[CustomFeature] | CustomFeature | None


def _unpickled(function: bytes, unit: str) -> CustomFeature:
    return CustomFeature(cloudpickle.loads(function), unit)


def feature(unit: Any = "") -> Any:
    """Make a function of `tables` a feature, to pass as `extra=[...]`. It gives one number a store.

    `tables.stores`, `.accesses` and `.loops` are the frames of `extract`, `accesses` and `loops` for a batch of
    programs. The function's name is the column's, and its docstring the meaning.
    """
    if callable(unit):  # A bare @feature.
        return CustomFeature(unit, "")
    return lambda function: CustomFeature(function, unit)


def as_features(extra: Extra) -> tuple[CustomFeature, ...]:
    given = tuple(extra) if isinstance(extra, Iterable) and not isinstance(extra, str) else (extra,)
    found: dict[str, CustomFeature] = {}
    for each in () if extra is None else given:
        if not isinstance(each, CustomFeature):
            name = getattr(each, "__name__", repr(each))
            raise FeatureError(f"{name} is not a feature. Give a function that has @featurize.feature(...).")
        if found.setdefault(each.name, each) is not each:
            raise FeatureError(f"Two features are named {each.name}. Rename one.")
    return tuple(found.values())


def with_features(
    frame: Callable[[str], pd.DataFrame], machine: Machine, features: tuple[CustomFeature, ...]
) -> pd.DataFrame:
    """The frame of stores, with a further column for each feature."""
    stores = frame("stores")
    columns = {
        each.name: each.column(Tables(frame, machine), stores.index)
        if len(stores)
        else np.zeros(0, bool if each.facts.unit == "flag" else float)
        for each in features
    }
    built_in = stores.drop(columns=list(columns), errors="ignore")
    whole = pd.concat([built_in, pd.DataFrame(columns, stores.index)], axis=1)
    whole.attrs = stores.attrs
    return whole
