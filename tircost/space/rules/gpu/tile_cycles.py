"""A rough count of a tile's cycles, which orders the menu of tiles. `benchmarks/tile_prices.py` fits its prices."""

from typing import NamedTuple

from featurize.features.card_time import MOST_WARP_PRODUCTS
from featurize.features.nvcc import SCHEDULERS
from tircost.space.knobs import ceil_div
from tircost.space.plan import Menu
from tircost.space.rules.gpu.contraction import Contraction
from tircost.space.rules.gpu.device import WARP, Device
from tircost.space.rules.gpu.tiles import LANE_COLUMNS, LANE_ROWS, Tile, fitting_tiles

_MENU, _ALIKE = 40, 3  # The most tiles in the menu, and of those with one shape.
_SHARED_BYTES_PER_CYCLE = 128
_LOADS_AT_ONCE = 8  # Of a thread.


class Prices(NamedTuple):
    """In cycles, for the tiles of one instruction."""

    products: float  # For each that they take at the card's peak.
    copy: float  # To issue one load of an operand, with its address.
    shared: float  # For each that shared memory takes at its peak.
    fetched_kib: float
    written_kib: float
    latency: float  # Of a fetch.
    barriers: float  # Of a step.
    block: float
    launch: float
    partial_kib: float  # Of a split sum's parts, for each multiprocessor.
    unhidden: float  # The share of the other units' time that does not overlap with the busiest one's.


PRICES = {
    "fma": Prices(1.5, 49, 1.2, 10, 64, 540, 110, 52, 2300, 8.4, 0.15),
    "wmma": Prices(1.2, 3.2, 0.62, 42, 40, 680, 51, 60, 2300, 90, 0.35),
    # Not fitted, since no card has run it. Its fetch takes the 36% less that swizzled rows gained at most on an H100.
    "mma": Prices(1.2, 3.2, 0.62, 27, 40, 680, 51, 60, 2300, 90, 0.35),
    "wgmma": Prices(0.87, 29, 0.11, 0.91, 58, 670, 81, 150, 1800, 110, 0.58),
}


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
        return card.float_lanes_per_multiprocessor
    peak = card.peak("float16") * 1e6 / (2 * card.multiprocessors * card.peak_mhz)
    return peak if tile.instruction == "wgmma" else min(peak, MOST_WARP_PRODUCTS)


def _loaded_bytes(tile: Tile) -> float:
    """From shared memory, for each unit of depth."""
    if tile.instruction == "fma":
        return 64 * tile.warps * (tile.warp_rows // LANE_ROWS + tile.warp_columns // LANE_COLUMNS)
    return 2 * tile.warps * (tile.warp_rows + tile.warp_columns / (4 if tile.instruction == "wgmma" else 1))


def _wave_cycles(tile: Tile, contraction: Contraction, device: Device, blocks: int, price: Prices) -> float:
    """For a multiprocessor to run so many blocks side by side."""
    fetched = contraction.element_bytes * (tile.rows + tile.columns) * tile.depth
    used = min(blocks * tile.warps / SCHEDULERS, 1)  # Each scheduler has its own tensor core.
    left, right = contraction.left.width, contraction.right.width
    copies = (tile.rows / left + tile.columns / right) * tile.depth / WARP
    units = (
        price.copy * copies / (SCHEDULERS * used),
        price.products * tile.rows * tile.columns * tile.depth / (_products_per_cycle(tile, device) * used),
        price.shared * (fetched + _loaded_bytes(tile) * tile.depth) / _SHARED_BYTES_PER_CYCLE,
        price.fetched_kib * fetched / 1024,
    )
    busy = max(units) + price.unhidden * (sum(units) - max(units))
    # While one block waits for its operands or at a barrier, only another can work.
    waiting = price.latency if tile.stages == 1 else max(price.latency / (tile.stages - 1) - busy, 0)
    if min(left, right) * contraction.element_bytes == 2:  # There is no cp.async of two bytes.
        waiting = price.latency * ceil_div(int(copies), tile.warps * _LOADS_AT_ONCE)
    idle = waiting + price.barriers
    step = max(blocks * busy, busy + idle) + price.unhidden * idle
    writing = price.written_kib * 4 * tile.rows * tile.columns / 1024
    return tile.steps(contraction) * step + price.latency + (blocks + 1) / 2 * writing


def cycles(tile: Tile, contraction: Contraction, device: Device, price: Prices) -> float:
    card, batches = device.card, contraction.batches
    rows, columns = ceil_div(contraction.rows, tile.rows), ceil_div(contraction.columns, tile.columns)
    each = ceil_div(batches * rows * columns * tile.splits, card.multiprocessors)
    resident = _resident_blocks(tile, contraction, device)
    waves, rest = divmod(each, resident)
    total = each * price.block + waves * _wave_cycles(tile, contraction, device, resident, price)
    if rest:
        total += _wave_cycles(tile, contraction, device, rest, price)
    elements = batches * (contraction.rows + contraction.columns) * contraction.depth
    memory_rate = 1000 * card.bandwidth / card.mhz
    memory = contraction.element_bytes * elements / memory_rate
    total = price.launch + max(total, memory) + price.unhidden * min(total, memory)
    if tile.splits > 1:
        partial_sums = 4 * tile.splits * batches * contraction.rows * contraction.columns
        total += price.launch + price.partial_kib * partial_sums / 1024 / card.multiprocessors
        if 2 * partial_sums > 1024 * card.l2_kib:
            total += 2 * partial_sums / memory_rate  # They are written, and read again.
    return total


def tile_menu(contraction: Contraction, device: Device) -> Menu:
    """The cheapest tiles, with room left for other shapes than theirs."""
    tiles = fitting_tiles(contraction, device)
    counted = sorted((cycles(each, contraction, device, PRICES[each.instruction]), each) for each in tiles)
    odds: dict[Tile, float] = {}
    for count, tile in counted:
        alike = sum(each[:4] == tile[:4] and each.instruction == tile.instruction for each in odds)
        if alike < _ALIKE:
            odds[tile] = (counted[0][0] / count) ** 4
        if len(odds) == _MENU:
            break
    return odds
