"""The test that tells whether a square of Winograd's outputs can be trusted.

Its rounding error is a share of the largest value that the transforms met. So it is sound if it is all finite, and
if none of its pixels is much smaller than that value. A pixel's size is its largest magnitude over the filters.
That covers an outlier in the data or in the weights, and an overflow inside a transform.

Along a line, every pixel of a tile may have the outlier in its window. They are then all large, and an output that
gives it next to no weight would lose its digits unnoticed. So there the data is tested too, for a channel
or a pixel that stands out.

Sizes are compared as the bits of floats. Those are in the order of the magnitudes, with NaN above infinity.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from tvm import tirx

from tircost.space.variants.elementary import FRACTION_BITS, to_bits

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
NO_SIZE = _MAGNITUDE
_MOST_DOUBLINGS = 5  # From the smallest pixel to the largest value.
_MOST_DOUBLINGS_IN_DATA = 10


def grown(size: Any, values: Sequence[Any]) -> Any:
    """The larger of a size and the sizes of some float32 values."""
    magnitudes = [to_bits(each) & _MAGNITUDE for each in values]
    return tirx.Max(size, reduce(tirx.Max, magnitudes))


def is_spoiled(pixels: Sequence[Any], products: Any) -> Any:
    """From the size of each output pixel, and that of the products which they were made from."""
    largest, smallest = reduce(tirx.Max, pixels, products), reduce(tirx.Min, pixels)
    return tirx.Or(largest >= _INFINITY, largest - smallest > (_MOST_DOUBLINGS << FRACTION_BITS))


def shrunk(least: Any, size: Any) -> Any:
    """The smaller of two sizes, from `NO_SIZE` on. Zeros, such as a padding's, have no digits to lose."""
    return tirx.Min(least, tirx.Select(size > 0, size, tirx.const(NO_SIZE, "int32")))


def or_zero(least: Any) -> Any:
    return tirx.Select(least < NO_SIZE, least, tirx.const(0, "int32"))


def stands_out(sizes: Sequence[Any]) -> Any:
    """From the sizes of two halves of the channels that a tile reads, and one that all of its pixels reach."""
    return reduce(tirx.Max, sizes) - reduce(tirx.Min, sizes) > (_MOST_DOUBLINGS_IN_DATA << FRACTION_BITS)
