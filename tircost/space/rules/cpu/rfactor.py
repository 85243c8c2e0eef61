"""A reduction along contiguous data keeps vectors of partial results, and folds them at the end."""

from itertools import pairwise, product
from math import prod
from typing import Any, NamedTuple

from tircost.ir.blocks import depth_of, has_predicate, outer_blocks, realize_of
from tircost.space.knobs import ceil_div, divisors
from tircost.space.rules.analysis.stages import Stage
from tircost.space.rules.cpu.nest import AttachPoint, Nest
from tircost.space.rules.cpu.packing import set_axes

MOST_ROWS = 8  # Results that are worked on together.


class Partials(NamedTuple):
    """`axes` are summed ones that run on from each other. `rows` results along `row` are worked on together."""

    axes: tuple[int, ...]
    lanes: int
    vectors: int
    rows: int = 1
    row: int | None = None


def contiguous(stage: Stage) -> tuple[int, ...]:
    """The summed axes along which every read is contiguous or still, the outermost first."""
    for inner in reversed(stage.summed):
        if {read.strides[inner] for read in stage.reads} - {0} == {1} and inner not in stage.guarded_axes:
            axes = [inner]
            while axes[0] - 1 in stage.summed and stage.joins(axes[0] - 1, axes[0]):
                axes.insert(0, axes[0] - 1)
            return tuple(axes)
    return ()


def streams(stage: Stage) -> list[tuple[int | None, int]]:
    """The rows that the variant `row-streams` has put far apart, for all of its vectors, as the only group.

    It is empty for any other stage.
    """
    if stage.stream_axis is None or stage.stream_axis in stage.summed:
        return []
    return [(stage.spatial[-1], prod(stage.extents[at] for at in stage.spatial if at >= stage.stream_axis))]


def options(stage: Stage, lanes: int) -> list[tuple[float, Partials]]:
    """Each way, with a rough count of its cycles."""
    axes = contiguous(stage)
    length = prod(stage.extents[at] for at in axes)
    while lanes > max(length, 4):
        lanes //= 2
    if length < max(lanes, 2) or lanes == 1:
        return []
    results = prod(stage.extents[at] for at in stage.spatial)
    steps = stage.points / results / length * ceil_div(length, lanes)
    moving = [read for read in stage.reads if read.strides[axes[-1]] == 1]
    groups: list[tuple[int | None, int]] = [(None, 1)]
    for at in stage.spatial[-2:]:
        if any(read.strides[at] == 0 for read in moving):
            groups += [(at, rows) for rows in divisors(stage.extents[at]) if 1 < rows <= MOST_ROWS]
    groups = streams(stage) or groups
    found = []
    for (row, rows), vectors in product(groups, (1, 2, 3, 4, 8)):
        if (
            vectors * lanes <= length
            and rows * vectors <= 12
            and (stage.can_peel or length % (vectors * lanes) == 0)
        ):
            # A large operand comes from further away than the l1 cache.
            costs = [
                (1 if read.size > 16384 else 0.5)
                / (rows if row is not None and read.strides[row] == 0 else 1)
                for read in moving
            ]
            # The next result's sums start while the last of a short one's are still being added.
            waiting = 4 / (rows * vectors) * min(steps / 64, 1)
            cycles = results * (
                steps * (max(sum(costs), 0.5, waiting) + waiting / 4) + min(lanes, 8) + 2 * vectors
            )
            found.append((cycles, Partials(axes, lanes, vectors, rows, row)))
    return found


def factor(schedule: Any, stage: Stage, partials: Partials) -> list[Any]:
    """Split the reduction into the blocks that it returns, each of which folds the one before, and itself."""
    for block in outer_blocks(schedule):  # `rfactor` fails beside a block with no loop.
        if not schedule.get_loops(block):
            schedule.add_unit_loop(block)
    others = [at for at in stage.summed if at not in partials.axes]
    set_axes(
        schedule, stage, [*sorted(stage.spatial, key=lambda at: at == partials.row), *others, *partials.axes]
    )
    loops = list(schedule.get_loops(stage.block))[-len(partials.axes) :]
    loop, blocks = schedule.fuse(*loops) if len(loops) > 1 else loops[0], []
    widths = [partials.lanes * partials.vectors, partials.lanes]
    if partials.lanes > 8:
        widths.append(4)
    for width in dict.fromkeys(widths):
        blocks.append(schedule.rfactor(schedule.split(loop, [None, width])[1], -1))
        loop = schedule.get_loops(stage.block)[-1]
    return blocks


def _merge_with_consumer(nest: Nest, others: list[Nest], rows: Any) -> Any:
    """Merge the loop over its results with those of `nest.attach_points`, which the first of `others` is in.

    `compute_at` would drop the predicate that ends a sum short of a whole vector. Returns the loop over the
    results that are left.
    """
    schedule, stage = nest.schedule, nest.stage
    user = others[0].stage.block
    chain = list(schedule.get_loops(user))[: depth_of(schedule, user, nest.attach_points[-1].loop)]
    nodes, gone = [schedule.get(loop) for loop in chain], [schedule.get_sref(loop) for loop in chain]
    extents = [int(node.extent) for node in nodes]
    axes = list(dict.fromkeys(each.axis for each in nest.attach_points))
    first = [at for at in stage.spatial if stage.write.strides[at] != 1][: len(axes)]
    if axes != first or prod(extents) * nest.attach_points[-1].left != prod(
        stage.extents[at] for at in first
    ):
        nest.attach_points = []
        return rows
    *own, rows = schedule.split(rows, [*extents, None])
    stale = [
        (each.attach_points, at, gone.index(schedule.get_sref(point.loop)))
        for each in (nest, *others)
        for at, point in enumerate(each.attach_points)
        if schedule.get_sref(point.loop) in gone
    ]
    # TVM merges only loops that hold nothing but each other, so a band's loop comes before its rows'.
    for depth in [at for at, (outer, inner) in enumerate(pairwise(nodes)) if not outer.body.same_as(inner)]:
        schedule.merge(own[depth], chain[depth])
        own, chain = (schedule.get_loops(each) for each in (stage.block, user))
    schedule.merge(own[len(nodes) - 1], chain[len(nodes) - 1])
    merged = schedule.get_loops(stage.block)
    for attach_points, at, depth in stale:
        attach_points[at] = attach_points[at]._replace(loop=merged[depth])
    return merged[len(nodes)]


def arrange_vectors(nest: Nest, partials: Partials, others: list[Nest]) -> None:
    """For a block that `factor` made, which writes along its buffer's last dimension.

    `others` are the nests that have their loops already, its consumer first.
    """
    schedule, stage = nest.schedule, nest.stage
    nest.find_loops(0)
    lane, summed = stage.write.strides.index(1), [nest.loops[at] for at in stage.summed]
    inner = [schedule.get_sref(loop) for loop in (*summed, nest.loops[lane])]
    outer = [loop for loop in schedule.get_loops(stage.block) if schedule.get_sref(loop) not in inner]
    nest.order([*outer, *summed, nest.loops[lane]])
    rows = []
    if outer:
        results = schedule.fuse(*outer) if len(outer) > 1 else outer[0]
        if nest.attach_points:
            results = _merge_with_consumer(nest, others, results)
        if int(schedule.get(results).extent) % partials.rows == 0:
            rows = nest.split(results, partials.rows)[1:]
    vectors, within = nest.split(nest.loops[lane], min(partials.lanes, nest.extents[lane]))
    nest.order([*summed, *rows, vectors, within])
    short = prod(nest.extents[at] for at in stage.summed) <= 8
    nest.unroll([*(summed if short else ()), *rows, vectors])
    schedule.vectorize(within)
    # TVM stops taking a block with a short end for a reduction once another has been decomposed.
    if not has_predicate(realize_of(schedule, stage.block)):
        nest.start = next(iter(summed), None)


def arrange_scalars(nest: Nest, rows: int) -> None:
    """For a reduction with one result at a time, such as the last fold."""
    stage = nest.stage
    spatial = [at for at in stage.spatial if at in nest.loops]
    summed = [nest.loops[at] for at in stage.summed]
    nest.order([*(nest.loops[at] for at in spatial), *summed])
    if rows > 1 and spatial and nest.extents[spatial[-1]] % rows == 0:
        nest.add_attach_points(spatial[:-1])
        nest.attach_points.append(
            AttachPoint(nest.split(nest.loops[spatial[-1]], rows)[0], spatial[-1], rows)
        )
    elif rows > 1 and prod(nest.extents[at] for at in spatial[1:]) == rows:
        nest.add_attach_points(spatial[:1])
    else:
        nest.add_attach_points(spatial)
    if prod(nest.extents[at] for at in stage.summed) <= 16:
        nest.unroll(summed)
    nest.start = next(iter(summed), None)
