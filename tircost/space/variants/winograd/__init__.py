"""Convolutions by Winograd's minimal filtering, as Lavin and Gray describe it for networks (2016).

In a 3x3 convolution, a square of outputs takes 4 products each, or 2.25 for the larger square, in place of 9. One along
a line takes about half of its products. The data is transformed with its channels last, multiplied as one matrix for
each place in the square, and transformed back. That is done in strips, so that the transformed data stays in the cache.

The transforms mix all the pixels of a tile, so one that is huge or not finite would spoil the whole square. Such
a square is found by its outputs, and is computed again by the definition: see `outliers`.
"""

from collections.abc import Iterator

import tvm

from featurize.machines import machine
from tircost.space.variants.epilogue import epilogue_in_place
from tircost.space.variants.variant import Variant
from tircost.space.variants.winograd.images import ImageWriter
from tircost.space.variants.winograd.lines import LineWriter
from tircost.space.variants.winograd.matching import convolutions, float_in
from tircost.space.variants.winograd.writer import Writer

_MOST_EXTRA_PRODUCTS = 1.5  # The smaller square has smaller weights too, which may make up for these.


class Winograd(Variant):
    name, exact = "winograd", False

    def functions(
        self, kernel: tvm.IRModule, target: tvm.target.Target
    ) -> Iterator[tuple[str, tvm.IRModule]]:
        for rewriter, stage, found in convolutions(kernel, target, "float32", float_in):
            epilogue = epilogue_in_place(rewriter, stage)
            given = rewriter, stage, found, machine(target)
            writers: dict[str, Writer] = (
                {"line": LineWriter(*given)}
                if len(found.windows) == 1
                else {str(side): ImageWriter(*given, side) for side in (4, 2)}
            )
            fewest = min(each.products for each in writers.values())
            for name, writer in writers.items():
                if writer.products > _MOST_EXTRA_PRODUCTS * fewest:
                    continue
                if (written := writer.written(epilogue)) is not None:
                    yield f"{self.name}-{name}", written
            return
