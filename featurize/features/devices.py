"""Columns that are 0 on the other class of device."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from featurize.tables import Column, Table


def gpu_only(formula: Callable[..., Column]) -> Callable[..., Column]:
    @wraps(formula)
    def masked(table: Table, *more: Any) -> Column:
        return np.where(table.is_gpu, formula(table, *more), 0) if table.any_gpu else table.full(0)

    return masked


def cpu_only(formula: Callable[..., Column]) -> Callable[..., Column]:
    @wraps(formula)
    def masked(table: Table, *more: Any) -> Column:
        if table.machine.is_gpu:
            return table.full(0)
        return np.where(table.is_gpu, 0.0, formula(table, *more)) if table.any_gpu else formula(table, *more)

    return masked
