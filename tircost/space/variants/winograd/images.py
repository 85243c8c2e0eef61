"""A 3x3 convolution, with a transform along each of its two dimensions."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from featurize.machines import Machine
from tircost.ir.nests import Store, block_nest
from tircost.space.knobs import divisors
from tircost.space.rules.analysis.stages import Stage
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.winograd.matching import IMAGE_TAPS, Convolution
from tircost.space.variants.winograd.transforms import Transform
from tircost.space.variants.winograd.writer import Load, Writer


class ImageWriter(Writer):
    weight_scale = 1  # A factor on the matrix that transforms the weights.

    def __init__(
        self, rewriter: KernelRewriter, stage: Stage, found: Convolution, facts: Machine, side: int
    ) -> None:
        height, width = (stage.extents[each.outputs] for each in found.windows)
        transform = Transform(side, IMAGE_TAPS)
        super().__init__(rewriter, stage, found, facts, (height, width), (transform, transform))

    def _strip_heights(self) -> Sequence[int]:
        return divisors(self._height)

    def _place(self, row: Any, column: Any) -> dict[int, Any]:
        return {each.outputs: at for each, at in zip(self._found.windows, (row, column), strict=True)}

    def _are_in_data(self, strip: Any, row: Any, column: Any) -> list[Any]:
        ends = [(row, self._rows), (column, self._width)]
        return [index < size + IMAGE_TAPS - 1 for index, size in ends if size % self._down.side]

    def _weights(self) -> tuple[Any, Any]:
        taps, transform, scale = self._taps(), self._down, self.weight_scale
        half = self._weight_buffer(
            "half_weights",
            (transform.span, IMAGE_TAPS),
            lambda a, j, c, k: transform.of_weights(a, lambda i: taps[i, j, c, k], scale),
        )
        return taps, self._weight_buffer(
            "weights",
            (transform.span, transform.span),
            lambda a, b, c, k: transform.of_weights(b, lambda j: half[a, j, c, k], scale),
        )

    def _products(self, data: Load, weights: Any) -> Load:
        transform, side, span = self._down, self._down.side, self._down.span
        extents = [*self._tiles, span, span, self._channels]
        half = self._step(
            "winograd_half_in",
            self.operand_type,
            extents,
            lambda s, y, z, a, b, c: transform.into(a, lambda i: data(s, y * side + i, z * side + b, c)),
        )
        whole = self._step(
            "winograd_in",
            self.operand_type,
            extents,
            lambda s, y, z, a, b, c: transform.into(b, lambda j: half(s, y, z, a, j, c)),
            order=(2, 3, 0, 1, 4),
        )
        return self._step(
            "winograd_products",
            self.sum_type,
            [span, span, *self._tiles, self._filters, self._channels],
            lambda s, a, b, y, z, k, c: (
                whole(s, a, b, y, z, c).astype(self.sum_type) * weights[a, b, c, k].astype(self.sum_type)
            ),
            summed=1,
        )

    def _result_nest(self, store: Store) -> tirx.Stmt:
        extents = [*self._outer, self._rows, self._width, self._filters]
        return block_nest("winograd_result", extents, lambda *axes: store(axes[:-3], *axes[-3:]))
