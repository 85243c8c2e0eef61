"""Resizing along an axis whose size varies. Small kernels work out the sources and their weights in each call."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from tvm import relax, tirx

from tircost.frontends.operators import graph
from tircost.frontends.operators.graph import Size
from tircost.frontends.operators.indexing import take
from tircost.frontends.operators.tensor import Tensor, compute, emit

# From an output's index, the old size and the new one, all in float32.
Place = Callable[[Any, Any, Any], Any]
Tap = Callable[[Any], tuple[Any, Any]]  # From an output's place to a source and its weight.


def source_place(mode: str, scale: float | None) -> Place:
    """With no `scale`, it is the ratio of the sizes."""

    def place(at: Any, size: Any, length: Any) -> Any:
        factor = length / size if scale is None else tirx.const(scale, "float32")
        if mode == "asymmetric":
            return at / factor
        if mode == "tf_half_pixel_for_nn":
            return (at + 0.5) / factor
        if mode == "align_corners":
            return at * (size - 1) / tirx.max(length - 1, 1)
        centred = (at + 0.5) / factor - 0.5
        return tirx.Select(length > 1, centred, at) if mode == "pytorch_half_pixel" else centred

    return place


def _before(place: Any) -> tuple[Any, Any]:
    before = tirx.floor(place)
    return before, tirx.Select(place > before, 1 - (place - before), tirx.const(0.5, "float32"))


def _after(place: Any) -> tuple[Any, Any]:
    """At a whole place both taps are that source, since zero times an infinity beside it would be NaN."""
    return tirx.ceil(place), 1 - _before(place)[1]


LINEAR: Sequence[Tap] = (_before, _after)


def cubic_taps(near: Callable[[Any], Any], far: Callable[[Any], Any]) -> Sequence[Tap]:
    """From the weights of sources that are at most 1 away, and of those up to 2."""

    def tap(offset: int) -> Tap:
        def source_and_weight(place: Any) -> tuple[Any, Any]:
            source = tirx.floor(place) + offset
            return source, (near if offset in (0, 1) else far)(tirx.abs(source - place))

        return source_and_weight

    return [tap(offset) for offset in range(-1, 3)]


class Resizing(NamedTuple):
    x: Tensor
    axis: int
    length: Size
    place: Place

    def _table(self, name: str, entry: Callable[[Any, Any], Any]) -> Tensor:
        """`entry` takes an output's place, and the old size."""

        def element(index: list[Any], sizes: Any) -> Any:
            return entry(self.place(*(each.astype("float32") for each in (*index, *sizes))), sizes[0])

        return compute(name, [self.length], element, [self.x.shape[self.axis], self.length])

    def picked(self, source: Callable[[Any], Any]) -> Tensor:
        """A source beyond an edge is the edge."""

        def clipped(place: Any, size: Any) -> Any:
            return tirx.max(tirx.min(source(place).astype("int64"), size - 1), graph.expression(0))

        return take(self.x, self._table("resize_sources", clipped), self.axis)

    def weights(self, weight: Callable[[Any], Any]) -> Tensor:
        """From each output's place, in a shape that broadcasts along the axis."""
        table = self._table("resize_weights", lambda place, _: weight(place).astype(self.x.dtype))
        return table.reshape([self.length if each == self.axis else 1 for each in range(self.x.ndim)])

    def _term(self, tap: Tap) -> Tensor:
        return self.picked(lambda place: tap(place)[0]) * self.weights(lambda place: tap(place)[1])

    def interpolated(self, taps: Sequence[Tap]) -> Tensor:
        return reduce(Tensor.__add__, map(self._term, taps))


def _torch_step(scale: float | None, size: Any, length: Any) -> Any:
    return size / length if scale is None else tirx.const(1 / scale, "float32")


def torch_nearest(x: Tensor, axis: int, length: Size, scale: float | None) -> Tensor:
    if graph.same(length, x.shape[axis] * 2):
        return emit(relax.op.repeat(x.expr, 2, axis))
    return Resizing(x, axis, length, lambda at, *sizes: at * _torch_step(scale, *sizes)).picked(tirx.floor)


def torch_linear(x: Tensor, axis: int, length: Size, scale: float | None, align_corners: bool) -> Tensor:
    """A weight of zero still passes a NaN on, unless the size stays."""

    def place(at: Any, size: Any, length: Any) -> Any:
        if align_corners:
            return at * ((size - 1) / tirx.max(length - 1, 1))
        wide = _torch_step(scale, size, length).astype("float64") * (at + 0.5).astype("float64") - 0.5
        return tirx.Select(tirx.EQ(size, length), at, tirx.max(wide.astype("float32"), 0))

    def next_place(at: Any, size: Any, length: Any) -> Any:
        return tirx.floor(place(at, size, length)) + tirx.NE(size, length).astype("float32")

    first, second = (Resizing(x, axis, length, each) for each in (place, next_place))
    share = first.weights(lambda place: place - tirx.floor(place))
    return first.picked(tirx.floor) * (1 - share) + second.picked(tirx.floor) * share
