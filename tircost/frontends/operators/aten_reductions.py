"""ATen's reductions. No axes means all of them."""

import math
from collections.abc import Sequence
from typing import Any

from tircost.frontends.operators import graph, reductions
from tircost.frontends.operators.arithmetic import maximum
from tircost.frontends.operators.graph import Unsupported
from tircost.frontends.operators.reductions import Reduction
from tircost.frontends.operators.table import movement, operator
from tircost.frontends.operators.tensor import Tensor, listed

_MOST_DIFFERENCES = 2**24


def _axes(x: Tensor, given: Any) -> Sequence[int]:
    return ([] if given is None else listed(given)) or range(x.ndim)


def _register(names: str, reduction: Reduction) -> None:
    @movement(aten=names)
    def convert(x: Tensor, axes: Any = None, keepdim: bool = False, *, dtype: str) -> Tensor:
        """The elements get the result's type first."""
        x = x.astype(dtype).widened()
        return reduction(x.astype("int64") if dtype == "bool" else x, _axes(x, axes), keepdim)


_register("sum", reductions.total)
_register("prod", reductions.product)
_register("mean", reductions.mean)
_register("amax max.default", reductions.largest)
_register("amin min.default", reductions.smallest)
_register("logsumexp", reductions.log_sum_exp)


@movement(aten="linalg_vector_norm")
def vector_norm(x: Tensor, order: float, given: Any, keepdim: bool, *, dtype: str) -> Tensor:
    x, axes = x.astype(dtype).widened(), _axes(x, given)
    if order == 0:
        return reductions.total(x.not_equal(0).astype(x.dtype), axes, keepdim)
    if math.isinf(order):
        return (reductions.largest if order > 0 else reductions.smallest)(abs(x), axes, keepdim)
    is_one_element = graph.same(reductions.count(x, axes), 1)  # Its power could overflow.
    return reductions.p_norm(x, 1 if is_one_element else order, axes, keepdim)


@operator(aten="_cdist_forward")
def distances(a: Tensor, b: Tensor, order: float, mode: int | None) -> Tensor:
    """torch has made a product of the Euclidean ones among more than 25 points."""
    if not 0 < order < math.inf:
        raise Unsupported("torch treats a NaN in these distances in a way of its own")
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    if differences.is_empty or not graph.always(graph.product(differences.shape) <= _MOST_DIFFERENCES):
        raise Unsupported("the differences of all pairs would be none, or too many to store")
    return vector_norm(differences, order, [-1], False, dtype=a.dtype)


@movement(aten="any")
def any_of(x: Tensor, axes: Any = None, keepdim: bool = False) -> Tensor:
    """Here an empty list means no axis."""
    return reductions.largest(x.astype("bool"), range(x.ndim) if axes is None else listed(axes), keepdim)


def _register_places(name: str, extreme: Reduction) -> None:
    @operator(aten=f"arg{name}")
    def place(x: Tensor, axis: int | None, keepdim: bool) -> Tensor:
        if axis is None:
            return reductions.place_of(x.reshape([-1]), extreme, 0, False).reshape(
                [1] * x.ndim if keepdim else []
            )
        return reductions.place_of(x, extreme, axis, keepdim)

    @operator(aten=f"{name}.dim")
    def value_and_place(x: Tensor, axis: int, keepdim: bool) -> list[Tensor]:
        return [extreme(x, [axis], keepdim), place(x, axis, keepdim)]


_register_places("max", reductions.largest)
_register_places("min", reductions.smallest)


@operator(aten="var_mean.correction")
def variance_and_mean(
    x: Tensor, given: Any, *, correction: Any = None, keepdim: bool = False
) -> list[Tensor]:
    axes = _axes(x, given)
    centred, centre = reductions.deviations(x, axes)
    count, correction = reductions.count(x, axes), 1 if correction is None else correction
    freedom = max(count - correction, 0) if graph.is_static(count) else maximum(x.like(count) - correction, 0)
    variance = reductions.total(centred * centred, axes, keepdim) / freedom
    return [variance, centre.reshape(variance.shape)]


@operator(aten="var.correction")
def variance(x: Tensor, axes: Any, **options: Any) -> Tensor:
    return variance_and_mean(x, axes, **options)[0]


@operator(aten="_softmax")
def softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return reductions.softmax(x, axis)


@operator(aten="_log_softmax")
def log_softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return reductions.log_softmax(x, axis)
