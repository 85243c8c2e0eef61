"""The inputs on which a schedule is checked: ordinary values first, and then extreme ones."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tircost.ir.attributes import layout_free_buffers
from tircost.ir.expressions import intrinsic_name, summand
from tircost.ir.tensors import repeated, shared
from tircost.kernels.arrays import make_arrays
from tircost.kernels.inputs import Flow, Plan
from tircost.verify.integer_widths import widened
from tircost.verify.tolerance import FLOAT_TYPES

# A longer array repeats these many values. It is a prime, so that no stride lines up with it.
_PERIOD = 262_139
_CHEAP = 3e6  # Up to this many operations and elements, runs cost nothing beside the build.
_FEW_ROWS = 4
_KEPT_DRAWS = 16  # Each nudge starts from the same values, and so do the large arrays of other kernels.

# What a band of rows is multiplied by: for most types, and for float16, whose range ends at 65504.
_SCALES = {"tiny": (1e-9, 1e-2), "tens": (10.0, 4.0), "hundreds": (100.0, 12.0), "large": (1e9, 60.0)}


class _Floats(NamedTuple):
    """An argument's values as rows, for a function of `_PLANTED` to change."""

    rows: np.ndarray
    limits: Any
    rng: np.random.Generator

    def row(self) -> np.ndarray:
        return self.rows[self.rng.integers(len(self.rows))]

    def put(self, *values: float) -> None:
        flat = self.rows.reshape(-1)
        flat[self.rng.integers(flat.size, size=len(values))] = values

    def mask_tail(self, value: float) -> None:
        row = self.row()
        row[self.rng.integers(len(row)) + 1 :] = value

    def make_whole(self) -> None:
        band = self.rows[: -(-len(self.rows) // 4)]
        band[:] = np.ceil(band * 64)


_PLANTED: dict[str, Callable[[_Floats], None]] = {
    "whole numbers": lambda floats: floats.make_whole(),
    "zeros": lambda floats: floats.put(0.0, -0.0, -1.0, floats.limits.smallest_normal),
    "outlier": lambda floats: floats.put(min(1e9, float(floats.limits.max) / 64)),
    "largest": lambda floats: floats.put(floats.limits.max, floats.limits.min),
    "tail of -inf": lambda floats: floats.mask_tail(-math.inf),
    "tail of lowest": lambda floats: floats.mask_tail(floats.limits.min),
    "row of -inf": lambda floats: floats.row().fill(-math.inf),
    "row of lowest": lambda floats: floats.row().fill(floats.limits.min),
    "inf": lambda floats: floats.put(math.inf),
    "-inf": lambda floats: floats.put(-math.inf),
    "nan": lambda floats: floats.put(math.nan),
}
_OVERFLOW_A_SUM = {"largest", "tail of lowest", "row of lowest"}
_MASKS = {"tail of -inf", "tail of lowest"}
_WHOLE_ROWS = {"row of -inf", "row of lowest"}
_SINGLES = {"zeros", "inf", "-inf", "nan"}
_GROUPS = (
    ("whole numbers", "zeros"),
    ("outlier",),
    ("largest", "tail of -inf"),
    ("tail of lowest", "row of lowest"),
    ("row of -inf",),
    ("inf", "-inf"),
    ("nan",),
)


@lru_cache(_KEPT_DRAWS)
def _reals(dtype: str, low: float, high: float, count: int, seed: int) -> np.ndarray:
    entry = {"fill": "real", "dtype": dtype, "low": low, "high": high, "shape": [count]}
    return make_arrays([entry], seed)[0]


@lru_cache(_KEPT_DRAWS)
def _coins(seed: int, pattern: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, pattern]).integers(0, 2, count, "int8")


class InputSet(NamedTuple):
    """A kernel's arguments. Each float is changed by the share `nudge`, up or down as `pattern` draws it.

    An entry of the plan may name `scales` for bands of its rows, and special values that are `planted` in it.
    Those are exact, and no nudge moves them.
    """

    plan: Plan
    seed: int
    is_extreme: bool = False
    nudge: float = 0.0
    pattern: int = 0

    @property
    def description(self) -> str:
        scales = sorted({name for entry in self.plan for name in entry.get("scales", ())})
        planted = sorted({name for entry in self.plan for name in entry.get("planted", ())})
        if len(scales) + len(planted) > len(_SINGLES):
            return "NaN, infinities and other special inputs"
        names = "very large and very small" if len(scales) > 1 else ", ".join([*scales, *planted])
        return f"extreme inputs ({names})" if names else "other integers"

    def arrays(self) -> list[Any]:
        return [self.array(position) for position in range(len(self.plan))]

    def recipe(self, position: int) -> tuple[Any, ...]:
        """All that decides an argument's values. Large data, which is slow to make, has one seed in all sets."""
        entry = self.plan[position]
        is_shared = math.prod(entry["shape"] or ()) > _PERIOD and not entry["index"]
        return entry, (1 if is_shared else self.seed) * len(self.plan) + position, self.nudge, self.pattern

    def array(self, position: int) -> Any:
        entry, seed, *_ = self.recipe(position)
        count = math.prod(entry["shape"] or ())
        period = min(count, _PERIOD) if entry["fill"] in ("real", "integer") else count
        if entry["fill"] == "real":
            values = _reals(entry["dtype"], entry["low"], entry["high"], period, seed)
            if self.nudge:
                factors = np.array([1 - self.nudge, 1 + self.nudge])
                values = (values * factors.take(_coins(seed, self.pattern, period))).astype(entry["dtype"])
        else:
            (values,) = make_arrays([entry | {"shape": [period]}], seed)
        if entry["shape"] is None:
            return values.item()
        values = repeated(values, entry["shape"])
        if count and (entry.get("scales") or entry.get("planted")):
            _make_extreme(values, entry, np.random.default_rng(seed))
        return values


class Arguments:
    """Puts sets of inputs on a device. A tensor that the last set also had, and that is only read, is used again."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._last: dict[int, tuple[Any, Any]] = {}

    def of(self, inputs: InputSet) -> list[Any]:
        return [self._argument(inputs, position) for position in range(len(inputs.plan))]

    def _argument(self, inputs: InputSet, position: int) -> Any:
        entry, recipe = inputs.plan[position], inputs.recipe(position)
        last_recipe, value = self._last.get(position, (None, None))
        if entry["written"] or recipe != last_recipe:
            value = inputs.array(position)
            if entry["shape"] is not None:
                value = (
                    shared(value) if self._device == tvm.cpu() else tvm.runtime.tensor(value, self._device)
                )
            self._last[position] = recipe, value
        return value


def _row_length(shape: list[int]) -> int:
    return next((size for size in reversed(shape) if size > 1), 1)


def _make_extreme(values: np.ndarray, entry: dict[str, Any], rng: np.random.Generator) -> None:
    rows = values.reshape(-1, _row_length(entry["shape"]))
    if scales := entry.get("scales"):
        bands = np.array_split(rows if len(rows) >= len(scales) else rows.reshape(-1), len(scales))
        for band, name in zip(bands, rng.permutation(scales), strict=True):
            band *= values.dtype.type(_SCALES[name][entry["dtype"] == "float16"])
    floats = _Floats(rows, ml_dtypes.finfo(values.dtype), rng)
    for name in entry.get("planted", ()):
        _PLANTED[name](floats)


class _Uses(Flow):
    """Which arguments steer an access or a loop, which are added up, and which reach an exponential."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        self.steering: set[Any] = set()
        self.summed: set[Any] = set()
        self.exponents: set[Any] = set()
        self._unbounded: dict[Any, set[Any]] = {param: {param} for param in func.params}
        super().__init__(func)

    def _before_exp(self, expr: Any) -> set[Any]:
        """The arguments that reach this value by a way with no exponential, which makes a mask harmless."""
        found: set[Any] = set()

        def visit(node: Any) -> Any:
            if isinstance(node, tvm.ir.Var):
                found.update(self._unbounded.get(self.storage(node), ()))
            return tvm_ffi.WalkResult.SKIP if intrinsic_name(node) == "exp" else None

        tvm_ffi.structural_walk(expr, ((tvm.ir.Var, tvm.ir.Call), visit), order="pre")
        return found

    def _visit(self, node: Any) -> None:
        super()._visit(node)
        kind = type(node).__name__
        if kind in ("BufferStore", "TensorLoad"):
            self.steering |= self.sources(node.indices)
        if kind == "BufferStore":
            self._unbounded.setdefault(self.storage(node.buffer), set()).update(self._before_exp(node.value))
            if (term := summand(node)) is not None:
                self.summed |= self._before_exp(term)
        elif kind == "Bind":
            self._unbounded[node.var] = self._before_exp(node.value)
        elif kind == "Let":
            # Its uses were visited first, so what it binds is taken to steer if anything may.
            self.steering |= self.sources(node.value) if "int" in str(node.var.ty.dtype) else set()
        elif kind == "For":
            self.steering |= self.sources(node.min) | self.sources(node.extent)
        elif kind == "While":
            self.steering |= self.sources(node.condition)
        elif kind in ("Div", "FloorDiv", "Mod", "FloorMod") and "int" in str(node.ty.dtype):
            self.steering |= self.sources(node.b)  # A zero would end the process.
        elif intrinsic_name(node) == "exp":
            self.exponents |= self.sources(node)


class _Extremes:
    """Deals extreme values out to a kernel's float arguments, so that most of its outputs stay finite."""

    def __init__(self, func: tirx.PrimFunc, plan: Plan, has_fast_math: bool) -> None:
        self._uses, self._has_fast_math = _Uses(func), has_fast_math
        self._entries = dict(zip(func.params, plan, strict=True))
        # A sum's constant weights may be transformed beforehand, and then an outlier among them cannot be undone.
        # A large table of weights takes longer to make than its kernel takes to build.
        weights = set(layout_free_buffers(func))
        tables = {each for each in weights if math.prod(self._entries[each]["shape"] or ()) > _PERIOD}
        ordinary = self._uses.steering | (weights & self._uses.summed) | tables
        floats = [
            param
            for param, entry in self._entries.items()
            if entry["dtype"] in FLOAT_TYPES and entry["shape"] is not None and param not in ordinary
        ]
        self._floats = {param for param in floats if not self._entries[param]["written"]} or set(floats)

    def _allowed(self, param: Any) -> set[str]:
        entry, allowed = self._entries[param], set(_PLANTED)
        if param in self._uses.summed:
            allowed -= _OVERFLOW_A_SUM
        if self._has_fast_math:  # Its domain is smaller under any schedule.
            allowed -= set(_PLANTED) if entry["low"] > 0 else {"zeros", "largest"}
        return allowed

    def _harmless(self, param: Any) -> set[str]:
        """What spoils few outputs. One NaN in a sum's second factor, or in a broadcast, may spoil them all."""
        sizes = {each: math.prod(self._entries[each]["shape"]) for each in self._floats}
        summed = [each for each in self._entries if each in self._floats & self._uses.summed]
        if param in self._uses.summed:
            return set(_PLANTED) if param.same_as(summed[0]) else set()
        if sizes[param] * _FEW_ROWS > max(sizes.values()):
            return set(_PLANTED)
        return _MASKS if param in self._uses.exponents else set()

    def scaled(self, plan: Plan, scales: list[str]) -> Plan:
        return [
            entry | {"scales": scales} if param in self._floats else entry
            for param, entry in zip(self._entries, plan, strict=True)
        ]

    def planted(self, plan: Plan, names: set[str], everywhere: bool = False) -> Plan:
        def chosen(param: Any) -> list[str]:
            wanted = names & self._allowed(param) & (names if everywhere else self._harmless(param))
            shape = self._entries[param]["shape"]
            if names == set(_PLANTED) and math.prod(shape) < _FEW_ROWS * _row_length(shape):
                wanted -= _WHOLE_ROWS  # They would leave no room for the others.
            return [name for name in _PLANTED if name in wanted]

        return [
            entry | {"planted": chosen(param)} if param in self._floats and chosen(param) else entry
            for param, entry in zip(self._entries, plan, strict=True)
        ]


def _with_indices_at(end: str, plan: Plan, valid: Plan) -> Plan:
    """Each index at one end of its range: a dropped index shows even if there is only one, and sums collide."""
    return [
        entry | {"low": index[end], "high": index[end]}
        if index["index"] and index["fill"] == "integer"
        else entry
        for entry, index in zip(plan, valid, strict=True)
    ]


def input_sets(func: tirx.PrimFunc, plan: Plan, flops: float, has_fast_math: bool = False) -> list[InputSet]:
    """Inputs that show a schedule's faults, the ordinary ones first. None is the set on which it is timed."""
    extremes, ordinary = _Extremes(func, plan, has_fast_math), widened(func, plan)
    lowest = _with_indices_at("low", widened(func, plan, large_floats=True), plan)
    highest = _with_indices_at("high", plan, plan)
    plans = [extremes.scaled(lowest, list(_SCALES)), extremes.planted(highest, set(_PLANTED))]
    if flops + 10 * sum(math.prod(entry["shape"] or ()) for entry in plan) <= _CHEAP:
        # Alone, no extreme value hides another.
        plans += [_with_indices_at(end, plan, plan) for end in ("low", "high") if highest != plan]
        plans += [extremes.scaled(plan, [name]) for name in _SCALES]
        plans += [extremes.planted(plan, set(group)) for group in _GROUPS]
        plans += [extremes.planted(plan, _SINGLES, everywhere=True)]
    distinct = [each for at, each in enumerate(plans) if each != ordinary and each not in plans[:at]]
    return [InputSet(ordinary, 1), *(InputSet(each, seed, True) for seed, each in enumerate(distinct, 2))]
