"""A block as rules and variants see it: its axes, and how far each one moves each access.

Strides come from evaluating the indices, so they see through any way of writing them. They only guide the
choice of primitives. TVM checks each primitive itself.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from tircost.ir.attributes import COMPOUND, STREAM_AXIS
from tircost.ir.blocks import outer_blocks
from tircost.ir.expressions import dtype_of, intrinsic_name, is_constant, is_if_then_else
from tircost.ir.walk import nodes, positions_used, substituted
from tircost.ir.weights import MARK

_PROBES = 2048
_OPERATIONS: dict[str, Any] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": lambda a, b: a // np.maximum(b, 1),
    "FloorMod": lambda a, b: a % np.maximum(b, 1),
    "Min": np.minimum,
    "Max": np.maximum,
}


class UnsupportedKernel(Exception):
    """The kernel is not a plain chain of blocks over constant sizes."""


class Part(NamedTuple):
    """`extent` values of one of a block's variables, `step` apart."""

    variable: int
    step: int
    extent: int


class Axis(NamedTuple):
    """One of a block's variables, a digit of one, or several in a row, the outermost first."""

    parts: tuple[Part, ...]
    summed: bool

    @property
    def extent(self) -> int:
        return prod(part.extent for part in self.parts)


def _ramp_lanes(node: Any) -> int:
    return int(node.indices[-1].lanes) if node.indices and isinstance(node.indices[-1], tirx.Ramp) else 1


@dataclass(frozen=True)
class Access:
    """For each axis, a stride (None if uneven), and a grain: how long an uneven one stays even.

    Strides and sizes count what one access moves: an element, or a vector of them.
    """

    node: Any
    buffer: Any
    strides: tuple[int | None, ...]
    grains: tuple[int, ...]

    @property
    def width(self) -> int:
        """The bytes of an element."""
        kind = tvm.DataType(str(self.buffer.dtype))
        return max(kind.bits * kind.lanes // 8, 1) * _ramp_lanes(self.node)

    @property
    def is_vector(self) -> bool:
        """Whether its author has made it one already, and so has chosen its buffer's layout too."""
        return _ramp_lanes(self.node) > 1

    @property
    def size(self) -> int:
        return prod(map(int, self.buffer.shape)) // _ramp_lanes(self.node)


def static_size(size: Any) -> int:
    if not is_constant(size):
        raise UnsupportedKernel("a size is not a constant")
    return int(size)


def _evaluate(index: Any, values: dict[Any, np.ndarray]) -> Any:
    kind = type(index).__name__
    if kind == "IntImm":
        return int(index)
    if kind == "Ramp":
        return _evaluate(index.base, values)
    if kind == "Cast":
        return _evaluate(index.value, values)
    if kind in _OPERATIONS:
        return _OPERATIONS[kind](_evaluate(index.a, values), _evaluate(index.b, values))
    if isinstance(index, tvm.ir.Var) and index in values:
        return values[index]
    variables = list(values)  # Anything else, such as a load, is uneven in whatever it depends on.
    return sum(values[variables[at]] ** 3 for at in positions_used(index, variables)) * 7


def addresses(node: Any, buffer: Any, values: dict[Any, np.ndarray]) -> np.ndarray:
    """The element that an access touches at each of some values of the block's variables."""
    address = np.zeros(len(next(iter(values.values()), ())), "int64")
    for index, size in zip(node.indices, buffer.shape, strict=True):
        address = address * static_size(size) + _evaluate(index, values)
    return address


def _corner(region: Any) -> list[Any]:
    return [each.min for each in region.region]


class Stage:
    """A block with one store, or a compound one, whose accesses are the first elements of its regions.

    `axes` leaves out those of one value, and by default has the block's own.
    """

    def __init__(self, schedule: Any, block: Any, axes: Sequence[Axis] | None = None) -> None:
        self.block, self.node = block, schedule.get(block)
        store, self.variables = self.node.body, [each.var for each in self.node.iter_vars]
        kinds = [each.iter_type for each in self.node.iter_vars]
        self.is_compound = COMPOUND in self.node.annotations and len(self.node.writes) == 1
        if self.is_compound:
            (written,) = self.node.writes
            store = tirx.BufferStore(written.source, tirx.const(0, written.source.dtype), _corner(written))
        if not isinstance(store, tirx.BufferStore) or self.node.match_buffers:
            raise UnsupportedKernel("a block is not a single store")
        if not {tirx.IterVar.DataPar, tirx.IterVar.CommReduce}.issuperset(kinds):
            raise UnsupportedKernel("an axis is neither spatial nor summed")
        own = [
            Axis((Part(at, 1, static_size(each.dom.extent)),), each.iter_type == tirx.IterVar.CommReduce)
            for at, each in enumerate(self.node.iter_vars)
        ]
        self.axes = [axis for axis in own if axis.extent > 1] if axes is None else list(axes)
        self.extents = [axis.extent for axis in self.axes]
        self.summed = [at for at, axis in enumerate(self.axes) if axis.summed]
        self.spatial = [at for at, axis in enumerate(self.axes) if not axis.summed]
        self.reduces = self.node.init is not None
        # Whether it is left out of the kernel's time, as work on constant weights is.
        self.is_precomputed = MARK in self.node.annotations
        loads, tests, choices = self._scan(store.value)
        if self.is_compound:
            loads = [tirx.BufferLoad(each.source, _corner(each)) for each in self.node.reads]
        self._probe()
        self.write = self._access(store, store.buffer)
        self.reads = [
            self._access(load, load.source) for load in loads if not load.source.same_as(store.buffer)
        ]
        self.updates = len(self.reads) < len(loads)
        # Axes that decide whether something is read, as at the edge of a padding, or which formula applies.
        self.guarded_axes = self._axes_in(tests)
        self.select_axes = self._axes_in(choices)

    @property
    def points(self) -> int:
        return prod(self.extents)

    @property
    def axis_variables(self) -> list[Any]:
        """The block's variable for each of `axes`."""
        return [self.variables[axis.parts[0].variable] for axis in self.axes]

    @property
    def stream_axis(self) -> int | None:
        """The axis whose values take rows that lie far apart, if the variant `row-streams` made the block."""
        marked = self.node.annotations.get(STREAM_AXIS)
        return next((at for at, axis in enumerate(self.axes) if axis.parts[-1].variable == marked), None)

    @property
    def can_peel(self) -> bool:
        """Whether lowering can peel a short last piece off its loops. See the variant with 32-bit indices."""
        return not self.axes or all(dtype_of(each) == "int32" for each in self.variables)

    @property
    def accesses(self) -> list[Access]:
        return [self.write, *self.reads]

    @property
    def is_vector(self) -> bool:
        return self.write.is_vector or "x" in str(self.write.buffer.dtype)

    def lanes(self, vector_bytes: int, width: int | None = None) -> int:
        """How many of its results, or of elements of that width, make a vector."""
        return 1 if self.is_vector else max(vector_bytes // (width or self.write.width), 1)

    def is_digit(self, axis: int) -> bool:
        """Whether the axis is only a part of one of the block's variables."""
        variable, _, extent = self.axes[axis].parts[0]
        return extent < int(self.node.iter_vars[variable].dom.extent)

    def at(self, expression: Any, values: Mapping[int, Any]) -> Any:
        """With a value for some of its axes, and 0 for the rest."""
        variables = self.axis_variables
        named = {variables[at]: value for at, value in values.items()}
        return substituted(expression, dict.fromkeys(self.variables, tirx.const(0, "int32")) | named)

    def reads_of(self, buffer: Any) -> list[Access]:
        return [read for read in self.reads if read.buffer.same_as(buffer)]

    def joins(self, outer: int, inner: int) -> bool:
        """Whether every access runs on from the end of `inner` into the next step of `outer`."""
        if {outer, inner} & (self.guarded_axes | self.select_axes):
            return False
        for access in self.accesses:
            stride = access.strides[inner]
            if stride is None or access.strides[outer] != stride * self.extents[inner]:
                return False
        return True

    def _scan(self, value: Any) -> tuple[list[Any], list[Any], list[Any]]:
        loads: list[Any] = []
        tests: list[Any] = []
        choices: list[Any] = []
        steps: list[Any] = []

        def call(node: Any) -> None:
            if intrinsic_name(node) != "nearbyint":  # That is one instruction.
                steps.append(node)
            if is_if_then_else(node):
                tests.append(node.args[0])

        def load(node: Any) -> None:
            alike = (each for each in loads if each.source.same_as(node.source))
            if not any(tvm_ffi.structural_equal(each.indices, node.indices) for each in alike):
                loads.append(node)

        tvm_ffi.structural_walk(
            value,
            [
                (tvm.ir.TensorLoad, load),
                (tvm.ir.Call, call),
                (tirx.Select, lambda node: choices.append(node.condition)),
            ],
        )
        self.copies = isinstance(value, tvm.ir.TensorLoad)
        self.calls = len(steps)
        return loads, tests, choices

    def _axes_in(self, conditions: list[Any]) -> set[int]:
        on_indices = [each for each in conditions if _is_of_indices(each, self.variables)]
        used = positions_used(on_indices, self.variables) if on_indices else set()
        return {at for at, axis in enumerate(self.axes) if any(part.variable in used for part in axis.parts)}

    def _probe(self) -> None:
        """Each axis in turn takes its values, while the others stay at 0."""
        self._ends = np.cumsum([0, *(min(extent, _PROBES) for extent in self.extents)])
        values = np.zeros((len(self.variables), self._ends[-1]), "int64")
        for axis, start, end in zip(self.axes, self._ends, self._ends[1:], strict=False):
            rest = np.arange(end - start)
            for part in reversed(axis.parts):
                rest, digit = np.divmod(rest, part.extent)
                values[part.variable, start:end] += digit * part.step
        self._values = dict(zip(self.variables, values, strict=True))

    def _access(self, node: Any, buffer: Any) -> Access:
        steps = np.diff(addresses(node, buffer, self._values) // _ramp_lanes(node))
        strides: list[int | None] = []
        grains = []
        for start, end in zip(self._ends, self._ends[1:], strict=False):
            along = steps[start : end - 1]
            strides.append(int(along[0]) if (along == along[0]).all() else None)
            grains.append(max(int(np.gcd.reduce(np.flatnonzero(along != along[0]) + 1, initial=0)), 1))
        return Access(node, buffer, tuple(strides), tuple(grains))


def _is_of_indices(condition: Any, variables: Sequence[Any]) -> bool:
    """Whether a condition depends on the block's axes alone, and not on data."""
    used = nodes(condition, (tvm.ir.TensorLoad, tvm.ir.Var))
    return all(any(map(each.same_as, variables)) for each in used)


def stages_of(schedule: Any) -> list[Stage]:
    return [Stage(schedule, block) for block in outer_blocks(schedule)]


def readers(stage: Stage, stages: list[Stage]) -> list[Stage]:
    return [each for each in stages if each.reads_of(stage.write.buffer)]


def is_argument(schedule: Any, buffer: Any) -> bool:
    return any(map(buffer.same_as, schedule.mod["main"].params))


def map_of_results(schedule: Any, stage: Stage, stages: list[Stage]) -> Stage | None:
    """The map that alone reads a reduction's results, each once."""
    users = readers(stage, stages)
    if len(users) != 1 or is_argument(schedule, stage.write.buffer):
        return None
    (user,) = users
    once = user.points == stage.write.size and len(user.reads_of(stage.write.buffer)) == 1
    return None if user.reduces or user.guarded_axes or user.select_axes or not once else user


def epilogue_of(schedule: Any, stage: Stage, stages: list[Stage]) -> Stage | None:
    """That map, if all else that it reads is there before the results are."""
    user = map_of_results(schedule, stage, stages)
    later = [each.write.buffer for each in stages[stages.index(stage) + 1 :]]
    return None if user is None or any(map(user.reads_of, later)) else user


def factors(stage: Stage) -> tuple[Any, Any] | None:
    """The two sides of the product that a reduction sums, starting from zero."""
    start = stage.node.init
    if not isinstance(start, tirx.BufferStore) or getattr(start.value, "value", None) != 0:
        return None
    total = stage.node.body.value
    if not isinstance(total, tirx.Add) or not isinstance(total.b, tirx.Mul):
        return None
    same = isinstance(total.a, tvm.ir.TensorLoad) and total.a.source.same_as(stage.write.buffer)
    return (total.b.a, total.b.b) if same else None
