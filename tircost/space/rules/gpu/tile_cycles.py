"""A rough count of a tile's cycles, which orders the menu of tiles."""

from tircost.space.knobs import ceil_div
from tircost.space.plan import Menu
from tircost.space.rules.gpu.contraction import Contraction
from tircost.space.rules.gpu.device import WARP, Device
from tircost.space.rules.gpu.tiles import LANE_COLUMNS, LANE_ROWS, Tile, fitting_tiles

_MENU, _ALIKE = 40, 3  # The most tiles in the menu, and of those with one shape.

_SCHEDULERS = 4  # Of a multiprocessor. Each has its own tensor core, so it takes four warps to use them all.
_SHARED_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE = 128, 40
_LATENCY, _BARRIERS, _LAUNCH = 700, 80, 4000  # Cycles.
_COPY_INSTRUCTIONS, _LOADS_AT_ONCE = 8, 8  # For each load of an operand, and of a thread's loads.
_MOST_PRODUCTS_PER_CYCLE = 1000  # Hopper and later reach their peaks only with instructions of their own.
_BLOCK_START = 100
_UNHIDDEN = 0.2  # The share of the other units' time that does not overlap with the busiest one's.


def _resident_blocks(tile: Tile, contraction: Contraction, device: Device) -> int:
    card, threads = device.card, tile.warps * WARP
    shared = tile.shared_bytes(contraction) + 1024 * card.reserved_kib_per_block
    return min(
        1024 * card.shared_kib_per_multiprocessor // shared,
        card.registers_per_multiprocessor // (threads * tile.registers),
        card.threads_per_multiprocessor // threads,
        card.blocks_per_multiprocessor,
    )


def _products_per_cycle(tile: Tile, device: Device) -> float:
    """Of a multiprocessor."""
    card = device.card
    if tile.instruction == "fma":
        return 0.85 * card.float_lanes_per_multiprocessor
    peak = card.peak("float16") * 1e6 / (2 * card.multiprocessors * card.peak_mhz)
    return peak if tile.instruction == "wgmma" else min(peak, _MOST_PRODUCTS_PER_CYCLE)


def _loaded_bytes(tile: Tile) -> float:
    """From shared memory, for each unit of depth."""
    if tile.instruction == "fma":
        return 64 * tile.warps * (tile.warp_rows // LANE_ROWS + tile.warp_columns // LANE_COLUMNS)
    return 2 * tile.warps * (tile.warp_rows + tile.warp_columns / (4 if tile.instruction == "wgmma" else 1))


def _wave_cycles(tile: Tile, contraction: Contraction, device: Device, blocks: int) -> float:
    """For a multiprocessor to run so many blocks side by side."""
    fetched = contraction.element_bytes * (tile.rows + tile.columns) * tile.depth
    loaded = _loaded_bytes(tile) * tile.depth
    used = min(blocks * tile.warps / _SCHEDULERS, 1)
    left, right = contraction.left.width, contraction.right.width
    copies = (tile.rows / left + tile.columns / right) * tile.depth / WARP
    units = (
        copies * _COPY_INSTRUCTIONS / (_SCHEDULERS * used),
        tile.rows * tile.columns * tile.depth / (_products_per_cycle(tile, device) * used),
        (fetched + loaded) / _SHARED_BYTES_PER_CYCLE,
        fetched / _L2_BYTES_PER_CYCLE,
    )
    busy = max(units) + _UNHIDDEN * (sum(units) - max(units))
    # While one block waits for its operands or at a barrier, only another can work.
    waiting = _LATENCY if tile.stages == 1 else max(_LATENCY / (tile.stages - 1) - busy, 0)
    if min(left, right) * contraction.element_bytes == 2:  # There is no cp.async of two bytes.
        waiting = _LATENCY * ceil_div(int(copies), tile.warps * _LOADS_AT_ONCE)
    idle = waiting + _BARRIERS
    step = max(blocks * busy, busy + idle) + _UNHIDDEN * idle
    writing = 4 * tile.rows * tile.columns / _L2_BYTES_PER_CYCLE
    return tile.steps(contraction) * step + _LATENCY + (blocks + 1) / 2 * writing


def cycles(tile: Tile, contraction: Contraction, device: Device) -> float:
    card, batches = device.card, contraction.batches
    rows, columns = ceil_div(contraction.rows, tile.rows), ceil_div(contraction.columns, tile.columns)
    each = ceil_div(batches * rows * columns * tile.splits, card.multiprocessors)
    resident = _resident_blocks(tile, contraction, device)
    waves, rest = divmod(each, resident)
    total = each * _BLOCK_START + waves * _wave_cycles(tile, contraction, device, resident)
    if rest:
        total += _wave_cycles(tile, contraction, device, rest)
    operands = (
        contraction.element_bytes * batches * (contraction.rows + contraction.columns) * contraction.depth
    )
    memory_rate = 1000 * card.bandwidth / card.mhz
    memory = operands / memory_rate
    total = _LAUNCH + max(total, memory) + _UNHIDDEN * min(total, memory)
    if tile.splits > 1:
        partial_sums = 4 * tile.splits * batches * contraction.rows * contraction.columns
        is_cached = 2 * partial_sums < 1024 * card.l2_kib
        rate = _L2_BYTES_PER_CYCLE * card.multiprocessors if is_cached else memory_rate
        total += _LAUNCH + 2 * partial_sums / rate  # They are written, and read again.
    return total


def tile_menu(contraction: Contraction, device: Device) -> Menu:
    """The cheapest tiles, with room left for other shapes than theirs."""
    counted = sorted((cycles(tile, contraction, device), tile) for tile in fitting_tiles(contraction, device))
    odds: dict[Tile, float] = {}
    for count, tile in counted:
        if (
            len(odds) < _MENU
            and sum((*each[:4], each.instruction) == (*tile[:4], tile.instruction) for each in odds) < _ALIKE
        ):
            odds[tile] = (counted[0][0] / count) ** 4
    return odds
