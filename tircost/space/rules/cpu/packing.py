"""The buffers of a tiled reduction: operands laid out as the tile reads them, and a place for its sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tircost.ir.blocks import index_map_of, is_spatial, move_last, read_index
from tircost.ir.walk import positions_used
from tircost.ir.weights import MARK, PLAIN_COPY
from tircost.space.rules.analysis.stages import Access, Axis, Stage
from tircost.space.rules.cpu import injective

_LEAST_SIDE = 8  # Of a square that shuffles transpose.


def set_axes(schedule: Any, stage: Stage, order: Sequence[int]) -> None:
    """Make the axes of a normal form the block's own, in this order."""
    sizes = [int(each.dom.extent) for each in stage.node.iter_vars]

    def value(axis: Axis, variables: Sequence[Any]) -> Any:
        total = None
        for variable, step, extent in axis.parts:
            digit = variables[variable] // step if step > 1 else variables[variable]
            digit = digit % extent if step * extent < sizes[variable] else digit
            total = digit if total is None else total * extent + digit
        return total

    def layout(*variables: Any) -> list[Any]:
        return [value(stage.axes[at], variables) for at in order]

    schedule.transform_block_layout(stage.block, index_map_of(layout, stage.variables))


def dimension(stage: Stage, read: Access, axis: int) -> int | None:
    """The one dimension of a buffer that an axis runs along, one element a step, if there is one."""
    parts = stage.axes[axis].parts
    along = [
        at
        for at, index in enumerate(read.node.indices)
        if parts[0].variable in positions_used(index, stage.variables)
    ]
    if len(parts) > 1 or len(along) != 1:
        return None
    stride = int(np.prod([int(size) for size in read.buffer.shape][along[0] + 1 :]))
    return along[0] if read.strides[axis] == stride else None


def pack_weight(schedule: Any, stage: Stage, read: Access, axis: int, width: int, made_once: bool) -> None:
    """Lay a constant out in panels of `width` along an axis, each in the order in which the sums read it."""
    along, extent = dimension(stage, read, axis), stage.extents[axis]
    if along is None or int(read.buffer.shape[along]) % extent:
        return
    summed = {part.variable for at in stage.summed for part in stage.axes[at].parts}
    first = [min(positions_used(index, stage.variables) & summed, default=-1) for index in read.node.indices]
    rest = sorted((at for at in range(len(first)) if at != along), key=first.__getitem__)
    groups = int(read.buffer.shape[along]) > extent

    def layout(*indices: Any) -> list[Any]:
        within = indices[along] % extent if groups else indices[along]
        panel = [indices[along] // extent] if groups else []
        if width < extent:
            panel.append(within // width)
        outer, inner = ([indices[at] for at in rest if (first[at] >= 0) == kind] for kind in (False, True))
        return [*outer, *panel, *inner, within % width if width < extent else within]

    index = read_index(schedule, stage.block, read.buffer)
    if not made_once:
        copy = schedule.cache_read(stage.block, index, "global")
        schedule.annotate(copy, MARK, PLAIN_COPY)
        index = read_index(schedule, stage.block, schedule.get(copy).body.buffer)
    index_map = index_map_of(layout, read.buffer.shape)
    schedule.transform_layout(stage.block, ("read", index), index_map, assume_injective_transform=True)


def pack(schedule: Any, stage: Stage, read: Access, lane: int, maker: Any) -> Any:
    """The block that writes an operand with its lanes last: a new copy, or its `maker` if it has one to itself.

    It comes after `set_axes`. Once it is computed for each panel, TVM shrinks its buffer to one.
    """
    along, block = dimension(stage, read, lane), stage.block
    index = read_index(schedule, block, read.buffer)
    if along is None:
        maker = schedule.reindex(block, ("read", index))
        made = schedule.get(maker).body
        spatial = [each.var for each in schedule.get(block).iter_vars if is_spatial(each)]
        (load,) = Stage(schedule, block).reads_of(made.buffer)
        along = [each.same_as(spatial[-1]) for each in load.node.indices].index(True)
        move_last(schedule, block, made.buffer, along)
        return maker
    maker = maker or schedule.cache_read(block, index, "global", [block])
    move_last(schedule, block, schedule.get(maker).body.buffer, along)
    return maker


def transpose_before_padding(schedule: Any, block: Any) -> Any:
    """A padding that transposed would fetch each element by itself. So this gives it a copy that does, or None."""
    padding = Stage(schedule, block)
    crossing, lane = injective.transposed(padding), injective.lane_axis(padding)
    if crossing is None or lane is None or len(padding.reads) > 1 or None in padding.reads[0].strides:
        return None
    read, row = crossing
    along, side = dimension(padding, read, lane), min(padding.extents[row], padding.extents[lane])
    if along is None or side < _LEAST_SIDE or not padding.guarded_axes or lane in padding.guarded_axes:
        return None
    copy = schedule.cache_read(block, read_index(schedule, block, read.buffer), "global", [block])
    move_last(schedule, block, schedule.get(copy).body.buffer, along)
    return copy
