"""Finds a convolution of stride 1 in a stage, in any layout: one of 3x3, or one along a line."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tvm

from tircost.ir.blocks import is_spatial, reduction_blocks
from tircost.ir.expressions import constant_or, dtype_of
from tircost.ir.walk import positions_used
from tircost.space.rules.analysis.stages import Stage, factors
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.wide_operands import converted_load

LEAST_CHANNELS = 16  # With fewer, the transforms cost more than the products save.
IMAGE_TAPS = 3  # A line has as many or more.


class Window(NamedTuple):
    """Two of a stage's axes, which index the data as `outputs + dilation * taps`."""

    outputs: int
    taps: int
    dilation: int


class Convolution(NamedTuple):
    """Its two factors, and the axes of its stage."""

    data: Any
    weight: Any
    batch: list[int]
    filters: int
    channels: int
    windows: list[Window]


def _has_window(kernel: tvm.IRModule, dtype: str) -> bool:
    """A quick test of whether it may have a convolution with sums of that type."""

    def may_be_one(block: Any) -> bool:
        extents = [constant_or(each.dom.extent, 1) for each in block.iter_vars if not is_spatial(each)]
        *windows, longest = sorted(each for each in extents if each > 1) or [0]
        return longest >= LEAST_CHANNELS and (len(windows) == 1 or windows == [IMAGE_TAPS] * 2)

    blocks = (each for each in reduction_blocks(kernel["main"]) if each.writes)
    return any(str(each.writes[0].source.dtype) == dtype and may_be_one(each) for each in blocks)


def float_in(factor: Any) -> Any:
    """None unless it is a float32 that is loaded, or is widened or rounded from one that is."""
    is_loaded = isinstance(factor, tvm.ir.TensorLoad) and dtype_of(factor) == "float32"
    return factor if is_loaded else converted_load(factor)


def _window_in(index: Any, stage: Stage) -> Window | None:
    variables = stage.axis_variables
    used = sorted(positions_used(index, variables), key=stage.summed.__contains__)
    if len(used) != 2 or used[0] in stage.summed or used[1] in stage.spatial:
        return None
    terms = [
        constant_or(each, None)
        for each in tvm.sym.detect_linear_equation(index, [variables[at] for at in used])
    ]
    is_plain = terms[::2] == [1, 0] and (terms[1] or 0) > 0
    return Window(used[0], used[1], terms[1]) if is_plain else None


def _match(stage: Stage, load_in: Callable[[Any], Any], *sides: Any) -> Convolution | None:
    data, weight = map(load_in, sides)
    if data is None or weight is None:
        return None
    in_weight = positions_used(weight.indices, stage.axis_variables)
    in_data = Counter(at for index in data.indices for at in positions_used(index, stage.axis_variables))
    windows = sorted(filter(None, (_window_in(index, stage) for index in data.indices)))
    moving = [axis for each in windows for axis in (each.outputs, each.taps)]
    filters, channels = (
        [at for at in axes if at in in_weight and at not in moving] for axes in (stage.spatial, stage.summed)
    )
    if (len(filters), len(channels), len(stage.summed)) != (1, 1, len(windows) + 1):
        return None
    if filters[0] in in_data or min(stage.extents[at] for at in (*filters, *channels)) < LEAST_CHANNELS:
        return None
    if any(in_data[at] > 1 for at in moving) or any(each.outputs in in_weight for each in windows):
        return None
    shapes = [(stage.extents[each.taps], each.dilation) for each in windows]
    if shapes != [(IMAGE_TAPS, 1)] * 2 and not (len(shapes) == 1 and shapes[0][0] >= IMAGE_TAPS):
        return None
    batch = [at for at in stage.spatial if at not in (*moving, *filters)]
    return Convolution(sides[0], sides[1], batch, filters[0], channels[0], windows)


def convolutions(
    kernel: tvm.IRModule, target: tvm.target.Target, sum_type: str, load_in: Callable[[Any], Any]
) -> Iterator[tuple[KernelRewriter, Stage, Convolution]]:
    """`load_in` gives the load in a factor, or None for a factor of another kind."""
    if not _has_window(kernel, sum_type):
        return
    rewriter = KernelRewriter(kernel, target)
    for stage in rewriter.stages:
        if (sides := factors(stage)) and (
            found := _match(stage, load_in, *sides) or _match(stage, load_in, *sides[::-1])
        ):
            yield rewriter, stage, found
