"""Shapes in which a size may vary within a range, and the test of a call's shapes against them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from _tircost_base.errors import TircostError

# Some way along a range, and no multiple of a vector's or a tile's length.
_AWKWARD = (2, 3, 5, 13, 37, 67)


@dataclass(frozen=True, repr=False)
class Range:
    """It holds both of its ends, and every `step`-th size between them."""

    low: int
    high: int
    step: int = 1

    def __repr__(self) -> str:
        return f"{self.low}..{self.high}" + (f":{self.step}" if self.step > 1 else "")

    def __contains__(self, size: int) -> bool:
        return self.low <= size <= self.high and (size - self.low) % self.step == 0

    def nearest(self, size: int) -> int:
        """The largest of its sizes that is no larger, or else its first."""
        return self.low + max(min(size, self.high) - self.low, 0) // self.step * self.step

    @property
    def awkward(self) -> int:
        inside = [each * self.step for each in _AWKWARD if self.low < each * self.step < self.high]
        return self.nearest(inside[-1] if inside else (self.low + self.high) // 2 | 1)


# A number, or the name of a size that varies, or a sum of those as in `past+tokens`.
Size = int | str
Shape = tuple[Size, ...]
Ranges = Mapping[str, Range]


def terms(size: str) -> list[Size]:
    return [int(each) if each.isdecimal() else each for each in map(str.strip, size.split("+"))]


def value_of(size: Size, values: Mapping[str, Any]) -> Any:
    """`values` may be numbers or expressions."""
    if not isinstance(size, str):
        return size
    first, *rest = (values[each] if isinstance(each, str) else each for each in terms(size))
    return sum(rest, first)


def shape_at(shape: Shape, values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(value_of(size, values) for size in shape)


def in_words(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def sizes_in(
    shapes: Mapping[str, Shape], ranges: Ranges, given: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """The sizes that vary, as some inputs have them. It raises an error unless they fit `shapes`."""
    values: dict[str, int] = {}
    for name, shape in given.items():
        for size, value in zip(shapes[name], shape, strict=False):
            if size in ranges and values.setdefault(str(size), value) not in ranges[str(size)]:
                raise TircostError(
                    f"{name} has the shape {tuple(shape)}, but the library is for {size}={ranges[str(size)]}."
                )
    known = {name: each.awkward for name, each in ranges.items()} | values
    for name, shape in given.items():
        if tuple(shape) != shape_at(shapes[name], known):
            where = f" with {in_words(values)}" if values else ""
            raise TircostError(f"{name} must have the shape {shapes[name]}{where}, not {tuple(shape)}.")
    return values
