"""Where a stage is computed: as deep in its consumers' loops as repeats none of its work."""

from collections.abc import Mapping, Sequence
from typing import Any

from tircost.ir.walk import positions_used
from tircost.space.rules.analysis.stages import Stage
from tircost.space.rules.cpu.nest import AttachPoint, Nest


def _axis_under(producer: Stage, user: Nest, point: AttachPoint) -> tuple[int, int] | None:
    """The producer's axis that a consumer's loop runs over, and how many of its values one turn needs."""
    if point.axis is None:
        return None
    # In bytes, since only one of the two may move vectors.
    reads = user.stage.reads_of(producer.write.buffer)
    strides = {(read.strides[point.axis] or 0) * read.width for read in reads}
    stride = strides.pop() if len(strides) == 1 else None
    if not stride:
        return None
    for axis in producer.spatial:
        own = (producer.write.strides[axis] or 0) * producer.write.width
        if own * producer.extents[axis] == stride * user.stage.extents[point.axis] and stride % own == 0:
            return axis, point.left * stride // own
    return None


def _has_a_simple_index(producer: Stage) -> bool:
    """TVM cannot solve any other for the block's axes."""
    used = len(positions_used(producer.write.node.indices[-1:], producer.variables))
    return producer.is_compound or used == 1 or (not used and not producer.write.is_vector)


def shared_loops(
    schedule: Any, producer: Stage, users: Sequence[Nest], needs: Mapping[int, int]
) -> list[AttachPoint]:
    """The loops of its consumers that it can go under, with its own axes. `needs` are the least it must keep."""
    shared: list[AttachPoint] = []
    if not _has_a_simple_index(producer):
        return shared
    for attach_points in zip(*(user.attach_points for user in users), strict=False):
        under = {_axis_under(producer, user, point) for user, point in zip(users, attach_points, strict=True)}
        loops = {schedule.get_sref(point.loop) for point in attach_points}
        found = under.pop() if len(under) == 1 and len(loops) == 1 else None
        if found is None:
            break
        axis, left = found
        if left < needs.get(axis, 1):
            break
        shared.append(AttachPoint(attach_points[0].loop, axis, left))
    return shared
