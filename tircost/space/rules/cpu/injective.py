"""Loops for a block that reduces nothing: vectors along what it writes, and square tiles if it transposes."""

from math import inf, prod
from typing import Any

from tvm.ir import TensorLoad
from tvm.tirx import Let

from featurize.machines import Machine
from tircost.ir.blocks import has_predicate, realize_of
from tircost.ir.expressions import constant_or
from tircost.ir.walk import contains
from tircost.space.knobs import divisors
from tircost.space.plan import Choose
from tircost.space.rules.analysis.stages import Access, Stage
from tircost.space.rules.cpu.nest import AttachPoint, Nest

_MOST_CHOICES = 8  # An axis that chooses among more formulas than this stays a loop.
_CLASH_BYTES = 2048
_MOST_VECTORS = 4  # In one step of the innermost loop.
_MOST_UNROLLED = 32  # Vectors of a light map that are unrolled whole, so that they can stay in registers.


def lanes_of(stage: Stage, machine: Machine) -> int:
    return stage.lanes(machine.vector_bytes, max(each.width for each in stage.accesses))


def lane_axis(stage: Stage) -> int | None:
    if stage.is_compound:
        return None
    return next((at for at in stage.spatial if stage.write.strides[at] == 1), None)


def transposed(stage: Stage) -> tuple[Access, int] | None:
    """The largest read that is strided along the lanes, with the axis along which it is contiguous."""
    lane = lane_axis(stage)
    if lane is None or stage.select_axes or stage.is_vector:
        return None
    crossing = [read for read in stage.reads if read.strides[lane] not in (0, 1, None) and 1 in read.strides]
    read = max(crossing, key=lambda each: each.size, default=None)
    return None if read is None else (read, read.strides.index(1))


def needs(stage: Stage, machine: Machine) -> dict[int, int]:
    """The fewest values of some axes that a consumer's loops must leave to it."""
    lane, crossing = lane_axis(stage), transposed(stage)
    wanted = [lane, crossing and crossing[1]]
    least = {at: min(stage.extents[at], lanes_of(stage, machine)) for at in wanted if at is not None}
    return least | {at: stage.extents[at] for at in stage.select_axes}


def _would_gather(extents: list[int], lanes: int) -> bool:
    """If one more axis is fused with these. Where vectors divide their product but not the last of them, TVM
    simplifies the index into a form that it no longer sees to be contiguous."""
    return len(extents) > 1 and prod(extents) % lanes == 0 and extents[-1] % (_MOST_VECTORS * lanes) != 0


def _fuse_contiguous(nest: Nest, inner: int, outer: list[int], lanes: int) -> tuple[Any, int]:
    """`inner`, fused with those last axes of `outer` that run on from it. They are taken off the list."""
    axes, stage = [inner], nest.stage
    whole = not has_predicate(realize_of(nest.schedule, stage.block))
    while (
        whole
        and outer
        and nest.extents[axes[0]] == stage.extents[axes[0]]
        and stage.joins(outer[-1], axes[0])
        and not _would_gather([nest.extents[at] for at in axes], lanes)
    ):
        axes.insert(0, outer.pop())
    loops = [nest.loops[at] for at in axes]
    if len(loops) > 1 and nest.units:
        nest.order([*nest.units, *(nest.loops[at] for at in outer), *loops])
    return nest.schedule.fuse(*loops) if len(loops) > 1 else loops[0], prod(nest.extents[at] for at in axes)


def _add_attach_points(nest: Nest, outer: list[int], rows: int) -> None:
    group = max(each for each in divisors(nest.extents[outer[-1]]) if each <= rows) if outer else 1
    if group == 1:
        nest.add_attach_points(outer)
    else:
        nest.add_attach_points(outer[:-1])
        nest.attach_points.append(AttachPoint(nest.split(nest.loops[outer[-1]], group)[0], outer[-1], group))


def _stage_in_registers(nest: Nest, read: Access, loop: Any, depth: int, size: int) -> None:
    """Load a tile as whole vectors. LLVM then gathers from them with shuffles, not one element at a time."""
    schedule = nest.schedule
    copy = schedule.cache_read(nest.stage.block, nest.read_index(read.buffer), "global", [nest.stage.block])
    schedule.compute_at(copy, loop, preserve_unit_loops=True)
    *rows, along = loops = list(schedule.get_loops(copy))[depth:]
    # Indices that divide make TVM copy all that the tile might touch.
    if prod(constant_or(schedule.get(each).extent, inf) for each in loops) > size:
        schedule.compute_inline(copy)
        return
    nest.unroll(rows)
    nest.vectorize(along)


def _transpose(
    nest: Nest, outer: list[int], lane: int, crossing: tuple[Access, int], machine: Machine, choose: Choose
) -> None:
    (read, row), stage = crossing, nest.stage
    # Rows that are a multiple of a large power of two apart share a few of the cache's sets,
    # so a tile must move whole lines.
    clashing = any(
        (each.strides[at] or 1) * each.width % _CLASH_BYTES == 0
        for each, at in ((read, lane), (stage.write, row))
    )
    outer, side = [at for at in outer if at != row], choose("square") or (16 if clashing else 8)
    nest.order([nest.loops[at] for at in (*outer, row, lane)])
    nest.add_attach_points(outer)
    (rows, within), (columns, lanes) = (
        nest.split(nest.loops[at], min(side, nest.extents[at])) for at in (row, lane)
    )
    # The shorter side is the inner one, since the lines that it crosses have to stay in the cache.
    across = (nest.extents[row] < nest.extents[lane]) != choose("across")
    tiles = [columns, rows] if across else [rows, columns]
    if min(nest.extents[row], nest.extents[lane]) >= 64:
        is_large = read.size * read.width > machine.l2_bytes
        block = choose("block") or (4 if is_large and not clashing else 1)
        if block > 1:
            (first, *second), (third, *fourth) = (nest.split(loop, block) for loop in tiles)
            tiles = [first, third, *second, *fourth]
    nest.order([*tiles, within, lanes])
    if not stage.guarded_axes and len(stage.reads_of(read.buffer)) == 1:
        _stage_in_registers(nest, read, tiles[-1], len(nest.schedule.get_loops(stage.block)) - 2, side**2)
        nest.unroll([within])
    nest.vectorize(lanes)


def _has_long_formula(stage: Stage) -> bool:
    """As `vector-math` writes, into floats. TVM would store a wide vector of bytes one at a time."""
    return not stage.guarded_axes and stage.write.width == 4 and contains(stage.node.body, Let)


def arrange(nest: Nest, machine: Machine, choose: Choose, groups: bool = False) -> None:
    """With `groups`, it may let its producers compute several rows at a time."""
    stage, lane, lanes = nest.stage, lane_axis(nest.stage), lanes_of(nest.stage, machine)
    rest = sorted((at for at in nest.loops if at != lane), key=lambda at: -abs(stage.write.strides[at] or 0))
    unrolled = [at for at in rest if at in stage.select_axes and nest.extents[at] <= _MOST_CHOICES]
    if unrolled:  # Its author has put the axes in the order that suits its producers.
        rest.sort()
        unrolled = [at for at in rest if at >= min(unrolled) and nest.extents[at] <= _MOST_CHOICES]
    outer = [at for at in rest if at not in unrolled]
    if lane is None or lane not in nest.loops:
        nest.order([nest.loops[at] for at in rest])
        nest.add_attach_points(outer)
        return
    crossing = transposed(stage)
    if crossing is not None and crossing[1] in nest.loops:
        _transpose(nest, outer, lane, crossing, machine, choose)
        return
    nest.order([nest.loops[at] for at in (*outer, *unrolled, lane)])
    small = not stage.calls and prod(nest.extents.values()) <= _MOST_UNROLLED * lanes
    loop, extent = (
        (nest.loops[lane], nest.extents[lane])
        if unrolled or small
        else _fuse_contiguous(nest, lane, outer, lanes)
    )
    if small:
        unrolled, outer = outer + unrolled, []
    _add_attach_points(nest, outer, choose("rows") if groups else 1)
    inner = [nest.loops[at] for at in unrolled]
    if any(read.strides[lane] is None and contains(read.node.indices, TensorLoad) for read in stage.reads):
        return  # Lanes that data picks are loaded one by one anyway, and TVM fails to vectorize some.
    if not stage.can_peel and (extent % lanes or lane in stage.guarded_axes) and extent > lanes:
        return  # LLVM vectorizes the loop, and sees to its ends.
    if extent > lanes and small:
        vectors, loop = nest.split(loop, lanes)
        inner.append(vectors)
    elif extent > lanes:
        # A step that meets the edge of a padding is done one element at a time.
        is_narrow = unrolled or lanes == 1 or extent < 4 * lanes or lane in stage.guarded_axes
        width = lanes if is_narrow else lanes * choose("vectors")
        if not unrolled and lanes > 1 and extent in (2 * lanes, 3 * lanes) and _has_long_formula(stage):
            width = extent  # The formula waits for each of its steps, so a tile's row takes them together.
        steps, loop = nest.split(loop, width if stage.can_peel or extent % width == 0 else lanes)
        nest.order([steps, *inner])
        if unrolled:
            nest.attach_points.append(AttachPoint(steps, lane, lanes))
    nest.unroll(inner)
    nest.vectorize(loop)
