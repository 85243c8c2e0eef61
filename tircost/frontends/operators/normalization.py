"""Normalizations. A variance is always the mean square of deviations, and never a difference of two means."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, te, tirx

from tircost.frontends.operators import graph
from tircost.frontends.operators.arithmetic import power, rsqrt, sqrt
from tircost.frontends.operators.graph import Unsupported
from tircost.frontends.operators.indexing import take
from tircost.frontends.operators.pooling import Window, patches
from tircost.frontends.operators.reductions import deviations, mean, p_norm, total
from tircost.frontends.operators.shapes import positions
from tircost.frontends.operators.table import operator
from tircost.frontends.operators.tensor import Tensor, emit, where


def by_channel(values: Tensor, rank: int) -> Tensor:
    """A vector, shaped to broadcast along axis 1."""
    return values.reshape([1, -1, *[1] * (rank - 2)])


def affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale.astype(x.dtype)
    return x if bias is None else x + bias.astype(x.dtype)


def affine_by_channel(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    return affine(x, *(None if each is None else by_channel(each, x.ndim) for each in (scale, bias)))


def statistics(x: Tensor, axes: Sequence[int], epsilon: float) -> list[Tensor]:
    """The mean, and the reciprocal of the standard deviation."""
    centred, centre = deviations(x, axes)
    return [centre, rsqrt(mean(centred * centred, axes, True) + epsilon)]


def _at(tensor: te.Tensor, index: Sequence[Any]) -> Any:
    """An element of a tensor that is broadcast."""
    own = zip(index[len(index) - tensor.ndim :], tensor.shape, strict=True)
    return tensor[tuple(0 if graph.same(size, 1) else at for at, size in own)]


def standardized(
    x: Tensor, axes: Sequence[int], epsilon: float, scale: Any = None, bias: Any = None
) -> Tensor:
    """One kernel, so that each row is read from memory once. As in `deviations`, it sums from the first element."""
    if x.is_empty:
        return x
    lengths = [x.shape[axis] for axis in axes]
    # Sums whose length varies can be tuned only on their own.
    if not graph.is_static(*lengths) and all(graph.always(each > 0) for each in lengths):
        centred, _ = deviations(x, axes)
        return affine(centred * rsqrt(mean(centred * centred, axes, True) + epsilon), scale, bias)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    weights = {
        name: each.astype(x.dtype) for name, each in (("scale", scale), ("bias", bias)) if each is not None
    }

    def normalize(data: te.Tensor, *given: te.Tensor) -> te.Tensor:
        rows = [data.shape[axis] for axis in kept]
        count: Any = math.prod(data.shape[axis] for axis in axes)

        def shifted(row: Sequence[Any], inside: Sequence[Any]) -> Any:
            places = dict(zip(kept, row, strict=True))
            first = data[tuple(places.get(axis, 0) for axis in range(x.ndim))]
            places |= dict(zip(axes, inside, strict=True))
            return data[tuple(places[axis] for axis in range(x.ndim))] - first

        def mean_of(name: str, term: Callable[[Any, Any], Any]) -> te.Tensor:
            summed = [te.reduce_axis((0, data.shape[axis]), f"k{axis}") for axis in axes]
            sums = te.compute(rows, lambda *row: te.sum(term(row, summed), summed), name=f"{name}_sum")
            return te.compute(rows, lambda *row: sums[row] / count.astype(x.dtype), name=name)

        centre = mean_of("mean", shifted)

        def centred(row: Sequence[Any], inside: Sequence[Any]) -> Any:
            return shifted(row, inside) - centre[tuple(row)]

        variance = mean_of("variance", lambda row, inside: centred(row, inside) * centred(row, inside))
        factor = te.compute(
            rows, lambda *row: te.rsqrt(variance[row] + tirx.const(epsilon, x.dtype)), name="factor"
        )

        def element(*index: Any) -> Any:
            row = tuple(index[axis] for axis in kept)
            value = centred(row, [index[axis] for axis in axes]) * factor[row]
            for name, weight in zip(weights, given, strict=True):
                value = value * _at(weight, index) if name == "scale" else value + _at(weight, index)
            return value

        return te.compute(data.shape, element, name="normalized")

    operands = [each.expr for each in (x, *weights.values())]
    return emit(graph.current().builder.call_te(normalize, *operands, primfunc_name_hint="normalize"))


def standardized_by_channel(x: Tensor, axes: Sequence[int], epsilon: float, scale: Any, bias: Any) -> Tensor:
    weights = (None if each is None else by_channel(each, x.ndim) for each in (scale, bias))
    return standardized(x, axes, epsilon, *weights)


def layer_norm(
    x: Tensor, first: int, scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    """Over the axes from `first` on. Relax's operator is one kernel, but takes only whole weights."""
    axes = list(range(x.axis(first), x.ndim))
    row = [x.shape[axis] for axis in axes]
    given = [each for each in (scale, bias) if each is not None]
    if (
        x.is_empty
        or x.dtype != "float32"
        or not graph.is_static(*row)
        or any(each.ndim > len(row) for each in given)
    ):
        return [standardized(x, axes, epsilon, scale, bias), *statistics(x, axes, epsilon)]
    weights = (x.like(1) if scale is None else scale, x.like(0) if bias is None else bias)
    whole = [each.astype(x.dtype).broadcast_to(row).expr for each in weights]
    return [emit(relax.op.nn.layer_norm(x.expr, *whole, axes, epsilon)), *statistics(x, axes, epsilon)]


@operator("LayerNormalization")
def onnx_layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    return layer_norm(x, axis, scale, bias, epsilon)


@operator("RMSNormalization SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return affine(x * rsqrt(mean(x * x, range(x.axis(axis), x.ndim), True) + epsilon), scale, None)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor, skip: Tensor, scale: Tensor, shift: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    summed = affine(x + skip, None, bias)
    return [*layer_norm(summed, -1, scale, shift, epsilon), summed]


def unmasked_counts(tokens: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return tokens.like(0).broadcast_to(tokens.shape[:1])
    return total(mask.equal(1).astype(mask.dtype), [1])


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    place_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    places: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    places = positions(tokens.shape, 1) if places is None else places
    summed = take(token_table, tokens, 0) + take(place_table, places, 0)
    if segments is not None and segment_table is not None:
        summed = summed + take(segment_table, segments, 0)
    return [layer_norm(summed, -1, scale, shift, epsilon)[0], unmasked_counts(tokens, mask), summed]


def batch_norm(x: Tensor, scale: Any, bias: Any, centre: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    factor = affine(rsqrt(variance.astype(x.dtype) + epsilon), scale, None)
    return affine_by_channel(x - by_channel(centre.astype(x.dtype), x.ndim), factor, bias)


@operator("BatchNormalization")
def onnx_batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    outputs: int,
) -> list[Tensor]:
    """In training mode it uses the batch's own statistics, and also gives the running ones."""
    if (outputs > 1 and not training_mode) or not spatial:
        raise Unsupported(
            "it is in an old opset's training mode" if spatial else "its statistics are not by channel"
        )
    data = x.unsqueeze(1) if x.ndim == 1 else x
    if not training_mode:
        return [batch_norm(data, scale, bias, centre, variance, epsilon).reshape(x.shape)]
    axes = [0, *range(2, data.ndim)]
    centred, own_centre = deviations(data, axes)
    own = own_centre.reshape([-1]), mean(centred * centred, axes)
    running = (
        old * momentum + new.astype(old.dtype) * (1 - momentum)
        for old, new in zip((centre, variance), own, strict=True)
    )
    return [batch_norm(data, scale, bias, *own, epsilon).reshape(x.shape), *running]


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return standardized_by_channel(x, range(2, x.ndim), epsilon, scale, bias)


def in_groups(x: Tensor, groups: int) -> Tensor:
    """With the axes batch, group, channel and pixel."""
    return x.reshape([x.shape[0], groups, x.shape[1] // groups, graph.product(x.shape[2:])])


def standardized_groups(x: Tensor, groups: int, epsilon: float, scale: Any, bias: Any) -> Tensor:
    """The weights are by channel or by group."""
    weights = (None if each is None else each.reshape([groups, -1, 1]) for each in (scale, bias))
    return standardized(in_groups(x, groups), [2, 3], epsilon, *weights).reshape(x.shape)


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return standardized_groups(x, num_groups, epsilon, scale, bias)


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    centred, _ = deviations(x, axes)
    return centred / (sqrt(mean(centred * centred, axes, True)) + epsilon)


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = p_norm(x, p, [axis], True)
    return where(norm.equal(0), 0, x / norm)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    others = x.ndim - 2
    across = Window(
        [size, *[1] * others], [1] * (others + 1), [1] * (others + 1), [((size - 1) // 2, size // 2)]
    )
    across.pads.extend([(0, 0)] * others)
    sums = total(patches((x * x).unsqueeze(1), across, 0), [-1]).reshape(x.shape)
    return x / power(sums * (alpha / size) + bias, x.like(beta))
