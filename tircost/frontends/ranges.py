"""Sizes that vary from call to call, within limits that are fixed when a network is compiled."""

import re
from collections.abc import Mapping
from typing import Any

from _tircost_base.errors import TircostError
from tircost.runtime.sizes import Range, Ranges, Shape, Size, sizes_in, value_of
from tircost.runtime.sizes import in_words as in_words
from tircost.runtime.sizes import shape_at as shape_at
from tircost.runtime.sizes import terms as terms

_LARGEST = 2**31 - 1
_RANGE = re.compile(r"(\d+)\s*\.\.\s*(\d+)(?:\s*:\s*(\d+))?")


FIXED: Ranges = {}
# The name under which users bind the sizes that a model computes from its data, and their range if they do not.
COMPUTED, USUAL_COMPUTED = "computed", Range(1, 2048)


def outside_computed(sizes: Range) -> str:
    return (
        f"the model computes a size outside {sizes} from these inputs. If it takes that size, compile it for a "
        f"wider range, as with --bind {COMPUTED}={Range(min(sizes.low, 1), 2 * sizes.high)}."
    )


def tightened(text: str) -> str:
    """With no spaces inside a range, where they would part two sizes."""
    return _RANGE.sub(lambda found: "".join(found[0].split()), text)


def parsed(size: Any) -> int | Range | None:
    """From a number, Python's `range`, or text such as 8, 1..512 or 32..640:32. None if it is none of these."""
    if isinstance(size, range):
        size = f"{size.start}..{size.stop - 1}:{size.step}" if size.step > 0 else ""
    text = str(size).strip()
    if text.isdecimal():
        return int(text)
    found = _RANGE.fullmatch(text)
    if found is None:
        return None
    low, high, step = map(int, found.groups("1"))
    if low > high or high > _LARGEST:
        raise TircostError(f"{low}..{high} is not a range of sizes. Write its ends in order, as in 1..512.")
    if not step:
        raise TircostError(f"the step of {text} must be 1 or more.")
    high -= (high - low) % step
    return low if low == high else Range(low, high, step)


def ends(ranges: Ranges) -> list[dict[str, int]]:
    return [{name: getattr(each, end) for name, each in ranges.items()} for end in ("low", "high")]


def span_of(size: Size, ranges: Ranges) -> int | Range:
    if isinstance(size, int):
        return size
    return ranges.get(size) or Range(*(value_of(size, each) for each in ends(ranges)))


def samples(shapes: Mapping[str, Shape], ranges: Ranges, given: Mapping[str, Any]) -> list[dict[str, int]]:
    """The sizes at which a library is run: those of the given arrays, awkward and small ones, and both ends."""
    # Each differs from the one before, so that a kernel which takes one for another is seen.
    awkward = {
        name: each.nearest(each.awkward - 2 * at * each.step)
        for at, (name, each) in enumerate(ranges.items())
    }
    own = sizes_in(shapes, ranges, {name: each.shape for name, each in given.items()}) if ranges else {}
    small = {
        name: each.nearest(each.low + (2 + at) * each.step) for at, (name, each) in enumerate(ranges.items())
    }
    found = [awkward | own, awkward, small, *ends(ranges)]
    return [each for at, each in enumerate(found) if each not in found[:at]]
