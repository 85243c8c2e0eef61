"""A contraction of floats, as a batch of matrix products. A convolution so becomes an implicit GEMM."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import tirx
from tvm.error import InternalError
from tvm.s_tir.schedule import ScheduleError

from tircost.ir.blocks import read_index
from tircost.ir.expressions import HALVES, dtype_of
from tircost.ir.walk import positions_used
from tircost.space.rules.analysis.stages import Axis, Part, Stage, addresses, factors, is_argument
from tircost.space.rules.gpu.vectors import VECTOR_BYTES, block_width, element_bytes, guarded_value

_LEAST_DEPTH = 8


def widened_load(value: Any) -> Any:
    """The load of a 16-bit float that a value converts to float32, or None."""
    is_cast = isinstance(value, tirx.Cast) and dtype_of(value) == "float32"
    if is_cast and isinstance(value.value, tvm.ir.TensorLoad) and dtype_of(value.value) in HALVES:
        return value.value
    return None


class Groups(NamedTuple):
    """A block's axes, by their part in `C[batch, row, column] += A[batch, row, k] * B[batch, k, column]`."""

    batch: list[int]
    rows: list[int]
    columns: list[int]
    depth: list[int]
    left: int  # Which of the block's two reads is A.

    @property
    def axes(self) -> list[list[int]]:
        return [self.batch, self.rows, self.columns, self.depth]


def _widest(stage: Stage) -> int:
    """The elements of an operand in one load."""
    return VECTOR_BYTES // element_bytes(stage.reads[0].buffer)


def by_groups(schedule: Any, stage: Stage) -> Stage:
    """The stage with each axis cut in two that an index divides, as a grouped convolution does its filters."""
    axes = []
    for at, axis in enumerate(stage.axes):
        grain = max((read.grains[at] for read in stage.reads if read.strides[at] is None), default=1)
        variable, _, extent = axis.parts[0]
        if grain == 1 or extent % grain:
            axes.append(axis)
        else:
            axes += [
                Axis((Part(variable, grain, extent // grain),), axis.summed),
                Axis((Part(variable, 1, grain),), axis.summed),
            ]
    return stage if len(axes) == len(stage.axes) else Stage(schedule, stage.block, axes)


def groups_of(stage: Stage) -> Groups | None:
    """None unless it multiplies two matrices, each of several rows and columns."""
    if not stage.reduces or stage.is_compound or factors(stage) is None or len(stage.reads) != 2:
        return None
    left, right = stage.reads
    if any(None in read.strides for read in stage.reads):
        return None
    spatial = sorted(stage.spatial, key=lambda at: -(stage.write.strides[at] or 0))
    # Lanes go along the columns, so an output of float32 is to lie along those. wmma's operands cannot change sides.
    is_turned = bool(operand_dtype(stage) == "float32" and spatial and not right.strides[spatial[-1]])
    if is_turned:
        left, right = right, left
    depth = sorted(stage.summed, key=lambda at: -abs(left.strides[at] or 0))
    groups = Groups(
        [at for at in spatial if left.strides[at] and right.strides[at]],
        [at for at in spatial if not right.strides[at]],
        [at for at in spatial if not left.strides[at]],
        depth if is_turned else _whole_vectors_last(stage, depth),
        int(is_turned),
    )
    moves_both = all(read.strides[at] for read in stage.reads for at in stage.summed)
    is_deep = prod(stage.extents[at] for at in stage.summed) >= _LEAST_DEPTH
    is_product = groups.rows and groups.columns and not set(groups.rows) & set(groups.columns)
    return groups if moves_both and is_deep and is_product else None


def _whole_vectors_last(stage: Stage, order: list[int]) -> list[int]:
    whole = [at for at in order if stage.extents[at] % _widest(stage) == 0]
    return [at for at in order if at not in whole[-1:]] + whole[-1:]


def _operand_load(factor: Any) -> Any:
    is_single = isinstance(factor, tvm.ir.TensorLoad) and dtype_of(factor) == "float32"
    return factor if is_single else widened_load(factor)


def operand_dtype(stage: Stage) -> str | None:
    """The type of both operands, if they are two buffers of floats whose products it sums in float32."""
    loads = [_operand_load(each) for each in factors(stage) or ()]
    if not loads or any(each is None for each in loads) or loads[0].source.same_as(loads[1].source):
        return None
    return dtype_of(loads[0]) if dtype_of(loads[0]) == dtype_of(loads[1]) else None


@dataclass(frozen=True)
class Operand:
    block: Any  # The copy that makes it a matrix.
    producer: Any  # A padding or a reshape that can be inlined into that copy, or None.
    is_depth_last: bool
    width: int  # Of the vectors in which it can be fetched from where it is.
    is_coalesced: bool  # Whether it lies in memory along the matrix's rows.
    is_windowed: bool  # Whether the matrix holds its elements several times over, as a convolution's does.
    channels: int | None  # The dimension of a windowed one that must be last for its vectors to be whole.


@dataclass(frozen=True)
class Contraction:
    """Its block has the axes batch (if `batches` is above 1), row, column and depth."""

    block: Any
    dtype: str
    batches: int
    rows: int
    columns: int
    depth: int
    left: Operand
    right: Operand
    write_back: Any  # The map from the matrix of sums to the output, with the epilogue in it.
    has_epilogue: bool
    writes_rows: bool  # Whether the output lies in memory along a row of sums, and not along a column.
    write_width: int
    widest: int  # The elements of an operand in 16 bytes.

    @property
    def element_bytes(self) -> int:
        return VECTOR_BYTES // self.widest


def _joined(variables: list[Any], extents: list[int]) -> Any:
    index = variables[0]
    for variable, extent in zip(variables[1:], extents[1:], strict=True):
        index = index * extent + variable
    return index


def map_axes(schedule: Any, block: Any, mapping: Callable[..., list[Any]]) -> None:
    axes = schedule.get(block).iter_vars
    index_map = tirx.IndexMap.from_func(mapping, len(axes), index_dtype=dtype_of(axes[0].var))
    schedule.transform_block_layout(block, index_map)


class _Normalizer:
    """It puts a block's axes in the order of their groups, and then joins each group."""

    def __init__(self, schedule: Any, stage: Stage, groups: Groups) -> None:
        self._schedule, self._stage, self._groups = schedule, stage, groups
        self._order = [at for group in groups.axes for at in group]

        def digits(*variables: Any) -> list[Any]:
            found = []
            for at in self._order:
                variable, step, extent = stage.axes[at].parts[0]
                whole = variables[variable]
                found.append(whole // step if step > 1 else whole % extent if stage.is_digit(at) else whole)
            return found

        parts = [stage.axes[at].parts[0].variable for at in self._order]
        if parts != list(range(len(stage.variables))):
            map_axes(schedule, stage.block, digits)

    def _joining(self, axes: list[int], wanted: list[list[int]]) -> Any:
        """An index map from these axes to one index for each group, or None if it would change nothing."""
        wanted = [group for group in wanted if group]
        if wanted == [[at] for at in axes]:
            return None

        def joined(*variables: Any) -> list[Any]:
            of = dict(zip(axes, variables, strict=True))
            return [
                _joined([of[at] for at in group], [self._stage.extents[at] for at in group])
                for group in wanted
            ]

        return joined

    def matrix(self, access: tuple[str, int], wanted: list[list[int]]) -> Any:
        """Give an access a buffer of its own, with a dimension for each group. Returns the copy."""
        schedule = self._schedule
        copy = schedule.reindex(self._stage.block, access)
        joined = self._joining([at for at in self._order if any(at in group for group in wanted)], wanted)
        if joined is not None:
            schedule.transform_layout(self._stage.block, access, joined)
            map_axes(schedule, copy, joined)
        return copy

    def join_axes(self) -> None:
        joined = self._joining(self._order, self._groups.axes)
        if joined is not None:
            map_axes(self._schedule, self._stage.block, joined)


def _inlinable_producer(schedule: Any, copy: Any) -> Any:
    for producer in schedule.get_producers(copy):
        node = schedule.get(producer)
        is_copy = node.init is None and isinstance(guarded_value(node.body.value), tvm.ir.TensorLoad)
        if (
            is_copy
            and len(schedule.get_consumers(producer)) == 1
            and not is_argument(schedule, node.body.buffer)
        ):
            return producer
    return None


def _operand(
    schedule: Any, stage: Stage, groups: Groups, side: int, copy: Any, is_depth_last: bool
) -> Operand:
    read, producer = stage.reads[side], _inlinable_producer(schedule, copy)
    trial = schedule
    if producer is not None:
        trial = schedule.copy()
        try:
            trial.compute_inline(producer)
        except ScheduleError:
            producer = None
    node = trial.get(copy)
    last = (groups.depth if is_depth_last else groups.columns)[-1]
    is_windowed = prod(map(int, node.body.buffer.shape)) > 2 * read.size
    channels = None
    if is_windowed and is_depth_last and stage.extents[last] % _widest(stage) == 0:
        variable = stage.variables[stage.axes[last].parts[0].variable]
        dimensions = [at for at, index in enumerate(read.node.indices) if positions_used(index, [variable])]
        if len(dimensions) == 1 and int(read.buffer.shape[dimensions[0]]) % _widest(stage) == 0:
            channels = dimensions[0]
    width = block_width(node, len(node.iter_vars) - 1)
    # In a pipeline, TVM gathers the lanes of a vector that goes on into another summed axis.
    if is_depth_last:
        width = gcd(width, stage.extents[last])
    return Operand(copy, producer, is_depth_last, width, read.strides[last] == 1, is_windowed, channels)


def normalize(schedule: Any, stage: Stage, groups: Groups, epilogue: Stage | None) -> Contraction:
    """`epilogue` is the one map that reads the sums, if there is one. It is merged where TVM allows that."""
    batch, rows, columns, depth = groups.axes
    sides = groups.left, 1 - groups.left
    dtype, normalizer = dtype_of(stage.reads[0].node), _Normalizer(schedule, stage, groups)
    step = stage.reads[sides[1]].strides[columns[-1]] or 0
    is_transposed = step != 1 if dtype in HALVES else abs(step) >= _LEAST_DEPTH
    places = [read_index(schedule, stage.block, stage.reads[side].buffer) for side in sides]
    # TVM's intrinsics take the right operand either way round, and the left one only with its depth last.
    left = normalizer.matrix(("read", places[0]), [batch, rows, depth])
    right = normalizer.matrix(
        ("read", places[1]), [batch, columns, depth] if is_transposed else [batch, depth, columns]
    )
    write_back = normalizer.matrix(("write", 0), [batch, rows, columns])
    normalizer.join_axes()
    has_epilogue = False
    if epilogue is not None:
        with contextlib.suppress(ScheduleError, InternalError):
            schedule.reverse_compute_inline(epilogue.block)
            has_epilogue = True
    written = Stage(schedule, write_back)
    writes_rows = not _moves_by_one(written, len(written.axes) - 2)
    batches, height, width, length = (prod(stage.extents[at] for at in group) for group in groups.axes)
    return Contraction(
        stage.block,
        dtype,
        batches,
        height,
        width,
        length,
        _operand(schedule, stage, groups, sides[0], left, True),
        _operand(schedule, stage, groups, sides[1], right, is_transposed),
        write_back,
        has_epilogue,
        writes_rows,
        block_width(written.node, len(written.variables) - 1) if writes_rows else 1,
        _widest(stage),
    )


def _moves_by_one(stage: Stage, axis: int) -> bool:
    """Whether the first step along an axis writes the next element."""
    values = {each: np.array([0, int(at == axis)]) for at, each in enumerate(stage.variables)}
    first, second = addresses(stage.write.node, stage.write.buffer, values)
    return bool(second - first == 1)
