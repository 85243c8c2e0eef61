"""Finds a 3x3 convolution of stride 1 in a stage, in any layout, and the epilogue that follows it."""

from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from tircost.ir import bfloat16
from tircost.ir.expressions import dtype_of
from tircost.ir.walk import positions_used
from tircost.space.rules.analysis.stages import Stage, factors, is_argument, readers
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.winograd.transforms import WINDOW

LEAST_CHANNELS = 16  # With fewer, the transforms cost more than the products save.


class Convolution(NamedTuple):
    """Its two factors, and the axes of its stage. `rows` and `columns` have an output's axis and a window's."""

    data: Any
    weight: Any
    batch: list[int]
    filters: int
    channels: int
    rows: tuple[int, int]
    columns: tuple[int, int]


def _load_of(factor: Any) -> Any:
    """None unless it is a float32 that is loaded, or a loaded one that is rounded."""
    unrounded = bfloat16.before_rounding(factor)
    load = factor if unrounded is None else unrounded
    return load if isinstance(load, tvm.ir.TensorLoad) and dtype_of(load) == "float32" else None


def _match(stage: Stage, *sides: Any) -> Convolution | None:
    data, weight = map(_load_of, sides)
    if data is None or weight is None:
        return None
    variables = [stage.variables[axis.parts[0].variable] for axis in stage.axes]
    in_weight, in_data = positions_used(weight.indices, variables), positions_used(data.indices, variables)
    windows = []
    for index in data.indices:
        used = sorted(positions_used(index, variables), key=stage.summed.__contains__)
        if len(used) == 2:
            sums = (variables[used[0]] + variables[used[1]], variables[used[1]] + variables[used[0]])
            if any(tvm_ffi.structural_equal(index, each) for each in sums):
                windows.append((used[0], used[1]))
    moving = [axis for window in windows for axis in window]
    filters, channels = (
        [at for at in axes if at in in_weight and at not in moving] for axes in (stage.spatial, stage.summed)
    )
    if (len(set(moving)), len(windows), len(filters), len(channels), len(stage.summed)) != (4, 2, 1, 1, 3):
        return None
    if filters[0] in in_data or min(stage.extents[at] for at in (*filters, *channels)) < LEAST_CHANNELS:
        return None
    for output, window in windows:
        if (
            output in in_weight
            or output in stage.summed
            or window in stage.spatial
            or stage.extents[window] != WINDOW
        ):
            return None
        if any(
            sum(at in positions_used(index, variables) for index in data.indices) > 1
            for at in (output, window)
        ):
            return None
    batch = [at for at in stage.spatial if at not in (*moving, *filters)]
    return Convolution(sides[0], sides[1], batch, filters[0], channels[0], *sorted(windows))


def match_convolution(stage: Stage) -> Convolution | None:
    sides = factors(stage)
    if sides is None:
        return None
    return _match(stage, *sides) or _match(stage, *sides[::-1])


class Epilogue(NamedTuple):
    stage: Stage
    variables: dict[Any, Any]  # The convolution's variable for each of its own.


def epilogue_of(rewriter: KernelRewriter, stage: Stage) -> Epilogue | None:
    """The next stage, if it is injective and alone reads each of the results once."""
    users = readers(stage, rewriter.stages)
    if len(users) != 1 or is_argument(rewriter.schedule, stage.write.buffer):
        return None
    (user,) = users
    loads = user.reads_of(stage.write.buffer)
    if user.reduces or len(loads) != 1 or rewriter.stages.index(user) != rewriter.stages.index(stage) + 1:
        return None
    names = dict.fromkeys(user.variables, tirx.const(0, "int32"))
    for own, written, size in zip(
        loads[0].node.indices, stage.write.node.indices, stage.write.buffer.shape, strict=True
    ):
        if int(size) > 1:
            if own not in user.variables:
                return None
            names[own] = written
    whole = user.points == stage.write.size and len(user.axes) == len(stage.spatial)
    return Epilogue(user, names) if whole else None
