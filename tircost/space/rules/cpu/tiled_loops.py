"""Loops for a reduction that keeps a tile of sums in registers.

From the outside in: batches, bands of rows, panels of lanes, slices of the sum, rows of tiles, the sum, a tile.
A panel's operand is read again for each row of tiles, and a band's for each panel.
"""

from collections.abc import Container, Sequence
from itertools import takewhile
from math import lcm, log, prod
from typing import Any, NamedTuple

from featurize.machines import Machine
from tircost.ir.blocks import depth_of, realize_of
from tircost.ir.walk import positions_used
from tircost.space.knobs import ceil_div, divisors
from tircost.space.plan import Choose
from tircost.space.rules.analysis.stages import Stage
from tircost.space.rules.cpu.nest import AttachPoint, Nest
from tircost.space.rules.cpu.register_tiles import LINE_BYTES, Tile, is_spaced, overlaps

_MOST_UNROLLED = 256  # Updates of a register in the body of the sum's loop.
_MANY_READS = 8
STREAMED_TERMS = 8  # The rows of a wide operand that a single row of tiles reads side by side.
LEAST_BAND = 96  # The fewest rows that pay for packing an operand again.
LEAST_WHOLE_BAND = 24  # The same if the band is whole tiles, since its operands are then packed only once.


class Order(NamedTuple):
    """The spatial axes that are outside the panels, and those that are inside them, the tile's rows last."""

    outer: list[int]
    inner: list[int]


def order_of(stage: Stage, tile: Tile, made: Container[Any]) -> Order:
    """`made` are the operands that a map makes for this stage alone."""
    moving = [read for read in stage.reads if read.strides[tile.lane] != 0]
    others = [at for at in stage.spatial if at not in (tile.lane, tile.row)]
    largest = max(moving, key=lambda read: read.size, default=stage.write)
    # An axis is outside if each of its values has panels of its own.
    span = abs(largest.strides[tile.lane] or 0)
    outer = [
        at
        for at in others
        if largest.strides[at] != 0 and (at < tile.lane or (largest.strides[at] or 0) > span)
    ]
    fills_lines = min(tile.width, stage.extents[tile.lane]) * largest.width >= LINE_BYTES or largest.width > 2
    if largest.buffer in made and fills_lines and not overlaps(stage, largest, tile.lane):
        # Its map can then go under the panel's loop, which it cannot under one whose windows overlap.
        outer = list(takewhile(lambda at: not overlaps(stage, largest, at), outer))
    outer = [at for at in others if at <= max(outer, default=-1)]
    inner = [at for at in others if at not in outer]
    return Order(outer, inner if tile.row is None else [*inner, tile.row])


def _bytes_touched(nest: Nest, read: Any, axes: list[int]) -> float:
    """What a read touches while these axes run."""
    moved = [at for at in axes if read.strides[at] != 0]
    whole = prod(
        extent for extent, stride in zip(nest.stage.extents, read.strides, strict=True) if stride != 0
    )
    return read.width * prod(nest.extents.get(at, 1) for at in moved) * min(read.size / whole, 1)


def _panel_axes(stage: Stage, tile: Tile, outer: list[int]) -> list[int]:
    """The last of the outer axes, if they only count panels: the author of a vector's operand has cut it so."""
    still = [read for read in stage.reads if read.strides[tile.lane] == 0]
    if not stage.is_vector or not still:
        return []
    return list(takewhile(lambda at: all(read.strides[at] == 0 for read in still), outer[::-1]))[::-1]


def _band_count(
    nest: Nest, tile: Tile, inner: list[int], across: list[int], machine: Machine, repacks: bool
) -> int:
    """As many as keep a band's operand in half of the l2 cache, unless that reads more than it saves."""
    stage = nest.stage
    panels = ceil_div(nest.extents[tile.lane], tile.width) * prod(nest.extents[at] for at in across)
    still = sum(
        _bytes_touched(nest, each, inner + stage.summed)
        for each in stage.reads
        if each.strides[tile.lane] == 0
    )
    moving = sum(
        _bytes_touched(nest, each, [*across, tile.lane, *stage.summed])
        for each in stage.reads
        if each.strides[tile.lane] != 0
    )
    if across:  # The results may be bytes, of which a panel writes only a part of each line.
        still += LINE_BYTES * prod(nest.extents[at] for at in inner)
    bands = ceil_div(int(still), machine.l2_bytes // 2)
    return bands if bands > 1 and bands * moving * (8 if repacks else 1) < panels * still else 1


def _share_bands(
    nest: Nest, tile: Tile, row: int, count: int, machine: Machine, leaders: Sequence[Tile]
) -> list[Any]:
    """Cut the rows into equal bands of whole tiles, which an earlier reduction can share. Returns the new loop.

    Unless `count` says otherwise, a band of the operand that it makes takes a quarter of the l2 cache. If it cannot
    be whole tiles of the `leaders` too, each band packs again, and so takes all of that cache.
    """
    height = nest.extents[row]
    made = [each for each in nest.stage.reads if each.strides[tile.lane] == 0]
    still = sum(_bytes_touched(nest, each, [row, *nest.stage.summed]) for each in made)
    fitting, unit = (
        height * machine.l2_bytes / max(still, 1),
        lcm(tile.rows, *(each.rows for each in leaders)),
    )
    sizes = [each for each in divisors(height) if LEAST_WHOLE_BAND <= each < height and each % unit == 0]
    if sizes and all(each.row is not None for each in leaders):
        wanted = fitting / 4
    else:
        sizes = [each for each in divisors(height) if each >= LEAST_BAND and each % tile.rows == 0]
        wanted = max(fitting, 1.5 * LEAST_BAND)
    size = min([*sizes, height], key=lambda each: abs(log(each / (height / count if count else wanted))))
    if size == height:
        return []
    band, nest.loops[row] = nest.split(nest.loops[row], size)
    nest.extents[row] = size
    nest.attach_points.append(AttachPoint(band, row, size))
    return [band]


def is_band(stage: Stage, tile: Tile, point: AttachPoint) -> bool:
    """Whether a consumer's loop leaves a stage rows enough, and as many in each turn."""
    return point.axis is not None and point.axis == tile.row and stage.extents[point.axis] % point.left == 0


def _piece_size(extent: int, count: int) -> int:
    """The size of about `count` pieces, which divides the extent if some size near it does."""
    size = ceil_div(extent, count)
    return min(
        (each for each in divisors(extent) if 0.6 * size <= each <= 1.4 * size),
        key=lambda each: abs(each - size),
        default=size,
    )


def _unroll_sum(nest: Nest, loops: list[Any], most: int) -> None:
    """Unroll the innermost loops of the sum, for as long as they have `most` steps between them."""
    for loop in reversed(loops):
        extent = int(nest.schedule.get(loop).extent)
        steps = max(each for each in divisors(extent) if each <= most)
        if steps == extent:
            nest.schedule.unroll(loop)
        elif steps > 1 and loop is loops[-1]:
            loops[-1], within = nest.split(loop, steps)
            nest.schedule.unroll(within)
        if steps < extent:
            return
        most //= extent


def _load_spaced(nest: Nest, tile: Tile, loop: Any, summed: list[Any]) -> None:
    """Load each spaced operand as whole vectors, from which LLVM picks the lanes with shuffles."""
    schedule, block = nest.schedule, nest.stage.block
    depth = depth_of(schedule, block, loop)
    for read in nest.stage.reads:
        if is_spaced(read, tile.lane):
            copy = schedule.cache_read(block, nest.read_index(read.buffer), "global", [block])
            schedule.compute_at(copy, loop, preserve_unit_loops=True)
            *rows, along = list(schedule.get_loops(copy))[depth:]
            # Lowering cannot peel an end that moves with the window.
            moving = [schedule.get(each).loop_var for each in (*rows, *summed)]
            if positions_used(realize_of(schedule, copy).predicate, moving):
                schedule.compute_inline(copy)
                continue
            vectors, lanes = nest.split(along, tile.lanes * (read.strides[tile.lane] or 1))
            nest.unroll([*rows, vectors])
            nest.vectorize(lanes)


def _slice_count(nest: Nest, tile: Tile, machine: Machine, thin: bool) -> int:
    """One, unless a single row of tiles would walk down a wide operand, or a panel would not fit the l2 cache."""
    stage, depth = nest.stage, nest.stage.summed[0]
    moving = [read for read in stage.reads if read.strides[tile.lane] != 0]
    if thin:
        wide = any(
            (read.strides[depth] or 0) * read.width >= 2048 and read.strides[tile.lane] == 1
            for read in moving
        )
        if stage.stream_axis in stage.summed:
            return nest.extents[depth]
        return ceil_div(nest.extents[depth], STREAMED_TERMS) if wide and len(stage.summed) == 1 else 1
    panel = sum(_bytes_touched(nest, read, stage.summed) for read in moving) * tile.width
    return ceil_div(int(panel), machine.l2_bytes // 2) or 1


def _cut_bands(nest: Nest, tile: Tile, axis: int, loops: list[Any], count: int, cores: int) -> list[Any]:
    """Split about `count` bands off `loops`, the panels' and the outermost of the rows'. Returns the new loops.

    `cores` are those that the new loops have to keep busy.
    """
    unit, length = tile.rows if axis == tile.row else 1, nest.extents[tile.lane]
    height, panels = ceil_div(nest.extents[axis], unit), ceil_div(length, tile.width)
    size, above = _piece_size(height, count), []
    ragged = nest.extents[axis] % (size * unit)
    if size == height or (ragged and not nest.stage.can_peel):
        return []
    if ragged and height < 8 * cores * size and cores > 1:
        # The last turn of a ragged loop is peeled off and runs alone, so threads share out the panels instead.
        parts = next((each for each in divisors(panels) if each % cores == 0 or each >= 4 * cores), None)
        if parts is None or length % tile.width:
            return []
        part, loops[0] = nest.split(loops[0], panels // parts)
        above.append(part)
        nest.attach_points.append(AttachPoint(part, tile.lane, length // parts))
    band, loops[1] = nest.split(loops[1], size)
    nest.attach_points.append(AttachPoint(band, axis, size * unit))
    return [*above, band]


def cut_tile(nest: Nest, tile: Tile, axes: list[int]) -> tuple[Any, list[Any], list[Any], list[Any]]:
    """The loop over panels, those over tiles along these axes, those of the sum, and a tile's own."""
    length = nest.extents[tile.lane]
    lanes = min(tile.lanes, length)
    panel, *body = nest.split(nest.loops[tile.lane], min(tile.vectors, ceil_div(length, lanes)), lanes)
    rows = [nest.loops[at] for at in axes]
    if tile.row is not None:
        at = axes.index(tile.row)
        rows[at], row = nest.split(rows[at], tile.rows)
        body.insert(0, row)
    return panel, rows, [nest.loops[at] for at in nest.stage.summed], body


def unroll_tile(nest: Nest, tile: Tile, summed: list[Any], body: list[Any], choose: Choose) -> None:
    stage, most = nest.stage, _MOST_UNROLLED // (tile.rows * tile.vectors)
    terms = prod(nest.extents[at] for at in stage.summed)
    if "int" in str(stage.write.buffer.dtype) and len(stage.reads) > 1:
        usual = 1  # LLVM would regroup the additions, and run out of registers.
    elif len(stage.reads) >= _MANY_READS:
        usual = 1  # Its author has unrolled it.
    elif 2 * terms <= most:
        usual = terms
    else:
        usual = 7 if len(summed) > 1 else 4
    _unroll_sum(nest, summed, min(choose("unroll") or usual, most))
    nest.unroll(body[:-1])
    nest.vectorize(body[-1])


def arrange(
    nest: Nest,
    tile: Tile,
    order: Order,
    choose: Choose,
    machine: Machine,
    repacks: bool,
    transposes: bool,
    leaders: Sequence[Tile] | None,
) -> tuple[Any, Any]:
    """Returns the loop under which operands are packed, and the one under which the sums are written out.

    `leaders` are the tiles of the contractions that make its operand, or None if it follows none.
    """
    stage, length = nest.stage, nest.extents[tile.lane]
    outer, inner = ([at for at in axes if at in nest.loops] for axes in order)
    across = _panel_axes(stage, tile, outer)
    outer = outer[: len(outer) - len(across)]
    around = [nest.loops[at] for at in outer]
    nest.add_attach_points(outer)
    is_shared = leaders is not None and stage.can_peel and inner == [tile.row]
    if is_shared:
        around += _share_bands(nest, tile, inner[0], choose("bands"), machine, leaders or ())
    panel, rows, summed, body = cut_tile(nest, tile, inner)
    thin = prod(nest.extents[at] for at in inner) <= tile.rows
    if not (thin or is_shared):
        cores = 1 if nest.attach_points else machine.cores
        panels = ceil_div(length, tile.width)
        bands = _band_count(nest, tile, inner, across, machine, repacks)
        if (
            cores > 1
            and not (repacks or across)
            and (panels % cores or length % tile.width)
            and panels < 16 * cores
        ):
            bands = ceil_div(bands, cores) * cores
        pair = [panel, rows[0]]
        around += _cut_bands(nest, tile, inner[0], pair, choose("bands") or bands, cores)
        panel, rows[0] = pair
    around += [nest.loops[at] for at in across]
    nest.add_attach_points(across)
    depth, slices = nest.extents[stage.summed[0]], []
    size = (
        _piece_size(depth, choose("slices") or _slice_count(nest, tile, machine, thin))
        if depth >= 16
        else depth
    )
    if size < depth and (stage.can_peel or depth % size == 0):
        *slices, summed[0] = nest.split(summed[0], size)
    # One row of tiles walks through its operand in the order in which that lies, unless threads need the panels.
    streams = thin and slices and (around or machine.cores == 1)
    middle = [*slices, panel] if streams else [panel, *slices]
    nest.order([*around, *middle, *rows, *summed, *body])
    if streams:
        sums = around[-1] if around else None
    else:
        nest.attach_points.append(AttachPoint(panel, tile.lane, tile.width))
        sums = panel if slices else [panel, *rows][-2 if transposes and rows else -1]
    _load_spaced(nest, tile, [middle[-1], *rows, *summed[:-1]][-1], summed)
    unroll_tile(nest, tile, summed, body, choose)
    nest.start = [*slices, *summed][0]
    return middle[-1], sums
