"""The fused kernel on Hopper, whose tensor cores read the queries, keys and values from shared memory."""

from typing import Any

from tvm.script.ir_builder import tirx as T

from tircost.space.knobs import ceil_div
from tircost.space.rules.gpu.device import Device
from tircost.space.rules.gpu.vectors import load_width
from tircost.space.variants.fused_attention.matching import Attention
from tircost.space.variants.fused_attention.writer import VECTOR, Writer, extent
from tuning_logs.tensor_cores.functions import FRAGMENT
from tuning_logs.tensor_cores.wgmma import GROUP_WARPS, PANEL, ROWS, Product

_STEP_KEYS = (128, 64)
_DEEPEST_FOR_LONG_STEPS = 96  # At a depth of 128, the shorter step was an eighth faster on an H100.
_MOST_SHARED_BYTES = 80 * 1024


def warpgroup_writer(attention: Attention, device: Device) -> Writer | None:
    """None unless the card has `wgmma`, and the queries are in whole vectors too."""
    a = attention
    if not device.has_warpgroups or device.shared_bytes < _MOST_SHARED_BYTES:
        return None
    if load_width([*a.batch, a.query, a.depth], -1, a.queries) != VECTOR:
        return None
    longer, shorter = (ceil_div(extent(a.key), each) * each for each in _STEP_KEYS)
    has_much_padding = 8 * shorter <= 7 * longer
    is_deep = max(extent(a.depth), extent(a.width)) > _DEEPEST_FOR_LONG_STEPS
    return _WarpgroupWriter(attention, 1, _STEP_KEYS[has_much_padding or is_deep])


class _WarpgroupWriter(Writer):
    def _tile(self, name: str, rows: int, fragments: int) -> Any:
        return self._buffer(
            name, [ceil_div(fragments * FRAGMENT, PANEL), rows, PANEL], self.dtype, "shared.dyn"
        )

    def _place(self, row: Any, vector: Any, element: Any) -> list[Any]:
        return [vector // 8, row, (vector % 8 ^ row % 8) * VECTOR + element]

    def _room_for_queries(self) -> Any:
        return self._tile("queries", GROUP_WARPS * ROWS, self.depth)

    def _load_queries(self) -> None:
        a = self.attention
        self._fetch(self.queries, a.queries, a.query, a.depth, self.tile)

    def _multiply(
        self, left: Any, depth: int, tile: Any, is_depth_first: bool, sums: Any, columns: int
    ) -> None:
        form, pointer = ("held", left.data) if left.scope() == "local" else ("shared", left.access_ptr("r"))
        product = Product(self.dtype, columns * FRAGMENT, not is_depth_first, depth * FRAGMENT, form)
        T.evaluate(product.call(sums.data, 0, pointer, tile.access_ptr("r")))
