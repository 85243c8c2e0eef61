"""Before a tile sums, it fetches the lines that it will write, and those of a residual that it will add.

In a large tensor they are beyond the l2 cache, and the multipliers would rest while they arrive.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tircost.ir.walk import nodes, substituted
from tircost.space.prefetching.stores import (
    Store,
    elements_a_line,
    fills_lines,
    prefetch,
    stores_in,
    strides_of,
)

_LEAST_LINES = 8192  # Of a tensor. Half a megabyte mostly stays in the cache.
_MOST_LINES = 32  # Of one tile: as many as there are registers.
_MOST_RESULTS = 1024


def _far_accesses(writing: Store, kernel: tirx.PrimFunc) -> Iterator[Any]:
    """Those to large tensors, at places that depend on the loops alone."""
    store, counters = writing.realize.block.body, {each.loop_var for each in nodes(kernel.body, tirx.For)}
    written = substituted(tirx.BufferLoad(store.buffer, store.indices), writing.bound)
    for access in (written, *(loads[-1] for loads in writing.large_loads(kernel))):
        follows_loops = counters.issuperset(nodes(list(access.indices), tvm.ir.Var))
        if follows_loops and fills_lines(access.source, _LEAST_LINES):
            yield access


def _lines(access: Any, outer: Sequence[tirx.For], inner: Sequence[tirx.For]) -> list[tirx.Stmt]:
    """A prefetch of each line that the inner loops touch."""
    buffer, offsets = access.source, np.zeros(1, "int64")
    for loop, stride in zip(inner, strides_of(access, inner), strict=True):
        offsets = np.add.outer(offsets, np.arange(int(loop.extent)) * stride).ravel()
    starts = np.unique(offsets - offsets % elements_a_line(buffer))
    if len(starts) > _MOST_LINES:
        return []
    unbound = set(nodes(list(access.indices), tvm.ir.Var)) - {each.loop_var for each in outer}
    corner = substituted(access, {each: tirx.const(0, each.ty.dtype) for each in unbound})
    first = tirx.const(0, "int64")
    for index, size in zip(corner.indices, buffer.shape, strict=True):
        first = first * int(size) + (index.base if isinstance(index, tirx.Ramp) else index).astype("int64")
    return [prefetch(buffer, first + int(each)) for each in starts]


def _tile_by_tile(summing: Store, writing: Store) -> Store:
    """Results that are transposed are written after a row of tiles. This is as if each tile wrote its own."""
    depth = sum(each in summing.loops for each in writing.loops)
    if depth in (len(summing.loops), len(writing.loops)):
        return writing
    tiles, again = summing.loops[depth], writing.loops[depth]
    if not tiles.kind == again.kind == tirx.ForKind.SERIAL:
        return writing
    turn = tiles.loop_var * int(again.extent) // int(tiles.extent)
    same = {again.loop_var: turn.astype(again.loop_var.ty.dtype)}
    bound = {axis: substituted(value, same) for axis, value in writing.bound.items()}
    return Store(writing.realize, (*writing.loops[:depth], tiles, *writing.loops[depth + 1 :]), bound)


def prefetches_of_results(kernel: tirx.PrimFunc) -> dict[Any, list[tirx.Stmt]]:
    """By the variable of the innermost loop around both a tile's sums and their writing out."""
    found: dict[Any, list[tirx.Stmt]] = {}
    stores = stores_in(kernel.body, (), {})
    steps = [each for each in stores if each.is_sum or each.realize.block.body.buffer in set(kernel.params)]
    for summing, later in pairwise(steps):
        writing = _tile_by_tile(summing, later)
        outer = [each for each in writing.loops if each in summing.loops]
        inner = writing.loops[len(outer) :]
        is_tile = any(each.kind == tirx.ForKind.UNROLLED for each in summing.loops[len(outer) :])
        is_small = prod(int(each.extent) for each in inner) <= _MOST_RESULTS
        if outer and summing.is_sum and not writing.is_sum and is_tile and is_small:
            accesses = _far_accesses(writing, kernel)
            found[outer[-1].loop_var] = [line for each in accesses for line in _lines(each, outer, inner)]
    return found
