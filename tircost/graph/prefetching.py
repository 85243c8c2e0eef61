"""A tiled sum fetches its next panel of weights while it works on this one.

In a network, a kernel's weights have left the cache since its last call. The first row of tiles would wait for each
line of a panel, and the memory would then rest while the other rows read the panel again.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlockRealize

from tircost.ir import weights
from tircost.ir.attributes import is_scheduled, layout_free_buffers
from tircost.ir.blocks import is_spatial, loop_with
from tircost.ir.expressions import all_constant
from tircost.ir.rewrite import rewrite_kernels
from tircost.ir.walk import children, nodes, substituted
from tircost.space.knobs import ceil_div
from tircost.space.rules.analysis.stages import addresses
from tircost.space.rules.cpu.register_tiles import LINE_BYTES

_LEAST_LINES = 1024  # Of a weight. A smaller one is not worth the instructions.
_MOST_READS = 64  # Of a panel. With more, the wait for the first is a small part.
_MOST_LINES = 4  # In one turn of the sum's loop.
_FOR_READING, _INTO_L2, _OF_DATA = 0, 2, 1


def _sums(statement: Any, loops: tuple[tirx.For, ...] = ()) -> Iterator[tuple[Any, tuple[tirx.For, ...]]]:
    """Each innermost block that sums, with the loops of more than one turn around it."""
    if isinstance(statement, SBlockRealize) and isinstance(statement.block.body, tirx.BufferStore):
        if not all(map(is_spatial, statement.block.iter_vars)) and all_constant(
            each.extent for each in loops
        ):
            yield statement, tuple(each for each in loops if int(each.extent) > 1)
        return
    for each in children(statement):
        yield from _sums(each, (*loops, statement) if isinstance(statement, tirx.For) else loops)


def _strides(load: Any, loops: Sequence[tirx.For]) -> list[int]:
    """From each loop's first turn to its second."""
    turns = np.eye(len(loops), len(loops) + 1, 1, dtype="int64")
    others = dict.fromkeys(nodes(list(load.indices), tvm.ir.Var), 0 * turns[0])
    values = others | {loop.loop_var: each for loop, each in zip(loops, turns, strict=True)}
    first, *seconds = addresses(load, load.source, values)
    return [int(each - first) for each in seconds]


def _elements(buffer: Any) -> int:
    return prod(map(int, buffer.shape))


def _elements_a_line(buffer: Any) -> int:
    return max(8 * LINE_BYTES // int(tvm.DataType(str(buffer.dtype)).bits), 1)


def _prefetch(buffer: Any, offset: Any) -> tirx.Stmt:
    place = [tirx.const(0, offset.ty.dtype)] * (len(buffer.shape) - 1) + [offset]
    address = tirx.address_of(tirx.BufferLoad(buffer, place))
    return tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, _FOR_READING, _INTO_L2, _OF_DATA))


class _Panel(NamedTuple):
    """A dense part of a buffer, which a nest reads several times before it goes on to the next."""

    buffer: Any
    size: int
    outer: list[tuple[tirx.For, int]]  # The loops that choose it, with their strides.
    inner: list[tirx.For]  # Those that turn while it is in use. The last is the sum's.


def _panel_of(load: Any, loops: Sequence[tirx.For]) -> _Panel | None:
    strides, extents = _strides(load, loops), [int(each.extent) for each in loops]
    serial = [
        at for at, each in enumerate(loops) if each.kind in (tirx.ForKind.SERIAL, tirx.ForKind.PARALLEL)
    ]
    rows = [at for at in serial if not strides[at]]
    if not rows or not strides[serial[-1]]:
        return None
    first = last = rows[-1]
    while first - 1 in rows:
        first -= 1
    lanes = int(getattr(load.indices[-1], "lanes", 1))
    inside = list(zip(extents, strides, strict=True))[last + 1 :]
    size = sum((extent - 1) * stride for extent, stride in inside) + lanes
    is_dense = size == lanes * prod(extent for extent, stride in inside if stride)
    if not is_dense or 2 * size > _elements(load.source) or prod(extents[first : last + 1]) > _MOST_READS:
        return None
    outer = list(zip(loops, strides, strict=True))[:first]
    return _Panel(load.source, size, outer, [loops[at] for at in serial if at >= first])


def _is_large(buffer: Any) -> bool:
    return all_constant(buffer.shape) and _elements(buffer) >= _LEAST_LINES * _elements_a_line(buffer)


def _panels(kernel: tirx.PrimFunc) -> Iterator[_Panel]:
    for realize, loops in _sums(kernel.body):
        block = realize.block
        bound = {axis.var: value for axis, value in zip(block.iter_vars, realize.iter_values, strict=True)}
        loads = {each.source: each for each in nodes(block.body, tvm.ir.TensorLoad)}
        for buffer, load in loads.items():
            is_given = loops and any(map(buffer.same_as, kernel.params)) and _is_large(buffer)
            if is_given and (panel := _panel_of(substituted(load, bound), loops)):
                yield panel


def _prefetches(panel: _Panel) -> list[tirx.Stmt]:
    """For one turn of the sum's loop. The turns share the next panel evenly. The last has none, and gets itself."""
    turn, turns = tirx.const(0, "int64"), prod(int(each.extent) for each in panel.inner)
    for loop in panel.inner:
        turn = turn * int(loop.extent) + loop.loop_var.astype("int64")
    line = _elements_a_line(panel.buffer)
    step = min(ceil_div(panel.size, turns), _MOST_LINES * line)
    offsets = (loop.loop_var.astype("int64") * stride for loop, stride in panel.outer)
    following = sum(offsets, tirx.const(panel.size, "int64"))
    start = tirx.min(following, max(_elements(panel.buffer) - turns * step, 0))
    return [_prefetch(panel.buffer, start + turn * step + each) for each in range(0, step, line)]


def _with_prefetches(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    panels = {each.inner[-1].loop_var: each for each in _panels(kernel)} if is_scheduled(kernel) else {}

    def extended(loop: tirx.For) -> tirx.For:
        if loop.loop_var not in panels:
            return loop
        return loop_with(loop, tirx.SeqStmt([*_prefetches(panels[loop.loop_var]), loop.body]))

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.For, extended))) if panels else kernel


def is_prefetched(program: tvm.IRModule) -> bool:
    """Whether a scheduled kernel's weights will be, in a library."""
    given = set(program["main"].params) - set(layout_free_buffers(program["main"]))
    return any(each.buffer not in given for each in _panels(weights.timed_part(program)["main"]))


def prefetch_weights(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    return rewrite_kernels(mod, _with_prefetches)
